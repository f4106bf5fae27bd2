//! Picks, for each moment in which the host was late, the sample that says why.
//!
//! Several threads may have a sample of one moment. The thread that was late to launch matters most.
//! But it may be a helper with no Python frames, such as autograd's or XLA's, which only waits for
//! the thread that runs the program.

use std::collections::BTreeMap;

use crate::analysis::interval_map::IntervalMap;
use crate::analysis::tables::call_tree::StackId;
use crate::analysis::tables::host_samples::SampleRow;
use crate::analysis::tables::rows::{ProcessRow, Tables};
use crate::trace::activity::{Interval, MILLISECOND, Nanos, ThreadState};

/// A stall's last sample is taken up to one interval before the stall ends. It stands for the rest
/// if the next call comes within this time.
const MAX_STRETCH: Nanos = 2 * MILLISECOND;

/// The samples of one process.
pub struct SampledHost<'a> {
    tables: &'a Tables,
    by_thread: BTreeMap<u32, IntervalMap<&'a SampleRow>>,
}

/// How much a sample says about a late launch. The most telling comes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Relevance {
    /// Something held up the late thread, or the thread that runs its backward pass.
    HeldUp,
    /// One of those two ran code that has a stack.
    Running,
    /// The late thread slept in code that has a stack.
    Asleep,
    /// Another thread that launches, or the main thread, has a stack.
    Driver,
    /// Only the late thread's state is known.
    StateAlone,
}

impl<'a> SampledHost<'a> {
    pub fn new(tables: &'a Tables, process: &'a ProcessRow) -> Self {
        let mut by_thread = BTreeMap::<u32, Vec<(Interval, &SampleRow)>>::new();
        for sample in &process.samples {
            by_thread.entry(sample.thread).or_default().push((sample.time, sample));
        }
        let maps = by_thread.into_iter().map(|(thread, mut samples)| {
            stretch_to_next_call(&mut samples, process);
            (thread, IntervalMap::new(samples))
        });
        Self { tables, by_thread: maps.collect() }
    }

    /// Calls `visit` with each part of `time` in order, and with its sample if it has one.
    /// `launcher` is the thread that was late, if that is known.
    #[inline]
    pub fn split(
        &self,
        time: Interval,
        launcher: Option<u32>,
        mut visit: impl FnMut(Interval, Option<&'a SampleRow>),
    ) {
        let mut candidates = Vec::new();
        for samples in self.by_thread.values() {
            samples.split(time, |part, sample| {
                if let Some(sample) = sample
                    && let Some(relevance) = self.relevance(sample, launcher)
                {
                    candidates.push((relevance, part, sample));
                }
            });
        }
        if candidates.is_empty() {
            return visit(time, None);
        }
        // Each level of relevance gets only the time that those before it have left.
        candidates.sort_by_key(|&(relevance, part, _)| (relevance, part.start));
        let mut chosen = IntervalMap::new([]);
        for level in candidates.chunk_by(|one, other| one.0 == other.0) {
            let mut entries = chosen.entries().to_vec();
            for &(_, part, sample) in level {
                chosen.split(part, |part, taken| {
                    if taken.is_none() {
                        entries.push((part, sample));
                    }
                });
            }
            entries.sort_by_key(|(part, _)| part.start);
            chosen = IntervalMap::new(entries);
        }
        chosen.split(time, visit);
    }

    /// Calls `visit` with each part of `time` in order, and with the sample that `thread` has of it.
    pub fn split_thread(
        &self,
        thread: Option<u32>,
        time: Interval,
        mut visit: impl FnMut(Interval, Option<&'a SampleRow>),
    ) {
        match thread.and_then(|thread| self.by_thread.get(&thread)) {
            Some(samples) => samples.split(time, visit),
            None => visit(time, None),
        }
    }

    /// Returns `None` for the sample of a thread that has no part in the launch.
    fn relevance(&self, sample: &SampleRow, launcher: Option<u32>) -> Option<Relevance> {
        let thread = &self.tables.threads[sample.thread as usize];
        let is_late = launcher.map_or(thread.launches_kernels, |late| late == sample.thread);
        let has_stack = sample.stack != StackId::ROOT;
        let is_awake = sample.state.is_none_or(|state| state == ThreadState::Running);
        if (is_late || thread.is_autograd) && sample.obstacle.is_some() {
            Some(Relevance::HeldUp)
        } else if (is_late || thread.is_autograd) && has_stack && is_awake {
            Some(Relevance::Running)
        } else if is_late && has_stack {
            Some(Relevance::Asleep)
        } else if (thread.launches_kernels || thread.is_main) && has_stack {
            Some(Relevance::Driver)
        } else if is_late {
            Some(Relevance::StateAlone)
        } else {
            None
        }
    }
}

/// `samples` are those of one thread, in order of time.
fn stretch_to_next_call(samples: &mut [(Interval, &SampleRow)], process: &ProcessRow) {
    for index in 0..samples.len() {
        let next_sample = samples.get(index + 1).map_or(Nanos::MAX, |(time, _)| time.start);
        let (time, sample) = &mut samples[index];
        if next_sample <= time.end || sample.is_traced_call {
            continue;
        }
        let later = process.calls.partition_point(|call| call.time.start < time.end);
        if let Some(call) = process.calls.get(later)
            && call.time.start - time.end <= MAX_STRETCH
        {
            time.end = call.time.start.min(next_sample);
        }
    }
}
