//! How a run's time divides among its phases, and that each phase is judged by itself.

use std::ops::Range;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use crate::support::*;

fn step(job: &mut Job) {
    compute(job);
    job.synchronize();
}

fn counts(report: &Value) -> Value {
    let is_edge = |row: &&Value| ["before_steps", "after_steps"].contains(&row["phase"].text());
    let rows = report["phases"].rows().iter().filter(|row| !is_edge(row));
    rows.map(|row| fields(row, "phase count")).collect()
}

/// Trains for 20 steps after a start-up, and is interrupted twice by each of two things.
fn training(evaluate: impl Fn(&mut Job), save: impl Fn(&mut Job)) -> Job {
    let mut job = Job::new(0);
    job.call("cudaMalloc", 50_000);
    job.launch("initialize", 7000);
    job.synchronize();
    job.steps(20, |job, number| {
        step(job);
        match number {
            4 | 12 => evaluate(job),
            8 | 16 => save(job),
            _ => {}
        }
    })
}

#[test]
fn evaluations_and_checkpoints_are_known_by_ranges_or_by_functions() {
    let evaluate = |job: &mut Job| (0..3).for_each(|_| step(job));
    let by_ranges = training(
        |job| job.range("validation", evaluate),
        |job| job.range("checkpoint", |job| job.host(40_000)),
    );
    let by_functions = training(
        |job| job.python("train.py(3): evaluate", evaluate),
        |job| job.python("torch/serialization.py(9): save", |job| job.host(40_000)),
    );
    for job in [by_ranges, by_functions] {
        let report = job.report("");
        let expected =
            json!([["start_up", 0], ["steps", 20], ["evaluation", 2], ["checkpoints", 2]]);
        assert_eq!(counts(&report), expected);
        assert_near(&report["phases"].row("phase", "evaluation")["total_ns"], 60 * MS, 1.0);
        assert_near(&json!(report["phases"].sum("total_ns")), 397 * MS, 0.2);
        assert_eq!(report["steps"][0]["outliers"], json!([]));
        assert_finding(report["findings"].only(), "checkpoint", 80 * MS, "to save them");
    }
}

#[test]
fn diff_says_that_it_leaves_slower_checkpoints_out() {
    let lab = Lab::new();
    for (name, length) in [("before.json", 40_000), ("after.json", 90_000)] {
        lab.write(
            name,
            training(|_| {}, |job| job.range("save", |job| job.host(length))).to_json(),
        );
    }
    let diff = lab.succeed("diff --json before.json after.json").json();
    assert_eq!(diff["step"]["status"], "same");
    assert_has(
        diff["warnings"].only()["message"].text(),
        "checkpoints went from 40.0 ms to 90.0 ms",
    );
}

#[test]
fn a_fault_in_evaluation_is_told_for_evaluation() {
    let evaluate = |job: &mut Job| {
        job.range("enumerate(DataLoader)", |job| job.host(50_000));
        step(job);
    };
    let report = training(|job| job.range("eval", evaluate), |_| {}).report("");
    let finding = report["findings"].only();
    assert_eq!(fields(finding, "kind phase"), json!(["input_stall", "evaluation"]));
    assert_has(finding["summary"].text(), "100.0 ms of the 120.0 ms of evaluation");
}

#[test]
fn a_program_that_only_evaluates_has_steps() {
    let mut job = Job::new(0);
    job.python("run.py(1): evaluate", |job| (0..8).for_each(|_| job.range("batch", step)));
    assert_eq!(counts(&job.report("")), json!([["steps", 8]]));
}

#[test]
fn start_up_is_in_the_whole_totals_and_not_in_the_printed_ones() {
    let job = training(|_| {}, |_| {});
    let (report, lab) = (job.report(""), Lab::new());
    assert!(report["kernels"].column("name").contains(&json!("initialize")));
    assert_eq!(report["steady"]["kernels"].column("name"), ["gemm", "embed", "update"]);
    lab.write("job.json", job.to_json());
    assert_lacks(&lab.succeed("report --all job.json").stdout, "initialize");
}

#[test]
fn a_periodic_step_is_a_kind_and_not_a_slow_step() {
    let job = Job::with_steps(40, |job, number| {
        if number % 10 == 5 {
            job.range("log", |job| job.host(30_000));
        }
        step(job);
    });
    let report = job.report("");
    assert_eq!(counts(&report), json!([["steps", 36], ["periodic_steps", 4]]));
    assert_eq!(report["steps"][0]["outliers"], json!([]));
    let finding = report["findings"].only();
    assert_finding(finding, "host_stall", 30 * MS, "log");
    assert_has(finding["summary"].text(), "of each 40.0 ms long step (one in every 10)");
}

#[test]
fn longer_steps_with_other_kernels_are_a_kind_too() {
    let job = Job::with_steps(30, |job, number| {
        if [4, 9, 23].contains(&number) {
            job.launch("refresh_index", 25_000);
        }
        step(job);
    });
    let report = job.report("");
    assert_eq!(counts(&report), json!([["steps", 27], ["steps_with_other_work", 3]]));
    assert_eq!(report["findings"], json!([]));
}

/// Serves three requests, with `wait` before the last two.
fn server(wait: impl Fn(&mut Job)) -> Job {
    let mut job = Job::new(0);
    for request in 0..3 {
        if request > 0 {
            wait(&mut job);
        }
        for name in ["step[EXTEND bs=1]"].into_iter().chain(["step[DECODE bs=1]"; 9]) {
            job.range(name, |job| job.launch("model", 3000));
            job.synchronize();
        }
    }
    job
}

#[test]
fn waiting_for_requests_is_a_fact_only_where_a_range_says_so() {
    let marked = server(|job| job.range("scheduler.idle", |job| job.host(200_000)));
    let unmarked = server(|job| job.host(200_000));
    for (job, phase) in [(marked, "waiting_for_requests"), (unmarked, "between_requests")] {
        let report = job.report("");
        assert_eq!(counts(&report), json!([["prefill", 3], ["decode", 27], [phase, 2]]));
        assert_near(&report["phases"].row("phase", phase)["total_ns"], 400 * MS, 0.1);
        assert_eq!(report["findings"], json!([]));
    }
}

#[test]
fn a_ranges_latency_lasts_until_its_own_work_has_ended() {
    let job = Job::with_steps(100, |job, step| {
        job.on_stream(9, |job| job.launch("background", 500_000));
        job.range("request", |job| job.launch("model", i64::from(step + 1) * 1000));
        job.range("nothing", |job| job.host(500));
        job.synchronize();
    });
    let report = job.report("");
    assert_eq!(report["latencies"].column("name"), ["ProfilerStep", "request"]);
    let latency = &report["latencies"][1];
    assert_eq!(fields(latency, "name calls"), json!(["request", 100]));
    assert_near(&latency["median_ns"], 50 * MS, 0.1);
    assert_near(&latency["p99_ns"], 99 * MS, 0.1);
}

/// Does one thing that `choice` picks, which may be a range around the next few of `rest`.
fn act(
    job: &mut Job,
    (choice, length): (usize, i64),
    rest: &mut dyn Iterator<Item = (usize, i64)>,
) {
    const RANGES: [&str; 10] = [
        "step",
        "step",
        "ProfilerStep#1",
        "Optimizer.step#SGD.step",
        "step[DECODE bs=1]",
        "step[EXTEND bs=1]",
        "eval",
        "save",
        "scheduler.idle",
        "data",
    ];
    match choice {
        0..=3 => job.launch(["a", "b", "c", "ncclKernel"][choice], length),
        4 => job.on_stream(9, |job| job.launch("a", length)),
        5 => job.copy(PAGEABLE_UPLOAD, length, 1 << 20),
        6 => job.synchronize(),
        7 => job.host(length),
        8 => job.call("cuModuleLoad", length),
        _ => job.range(RANGES[choice - 9], |job| {
            for _ in 0..length % 4 {
                if let Some(action) = rest.next() {
                    act(job, action, rest);
                }
            }
        }),
    }
}

/// The number of a kind of action, and its length in microseconds.
fn actions(count: Range<usize>, longest: i64) -> impl Strategy<Value = Vec<(usize, i64)>> {
    vec((0..19_usize, 1..longest), count)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 200,
        failure_persistence: None,
        rng_seed: RngSeed::Fixed(0),
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_phases_of_any_program_fill_its_time(
        mut program in actions(0..10, 9000),
        body in actions(1..12, 9000),
        interruption in actions(0..6, 90_000),
        rounds in 1..14,
        flags in select(&["", "--from 2ms", "--step eval"][..]),
    ) {
        for round in 0..rounds {
            program.extend(&body);
            if round % 4 == 2 {
                program.extend(&interruption);
            }
        }
        let (mut job, mut rest) = (Job::new(0), program.into_iter());
        job.range("eval", |job| job.launch("first", 3000));
        while let Some(action) = rest.next() {
            act(&mut job, action, &mut rest);
        }
        job.synchronize();

        let report = job.report(flags);
        let skipped = if flags.contains("--from") { 2 * MS } else { 0 };
        prop_assert_eq!(report["phases"].sum("total_ns") + skipped, job.elapsed() * US);
        for phase in report["phases"].rows() {
            prop_assert!(phase["idle_ns"].int() <= phase["total_ns"].int(), "{}", phase);
        }
        for finding in report["findings"].rows() {
            prop_assert!((0.0..=1.0).contains(&finding["share"].as_f64().unwrap()), "{}", finding);
        }
    }
}
