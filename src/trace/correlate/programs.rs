//! Random programs for property tests, and the order in which a live recording gets their records.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::{Correlator, Horizon, MAX_HOST_HOLD, Timeline};
use crate::trace::activity::{
    Activity, Api, Arg, Args, Call, Callsite, CorrelationId, Dependency, DeviceId, Direction,
    EventId, Frame, HostEvent, Interval, Nanos, Place, RangeId, Role, StreamId, ThreadId, Value,
    Work, WorkKind,
};

pub const GPU: DeviceId = DeviceId { api: Api::Cuda, ordinal: 0 };
/// Every program is over by then.
pub const END: Nanos = 1 << 50;

/// One thing that a program does.
#[derive(Clone, Debug)]
enum Action {
    /// A launch with several durations is that of a graph.
    Launch {
        name: String,
        kind: WorkKind,
        durations: Vec<Nanos>,
    },
    Record,
    Wait,
    Synchronize,
    Push(String),
    Pop,
    Mark(String, Value),
    Count(i32),
}

fn action() -> impl Strategy<Value = Action> {
    let name = || prop_oneof![Just("again".to_owned()), "[a-c<\n é]{1,12}"];
    let kind =
        select(vec![WorkKind::Kernel, WorkKind::Copy(Direction::HostToDevice), WorkKind::Fill]);
    let value = prop_oneof![
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        any::<u64>().prop_map(Value::from),
        any::<f64>().prop_map(Value::from),
        name().prop_map(Value::from),
    ];
    prop_oneof![
        6 => (name(), kind, vec(1..5_000_000u64, 1..3))
            .prop_map(|(name, kind, durations)| Action::Launch { name, kind, durations }),
        6 => select(vec![Action::Record, Action::Wait, Action::Synchronize, Action::Pop]),
        2 => name().prop_map(Action::Push),
        1 => (name(), value).prop_map(|(name, value)| Action::Mark(name, value)),
        1 => any::<i32>().prop_map(Action::Count),
    ]
}

/// Generates the records of two threads that use three streams.
pub fn program() -> impl Strategy<Value = Vec<Activity>> {
    vec((action(), 1..3u32, 0..3usize, 10..1_000_000u64), 1..60).prop_map(|actions| {
        let (mut records, mut now, mut free_at) = (Vec::new(), 1_000_000, [0; 3]);
        let mut event_done_at = 0;
        for (number, (action, thread, queue, pause)) in (1..).zip(actions) {
            now += pause;
            let (thread, time) = (ThreadId(thread), now);
            let correlation = Some(CorrelationId::new(Api::Cuda, number));
            let (stream, event) = (StreamId::new(Api::Cuda, queue as u64), EventId(1));
            let call = |name: &str, end, dependency| {
                let call = Call::new(name.into(), Role::of(name), thread, Interval::new(time, end));
                let frame = |line| Frame { file: "a.py".into(), function: name.into(), line };
                let stack = (0..queue as u32)
                    .fold(None, |outer, line| Some(Callsite::new(outer, frame(line))));
                HostEvent::Call(Call { correlation, dependency, stack, ..call })
            };
            let id = RangeId::Nested { domain: None };
            let host_event = match action {
                Action::Launch { name, kind, durations } => {
                    for &duration in &durations {
                        let start = free_at[queue].max(time + 9);
                        free_at[queue] = start + duration;
                        let time = Interval::new(start, free_at[queue]);
                        let work = Work::new(kind, name.as_str().into(), time, GPU, stream);
                        let bytes = if kind == WorkKind::Kernel { None } else { Some(duration) };
                        records.push(Activity::Work(Work { correlation, bytes, ..work }));
                    }
                    call(
                        if durations.len() > 1 { "cudaGraphLaunch" } else { "cudaLaunchKernel" },
                        time + 5,
                        None,
                    )
                }
                Action::Record => {
                    event_done_at = free_at[queue];
                    call(
                        "cudaEventRecord",
                        time + 5,
                        Some(Dependency::RecordEvent { event, stream }),
                    )
                }
                Action::Wait => {
                    free_at[queue] = free_at[queue].max(event_done_at);
                    call(
                        "cudaStreamWaitEvent",
                        time + 5,
                        Some(Dependency::StreamWaitEvent { stream, event }),
                    )
                }
                Action::Synchronize => {
                    now = now.max(free_at[queue]) + 5;
                    call("cudaStreamSynchronize", now, Some(Dependency::SynchronizeStream(stream)))
                }
                Action::Push(name) => HostEvent::RangeBegin {
                    thread,
                    time,
                    id,
                    name: name.into(),
                    args: Args::default(),
                },
                Action::Pop => HostEvent::RangeEnd { thread, time, id, args: Args::default() },
                Action::Mark(name, value) => {
                    let (place, args) =
                        (Place::Thread(thread), vec![Arg::new("payload", value)].into());
                    HostEvent::Mark { place, time, name: name.into(), category: None, args }
                }
                Action::Count(value) => {
                    HostEvent::Counter { time, name: "loss".into(), value: value.into() }
                }
            };
            records.push(Activity::Host(host_event));
        }
        records
    })
}

/// What arrives before one tick of the worker, and what is known then.
pub type Tick = (Vec<Activity>, Horizon);

/// Generates a program whose work arrives late for some of its launches, but before the correlator
/// gives up waiting for it.
pub fn late_program() -> impl Strategy<Value = Vec<Tick>> {
    let step = || prop_oneof![Just(0), 0..8_000_000u64];
    (program(), vec((step(), step()), 1..12)).prop_map(|(mut records, steps)| {
        let launches = Vec::from_iter(records.iter().filter_map(|record| match record {
            Activity::Host(HostEvent::Call(call)) => Some((call.correlation, call.time.end)),
            _ => None,
        }));
        let (mut now, mut delivered, mut ticks) = (MAX_HOST_HOLD, 0, Vec::new());
        for (host_step, work_step) in steps {
            now += host_step;
            delivered += work_step;
            let arrived = records.extract_if(.., |record| match record {
                Activity::Work(work) => {
                    launches.iter().any(|&(id, end)| id == work.correlation && end < delivered)
                }
                _ => true,
            });
            ticks.push((arrived.collect(), Horizon::new(now, Some(delivered))));
        }
        ticks.push((records, Horizon::new(now, Some(Nanos::MAX))));
        ticks
    })
}

pub fn replay_live(ticks: &[Tick], out: &mut impl Timeline) {
    let mut correlator = Correlator::live();
    for (records, horizon) in ticks {
        records.iter().for_each(|record| _ = correlator.push(record.clone()));
        correlator.advance(*horizon, out);
    }
    correlator.finish(END, out);
}

/// Returns the same records in a single tick.
pub fn in_time(ticks: &[Tick]) -> Vec<Tick> {
    let records = ticks.iter().flat_map(|(records, _)| records.clone()).collect();
    vec![(records, Horizon::new(END, Some(END)))]
}
