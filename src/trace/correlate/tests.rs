//! Tests a live recording whose work is late or stuck, on a clock of the test's own.

use proptest::prelude::*;

use super::programs::{END, GPU, in_time, late_program, replay_live};
use super::*;
use crate::trace::activity::{Api, Args, Count, Interval, RangeId, StreamId, ThreadId, WorkKind};

const STREAM: StreamId = StreamId { api: Api::Cuda, scope: 0, number: 7 };
const TICK: Nanos = 100 * MILLISECOND;

/// What was emitted, in a form that does not depend on whether a call came before its work arrived.
#[derive(Debug, Default, PartialEq)]
struct Emitted {
    host: Vec<String>,
    gpu: Vec<String>,
    /// The thread of each call that blocked, and the time of the work that it waited for.
    blocked: Vec<(ThreadId, Interval)>,
    /// The start of each launch that has a stack, and the total time of its work.
    weights: Vec<(Nanos, Nanos)>,
    works: u64,
}

impl Timeline for Emitted {
    fn emit(&mut self, item: Item<'_>) -> Option<Anchor> {
        let time = item.time();
        match item {
            Item::Call(call, links) => {
                self.host.push(format!("{call:?} {:?}", links.waits_on));
                if let Some(source) = links.awaited {
                    self.blocked.push((call.thread, source.time));
                }
                if call.stack.is_some() && links.gpu_time > 0 {
                    self.weights.push((time.start, links.gpu_time));
                }
            }
            Item::LateWork { stack: Some(_), gpu_time, .. } => {
                self.weights.push((time.start, gpu_time));
            }
            Item::LateWork { stack: None, .. } => {}
            Item::Resumed { thread, awaited, .. } => self.blocked.push((thread, awaited.time)),
            Item::Work(work, WorkLinks { with_launch, awaited, range, .. }) => {
                self.works += 1;
                self.gpu.push(format!("{work:?} {with_launch} {awaited:?} {range:?}"));
            }
            Item::RangeBegin { track, name, .. } | Item::RangeEnd { track, name, .. } => {
                let side = if track.over.is_some() { &mut self.gpu } else { &mut self.host };
                side.push(format!("{time:?} {track:?} {name}"));
            }
            _ => self.host.push(format!("{time:?}")),
        }
        Some(Anchor { id: 0, track: 0, time })
    }
}

proptest! {
    #![proptest_config(crate::seeded_cases(300))]

    #[test]
    fn late_work_keeps_all_that_it_has_in_time(ticks in late_program()) {
        let (mut late, mut timely) = (Emitted::default(), Emitted::default());
        replay_live(&ticks, &mut late);
        replay_live(&in_time(&ticks), &mut timely);
        prop_assert_eq!(late, timely);
    }

    #[test]
    fn no_call_waits_for_longer_than_the_hosts_hold(ticks in late_program()) {
        let (mut correlator, mut emitted) = (Correlator::live(), Emitted::default());
        let starts = Vec::from_iter(ticks[0].0.iter().filter_map(|record| match record {
            Activity::Host(HostEvent::Call(call)) => Some(call.time.start),
            _ => None,
        }));
        for (records, horizon) in ticks {
            records.into_iter().for_each(|record| _ = correlator.push(record));
            correlator.advance(horizon, &mut emitted);
            let due = starts.iter().filter(|&&start| start + MAX_HOST_HOLD < horizon.now).count();
            let calls = emitted.host.iter().filter(|line| line.starts_with("Call")).count();
            prop_assert!(calls >= due);
        }
    }
}

/// A recording that begins at one second, and whose worker ticks as a real one does.
struct LiveRecording {
    correlator: Correlator,
    emitted: Emitted,
    now: Nanos,
    delivered: Nanos,
}

impl LiveRecording {
    fn new(correlator: Correlator) -> Self {
        Self { correlator, emitted: Emitted::default(), now: SECOND, delivered: 0 }
    }

    fn call(&mut self, name: &str, number: u64) {
        let time = Interval::new(self.now, self.now + 5);
        let call = Call::new(name.into(), Role::of(name), ThreadId(1), time);
        let correlation = Some(CorrelationId::new(Api::Cuda, number));
        self.correlator.push(Activity::Host(HostEvent::Call(Call { correlation, ..call })));
        self.now += 10;
    }

    /// Delivers a kernel that has just ended, and returns its time.
    fn kernel(&mut self, number: u64) -> Interval {
        let time = Interval::new(self.now - 2, self.now - 1);
        let work = Work::new(WorkKind::Kernel, "kernel".into(), time, GPU, STREAM);
        let correlation = Some(CorrelationId::new(Api::Cuda, number));
        self.correlator.push(Activity::Work(Work { correlation, ..work }));
        self.now += 10;
        time
    }

    fn wait(&mut self, duration: Nanos) {
        for _ in 0..duration / TICK {
            self.now += TICK;
            let horizon = Horizon::new(self.now, Some(self.delivered));
            self.correlator.advance(horizon, &mut self.emitted);
        }
    }

    fn launches_without_work(&self) -> u64 {
        self.correlator.counts()[Count::LaunchesWithoutWork] + self.correlator.launches_in_flight()
    }
}

#[test]
fn a_launch_is_counted_until_its_work_comes_however_late() {
    for delay in [SECOND, 2 * MAX_HOLD] {
        let mut recording = LiveRecording::new(Correlator::live());
        recording.call("cudaLaunchKernel", 1);
        recording.call("cudaGraphLaunch", 2);
        recording.call("cudaMemcpyAsync", 3);
        recording.wait(delay);
        assert_eq!((recording.emitted.host.len(), recording.launches_without_work()), (3, 2));

        // Kernel 99 has no launch in the recording, and must not be taken for the stuck launch's
        // work.
        for number in [99, 2, 2] {
            recording.kernel(number);
        }
        recording.wait(2 * MAX_HOLD);
        assert_eq!((recording.emitted.works, recording.launches_without_work()), (3, 1));

        recording.kernel(1);
        recording.wait(SECOND);
        assert_eq!((recording.emitted.works, recording.launches_without_work()), (4, 0));
    }
}

#[test]
fn a_launch_that_returns_long_after_its_kernel_is_not_counted_but_the_next_one_is() {
    let mut recording = LiveRecording::new(Correlator::live());
    recording.wait(TICK);
    for number in [1, 99] {
        recording.kernel(number);
    }
    recording.wait(SECOND);
    for (number, missing) in [(1, 0), (2, 1)] {
        recording.call("cudaLaunchKernel", number);
        recording.delivered = recording.now;
        recording.wait(TICK);
        assert_eq!((recording.emitted.works, recording.launches_without_work()), (2, missing));
    }
}

#[test]
fn once_all_is_delivered_a_kernel_is_missing_but_a_graph_was_empty() {
    for delay in [SECOND, 2 * MAX_HOLD] {
        let mut recording = LiveRecording::new(Correlator::live());
        recording.call("cudaLaunchKernel", 1);
        recording.call("cudaGraphLaunch", 2);
        recording.wait(delay);
        recording.delivered = recording.now;
        recording.wait(TICK);
        assert_eq!(recording.launches_without_work(), 1);
        assert_eq!(recording.correlator.launches_in_flight(), 0);
    }
}

#[test]
fn a_long_wait_is_for_the_work_before_it_although_later_launches_are_emitted_first() {
    let mut recording = LiveRecording::new(Correlator::live());
    recording.call("cudaLaunchKernel", 1);
    let start = recording.now;
    recording.wait(TICK);
    recording.call("cudaLaunchKernel", 2);
    recording.wait(2 * SECOND);

    let first = recording.kernel(1);
    let (thread, time) = (ThreadId(2), Interval::new(start, recording.now));
    let call = Call::new("cudaStreamSynchronize".into(), Role::SynchronizeStream, thread, time);
    let dependency = Some(Dependency::SynchronizeStream(STREAM));
    recording.correlator.push(Activity::Host(HostEvent::Call(Call { dependency, ..call })));
    recording.kernel(2);
    recording.wait(TICK);
    assert_eq!(recording.emitted.blocked, [(thread, first)]);
}

#[test]
fn a_range_that_began_while_work_was_late_gets_its_end_afterwards() {
    let mut recording = LiveRecording::new(Correlator::live());
    let (thread, id) = (ThreadId(1), RangeId::Nested { domain: None });
    recording.call("cudaLaunchKernel", 1);
    let (time, name, args) = (recording.now, "step".into(), Args::default());
    let begin = HostEvent::RangeBegin { thread, time, id: id.clone(), name, args };
    recording.correlator.push(Activity::Host(begin));
    recording.wait(SECOND);
    recording.kernel(1);
    recording.wait(TICK);
    assert!(recording.correlator.preview.is_none());

    let end = HostEvent::RangeEnd { thread, time: recording.now, id, args: Args::default() };
    recording.correlator.push(Activity::Host(end));
    recording.wait(TICK);
    assert_eq!(recording.emitted.host.iter().filter(|line| line.ends_with("step")).count(), 2);
}

#[test]
fn a_flood_behind_a_stuck_kernel_is_not_kept() {
    let mut recording = LiveRecording::new(Correlator::live());
    let (per_tick, ticks) = (MAX_HELD as u64 / 10, 30);
    for tick in 0..ticks {
        (0..per_tick).for_each(|index| recording.call("cudaLaunchKernel", tick * per_tick + index));
        recording.wait(TICK);
        let previewed = recording.correlator.preview.as_ref().map_or(0, |preview| preview.len());
        assert!(previewed + recording.correlator.events.len() <= MAX_HELD);
    }
    recording.correlator.finish(END, &mut recording.emitted);
    assert_eq!(recording.emitted.host.len() as u64, per_tick * ticks);
    assert_eq!(recording.launches_without_work(), per_tick * ticks);
}

#[test]
fn a_files_launches_wait_for_their_work() {
    let mut recording = LiveRecording::new(Correlator::default());
    recording.call("cudaLaunchKernel", 1);
    recording.wait(2 * SECOND);
    assert_eq!((recording.emitted.host.len(), recording.launches_without_work()), (0, 0));
}
