//! A process that was recorded in several windows, as `torch.profiler.schedule` does it.

use serde_json::Value;

use crate::support::*;

const PAUSE: i64 = 1_000_000;

/// Writes four windows of three steps each, with a second between them, and the last one first.
fn write_windows(lab: &Lab, rank: u32, has_step_ranges: bool, step: impl Fn(&mut Job)) {
    for window in 0..4 {
        let mut job = Job::new(rank);
        job.host(window * PAUSE);
        if has_step_ranges {
            job = job.steps(3, |job, _| step(job));
        } else {
            (0..3).for_each(|_| step(&mut job));
        }
        lab.write(&format!("logs/rank{rank}.{}.json", 9 - window), job.to_json());
    }
}

fn healthy_step(job: &mut Job) {
    compute(job);
    job.synchronize();
}

#[test]
fn the_pauses_between_windows_are_neither_idle_nor_part_of_a_step() {
    for has_step_ranges in [true, false] {
        let lab = Lab::new();
        write_windows(&lab, 0, has_step_ranges, healthy_step);
        let (one, all) = (lab.report("logs/rank0.9.json"), lab.report("logs"));
        assert_eq!(all["findings"], Value::Array(Vec::new()));
        assert_eq!(all["steps"].only()["count"], 12);
        assert_near(&all["steps"].only()["max_ns"], 10 * MS, 1.0);
        for key in ["idle_ns", "span_ns"] {
            assert_eq!(all["gpus"].only()[key], 4 * one["gpus"].only()[key].int(), "{key}");
        }
        assert!(all["gaps"][0]["duration_ns"].int() < MS);
    }
}

#[test]
fn a_real_stall_costs_the_same_in_one_window_as_in_all() {
    let lab = Lab::new();
    write_windows(&lab, 0, true, |job| {
        job.range("DataLoader", |job| job.host(5000));
        healthy_step(job);
    });
    let figures = |inputs| fields(lab.report(inputs)["findings"].only(), "kind cost_ns step_ns");
    assert_eq!(figures("logs"), figures("logs/rank0.9.json"));
    assert_eq!(figures("logs")[0], "input_stall");

    lab.convert("logs");
    assert_eq!(figures("out.pftrace"), figures("logs"));
    let diff = lab.succeed("diff --json logs/rank0.9.json logs").json();
    assert_eq!(
        fields(&diff["step"], "status change_ns after_steps"),
        serde_json::json!(["same", 0, 12])
    );
}
