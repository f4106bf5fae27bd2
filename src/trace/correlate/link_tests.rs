//! The arrows and ranges that the correlator gives to small programs whose answers are known.

use super::programs::{END, GPU};
use super::*;
use crate::trace::activity::{
    Api, Args, CollectiveBatch, CollectiveRequest, Count, Dependency::*, EventId, Interval,
    Operation, Place, RangeId, Slice, StreamId, ThreadId, WorkKind,
};

const THREAD: ThreadId = ThreadId(1);
const EVENT: EventId = EventId(5);

fn stream(number: u64) -> StreamId {
    StreamId { api: Api::Cuda, scope: 0, number }
}

/// The records of one thread, each of whose calls takes a millisecond.
#[derive(Default)]
struct Program {
    records: Vec<Activity>,
    now: Nanos,
}

impl Program {
    fn call(&mut self, name: &str, dependency: Option<Dependency>) -> Option<CorrelationId> {
        let correlation = Some(CorrelationId::new(Api::Cuda, self.records.len() as u64 + 1));
        let time = Interval::new(self.now + 1, self.now + MILLISECOND);
        let call = Call::new(name.into(), Role::of(name), THREAD, time);
        self.records.push(Activity::Host(HostEvent::Call(Call {
            correlation,
            dependency,
            ..call
        })));
        self.now += MILLISECOND + 1;
        correlation
    }

    /// The kernel starts when the call returns, and runs for `milliseconds`.
    fn launch(&mut self, name: &str, on: u64, milliseconds: u64) {
        let correlation = self.call("cudaLaunchKernel", None);
        let time = Interval::new(self.now, self.now + milliseconds * MILLISECOND);
        let work = Work::new(WorkKind::Kernel, name.into(), time, GPU, stream(on));
        self.records.push(Activity::Work(Work { correlation, context: 1, ..work }));
    }

    fn record_event(&mut self, on: u64) {
        self.call("cudaEventRecord", Some(RecordEvent { event: EVENT, stream: stream(on) }));
    }

    fn wait_for_event(&mut self, on: u64) {
        self.call(
            "cudaStreamWaitEvent",
            Some(StreamWaitEvent { stream: stream(on), event: EVENT }),
        );
    }

    fn range(&mut self, name: &str, body: impl FnOnce(&mut Self)) {
        let (thread, id, name) = (THREAD, RangeId::Nested { domain: None }, name.into());
        let (time, args) = (self.now, Args::default());
        let begin = HostEvent::RangeBegin { thread, time, id: id.clone(), name, args };
        self.records.push(Activity::Host(begin));
        self.now += 1;
        body(self);
        let end = HostEvent::RangeEnd { thread, time: self.now, id, args: Args::default() };
        self.records.push(Activity::Host(end));
        self.now += 1;
    }

    /// Announces an all-reduce of this size. With no size, it leaves the library.
    fn batch(&mut self, time: Nanos, bytes: Option<u64>, is_correction: bool) {
        let operation = Operation::AllReduce;
        let requests = bytes.map(|bytes| CollectiveRequest { operation, bytes, ..<_>::default() });
        let requests = requests.into_iter().collect();
        let batch = CollectiveBatch { requests, is_in_launch_order: true, is_correction };
        self.records.push(Activity::Host(HostEvent::Collectives { thread: THREAD, time, batch }));
        self.now += 1;
    }

    /// Correlates the records as they are and in reverse, which must make no difference.
    fn links(&self) -> Links {
        let forward = Links::of(self.records.iter());
        assert_eq!(Links::of(self.records.iter().rev()), forward);
        forward
    }
}

#[derive(Debug, Default, PartialEq)]
struct Links {
    /// Each work is listed with its range, as in `gemm in step`.
    work: Vec<String>,
    /// Each arrow from work to what waited for it is listed as in `gemm -> add`.
    waits: Vec<String>,
    unresolved_waits: u64,
    /// The size of each work that has one.
    bytes: Vec<u64>,
}

impl Links {
    fn of<'a>(records: impl Iterator<Item = &'a Activity>) -> Self {
        let (mut correlator, mut links) = (Correlator::default(), Self::default());
        records.for_each(|record| _ = correlator.push(record.clone()));
        correlator.finish(END, &mut links);
        Self { unresolved_waits: correlator.counts()[Count::UnresolvedWaits], ..links }
    }

    fn add_waits(&mut self, awaited: &[Anchor], waiter: &str) {
        for source in awaited {
            self.waits.push(format!("{} -> {waiter}", self.work[source.id as usize]));
        }
    }
}

impl Timeline for Links {
    fn emit(&mut self, item: Item<'_>) -> Option<Anchor> {
        let anchor = Anchor { id: self.work.len() as u64, track: 0, time: item.time() };
        match item {
            Item::Call(call, links) => self.add_waits(links.awaited.as_slice(), &call.name),
            Item::Work(work, links) => {
                assert!(links.with_launch);
                self.add_waits(links.awaited, &work.name);
                let range = links.range.map(|range| format!(" in {range}")).unwrap_or_default();
                self.bytes.extend(work.bytes);
                self.work.push(format!("{}{range}", work.name));
            }
            _ => {}
        }
        Some(anchor)
    }
}

#[test]
fn a_wait_refers_to_the_latest_record_of_a_reused_event() {
    let mut program = Program::default();
    program.launch("a", 1, 1);
    program.record_event(1);
    program.launch("after the record", 1, 1);
    program.wait_for_event(2);
    program.launch("b", 2, 1);
    program.launch("after b", 2, 1);
    program.record_event(2);
    program.wait_for_event(1);
    program.launch("c", 1, 1);
    program.call("cudaEventSynchronize", Some(SynchronizeEvent(EVENT)));
    assert_eq!(
        program.links().waits,
        ["a -> b", "after b -> c", "after b -> cudaEventSynchronize"]
    );
}

#[test]
fn a_stream_that_waits_for_its_own_event_gets_no_arrow() {
    let mut program = Program::default();
    program.launch("a", 1, 1);
    program.record_event(1);
    program.wait_for_event(1);
    program.launch("b", 1, 1);
    let links = program.links();
    assert_eq!((links.waits.len(), links.unresolved_waits), (0, 0));
}

#[test]
fn a_wait_for_an_event_that_is_recorded_only_later_is_counted_and_has_no_arrow() {
    let mut program = Program::default();
    program.launch("a", 1, 1);
    program.wait_for_event(2);
    program.record_event(1);
    program.launch("b", 2, 1);
    let links = program.links();
    assert_eq!((links.waits.len(), links.unresolved_waits), (0, 1));
}

#[test]
fn a_device_waits_for_the_work_that_ends_last_and_a_stream_for_its_own() {
    let mut program = Program::default();
    program.launch("long", 1, 50);
    program.launch("short", 2, 1);
    program.call("cudaStreamSynchronize", Some(SynchronizeStream(stream(2))));
    program.call("cudaDeviceSynchronize", Some(SynchronizeContext { api: Api::Cuda, context: 1 }));
    let waits = ["short -> cudaStreamSynchronize", "long -> cudaDeviceSynchronize"];
    assert_eq!(program.links().waits, waits);
}

#[test]
fn work_that_ended_long_ago_held_nobody_up() {
    let mut program = Program::default();
    program.launch("a", 1, 1);
    program.record_event(1);
    program.now += LONG_FINISHED + SECOND;
    program.wait_for_event(2);
    program.launch("b", 2, 1);
    program.call("cudaStreamSynchronize", Some(SynchronizeStream(stream(1))));
    assert_eq!(program.links().waits.len(), 0);
}

#[test]
fn work_belongs_to_the_innermost_range_of_its_launch_whenever_it_runs() {
    let mut program = Program::default();
    program.range("step", |program| {
        program.range("forward", |program| program.launch("a", 1, 100));
        program.launch("b", 2, 100);
    });
    program.launch("c", 3, 1);
    assert_eq!(program.links().work, ["a in forward", "b in step", "c"]);
}

#[test]
fn work_belongs_to_the_innermost_annotation_that_has_not_ended() {
    let mut program = Program::default();
    for (start, (name, milliseconds)) in (0..).zip([("a", 2), ("b", 5), ("c", 3), ("d", 1)]) {
        let time = Interval::new(start, milliseconds * MILLISECOND);
        let slice = Slice::new(Place::Thread(THREAD), time, name.into(), Args::default());
        let slice = Slice { category: Some("user_annotation".into()), ..slice };
        program.records.push(Activity::Host(HostEvent::Slice(slice)));
    }
    program.now = 10;
    for _ in 0..6 {
        program.launch("k", 1, 1);
    }
    assert_eq!(program.links().work, ["k in d", "k in c", "k in c", "k in b", "k in b", "k"]);
}

#[test]
fn each_collective_gets_its_corrected_batch_and_no_other_kernel_does() {
    let mut program = Program::default();
    for bytes in [10, 20, 30] {
        let start = program.now;
        program.batch(start, Some(1), false);
        program.launch("ncclDevKernel", 1, 1);
        program.batch(start, Some(bytes), true);
        program.batch(program.now, None, false);
        program.launch("gemm", 1, 1);
    }
    assert_eq!(program.links().bytes, [10, 20, 30]);
}

#[test]
fn a_collective_whose_end_was_lost_takes_no_later_kernel() {
    let (mut program, mut correlator) = (Program::default(), Correlator::default());
    let mut links = Links::default();
    program.batch(0, Some(10), false);
    program.launch("ncclDevKernel", 1, 1);
    correlator.note_lost_events(1);
    for _ in 0..2 {
        program.records.drain(..).for_each(|record| _ = correlator.push(record));
        let now = program.now;
        correlator.advance(Horizon::new(now, Some(now)), &mut links);
        program.launch("gemm", 1, 1);
    }
    correlator.finish(END, &mut links);
    assert_eq!((links.work.len(), links.bytes), (2, vec![10]));
}
