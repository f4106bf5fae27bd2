//! Reads CPython's structs out of copies, and makes those copies with few system calls.

use std::ops::Range;

use crate::os::memory_copier::MemoryCopier;

pub const WORD: usize = size_of::<usize>();

/// Copying a gap of this many bytes costs less than starting another range. It is less than a
/// page, so the gap between two mapped ranges is mapped too.
const MAX_GAP: usize = 256;

/// Returns the range of `len` bytes at `address`, which may be any number that was read.
pub fn span(address: usize, len: usize) -> Range<usize> {
    // No process has memory this high, so the range stays unreadable, and offsets can be added.
    let start = address.min(usize::MAX / 2);
    start..start + len
}

/// A copy of the start of a C struct.
#[derive(Clone, Copy)]
pub struct Fields<'a>(pub &'a [u8]);

impl Fields<'_> {
    pub fn word(self, offset: usize) -> usize {
        usize::from_ne_bytes(self.bytes(offset))
    }

    pub fn int(self, offset: usize) -> i32 {
        i32::from_ne_bytes(self.bytes(offset))
    }

    pub fn byte(self, offset: usize) -> u8 {
        self.0[offset]
    }

    fn bytes<const N: usize>(self, offset: usize) -> [u8; N] {
        let mut bytes = [0; N];
        bytes.copy_from_slice(&self.0[offset..offset + N]);
        bytes
    }
}

/// Returns a copy of one range.
pub fn copy_of(range: Range<usize>, copier: &mut MemoryCopier) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    copier.copy([range], &mut bytes).ok()?;
    Some(bytes)
}

/// Ranges that are copied together. They are sorted, and neighbours are merged.
///
/// Each range consists of whole words. Otherwise a word could straddle two pages of the copy, and
/// the kernel would read its halves at different times.
#[derive(Default)]
pub struct CopyPlan {
    /// Each range, with the offset at which it starts in the copy.
    ranges: Vec<(Range<usize>, usize)>,
}

impl CopyPlan {
    pub fn covering(mut wanted: Vec<Range<usize>>) -> Self {
        wanted.sort_unstable_by_key(|range| range.start);
        let mut plan = Self { ranges: Vec::with_capacity(wanted.len()) };
        for range in wanted {
            let range = range.start / WORD * WORD..range.end.next_multiple_of(WORD);
            match plan.ranges.last_mut() {
                Some((last, _)) if range.start <= last.end + MAX_GAP => {
                    last.end = last.end.max(range.end);
                }
                _ => plan.ranges.push((range, plan.size())),
            }
        }
        plan
    }

    pub fn ranges(&self) -> impl Iterator<Item = Range<usize>> + Clone {
        self.ranges.iter().map(|(range, _)| range.clone())
    }

    /// Returns the size of a copy, in bytes.
    pub fn size(&self) -> usize {
        self.ranges.last().map_or(0, |(range, offset)| offset + range.len())
    }

    /// Returns where `wanted` lies in a copy, if the plan covers it.
    pub fn locate(&self, wanted: &Range<usize>) -> Option<Range<usize>> {
        let index = self.ranges.partition_point(|(range, _)| range.end < wanted.end);
        let (range, offset) = self.ranges.get(index)?;
        Some(span(offset + wanted.start.checked_sub(range.start)?, wanted.len()))
    }
}

/// Serves a walk along pointers. It starts by copying all that the previous walk read, so only
/// what is new costs a system call.
pub struct ReadAhead<'a> {
    copier: &'a mut MemoryCopier,
    plan: CopyPlan,
    copy: Vec<u8>,
    /// This holds the latest range that the plan did not cover.
    missed: Vec<u8>,
    /// What the next walk will start with.
    history: &'a mut Vec<Range<usize>>,
}

impl<'a> ReadAhead<'a> {
    /// `history` has the ranges that the previous walk read, and gets those of this one.
    pub fn new(copier: &'a mut MemoryCopier, history: &'a mut Vec<Range<usize>>) -> Self {
        let (mut plan, mut copy) = (CopyPlan::covering(history.split_off(0)), Vec::new());
        if copier.copy(plan.ranges(), &mut copy).is_err() {
            plan = CopyPlan::default();
        }
        Self { copier, plan, copy, missed: Vec::new(), history }
    }

    pub fn read(&mut self, address: usize, len: usize) -> Option<Fields<'_>> {
        let range = span(address, len);
        let bytes = match self.plan.locate(&range) {
            Some(place) => &self.copy[place],
            None => {
                self.copier.copy([range.clone()], &mut self.missed).ok()?;
                &self.missed
            }
        };
        self.history.push(range);
        Some(Fields(bytes))
    }

    /// Reads the word at `offset` in the struct at `address`.
    pub fn word(&mut self, address: usize, offset: usize) -> Option<usize> {
        Some(self.read(address.checked_add(offset)?, WORD)?.word(0))
    }

    /// Reads the `int` at `offset` in the struct at `address`.
    pub fn int(&mut self, address: usize, offset: usize) -> Option<i32> {
        Some(self.read(address.checked_add(offset)?, size_of::<i32>())?.int(0))
    }

    /// Has the next walk start with `range` too.
    pub fn expect(&mut self, range: Range<usize>) {
        self.history.push(range);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plan_merges_neighbours_and_finds_only_what_it_covers() {
        let plan = CopyPlan::covering(vec![5000..5010, 1100..1108, 1000..1050, 1010..1020]);
        assert_eq!(Vec::from_iter(plan.ranges()), [1000..1112, 5000..5016]);
        assert_eq!(plan.size(), 128);
        assert_eq!(plan.locate(&(1100..1108)), Some(100..108));
        assert_eq!(plan.locate(&(5002..5004)), Some(114..116));
        for outside in [990..1001, 1100..1113, 3000..3008, 5008..5020, span(usize::MAX, 8)] {
            assert_eq!(plan.locate(&outside), None);
        }
    }
}
