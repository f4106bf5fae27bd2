//! Finds the source line of an instruction, as `PyCode_Addr2Line` does.
//!
//! That function cannot be called on another thread's code, which may be freed meanwhile. So the
//! table is copied and decoded here. The copy may be garbage, which must give no panic.

use crate::tracer::annotate::python::layout::LineFormat;

/// The line of an instruction that has none, such as one that cleans up after an exception.
const NO_LINE: u32 = 0;

/// The lines of one code object.
pub struct LineTable {
    first_line: u32,
    /// Where each run of instructions on one line ends, in bytes of bytecode, and that line.
    runs: Vec<(u32, u32)>,
}

impl LineTable {
    pub fn decode(format: LineFormat, bytes: &[u8], first_line: i32) -> Self {
        let mut table = Self { first_line: line_number(first_line), runs: Vec::new() };
        match format {
            LineFormat::Lnotab => table.decode_lnotab(bytes, first_line),
            LineFormat::Pep626 => table.decode_pep_626(bytes, first_line),
            LineFormat::Locations => table.decode_locations(bytes, first_line),
        }
        table
    }

    /// `offset` counts bytes of bytecode, and is negative before the first instruction.
    pub fn line_at(&self, offset: i32) -> u32 {
        let Ok(offset) = u32::try_from(offset) else { return self.first_line };
        let index = self.runs.partition_point(|&(end, _)| end <= offset);
        self.runs.get(index).map_or(NO_LINE, |&(_, line)| line)
    }

    pub fn heap_size(&self) -> usize {
        self.runs.capacity() * size_of::<(u32, u32)>()
    }

    /// Each pair of bytes has the length of a run, and the step to the line that follows the run.
    fn decode_lnotab(&mut self, bytes: &[u8], mut line: i32) {
        for pair in bytes.chunks_exact(2) {
            self.push(pair[0].into(), line_number(line));
            line = line.wrapping_add(pair[1].cast_signed().into());
        }
        self.push(u32::MAX, line_number(line));
    }

    /// Each pair of bytes has the length of a run, and the step to the run's own line.
    fn decode_pep_626(&mut self, bytes: &[u8], mut line: i32) {
        for pair in bytes.chunks_exact(2) {
            match pair[1].cast_signed() {
                i8::MIN => self.push(pair[0].into(), NO_LINE),
                step => {
                    line = line.wrapping_add(step.into());
                    self.push(pair[0].into(), line_number(line));
                }
            }
        }
    }

    /// Only the first byte of an entry has its top bit set. Its next four bits give the entry's
    /// form, and its last three the number of 2-byte units that the entry covers, less one.
    fn decode_locations(&mut self, bytes: &[u8], mut line: i32) {
        const WITHOUT_LINE: u8 = 15;
        for entry in bytes.chunk_by(|_, next| next & 0x80 == 0) {
            let (form, units) = (entry[0] >> 3 & 15, u32::from(entry[0] & 7) + 1);
            line = line.wrapping_add(match form {
                10..=12 => i32::from(form - 10),
                13 | 14 => signed_varint(&entry[1..]),
                _ => 0,
            });
            self.push(units * 2, if form == WITHOUT_LINE { NO_LINE } else { line_number(line) });
        }
    }

    fn push(&mut self, len: u32, line: u32) {
        match self.runs.last_mut() {
            Some((end, last_line)) if *last_line == line => *end = end.saturating_add(len),
            Some(&mut (end, _)) => self.runs.push((end.saturating_add(len), line)),
            None => self.runs.push((len, line)),
        }
    }
}

fn line_number(line: i32) -> u32 {
    line.try_into().unwrap_or(NO_LINE)
}

/// Each byte has six bits of the number, lowest first, and a seventh that says whether more follow.
/// The number's own lowest bit is its sign.
fn signed_varint(bytes: &[u8]) -> i32 {
    let len = bytes.iter().position(|byte| byte & 0x40 == 0).map_or(0, |last| last + 1);
    let number = bytes[..len].iter().rfold(0, |number, byte| number << 6 | u32::from(byte & 0x3f));
    let magnitude = (number >> 1).cast_signed();
    if number & 1 == 0 { magnitude } else { -magnitude }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded_cases(256))]

        /// tests/test_python_threads.py compares the lines of real tables with Python's own.
        #[test]
        fn garbage_gives_runs_in_order(bytes: Vec<u8>, first_line: i32) {
            for format in [LineFormat::Lnotab, LineFormat::Pep626, LineFormat::Locations] {
                let table = LineTable::decode(format, &bytes, first_line);
                prop_assert!(table.runs.is_sorted_by_key(|&(end, _)| end));
                prop_assert!(table.runs.len() <= bytes.len() + 1);
            }
        }
    }
}
