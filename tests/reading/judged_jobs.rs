//! `report` on ordinary jobs that were recorded on an H100. Each true answer comes from the
//! program's own timers, or from timing its fixed version.

use serde_json::{Value, json};

use crate::support::*;

/// Returns `None` if the trace is too large for the repository, and is absent beside it too.
fn report(name: &str) -> Option<Value> {
    let lab = Lab::new();
    let own = format!("data/format-2/{name}.pftrace");
    let path = if lab.exists(&own) { own } else { shared(&format!("jobs/{name}.pftrace"))? };
    let report = lab.report(&path);
    if name != "loader" {
        assert_lacks(&report["findings"].to_string(), "DataLoader");
    }
    Some(report)
}

#[track_caller]
fn assert_steps(report: &Value, count: i64, median: i64) {
    let steps = report["steps"].only();
    assert_eq!(steps["count"], count);
    assert_near(&steps["median_ns"], median, 3.0);
}

#[track_caller]
fn assert_phase(report: &Value, phase: &str, count: i64, total: i64) {
    let row = report["phases"].row("phase", phase);
    assert_eq!(row["count"], count);
    assert_near(&row["total_ns"], total, 4.0);
}

#[test]
fn a_trainers_checkpoints_and_evaluations_are_not_its_steps() {
    let Some(report) = report("trainer") else { return };
    assert_steps(&report, 28, 179 * MS);
    assert_phase(&report, "checkpoints", 3, 4700 * MS);
    assert_phase(&report, "evaluation", 4, 3000 * MS);
    let kinds = report["findings"].column("kind");
    assert_eq!(kinds[0], "checkpoint");
    for false_kind in ["input_stall", "pageable_copy", "slow_steps"] {
        assert!(!kinds.contains(&json!(false_kind)), "{kinds:?}");
    }
    // The user's one line, `trainer.train()`, would tell nothing apart.
    let sync = report["findings"].row("kind", "synchronization");
    assert_has(sync["source"]["file"].text(), "site-packages");
}

#[test]
fn a_server_with_no_request_has_no_fault() {
    let Some(report) = report("serve") else { return };
    let kinds = &report["steps"].only()["kinds"];
    assert_eq!(kinds.columns("phase count"), json!([["decode", 416], ["prefill", 20]]));
    assert_near(&kinds[0]["median_ns"], 2670 * US, 2.0);
    assert_near(&report["phases"].row("phase", "between_requests")["total_ns"], 1860 * MS, 2.0);
    assert_eq!(
        report["latencies"].columns("name calls"),
        json!([["decode", 416], ["prefill", 20]])
    );
    assert_near(&report["latencies"][0]["median_ns"], 2670 * US, 2.0);
    // The first token's 8.4 ms also has the request's time in its queue.
    assert!((6 * MS..8400 * US).contains(&report["latencies"][1]["median_ns"].int()));
    assert_eq!(report["findings"], json!([]));
}

#[test]
fn a_servers_whole_graphs_are_its_steps() {
    let Some(report) = report("serve-whole") else { return };
    let decode = report["steps"].only()["kinds"].row("phase", "decode");
    assert_eq!(decode["count"], 425);
    assert_near(&decode["median_ns"], 2430 * US, 2.0);
    assert_eq!(report["findings"], json!([]));
}

#[test]
fn cuptis_time_in_a_graphs_launch_is_not_the_programs() {
    let Some(report) = report("decode") else { return };
    assert_eq!(report["findings"], json!([]));
    let cost = report["tracer"].only();
    assert_has(cost["summary"].text(), "an estimated");
    assert_near(&cost["cost_ns"], 460 * US, 10.0);
    assert_near(&json!(cost["step_ns"].int() - cost["cost_ns"].int()), 1700 * US, 7.0);
}

#[test]
fn a_gans_two_optimizers_make_one_step() {
    let Some(report) = report("gan") else { return };
    assert_steps(&report, 40, 21_300 * US);
    assert_eq!(report["findings"], json!([]));
}

#[test]
fn a_slow_data_loader_is_named_with_no_step_that_none_resembles() {
    let Some(report) = report("loader") else { return };
    let finding = report["findings"].only();
    assert_eq!(finding["kind"], "input_stall");
    assert_near(&finding["step_ns"], 42_200 * US, 8.0);
    assert_has(finding["summary"].text(), "uneven steps");
    assert_has(finding["advice"].text(), "more workers");
}

#[test]
fn a_slow_tokenizer_is_placed_between_two_lines_and_blamed_on_neither() {
    let Some(report) = report("tokenize") else { return };
    let finding = report["findings"].only();
    assert_finding(finding, "host_stall", 28 * MS, "was not recorded");
    assert_has(
        finding["evidence"].text(),
        "host.py:46 (<module>), and before one from demo/host.py:40",
    );
    assert_eq!(finding["source"], Value::Null);
}

#[test]
fn a_collection_is_a_slow_step_whose_cause_was_not_recorded() {
    let Some(report) = report("gc") else { return };
    let finding = &report["findings"][0];
    assert_eq!(fields(finding, "kind source"), json!(["slow_steps", null]));
    assert_has(finding["evidence"].text(), "waits 336.9 ms more while the host launches nothing");
    assert_has(finding["evidence"].text(), "was not recorded");
}

#[test]
fn recompiling_steps_have_the_programs_own_numbers() {
    let Some(report) = report("recompile") else { return };
    let outliers = &report["steps"].only()["outliers"];
    assert_eq!(outliers.column("step"), [60, 110]);
    assert_near(&outliers[0]["duration_ns"], 3800 * MS, 4.0);
    assert_near(&outliers[1]["duration_ns"], 2500 * MS, 4.0);
    assert_has(report["findings"].only()["advice"].text(), "after it has compiled them");
}

#[test]
fn a_stray_wait_in_cuda_is_found_however_short_the_steps() {
    let Some(report) = report("stray-sync") else { return };
    // Without the wait the program is not launch-bound, so that is no finding.
    let finding = report["findings"].only();
    assert_eq!(finding["kind"], "synchronization");
    // Untraced, the wait costs 7.4 µs. The finding also has the waits of the program's copies.
    assert_near(&finding["cost_ns"], 7400, 12.0);
    assert_lacks(&report["findings"].to_string(), "torch");
    assert_lacks(&report["findings"].to_string(), ".item()");
}

#[test]
fn jaxs_reads_are_seen_and_get_advice_for_jax() {
    let Some(report) = report("jax") else { return };
    let finding = &report["findings"][0];
    assert_eq!(json!([finding["kind"], finding["source"]["line"]]), json!(["synchronization", 22]));
    assert_near(&finding["cost_ns"], 9700 * US - 4300 * US, 10.0);
    assert_has(finding["evidence"].text(), "7 calls a step");
    assert_has(finding["advice"].text(), "float()");
    assert_lacks(&report["findings"].to_string(), "torch");
}

/// The last two figures are the step as it was recorded, and the step of the fixed program.
#[test]
fn slow_kernels_are_the_only_finding_and_have_their_line() {
    for (name, kind, file, line, step, fixed_step) in [
        ("fp32", "no_tensor_cores", "nets.py", 18, 137 * MS, 44 * MS),
        ("misaligned", "misaligned", "nets.py", 32, 71 * MS, 23 * MS),
        ("nchw", "layout_change", "resnet.py", 150, 87 * MS, 49 * MS),
        ("math-attention", "unfused_attention", "nets.py", 16, 61 * MS, 16 * MS),
    ] {
        let Some(report) = report(name) else { return };
        assert_near(&report["steps"].only()["median_ns"], step, 3.0);
        let finding = report["findings"].only();
        assert_eq!(json!([finding["kind"], finding["source"]["line"]]), json!([kind, line]));
        assert_has(finding["source"]["file"].text(), file);
        if finding["evidence"].text().contains("The saving is at most") {
            assert!(finding["cost_ns"].int() >= step - fixed_step, "{finding}");
        }
    }
}

#[test]
fn a_misaligned_size_is_named_and_its_products_are_far_from_the_peak() {
    let Some(report) = report("misaligned") else { return };
    assert_has(report["findings"].only()["evidence"].text(), "The sizes 50257, 2731 do not");
    let shapes = &report["steady"]["operators"].row("name", "aten::mm")["shapes"];
    let percent = |shape| {
        let share = shapes.row("input_shapes", shape)["share_of_peak_flops"].as_f64().unwrap();
        (100.0 * share).round()
    };
    assert_eq!(percent(json!([[16384, 1024], [1024, 50257]])), 9.0);
    assert_eq!(percent(json!([[16384, 1024], [1024, 3072]])), 67.0);
    // Each of the 16,384 tokens costs six FLOPs for each of the 90.6 million weights in products.
    let products = 6.0 * 16384.0 * 90.6e6 / 71.4e-3;
    let achieved = report["throughput"].only()["flops_per_s"].as_f64().unwrap();
    assert!((products..1.15 * products).contains(&achieved), "{achieved}");
}

#[test]
fn a_busy_gpu_with_good_kernels_has_its_true_step_and_no_finding() {
    for (name, step) in [("flash-attention", 16 * MS), ("healthy", 70_300 * US)] {
        let Some(report) = report(name) else { return };
        assert_near(&report["steps"].only()["median_ns"], step, 3.0);
        assert_eq!(report["findings"], json!([]), "{name}");
        assert_eq!(report["classes"][0]["class"], "matrix_product");
    }
}

/// The job keeps logits of 8 × 1,024 × 32,000 numbers in each step. Its trace has only totals.
#[test]
fn a_leak_has_its_true_rate() {
    let Some(report) = report("leak") else { return };
    assert_eq!(report["steps"][0]["count"], 60);
    let growth = report["findings"].only();
    assert_eq!(json!([growth["kind"], growth["source"]]), json!(["memory_growth", null]));
    assert_eq!(report["memory"].only()["growth_bytes_per_step"], 8 * 1024 * 32_000 * 2);
}

#[test]
fn a_job_that_was_killed_is_said_to_lack_its_end() {
    let Some(report) = report("killed-in-hang") else { return };
    assert_has(report["warnings"].only()["message"].text(), "its last records may be missing");
    // That is true of the steps that the trace has: kernels run for a fifth of their time.
    assert_eq!(report["findings"].columns("kind phase"), json!([["launch_bound", "steps"]]));
}

#[test]
fn a_rank_that_is_late_once_gets_no_mean_step() {
    let Some(report) = report("late-rank") else { return };
    let finding = &report["findings"][0];
    assert_eq!(fields(finding, "kind rank"), json!(["straggler", 1]));
    assert_has(finding["evidence"].text(), "for 5.0 s in each step in which it is late");
}
