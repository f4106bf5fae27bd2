//! Picks, for each moment in which the host was late, the sample that says why.
//!
//! Several threads may have a sample of one moment. The thread that was late to launch matters
//! most. But it may be a helper with no Python frames, such as autograd's or XLA's, which only
//! waits for the thread that runs the program.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ptr;

use crate::analysis::interval_map::IntervalMap;
use crate::analysis::tables::call_tree::StackId;
use crate::analysis::tables::host_samples::SampleRow;
use crate::analysis::tables::rows::{ProcessRow, Tables};
use crate::trace::activity::{Interval, MILLISECOND, Nanos, ThreadState};

/// A stall's last sample is taken up to one interval before the stall ends. It stands for the rest
/// if the next call comes within this time.
const MAX_STRETCH: Nanos = 2 * MILLISECOND;

/// This bounds the work for one moment, in a trace that has absurdly many threads.
const MAX_THREADS_AT_ONCE: usize = 64;

/// The samples of one process.
pub struct SampledHost<'a> {
    tables: &'a Tables,
    by_thread: BTreeMap<u32, IntervalMap<&'a SampleRow>>,
    /// For each time in which no sample begins or ends, this has the start and the end of the part
    /// of `concurrent` that holds its samples.
    moments: IntervalMap<(usize, usize)>,
    concurrent: Vec<&'a SampleRow>,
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
        let by_thread = BTreeMap::from_iter(maps);
        let (moments, concurrent) = cut_into_moments(by_thread.values());
        Self { tables, by_thread, moments, concurrent }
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
        // The samples of other threads cut a part into moments, which are joined again here.
        let (mut start, mut current) = (time.start, None);
        self.moments.split(time, |moment, bounds| {
            let (first, end) = bounds.unwrap_or_default();
            let samples = self.concurrent[first..end].iter();
            let rated = samples.filter_map(|&row| Some((self.relevance(row, launcher)?, row)));
            let best = rated.min_by_key(|&(relevance, _)| relevance).map(|(_, row)| row);
            if best.map(ptr::from_ref) != current.map(ptr::from_ref) {
                if start < moment.start {
                    visit(Interval::new(start, moment.start), current);
                }
                (start, current) = (moment.start, best);
            }
        });
        visit(Interval::new(start, time.end), current);
    }

    /// Calls `visit` with each part of `time` in order, and with the sample that `thread` has of
    /// it.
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

/// Returns the fields `moments` and `concurrent` of a [`SampledHost`].
fn cut_into_moments<'a: 'b, 'b>(
    threads: impl Iterator<Item = &'b IntervalMap<&'a SampleRow>>,
) -> (IntervalMap<(usize, usize)>, Vec<&'a SampleRow>) {
    let mut coming = Vec::from_iter(threads.flat_map(IntervalMap::entries));
    coming.sort_by_key(|(time, _)| Reverse(time.start));
    let (mut moments, mut concurrent) = (Vec::new(), Vec::new());
    let (mut open, mut now) = (Vec::<(Nanos, &SampleRow)>::new(), 0);
    loop {
        let next_start = coming.last().map(|(time, _)| time.start);
        let Some(next) = open.iter().map(|&(end, _)| end).chain(next_start).min() else { break };
        if !open.is_empty() {
            let first = concurrent.len();
            concurrent.extend(open.iter().map(|&(_, sample)| sample));
            moments.push((Interval::new(now, next), (first, concurrent.len())));
        }
        now = next;
        open.retain(|&(end, _)| end > now);
        while let Some(&(time, sample)) = coming.pop_if(|(time, _)| time.start == now) {
            if open.len() < MAX_THREADS_AT_ONCE {
                open.push((time.end, sample));
            }
        }
    }
    (IntervalMap::new(moments), concurrent)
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
