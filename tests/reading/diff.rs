//! `gpufetto diff`.

use serde_json::{Value, json};

use crate::support::*;

fn lab_with(before: &Job, after: &Job) -> Lab {
    let lab = Lab::new();
    lab.write("before.json", before.to_json());
    lab.write("after.json", after.to_json());
    lab
}

#[track_caller]
fn diff(before: &Job, after: &Job, flags: &str, status: i32) -> Value {
    let arguments = format!("diff --json before.json after.json {flags}");
    lab_with(before, after).run(&arguments).with_status(status).json()
}

/// Returns a job whose steps are scattered over 3.5 ms on either side of `mean` microseconds.
fn jittery(mean: i64) -> Job {
    Job::with_steps(40, |job, step| {
        job.launch("gemm", mean + i64::from(step * 17 % 41) * 175 - 3500)
    })
}

#[test]
fn changes_are_for_a_step_and_the_largest_comes_first() {
    let before = Job::with_steps(10, |job, _| compute(job));
    let after = Job::with_steps(30, |job, _| {
        job.launch("embed", 1000);
        job.copy(UPLOAD, 500, 1 << 20);
        (0..4).for_each(|_| job.launch("gemm", 3000));
        job.launch("fused_update", 800);
    });
    let result = diff(&before, &after, "", 0);
    let changes = result["changes"].columns("kind name status");
    let (ranges, others): (Vec<_>, Vec<_>) =
        changes.rows().iter().partition(|change| change[0] == "range");
    assert_eq!(json!(ranges), json!([["range", "ProfilerStep", "slower"]]));
    assert_eq!(
        json!(others),
        json!([
            ["kernel", "gemm", "slower"],
            ["kernel", "update", "gone"],
            ["kernel", "fused_update", "new"],
            ["copy", UPLOAD, "new"],
            ["idle", "waiting for a copy", "new"],
        ])
    );
    assert!(result["changes"].column("change_ns").is_sorted_by_key(|ns| -ns.int().abs()));
    assert_eq!(result["changes"].row("name", "gemm")["change_ns"], 4 * MS);
    assert_near(&result["step"]["change_ns"], 4300 * US, 0.1);
    let text = lab_with(&before, &after).succeed("diff before.json after.json").stdout;
    assert!(text.starts_with("The step is 43"), "{text}");
    assert_has(&text, "new kernel: fused_update");
}

#[test]
fn noise_is_no_change_and_fails_nothing() {
    let result = diff(&jittery(10_000), &jittery(10_300), "--fail-over 0%", 0);
    assert_eq!(fields(&result["step"], "change_ns status"), json!([300 * US, "same"]));
    assert_eq!(result["changes"], json!([]));
}

#[test]
fn only_a_step_that_is_slower_than_the_limit_exits_with_3() {
    let (fast, slow) = (&jittery(10_000), &jittery(13_000));
    assert_eq!(diff(fast, slow, "--fail-over 5%", 3)["step"]["status"], "slower");
    diff(fast, slow, "--fail-over 35%", 0);
    diff(fast, slow, "", 0);
    assert_eq!(diff(slow, fast, "--fail-over 5%", 0)["step"]["status"], "faster");
}

#[test]
fn a_wrong_limit_and_a_missing_file_have_other_statuses() {
    let lab = Lab::new();
    let wrong = lab.run("diff data/kineto.json data/kineto.json --fail-over much").with_status(2);
    assert_has(&wrong.stderr, "as in 5%");
    assert_has(&lab.fail("diff data/kineto.json gone.json"), "gone.json");
}

#[test]
fn traces_without_steps_are_compared_whole() {
    let (mut before, mut after) = (Job::new(0), Job::new(0));
    before.launch("gemm", 1000);
    after.launch("gemm", 1500);
    let result = diff(&before, &after, "", 0);
    assert_eq!(result["step"]["change_ns"], 500 * US);
    assert_has(result["warnings"][0]["message"].text(), "--step");
}

#[test]
fn a_trace_is_the_same_as_the_file_that_it_was_converted_from() {
    let lab = Lab::new();
    lab.convert_bytes(jittery(10_000).to_json());
    let result = lab.succeed("diff --json input.json out.pftrace").json();
    assert_eq!((&result["step"]["change_ns"], &result["changes"]), (&json!(0), &json!([])));
}

#[test]
fn a_stray_read_on_a_real_gpu_is_among_the_first_changes() {
    let traces = "data/culprits/healthy.pftrace data/culprits/item.pftrace";
    let result = Lab::new().run(&format!("diff --json --fail-over 5% {traces}")).with_status(3);
    let changes = result.json()["changes"].columns("kind name status");
    assert!(changes.rows()[..2].contains(&json!([
        "synchronization",
        "cudaStreamSynchronize",
        "new"
    ])));
}

#[test]
fn added_synchronizations_come_first_and_no_kernel_is_slower() {
    let traces = "data/format-1/train.pftrace data/format-1/train-more-syncs.pftrace";
    let changes = &Lab::new().succeed(&format!("diff --json {traces}")).json()["changes"];
    assert_eq!(changes[0]["kind"], "synchronization");
    let [before, after] = ["before_count", "after_count"].map(|key| changes[0][key].as_f64());
    assert_eq!(after.unwrap() - before.unwrap(), 48.0);
    assert!(!changes.columns("kind status").rows().contains(&json!(["kernel", "slower"])));
}
