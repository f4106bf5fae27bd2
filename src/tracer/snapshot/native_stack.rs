//! Tells from the words that change on a thread's native stack what code the thread is running.
//!
//! A thread that waits for a GPU usually spins, so the kernel says only that it is running, and
//! its registers cannot be read without a signal or ptrace. Most of its stack is left over from
//! earlier calls, and proves nothing. But a return address that is written during the watch is of
//! code that ran during the watch.

use std::collections::BTreeMap;
use std::fs;
use std::ops::Range;

use crate::os::memory_copier::MemoryCopier;

const WORD: usize = size_of::<usize>();
/// Only this much of a stack is compared, from its outermost frame.
const MAX_BYTES: usize = 512 << 10;
/// While a thread stays in one wait, the words that keep changing lie within this many bytes. With
/// CUDA 13 they span under 500. About once a second the wait makes a call that reaches further in.
const SPIN_BYTES: usize = 2 << 10;
/// No change lies more than this far outside those words. That call of CUDA 13's reaches 80 bytes
/// out, and a loop that only replays a graph and waits for it reaches 1,400.
const OUTER_BYTES: usize = 640;
/// An executable that is not position-independent lies below this, where a count or a clock's
/// nanoseconds could be taken for an address in it.
const LOWEST_CERTAIN_ADDRESS: usize = u32::MAX as usize;
/// These are the starts of the names of the libraries in which a thread waits for a GPU.
const GPU_DRIVERS: [&str; 6] =
    ["libcuda.so", "libcupti.so", "libamdhip64", "libhsa", "libze_intel_gpu", "libur_adapter"];
/// Any code may call into these, to read the clock or to yield the CPU.
const SYSTEM_LIBRARIES: [&str; 6] = ["[vdso]", "libc.so", "libc-", "libpthread", "librt", "ld-"];

/// The process's mappings, in the order of their addresses.
pub struct AddressSpace(Vec<(Range<usize>, Content)>);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Content {
    MainStack,
    GpuDriver,
    SystemLibrary,
    OtherCode,
    Data,
}

/// What has changed on one thread's stack since the first look at it.
#[derive(Default)]
pub struct NativeStackWatch {
    previous: Vec<u8>,
    /// This is kept only so that its memory is used again.
    spare: Vec<u8>,
    looks: usize,
    /// In how many looks the changes spanned more than [`SPIN_BYTES`].
    wide_changes: usize,
    /// In how many looks each offset was that of the outermost word that had changed.
    outermost_changes: BTreeMap<usize, usize>,
    has_run_gpu_driver: bool,
    has_run_other_code: bool,
}

impl AddressSpace {
    pub fn read() -> Self {
        let maps = fs::read("/proc/self/maps").unwrap_or_default();
        Self(String::from_utf8_lossy(&maps).lines().filter_map(parse_mapping).collect())
    }

    pub fn main_stack(&self) -> Option<Range<usize>> {
        let (stack, _) = self.0.iter().find(|&&(_, content)| content == Content::MainStack)?;
        Some(outermost_part(stack.clone()))
    }

    /// Returns the stack that begins right below `address`.
    pub fn stack_below(&self, address: usize) -> Option<Range<usize>> {
        Some(outermost_part(self.mapping_at(address)?.0.start..address / WORD * WORD))
    }

    fn mapping_at(&self, address: usize) -> Option<&(Range<usize>, Content)> {
        let mapping = self.0.get(self.0.partition_point(|(range, _)| range.end <= address))?;
        if mapping.0.contains(&address) { Some(mapping) } else { None }
    }
}

fn outermost_part(stack: Range<usize>) -> Range<usize> {
    stack.start.max(stack.end.saturating_sub(MAX_BYTES))..stack.end
}

fn parse_mapping(line: &str) -> Option<(Range<usize>, Content)> {
    let (addresses, rest) = line.split_once(' ')?;
    let (start, end) = addresses.split_once('-')?;
    let path = rest.splitn(5, ' ').nth(4).unwrap_or_default().trim_start();
    let name = path.rsplit('/').next()?;
    let is_among = |starts: &[&str]| starts.iter().any(|start| name.starts_with(start));
    let content = if path == "[stack]" {
        Content::MainStack
    } else if rest.as_bytes().get(2) != Some(&b'x') {
        Content::Data
    } else if is_among(&GPU_DRIVERS) {
        Content::GpuDriver
    } else if is_among(&SYSTEM_LIBRARIES) {
        Content::SystemLibrary
    } else {
        Content::OtherCode
    };
    Some((usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?, content))
}

impl NativeStackWatch {
    /// Copies `stack`, which must be the same range in every look, and compares it with the last
    /// copy.
    pub fn look(&mut self, stack: Range<usize>, space: &AddressSpace, copier: &mut MemoryCopier) {
        let mut copy = std::mem::take(&mut self.spare);
        if copier.copy([stack], &mut copy).is_ok() {
            self.compare(&copy, space);
            self.spare = std::mem::replace(&mut self.previous, copy);
        }
    }

    fn compare(&mut self, copy: &[u8], space: &AddressSpace) {
        let words = self.previous.as_chunks::<WORD>().0.iter().zip(copy.as_chunks::<WORD>().0);
        let mut changed = None;
        for (index, (_, word)) in words.enumerate().filter(|(_, (old, new))| old != new) {
            changed.get_or_insert((index * WORD, 0)).1 = index * WORD;
            let word = usize::from_ne_bytes(*word);
            match space.mapping_at(word) {
                Some((_, Content::GpuDriver)) => self.has_run_gpu_driver = true,
                Some((_, Content::OtherCode)) if word >= LOWEST_CERTAIN_ADDRESS => {
                    self.has_run_other_code = true
                }
                _ => {}
            }
        }
        self.looks += 1;
        // A stack grows towards lower addresses.
        if let Some((innermost, outermost)) = changed {
            self.wide_changes += usize::from(outermost - innermost > SPIN_BYTES);
            *self.outermost_changes.entry(outermost).or_default() += 1;
        }
    }

    /// Returns whether the stack has changed more than it does while a thread stays in one wait:
    /// widely in many looks, or further out than usual in any.
    pub fn has_left_a_call(&self) -> bool {
        let mut offsets = (self.outermost_changes.iter().rev())
            .flat_map(|(&offset, &looks)| std::iter::repeat_n(offset, looks));
        let outermost = offsets.clone().next().unwrap_or(0);
        let usual = offsets.nth(self.outermost_changes.values().sum::<usize>() / 4).unwrap_or(0);
        self.wide_changes > 2.max(self.looks / 10) || outermost - usual > OUTER_BYTES
    }

    pub fn has_run_gpu_driver(&self) -> bool {
        self.has_run_gpu_driver
    }

    pub fn has_run_only_gpu_driver(&self) -> bool {
        self.has_run_gpu_driver && !self.has_run_other_code
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAPS: &str = "\
1000-2000 r-xp 00000000 08:01 11         /usr/lib/libcuda.so.580.1
2000-3000 rw-p 00001000 08:01 11         /usr/lib/libcuda.so.580.1
3000-4000 r-xp 00000000 08:01 12         /usr/lib/libc.so.6
4000-5000 r-xp 00000000 08:01 13         /usr/bin/python3
7f0000000000-7f0000001000 r-xp 00000000 08:01 14         /my libs/libtorch.so";
    const IN_TORCH: usize = 0x7f00_0000_0010;

    /// Compares stacks that hold a stale address of PyTorch's, and the given words.
    fn watch(looks: &[&[(usize, usize)]]) -> NativeStackWatch {
        let space = AddressSpace(MAPS.lines().filter_map(parse_mapping).collect());
        let mut watch = NativeStackWatch::default();
        for words in looks {
            let mut stack = [IN_TORCH; 1024];
            words.iter().for_each(|&(index, word)| stack[index] = word);
            let copy = stack.map(usize::to_ne_bytes).concat();
            watch.compare(&copy, &space);
            watch.previous = copy;
        }
        watch
    }

    #[test]
    fn only_the_return_addresses_that_are_written_meanwhile_count() {
        let spinning =
            watch(&[&[(5, 0x1010)], &[(5, 0x3010), (6, 0x4321)], &[(5, 0x1020), (6, 0x4567)]]);
        assert!(spinning.has_run_only_gpu_driver());
        assert!(!watch(&[&[(5, 0x1010)], &[(5, 0x1010)]]).has_run_gpu_driver());
        assert!(!watch(&[&[(5, 0x2010)], &[(5, 0x2020)]]).has_run_gpu_driver());
        let launching = watch(&[&[(5, 0x1010), (900, 1)], &[(5, 0x1020), (900, IN_TORCH)]]);
        assert!(!launching.has_run_only_gpu_driver());
    }

    #[test]
    fn a_wait_may_reach_far_in_now_and_then_but_not_far_out_or_often() {
        // Word 800 changes in every look, and the other word once in each `period` looks.
        let has_left = |other: usize, period: usize| {
            let looks = Vec::from_iter((0..100).map(|look| [(800, look), (other, look / period)]));
            watch(&Vec::from_iter(looks.iter().map(|words| &words[..]))).has_left_a_call()
        };
        assert!(!has_left(200, 60) && !has_left(810, 60));
        assert!(has_left(980, 60) && has_left(200, 2));
    }
}
