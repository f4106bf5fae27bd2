//! What `diff` says about the idle time for which the host has samples.

use serde_json::{Value, json};

use crate::support::*;

/// Each step waits for its kernels, and then stalls at these lines of `main` for these times.
fn stalling(stalls: &[(u32, i64)]) -> Job {
    Job::with_steps(20, |job, _| {
        for &(line, duration) in stalls {
            job.sampled(duration, [Sample::running(&format!("train.py({line}): main"))]);
        }
        compute(job);
        job.synchronize();
    })
}

fn run_diff(before: &Job, after: &Job, flags: &str) -> Output {
    let lab = Lab::new();
    lab.write("before", before.to_trace());
    lab.write("after", after.to_trace());
    lab.succeed(&format!("diff before after {flags}"))
}

/// Returns the kind, the status, the line and the whole milliseconds of each change.
fn changes(before: &Job, after: &Job) -> Value {
    let diff = run_diff(before, after, "--json").json();
    let rows = diff["changes"].rows().iter().map(|row| {
        let change = (row["change_ns"].int() as f64 / MS as f64).round() as i64;
        json!([row["kind"], row["status"], row["source"]["line"], change])
    });
    rows.collect()
}

#[test]
fn a_line_that_got_slower_is_said_once() {
    let (before, after) = (stalling(&[(14, 2000)]), stalling(&[(14, 30_000)]));
    assert_eq!(changes(&before, &after), json!([["host", "slower", 14, 28]]));
    assert_eq!(changes(&after, &before), json!([["host", "faster", 14, -28]]));
    let text = run_diff(&before, &after, "").stdout;
    assert_has(&text, "idle time, by what the host was doing: train.py:14 (main)");
    assert_lacks(&text, "no single cause");
}

#[test]
fn lines_that_an_edit_moved_are_recognised() {
    let before = stalling(&[(10, 5000), (13, 9000)]);
    assert_eq!(changes(&before, &stalling(&[(13, 5000), (16, 9000)])), json!([]));
    let with_new_line = stalling(&[(10, 20_000), (13, 5000), (16, 9000)]);
    assert_eq!(changes(&before, &with_new_line), json!([["host", "new", 10, 20]]));
    assert_eq!(changes(&with_new_line, &before), json!([["host", "gone", 10, -20]]));
    let moved_and_slower = stalling(&[(12, 5000), (13, 50), (15, 30_000)]);
    assert_eq!(changes(&before, &moved_and_slower), json!([["host", "slower", 15, 21]]));
}

#[test]
fn two_lines_of_one_function_change_apart() {
    let (before, after) =
        (stalling(&[(10, 5000), (13, 9000)]), stalling(&[(10, 25_000), (13, 2000)]));
    let expected = json!([["host", "slower", 10, 20], ["host", "faster", 13, -7]]);
    assert_eq!(changes(&before, &after), expected);
}

#[test]
fn a_line_that_varies_from_step_to_step_has_not_changed() {
    let jittery = |mean: i64| {
        Job::with_steps(20, |job, step| {
            let duration = mean + i64::from(step * 17 % 21) * 200;
            job.sampled(duration, [Sample::running("train.py(14): main")]);
            compute(job);
            job.synchronize();
        })
    };
    assert_eq!(changes(&jittery(4000), &jittery(4500)), json!([]));
}

#[test]
fn samples_in_only_one_trace_are_no_change() {
    let unsampled = |duration| {
        Job::with_steps(20, |job, _| {
            job.host(duration);
            compute(job);
            job.synchronize();
        })
    };
    let sampled = stalling(&[(14, 30_000)]);
    assert_eq!(changes(&unsampled(30_000), &sampled), json!([]));
    assert_eq!(changes(&sampled, &unsampled(30_000)), json!([]));
    assert_eq!(changes(&unsampled(2000), &sampled), json!([["idle", "slower", null, 28]]));
}

#[test]
fn a_stall_that_only_one_trace_happened_to_sample_is_no_change() {
    let partly_sampled = Job::with_steps(20, |job, _| {
        job.sampled(3000, [Sample::running("train.py(10): main")]);
        job.host(8000);
        compute(job);
        job.synchronize();
    });
    assert_eq!(changes(&partly_sampled, &stalling(&[(10, 3000), (14, 8000)])), json!([]));
}

#[test]
fn an_obstacle_is_one_change_at_whichever_lines_it_strikes() {
    let collecting = Job::with_steps(20, |job, step| {
        job.sampled(2000, [Sample::running("train.py(14): main")]);
        job.sampled(9000, [Sample::running(&format!("model.py({step}): forward")).collecting()]);
        compute(job);
        job.synchronize();
    });
    let diff = run_diff(&stalling(&[(14, 2000)]), &collecting, "--json").json();
    let expected = json!([["host", "garbage collection", "new", null]]);
    assert_eq!(diff["changes"].columns("kind name status source"), expected);
    assert_near(&diff["changes"][0]["change_ns"], 9 * MS, 1.0);
}

#[test]
fn a_new_synchronization_keeps_only_a_stall_that_its_wait_would_have_hidden() {
    let with_metric = |synchronizes: bool, duration| {
        Job::with_steps(20, |job, _| {
            compute(job);
            if synchronizes {
                job.synchronize();
            }
            job.sampled(duration, [Sample::running("train.py(20): metric")]);
        })
    };
    let before = with_metric(false, 4000);
    assert_eq!(
        changes(&before, &with_metric(true, 4000)),
        json!([["synchronization", "new", null, 4]])
    );
    let expected = json!([["host", "new", 20, 30], ["synchronization", "new", null, 0]]);
    assert_eq!(changes(&before, &with_metric(true, 30_000)), expected);
}

#[test]
fn python_calls_in_kineto_files_are_compared_too() {
    let lab = Lab::new();
    for (name, line, duration) in [("a.json", 12, 2000), ("b.json", 15, 30_000)] {
        let job = Job::with_steps(20, |job, _| {
            job.python(&format!("train.py({line}): tokenize"), |job| job.host(duration));
            compute(job);
            job.synchronize();
        });
        lab.write(name, job.to_json());
    }
    let diff = lab.succeed("diff --json a.json b.json").json();
    let change = diff["changes"].only();
    assert_eq!(change["source"], json!({"file": "train.py", "line": 15, "function": "tokenize"}));
    assert_near(&change["change_ns"], 28 * MS, 1.0);
}
