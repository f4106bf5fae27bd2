//! `report` on other people's traces, which are kept beside the repository. The answers are
//! model-labelled, from the raw files and from TraceLens's reference tables.

use serde_json::{Value, json};

use crate::support::*;

fn report(name: &str) -> Option<Value> {
    Some(Lab::new().report(&shared(&format!("traces/{name}"))?))
}

#[test]
fn one_pass_of_an_engine_is_one_step() {
    for (name, step, kinds) in [
        ("judged/tl-vllm-piecewise.json.gz", 156 * MS, json!([])),
        ("judged/tl-sglang-prefilldecode.json.gz", 494 * MS, json!(["held_back"])),
        ("nvidia-b200-multimem.json.gz", 83 * MS, json!(["launch_bound", "host_stall"])),
    ] {
        let Some(report) = report(name) else { return };
        assert_near(report["steps"].only()["durations_ns"].only(), step, 5.0);
        assert_eq!(json!(report["findings"].column("kind")), kinds, "{name}");
    }
}

#[test]
fn a_gap_before_the_step_is_told_with_no_cause() {
    let Some(report) = report("judged/tl-sglang-prefilldecode.json.gz") else { return };
    let finding = report["findings"].only();
    assert_finding(finding, "held_back", 493 * MS, "does not show");
    assert_eq!(fields(finding, "phase source"), json!(["before_steps", null]));
}

#[test]
fn offloaded_layers_are_no_steps() {
    let Some(report) = report("nsys-h100-2gpu.sqlite.gz") else { return };
    assert_eq!(report["steps"], json!([]));
    assert_eq!(report["findings"].only()["kind"], "exposed_copy");
}

#[test]
fn a_gpu_with_only_copies_has_no_steps() {
    let Some(report) = report("judged/tl-jax-conv.xplane.pb") else { return };
    assert_eq!(report["steps"].columns("gpu count"), json!([[7, 5]]));
}

#[test]
fn a_read_just_after_a_long_wait_is_not_blamed_for_it() {
    let Some(report) = report("judged/tl-mi300-qwen.json.gz") else { return };
    let evidence = report["findings"].row("kind", "synchronization")["evidence"].text();
    assert_has(evidence, "due to hipDeviceSynchronize");
    assert_lacks(evidence, "aten::item");
}

#[test]
fn a_slow_launch_is_not_host_code() {
    for (name, call, longest) in [
        ("judged/hta-alexnet.json.gz", "cudaLaunchKernel", 3060 * MS),
        ("amd-mi250-minitoy.json.gz", "hipLaunchKernel", 6500 * US),
    ] {
        let Some(report) = report(name) else { return };
        let finding = report["findings"].row("kind", "slow_call");
        assert_has(finding["evidence"].text(), call);
        assert_near(&finding["duration_ns"], longest, 1.0);
        assert!(!report["findings"].column("kind").contains(&json!("host_stall")));
    }
}

#[test]
fn a_step_that_starts_behind_earlier_kernels_is_not_slow() {
    let Some(report) = report("judged/hta-test.json.gz") else { return };
    assert_eq!(fields(report["steps"].only(), "count warm_up outliers"), json!([6, 0, []]));
}

#[test]
fn the_critical_path_has_no_more_copies_than_the_trace() {
    let Some(report) = report("judged/hta-negq.json.gz") else { return };
    let (path, steps) = (report["critical_path"].only(), report["steps"][0]["count"].int());
    assert!(path["copies_ns"].int() <= 48 * MS / steps, "{path}");
    let parts = fields(path, "compute_ns communication_ns copies_ns host_ns waiting_ns");
    assert_eq!(path["duration_ns"], parts.rows().iter().map(Json::int).sum::<i64>());
}

#[test]
fn the_frame_that_covers_a_stall_is_named() {
    let Some(report) = report("judged/tl-h100-timesformer.json.gz") else { return };
    assert_finding(&report["findings"][0], "host_stall", 217 * MS, "(preprocess)");
}

/// Nothing keeps the GPU waiting in these. But over half of Qwen's kernel time is in the eager
/// elementwise kernels of its norms and rotations, and the other trains in fp32 on a V100.
#[test]
fn traces_with_a_busy_gpu_have_findings_only_about_their_kernels() {
    for (name, kind) in [("tl-h100-qwen", "memory_bound"), ("hta-ns", "no_tensor_cores")] {
        let Some(report) = report(&format!("judged/{name}.json.gz")) else { return };
        assert_eq!(report["findings"].only()["kind"], kind, "{name}");
    }
}

#[test]
fn slow_kernels_are_found_in_the_files_of_other_tools() {
    for (name, kind, evidence) in [
        ("tl-h100-timesformer.json.gz", "unfused_attention", "12 times a step"),
        ("hta-negq.json.gz", "misaligned", "The size 2798 does not"),
        ("hta-test.json.gz", "no_tensor_cores", "volta_sgemm"),
        ("tl-jax-conv.xplane.pb", "layout_change", "input_transpose_fusion"),
        ("tl-mi300-qwen.json.gz", "memory_bound", "apply_rotary_pos_emb"),
    ] {
        let Some(report) = report(&format!("judged/{name}")) else { return };
        assert_has(report["findings"].row("kind", kind)["evidence"].text(), evidence);
    }
}

/// The trace begins with 13 ms of kernels from the step before, whose launches it lacks.
#[test]
fn kernels_of_an_earlier_step_do_not_count_for_a_chain() {
    let Some(report) = report("judged/tl-h100-qwen.json.gz") else { return };
    assert_has(report["findings"].only()["summary"].text(), "take 9.5 ms of the 35.2 ms step");
}

/// Its products are plain fp32, but the GPU waits for launches for three quarters of each step.
#[test]
fn a_launch_bound_job_is_not_told_to_speed_up_its_kernels() {
    let Some(report) = report("nvidia-h100-train.json.gz") else { return };
    assert_eq!(report["findings"].only()["kind"], "launch_bound");
}
