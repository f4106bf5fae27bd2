//! What a recording costs the program's threads and the worker.

use std::cell::RefCell;
use std::hint::black_box;
use std::sync::LazyLock;

use divan::Bencher;
use gpufetto::command_line::model::{Activity, Interval, Nanos};
use gpufetto::command_line::os;
use gpufetto::command_line::settings::Settings;
use gpufetto::test_support::records::{Api, CorrelationId, GraphNode, Role, Work};
use gpufetto::test_support::sessions::{
    Backends, CalledFunction, Intake, JournalEntry, Payload, SessionOwner, SessionRequest,
    Sessions, install_intake, pop_range, push_range,
};

use crate::Memory;
use crate::stages::kernel;

/// As many as wake the worker.
const BURST: u64 = 8192;
const NODES_IN_A_GRAPH: u64 = 128;

static LAUNCH: LazyLock<CalledFunction> =
    LazyLock::new(|| CalledFunction { name: "cudaLaunchKernel".into(), role: Role::LaunchKernel });
static REPLAY: LazyLock<CalledFunction> =
    LazyLock::new(|| CalledFunction { name: "cudaGraphLaunch".into(), role: Role::LaunchGraph });

thread_local! {
    static SESSIONS: RefCell<Sessions> = RefCell::new(recording());
}

fn intake() -> &'static Intake {
    install_intake(|| {})
}

fn recording() -> Sessions {
    let outlet = intake().outlet().unwrap();
    let mut sessions = Sessions::new(intake(), outlet, Backends::new(intake(), || {}));
    sessions.start(SessionRequest {
        direct_connection: None,
        owner: SessionOwner::Collector,
        trace: 0,
        sink: Box::new(Memory::default()),
        settings: Settings { counters: Some(false), ..Settings::default() },
        notices: Vec::new(),
        shares_pid_namespace: true,
    });
    sessions
}

fn tick() -> Nanos {
    SESSIONS.with_borrow_mut(Sessions::tick)
}

/// Does what the callbacks on a call's entry and exit do. Returns when the call ended.
fn store_call(function: &'static CalledFunction, correlation: CorrelationId) -> Nanos {
    let time = Interval::new(os::now(), os::now());
    let (status, is_captured, dependency, stack) = (0, Some(false), None, None);
    let call =
        JournalEntry::Call { function, time, correlation, status, is_captured, dependency, stack };
    intake().write(&[], call);
    time.end
}

#[divan::bench(args = ["idle", "recording"], sample_size = 1)]
fn range(bencher: Bencher, state: &str) {
    tick();
    intake().set_recording(state == "recording");
    bencher.counter(BURST).with_inputs(tick).bench_local_values(|_| {
        for _ in 0..BURST {
            push_range(black_box(b"forward"), None, Payload::None);
            pop_range(None, Payload::None);
        }
    });
    intake().set_recording(true);
}

#[divan::bench(sample_size = 1)]
fn host_call(bencher: Bencher) {
    bencher.counter(BURST).with_inputs(tick).bench_local_values(|_| {
        (0..BURST)
            .for_each(|number| _ = store_call(&LAUNCH, CorrelationId::new(Api::Cuda, number)));
    });
}

/// All that the worker does for a kernel and its share of the launch.
#[divan::bench(args = ["launches", "graph nodes"], sample_size = 1, sample_count = 500)]
fn worker(bencher: Bencher, storm: &str) {
    let (function, kernels) =
        if storm == "launches" { (&*LAUNCH, 1) } else { (&*REPLAY, NODES_IN_A_GRAPH) };
    let (kernel, mut launches, mut free_at) = (kernel(), 0, 0);
    let mut records = Vec::new();
    let launch_burst = || {
        for _ in 0..BURST / kernels {
            launches += 1;
            let correlation = CorrelationId::new(Api::Cuda, launches);
            free_at = store_call(function, correlation).max(free_at);
            records.extend((1..=kernels).map(|node| {
                free_at += 20;
                let time = Interval::new(free_at - 10, free_at);
                let graph = (kernels > 1).then_some(GraphNode { graph: 1, node });
                Activity::Work(Work {
                    time,
                    correlation: Some(correlation),
                    graph,
                    ..kernel.clone()
                })
            }));
        }
        intake().submit_all(&mut records);
    };
    tick();
    bencher.counter(BURST).with_inputs(launch_burst).bench_local_values(|()| tick());
}
