//! Holds the samples until the worker takes them, and joins those that show the same.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::trace::activity::{
    HostSample, Interval, MILLISECOND, Nanos, SampleStatus, ThreadId, ThreadState,
};

/// The buffer drops samples beyond this many, which a worker that is on time never leaves in it.
const CAPACITY: usize = 16 << 10;
/// A stall that has had no sample for this long is over.
const STALL_TIMEOUT: Nanos = 25 * MILLISECOND;
/// A stall that goes on is handed over in pieces of this length, so that a kill loses little of it.
const LONGEST_HELD: Nanos = 400 * MILLISECOND;

/// The samples of each thread, in order of time. None overlaps another of its thread.
#[derive(Default)]
pub struct SampleBuffer {
    threads: BTreeMap<ThreadId, Vec<HostSample>>,
    /// No sample may begin before this, where the latest piece that was cut from a stall ended.
    cut_at: BTreeMap<ThreadId, Nanos>,
    len: usize,
}

impl SampleBuffer {
    /// Adds `sample`, and returns whether there was room for it.
    pub fn push(&mut self, mut sample: HostSample) -> bool {
        let cut_at = self.cut_at.get(&sample.thread).copied().unwrap_or(0);
        let samples = self.threads.entry(sample.thread).or_default();
        sample.time.start =
            sample.time.start.max(samples.last().map_or(cut_at, |last| last.time.end));
        match samples.last_mut() {
            _ if sample.time.duration() == 0 => {}
            Some(last) if last.time.end == sample.time.start && shows_the_same(last, &sample) => {
                last.time.end = sample.time.end;
            }
            _ if self.len == CAPACITY => return false,
            _ => {
                samples.push(sample);
                self.len += 1;
            }
        }
        true
    }

    /// Notes that `thread` waited for a CPU during `time`, and returns whether there was room for
    /// that. The kernel tells of a wait only when it is over, so this replaces the samples that
    /// took the thread for running. It keeps their stack, which cannot have changed meanwhile.
    pub fn push_wait_for_cpu(
        &mut self,
        thread: ThreadId,
        time: Interval,
        is_throttled: bool,
    ) -> bool {
        let samples = self.threads.entry(thread).or_default();
        let mut stack = None;
        while let Some(last) = samples.last_mut().filter(|last| last.time.end > time.start) {
            stack = stack.or_else(|| last.stack.clone());
            last.time.end = time.start;
            if last.time.duration() == 0 {
                samples.pop();
                self.len -= 1;
            }
        }
        let state = Some(ThreadState::Runnable);
        let status = SampleStatus { state, is_throttled, ..SampleStatus::default() };
        self.push(HostSample { thread, time, stack, status })
    }

    /// See [`super::Sampler::take_stalls`].
    pub fn take_stalls(&mut self, now: Nanos) -> Vec<Vec<HostSample>> {
        let mut stalls = Vec::new();
        self.cut_at.retain(|_, &mut cut_at| now.saturating_sub(cut_at) < LONGEST_HELD);
        self.threads.retain(|&thread, samples| {
            let mut held = Vec::new();
            for stall in samples.chunk_by(|one, next| one.time.end == next.time.start) {
                let time = stall[0].time.union(stall[stall.len() - 1].time);
                let is_last = Some(time.end) == samples.last().map(|last| last.time.end);
                let goes_on = is_last && now.saturating_sub(time.end) < STALL_TIMEOUT;
                if goes_on && time.duration() < LONGEST_HELD {
                    held = stall.to_vec();
                } else {
                    self.cut_at.insert(thread, time.end);
                    self.len -= stall.len();
                    stalls.push(stall.to_vec());
                }
            }
            *samples = held;
            !samples.is_empty()
        });
        stalls
    }
}

fn shows_the_same(one: &HostSample, other: &HostSample) -> bool {
    let address = |sample: &HostSample| sample.stack.as_ref().map(Arc::as_ptr);
    address(one) == address(other) && one.status == other.status
}

#[cfg(test)]
mod tests {
    use super::*;

    const THREAD: ThreadId = ThreadId(1);

    fn millis(start: Nanos, end: Nanos) -> Interval {
        Interval::new(start * MILLISECOND, end * MILLISECOND)
    }

    fn sample(start: Nanos, end: Nanos, state: ThreadState) -> HostSample {
        let status = SampleStatus { state: Some(state), ..SampleStatus::default() };
        HostSample { thread: THREAD, time: millis(start, end), stack: None, status }
    }

    fn take(buffer: &mut SampleBuffer, now: Nanos) -> Vec<Vec<(Interval, ThreadState)>> {
        let describe = |sample: HostSample| (sample.time, sample.status.state.unwrap());
        let stalls = buffer.take_stalls(now * MILLISECOND).into_iter();
        stalls.map(|stall| stall.into_iter().map(describe).collect()).collect()
    }

    #[test]
    fn equal_samples_are_joined_and_a_stall_is_held_until_it_ends_or_grows_long() {
        use ThreadState::*;
        let mut buffer = SampleBuffer::default();
        for (start, end, state) in
            [(0, 1, Running), (1, 2, Running), (2, 3, InIo), (5, 9, Sleeping)]
        {
            assert!(buffer.push(sample(start, end, state)));
        }
        assert_eq!(take(&mut buffer, 10), [[(millis(0, 2), Running), (millis(2, 3), InIo)]]);
        buffer.push(sample(9, 500, Sleeping));
        assert_eq!(take(&mut buffer, 501), [[(millis(5, 500), Sleeping)]]);
        buffer.push_wait_for_cpu(THREAD, millis(490, 510), false);
        assert_eq!(take(&mut buffer, 600), [[(millis(500, 510), Runnable)]]);
        assert_eq!(buffer.len, 0);
    }

    #[test]
    fn a_wait_for_a_cpu_replaces_the_samples_that_it_overlaps() {
        use ThreadState::*;
        let mut buffer = SampleBuffer::default();
        buffer.push(sample(0, 4, Sleeping));
        buffer.push(sample(4, 8, Running));
        buffer.push_wait_for_cpu(THREAD, millis(3, 9), true);
        assert_eq!(take(&mut buffer, 99), [[(millis(0, 3), Sleeping), (millis(3, 9), Runnable)]]);
    }

    #[test]
    fn a_full_buffer_refuses_samples_until_it_is_emptied() {
        let mut buffer = SampleBuffer::default();
        let mut push = |at: Nanos| buffer.push(sample(2 * at, 2 * at + 1, ThreadState::Running));
        assert_eq!((0..CAPACITY as Nanos + 5).filter(|&at| !push(at)).count(), 5);
        assert_eq!(take(&mut buffer, 1 << 20).len(), CAPACITY);
        assert!(buffer.push(sample(1 << 21, 1 << 22, ThreadState::Running)));
    }
}
