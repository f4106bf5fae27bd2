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

#[track_caller]
fn diff_text(before: &Job, after: &Job) -> String {
    lab_with(before, after).succeed("diff before.json after.json").stdout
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
    assert_eq!(
        result["changes"].columns("kind name status"),
        json!([
            ["kernel", "gemm", "slower"],
            ["kernel", "update", "gone"],
            ["kernel", "fused_update", "new"],
            ["copy", UPLOAD, "new"],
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

/// Returns ten steps of `compute`, each followed by `optimizer` in a range of that name.
fn with_optimizer(mut optimizer: impl FnMut(&mut Job)) -> Job {
    Job::with_steps(10, |job, _| {
        job.range("forward", compute);
        job.range("optimizer", |job| {
            job.launch("adam", 500);
            optimizer(job);
        });
    })
}

/// Launches fifty different kernels, none of which is 1% of a step.
fn small_kernels(job: &mut Job, duration: i64) {
    (0..50).for_each(|number| job.launch(&format!("small{number}"), duration));
}

#[test]
fn a_kernel_is_listed_once_with_its_range() {
    let before = with_optimizer(|_| {});
    let after = with_optimizer(|job| job.range("clip", |job| job.launch("gemm", 2000)));
    assert_eq!(
        diff(&before, &after, "", 0)["changes"].columns("kind name range"),
        json!([["kernel", "gemm", "ProfilerStep > optimizer > clip"]])
    );
    assert_has(&diff_text(&before, &after), "kernel: gemm, in ProfilerStep > optimizer > clip\n");
}

#[test]
fn a_synchronization_is_not_listed_again_as_idle_time() {
    let step = |reads: bool| {
        with_optimizer(|job| {
            if reads {
                job.synchronize();
                job.host(3000);
            }
            job.launch("decay", 500);
        })
    };
    assert_eq!(
        diff(&step(false), &step(true), "", 0)["changes"].columns("kind range"),
        json!([["synchronization", "ProfilerStep > optimizer"]])
    );
}

#[test]
fn idle_time_that_no_new_synchronization_explains_is_still_listed() {
    let step = |is_worse: bool| {
        with_optimizer(|job| {
            if is_worse {
                job.synchronize();
                job.host(3000);
            }
            job.launch("decay", 500);
            job.host(if is_worse { 5500 } else { 0 });
            job.launch("average", 500);
        })
    };
    let changes = &diff(&step(false), &step(true), "", 0)["changes"];
    assert_eq!(
        changes.columns("kind is_rest"),
        json!([["idle", true], ["synchronization", false]])
    );
    assert_near(&changes[0]["change_ns"], 5 * MS, 2.0);
}

#[test]
fn a_range_is_listed_for_what_its_listed_kernels_leave() {
    let before = with_optimizer(|job| small_kernels(job, 40));
    let after = with_optimizer(|job| {
        small_kernels(job, 80);
        job.launch("norm", 1000);
    });
    assert_eq!(
        diff(&before, &after, "", 0)["changes"].columns("kind name change_ns is_rest"),
        json!([["range", "ProfilerStep > optimizer", 2 * MS, true], ["kernel", "norm", MS, false]])
    );
}

#[test]
fn a_slower_step_with_no_changed_row_says_where_the_time_went() {
    // The same time moves between two kernels from step to step, so only their sum is steady.
    let job = |total: i64| {
        Job::with_steps(4, |job, step| {
            let first = if step % 2 == 0 { 500 } else { total - 500 };
            job.launch("first", first);
            job.launch("second", total - first);
        })
    };
    let jobs = [job(10_000), job(19_000)];
    // With the steps' ranges on another thread, no range has the sum of the kernels.
    let lab = Lab::new();
    for (name, job) in ["before.json", "after.json"].into_iter().zip(jobs) {
        let mut file: Value = serde_json::from_str(&job.to_json()).unwrap();
        for event in file["traceEvents"].as_array_mut().unwrap() {
            if event["cat"] == "user_annotation" {
                event["tid"] = json!(1);
            }
        }
        lab.write(name, file.to_string());
    }
    let text = lab.succeed("diff before.json after.json").stdout;
    assert!(text.starts_with("The step is 90.0% slower"), "{text}");
    assert_lacks(&text, "Nothing");
    assert_has(&text, "Kernels run for 10.0 ms → 19.0 ms (+9.0 ms).");
    assert_has(&text, "within their own noise");
    let result = lab.succeed("diff --json before.json after.json").json();
    assert_eq!(result["changes"], json!([]));
    assert_eq!(
        result["within_noise"].columns("name status"),
        json!([["first", "same"], ["second", "same"]])
    );
}

#[test]
fn changes_that_cancel_out_are_said_to() {
    let [before, after] = ["old", "new"].map(|name| with_optimizer(|job| job.launch(name, 1000)));
    let text = diff_text(&before, &after);
    assert!(text.starts_with("The step has not changed"), "{text}");
    assert_has(&text, "they cancel out");
    assert_lacks(&text, "Nothing");
}

#[test]
fn the_lines_of_a_renamed_script_are_paired() {
    let script = |file: &str, norms: usize| {
        Job::with_steps(10, |job, _| {
            job.python(&format!("/src/{file}(13): <module>"), compute);
            job.python(&format!("/src/{file}(15): <module>"), |job| {
                (0..norms).for_each(|_| job.launch("norm", 100));
            });
        })
    };
    let stacks = &diff(&script("slow.py", 9), &script("fixed.py", 1), "", 0)["stacks"];
    assert_eq!(stacks.columns("file line status"), json!([["/src/fixed.py", 15, "faster"]]));
}
