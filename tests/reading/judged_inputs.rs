//! `report` on the small files in `tests/data/judged`. Each has a trait of a public trace that once
//! misled it, and a model-labelled answer. Those about several ranks are in `pairing.rs`.

use serde_json::{Value, json};

use crate::support::*;

fn report(name: &str) -> Value {
    Lab::new().report(&format!("data/judged/{name}.json"))
}

#[test]
fn a_tiny_upload_does_not_make_a_stall_one_for_input() {
    let report = report("tiny-upload");
    let finding = report["findings"].only();
    assert_finding(finding, "host_stall", 5 * MS, "hooks.py:40 (walk_modules)");
    assert_eq!(fields(&finding["source"], "function line"), json!(["walk_modules", 40]));
}

#[test]
fn a_hosts_collective_is_named_and_is_not_input() {
    let report = Lab::new().report("data/ranks/host-collective/rank0.json");
    assert_finding(report["findings"].only(), "host_stall", 8100 * US, "gloo:all_reduce");
}

#[test]
fn a_copy_is_charged_only_with_its_own_time() {
    let report = report("copy-blamed-for-host");
    let [stall, copies] = report["findings"].rows() else { panic!("{report}") };
    assert_finding(stall, "host_stall", 60 * MS, "MPI_Recv");
    assert_finding(copies, "pageable_copy", 40 * MS, "200.0 MiB");
    assert_lacks(copies["advice"].text(), "pin_memory");
}

#[test]
fn an_engines_steps_are_not_its_layers() {
    let report = report("layers-as-steps");
    assert_eq!(report["steps"].only()["count"], 2);
    assert_near(&report["latencies"].only()["median_ns"], 5200 * US, 1.0);
    let finding = report["findings"].only();
    assert_eq!(finding["kind"], "host_stall");
    assert_near(&finding["duration_ns"], 3 * MS, 1.0);
}

#[test]
fn prefills_are_not_slow_steps() {
    let report = report("prefill-decode");
    let steps = report["steps"].only();
    assert_eq!(steps["kinds"].columns("phase count"), json!([["decode", 8], ["prefill", 2]]));
    assert_eq!(json!([report["findings"], steps["outliers"]]), json!([[], []]));
}

#[test]
fn copies_that_set_a_program_up_are_no_steps() {
    let report = report("copies-as-steps");
    assert_eq!(fields(&report, "steps findings"), json!([[], []]));
    assert_eq!(report["critical_path"].only()["compute_ns"], 2000 * MS);
}

#[test]
fn a_wait_after_each_tiny_kernel_is_a_finding() {
    let report = report("short-steps");
    let finding = &report["findings"][0];
    // Of a gap of 10 µs, 1 µs lies between any two kernels, and a third of a launch is the tracer's.
    // The 19 steps have 18 such gaps.
    let cost = (9 * US - 4 * US / 3) * 18 / 19;
    assert_finding(finding, "synchronization", cost, "cudaDeviceSynchronize");
    assert_lacks(finding["advice"].text(), ".item()");
}

#[test]
fn time_inside_a_launch_is_not_host_code() {
    let marked = "`Lazy Function Loading` inside cudaLaunchKernel";
    let report = report("slow-first-launch");
    assert_finding(report["findings"].only(), "module_load", 60 * MS, marked);
    assert_has(report["findings"][0]["advice"].text(), "may be start-up");
}

#[test]
fn a_wait_for_an_upload_gets_advice_on_uploads() {
    let report = report("upload-sync");
    let finding = report["findings"].only();
    assert_finding(finding, "synchronization", 2100 * US, "a copy to the GPU");
    assert_has(finding["advice"].text(), "non_blocking=True");
    assert_lacks(finding["advice"].text(), ".item()");
}

#[test]
fn the_call_that_really_blocked_is_blamed() {
    let report = report("wrong-sync-blamed");
    let finding = report["findings"].only();
    assert_finding(finding, "synchronization", 2400 * US, "due to cudaDeviceSynchronize");
    assert_lacks(finding["evidence"].text(), "aten::item");
}

#[test]
fn time_that_no_kernel_follows_is_no_fault() {
    assert_eq!(report("final-sync")["findings"], json!([]));
    let report = report("profiler-stop-in-last-step");
    assert_eq!(json!([report["findings"], report["steps"][0]["outliers"]]), json!([[], []]));
    assert_near(&report["phases"].row("phase", "after_steps")["total_ns"], 8 * MS, 1.0);
}

#[test]
fn a_backlog_is_no_part_of_the_first_step() {
    let report = report("backlog-first-step");
    let durations = report["steps"].only()["durations_ns"].rows();
    assert_eq!((durations.len(), &report["findings"]), (6, &json!([])));
    durations.iter().for_each(|duration| assert_near(duration, 11 * MS, 0.1));
}

#[test]
fn a_profilers_pause_is_not_the_programs() {
    let report = report("profiler-overhead");
    assert_eq!(report["findings"], json!([]));
    assert_finding(report["tracer"].only(), "tracer", 6 * MS, "Activity Buffer Request");
    assert_lacks(report["tracer"][0]["summary"].text(), "estimated");
}

#[test]
fn steps_with_the_optimizer_are_a_kind_of_their_own() {
    let report = report("grad-accumulation");
    let kinds = report["steps"].only()["kinds"].columns("phase count");
    assert_eq!(kinds, json!([["steps", 9], ["steps_with_optimizer", 3]]));
    assert_eq!(report["findings"], json!([]));
}

#[test]
fn two_optimizers_of_one_class_make_one_step() {
    let report = report("two-optimizers");
    assert_near(&report["steps"].only()["median_ns"], 12 * MS, 1.0);
    assert_eq!(report["findings"], json!([]));
}

#[test]
fn a_gap_on_the_critical_path_is_not_the_work_after_it() {
    let report = report("path-gap-as-copy");
    let path = report["critical_path"].only();
    assert_eq!(fields(path, "compute_ns copies_ns"), json!([4 * MS, 2 * US]));
    assert_near(&path["waiting_ns"], 6 * MS, 1.0);
    assert_finding(report["findings"].only(), "held_back", 6 * MS, "does not show");
}

#[test]
fn a_host_that_polls_a_busy_gpu_is_not_on_the_critical_path() {
    let report = report("host-polls");
    let path = report["critical_path"].only();
    assert_near(&path["compute_ns"], path["duration_ns"].int(), 1.0);
    assert_eq!(report["findings"], json!([]));
}

#[test]
fn the_pauses_between_a_profilers_windows_are_in_no_phase() {
    let report = Lab::new().report("data/diff/windows");
    assert_near(&report["steps"].only()["median_ns"], 10_100 * US, 1.0);
    assert_near(&json!(report["phases"].sum("total_ns")), 6 * 10_100 * US, 1.0);
    assert_eq!(report["findings"], json!([]));
}
