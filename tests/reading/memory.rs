//! What `report` says about memory in the files of other tools, and what counts as growth.

use std::collections::VecDeque;

use serde_json::{Value, json};

use crate::support::*;

const MIB: i64 = 1 << 20;

/// Returns a job whose steps each use 256 MiB for a while. A step also allocates as many MiB as
/// `kept` returns for its number, and the last `lifetime` steps' blocks stay alive.
fn keeping(steps: u32, lifetime: usize, kept: impl Fn(u32) -> i64) -> Job {
    let mut live = VecDeque::new();
    Job::with_steps(steps, |job, step| {
        let mut activations = 0;
        job.python("train.py(10): forward", |job| activations = job.allocate(256 * MIB));
        compute(job);
        let bytes = kept(step) * MIB;
        job.python("train.py(20): remember", |job| live.push_back((job.allocate(bytes), bytes)));
        job.synchronize();
        job.free(activations, 256 * MIB);
        for (address, bytes) in live.drain(..live.len().saturating_sub(lifetime)) {
            job.free(address, bytes);
        }
    })
}

fn findings_about_memory(report: &Value) -> Vec<&Value> {
    let is_about_memory = |it: &&Value| it["kind"].text().contains("memory");
    report["findings"].as_array().unwrap().iter().filter(is_about_memory).collect()
}

#[test]
fn kinetos_events_give_the_peak_by_function_and_the_growth() {
    let report = keeping(40, usize::MAX, |_| 64).report("");
    let memory = report["memory"].only();
    assert_eq!(
        fields(memory, "measure peak_bytes growth_bytes_per_step step is_uncertain"),
        json!(["pytorch", (256 + 40 * 64) * MIB, 64 * MIB, 39, false])
    );
    let lines = memory["lines"].as_array().unwrap().iter();
    assert_eq!(
        Value::from_iter(lines.map(|it| json!([it["source"]["function"], it["blocks"]]))),
        json!([["remember", 40], ["forward", 1]])
    );
    let growth = &report["findings"][0];
    assert_eq!(growth["kind"], "memory_growth");
    assert_has(growth["evidence"].text(), "100.0% of it is allocated at train.py:20 (remember).");
}

#[test]
fn memory_that_does_not_keep_rising_is_no_growth() {
    let jobs = [
        ("a level job", keeping(40, 0, |_| 64)),
        ("a cache that fills", keeping(40, 30, |_| 64)),
        ("one jump", keeping(40, usize::MAX, |step| if step == 20 { 4000 } else { 0 })),
        ("ever longer inputs", keeping(40, 0, |step| 64 * i64::from(step + 1))),
        ("too few steps", keeping(6, usize::MAX, |_| 64)),
    ];
    for (name, job) in jobs {
        assert_eq!(findings_about_memory(&job.report("")), [&Value::Null; 0], "{name}");
    }
}

#[test]
fn a_leak_in_every_fifth_step_has_its_mean_rate() {
    let report = keeping(100, usize::MAX, |step| if step % 5 == 0 { 100 } else { 0 }).report("");
    assert_near(&report["memory"][0]["growth_bytes_per_step"], 20 * MIB, 10.0);
    assert_eq!(report["findings"][0]["kind"], "memory_growth");
}

#[test]
fn kinetos_failure_comes_before_the_growth_that_led_to_it() {
    let mut job = keeping(20, usize::MAX, |_| 1024);
    job.python("train.py(30): evaluate", |job| job.fail_to_allocate(2048 * MIB));
    let report = job.report("");
    let [failure, growth] = findings_about_memory(&report)[..] else { panic!("{report}") };
    assert_eq!([&failure["kind"], &growth["kind"]], ["out_of_memory", "memory_growth"]);
    assert_has(failure["summary"].text(), "2.0 GiB was asked for at train.py:30 (evaluate).");
    assert_has(failure["evidence"].text(), "held in 20.0 GiB from train.py:20 (remember).");
    assert_lacks(failure["evidence"].text(), "blame");
}

/// The table has the columns and the codes that Nsight Systems documents. The rows are made up.
#[test]
fn nsights_table_gives_the_peak_of_device_memory() {
    let table = "
        CREATE TABLE CUDA_GPU_MEMORY_USAGE_EVENTS AS
        WITH event(later, address, bytes, memKind, memoryOperationType) AS (VALUES
            (0, 1, 100, 2, 0), (1, 2, 9000, 1, 0), (2, -3, 50, 3, 0), (3, 1, 100, 2, 1),
            (4, 4, 70, 2, 0))
        SELECT start + later AS start, globalPid, deviceId, address, bytes, memKind,
            memoryOperationType
        FROM event, (SELECT * FROM CUPTI_ACTIVITY_KIND_KERNEL LIMIT 1)";
    let lab = Lab::new();
    lab.database("scene.sqlite", "nsys/nodes.sql", table);
    let report = lab.report("scene.sqlite");
    assert_eq!(fields(report["memory"].only(), "measure peak_bytes"), json!(["driver", 150]));
}
