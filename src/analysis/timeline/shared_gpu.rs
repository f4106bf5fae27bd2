//! Says when a GPU that several processes share was running the work of another process.

use crate::trace::activity::{Interval, Nanos};

/// One index serves all the processes on a GPU, so its size does not grow with their number.
pub struct SharedGpu {
    /// There is an entry for each work, in order of start.
    entries: Vec<LatestEnds>,
}

#[derive(Clone, Copy, Default)]
struct LatestEnds {
    start: Nanos,
    /// The latest end among this work and all before it, and the process whose work that is.
    latest_end: Nanos,
    latest_process: usize,
    /// The latest end among the same work, leaving that process out.
    latest_end_of_others: Nanos,
}

impl LatestEnds {
    fn latest_end_without(self, process: usize) -> Nanos {
        if self.latest_process == process { self.latest_end_of_others } else { self.latest_end }
    }
}

impl SharedGpu {
    /// Takes the time and the process of each work on the GPU, in order of start.
    pub fn new(works: impl Iterator<Item = (Interval, usize)>) -> Self {
        let (mut entries, mut entry) = (Vec::new(), LatestEnds::default());
        for (time, process) in works.filter(|(time, _)| time.duration() > 0) {
            entry.start = time.start;
            if time.end > entry.latest_end {
                entry.latest_end_of_others = entry.latest_end_without(process);
                (entry.latest_end, entry.latest_process) = (time.end, process);
            } else if process != entry.latest_process {
                entry.latest_end_of_others = entry.latest_end_of_others.max(time.end);
            }
            entries.push(entry);
        }
        Self { entries }
    }

    /// Calls `visit` with each part of `time` in order, and with whether a process other than
    /// `process` had work running in that part.
    pub fn split(&self, process: usize, time: Interval, mut visit: impl FnMut(Interval, bool)) {
        let mut start = time.start;
        while start < time.end {
            let next =
                self.entries.partition_point(|entry| entry.latest_end_without(process) <= start);
            let Some(entry) = self.entries.get(next).filter(|entry| entry.start < time.end) else {
                return visit(Interval::new(start, time.end), false);
            };
            if start < entry.start {
                visit(Interval::new(start, entry.start), false);
            }
            let end = entry.latest_end_without(process).min(time.end);
            visit(Interval::new(start.max(entry.start), end), true);
            start = end;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::analysis::interval_map::IntervalMap;

    proptest! {
        #![proptest_config(crate::seeded_cases(500))]

        #[test]
        fn it_agrees_with_a_map_of_the_other_processes_work(
            mut works in prop::collection::vec((0..60u64, 0..20u64, 0..3usize), 0..12),
            (start, length, process) in (0..80u64, 1..40u64, 0..3usize),
        ) {
            works.sort();
            let works = || works.iter().map(|&(start, length, owner)| (Interval::new(start, start + length), owner));
            let time = Interval::new(start, start + length);
            let (mut expected, mut parts) = (Vec::new(), Vec::new());
            IntervalMap::new(works().filter(|&(_, owner)| owner != process))
                .split(time, |part, owner| expected.push((part, owner.is_some())));
            SharedGpu::new(works()).split(process, time, |part, is_taken| parts.push((part, is_taken)));
            prop_assert_eq!(parts, expected);
        }
    }
}
