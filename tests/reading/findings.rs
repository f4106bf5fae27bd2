//! The findings and steps of `report`, on jobs with one fault planted in each.

use serde_json::{Value, json};

use crate::support::*;

fn report_on_steps(body: impl Fn(&mut Job)) -> Value {
    Job::with_steps(12, |job, _| body(job)).report("")
}

#[track_caller]
fn assert_only_finding(kind: &str, cost_ms: i64, evidence: &str, step: impl Fn(&mut Job)) {
    let report = report_on_steps(step);
    let finding = report["findings"].only();
    assert_finding(finding, kind, cost_ms * MS, evidence);
    assert!(!finding["advice"].text().is_empty() && finding["duration_ns"].int() > 0);
}

fn stray_read(job: &mut Job) {
    compute(job);
    job.operator("aten::item", json!({}), Job::synchronize);
    job.host(4000);
}

fn exposed_all_reduce(job: &mut Job) {
    compute(job);
    job.launch("ncclDevKernel_AllReduce", 3000);
}

#[test]
fn a_slow_loader_is_an_input_stall() {
    assert_only_finding("input_stall", 20, "DataLoader", |job| {
        let name = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__";
        job.range(name, |job| job.host(30_000));
        compute(job);
    });
}

#[test]
fn slow_logging_is_a_host_stall() {
    assert_only_finding("host_stall", 20, "logging", |job| {
        job.range("logging", |job| job.host(30_000));
        compute(job);
    });
}

#[test]
fn tiny_kernels_are_launch_bound() {
    let report = report_on_steps(|job| {
        for _ in 0..500 {
            job.launch("add", 2);
            job.host(16);
        }
    });
    // The GPU waits for 9 ms, of which a third of each launch of 4 µs is the tracer's.
    let tracing = 500 * 4 * US / 3;
    let finding = report["findings"].only();
    assert_finding(finding, "launch_bound", 9 * MS - tracing, "500 kernels a step");
    assert!(!finding["advice"].text().is_empty() && finding["duration_ns"].int() > 0);
    assert_finding(report["tracer"].only(), "tracer", tracing, "cudaLaunchKernel");
}

#[test]
fn a_stray_read_is_a_synchronization() {
    assert_only_finding("synchronization", 4, "aten::item", stray_read);
}

#[test]
fn an_upload_from_pageable_memory_is_named() {
    assert_only_finding("pageable_copy", 5, "Pageable", |job| {
        job.copy(PAGEABLE_UPLOAD, 5000, 50 << 20);
        compute(job);
    });
}

#[test]
fn an_upload_on_the_compute_stream_is_exposed() {
    assert_only_finding("exposed_copy", 5, "GB/s", |job| {
        job.copy(UPLOAD, 5000, 250 << 20);
        compute(job);
    });
}

#[test]
fn slow_allocations_and_module_loads_are_named() {
    for (call, kind) in [("cudaMalloc", "allocation"), ("cuModuleLoadData", "module_load")] {
        assert_only_finding(kind, 6, call, |job| {
            job.call(call, 16_000);
            compute(job);
        });
    }
}

#[test]
fn an_all_reduce_after_all_compute_is_exposed() {
    assert_only_finding("exposed_communication", 3, "ncclDevKernel_AllReduce", exposed_all_reduce);
}

#[test]
fn an_upload_after_a_stall_does_not_show_that_it_was_for_input() {
    assert_only_finding("host_stall", 50, "was not recorded", |job| {
        job.host(60_000);
        job.copy(UPLOAD, 2, 4096);
        compute(job);
    });
}

#[test]
fn findings_are_ranked_by_their_cost() {
    let report = report_on_steps(|job| {
        exposed_all_reduce(job);
        job.copy(UPLOAD, 8000, 1 << 28);
    });
    assert_eq!(report["findings"].column("kind"), ["exposed_copy", "exposed_communication"]);
}

#[test]
fn what_hides_behind_compute_or_in_warm_up_is_no_finding() {
    let job = Job::with_steps(12, |job, step| {
        if step < 2 {
            job.call("cudaMalloc", 300_000);
        }
        job.on_stream(8, |job| job.copy(UPLOAD, 4000, 1 << 27));
        compute(job);
        job.on_stream(9, |job| job.launch("ncclDevKernel_AllReduce", 3000));
        job.host(9900);
    });
    let lab = Lab::new();
    lab.write("job.json", job.to_json());
    let report = lab.report("job.json");
    assert_eq!(fields(&report, "findings warnings"), json!([[], []]));
    assert_eq!(report["steps"][0]["warm_up"], 2);
    assert_has(&lab.succeed("report job.json").stdout, "No findings");
}

#[test]
fn a_slow_step_is_an_outlier_with_its_place() {
    let job = Job::with_steps(20, |job, step| {
        if step == 14 {
            job.host(200_000);
        }
        compute(job);
        job.synchronize();
    });
    let report = job.report("");
    let (finding, steps) = (report["findings"].only(), report["steps"].only());
    assert_eq!(finding["kind"], "slow_steps");
    assert_near(&finding["cost_ns"], 200 * MS / 20, 1.0);
    let start: i64 = steps["durations_ns"].rows()[..14].iter().map(Json::int).sum();
    let duration = steps["median_ns"].int() + 200 * MS;
    assert_eq!(steps["outliers"].columns("step duration_ns at_ns"), json!([[14, duration, start]]));
    assert_eq!(finding["at_ns"], start);
}

#[test]
fn steps_are_the_gpus_however_far_the_host_runs_ahead() {
    for (range, flags, found) in [
        (Some("ProfilerStep#{}"), "", json!("ProfilerStep")),
        (Some("Optimizer.step#Adam.step"), "", json!("Optimizer.step#Adam.step")),
        (Some("round"), "--step round", json!("round")),
        (None, "", Value::Null),
    ] {
        let mut job = Job::new(0);
        for step in 0..12 {
            match range {
                Some(name) => job.range(&name.replace("{}", &step.to_string()), compute),
                None => compute(&mut job),
            }
        }
        let report = job.report(flags);
        let steps = report["steps"].only();
        assert_eq!(fields(steps, "range median_ns"), json!([found, 10 * MS]));
        assert!(steps["count"].int() >= 11);
    }
}

#[test]
fn the_critical_path_leaves_out_what_ran_beside_it() {
    let report = report_on_steps(|job| {
        job.host(2000);
        job.copy(UPLOAD, 1500, 1 << 26);
        job.on_stream(9, |job| job.launch("ncclDevKernel_Hidden", 5000));
        exposed_all_reduce(job);
        job.synchronize();
    });
    let path = report["critical_path"].only();
    let on_gpu = [10 * MS, 3 * MS, 1500 * US];
    assert_eq!(fields(path, "compute_ns communication_ns copies_ns"), json!(on_gpu));
    assert_eq!(path["duration_ns"], on_gpu.iter().sum::<i64>() + path["host_ns"].int());
    assert_near(&path["host_ns"], 2 * MS, 1.0);
}

#[test]
fn the_critical_path_goes_through_a_wait_that_outlasts_the_last_step() {
    let job = Job::with_steps(12, |job, step| {
        job.launch("gemm", 10_000);
        job.call("cudaDeviceSynchronize", if step == 11 { 13_000 } else { 10_100 });
        job.host(1000);
    });
    let report = job.report("");
    assert_eq!(fields(report["critical_path"].only(), "step compute_ns"), json!([11, 10 * MS]));
}

#[test]
fn synchronizations_say_where_they_came_from() {
    let report = report_on_steps(stray_read);
    let sync = report["syncs"].row("name", "cudaDeviceSynchronize");
    assert_eq!(sync["sources"].columns("range count"), json!([["ProfilerStep > aten::item", 12]]));
    assert_near(&sync["blocked_ns"], 12 * 10 * MS, 1.0);
    assert_near(&sync["idle_after_ns"], 11 * 4 * MS, 1.0);
}
