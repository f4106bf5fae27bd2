//! `report` on files in `tests/data` whose right answers are known from elsewhere.

use serde_json::{Value, json};

use crate::support::*;

/// The median steps that tools/gpu/culprits.py timed itself, while it was recorded on an H100.
fn measured_step(name: &str) -> i64 {
    serde_json::from_str::<Value>(include_str!("answers/culprits.json")).unwrap()[name].int()
}

fn report_on_culprit(name: &str) -> Value {
    let report = Lab::new().report(&format!("data/culprits/{name}.pftrace"));
    assert_eq!(report["warnings"], json!([]));
    assert_near(&report["steps"][0]["median_ns"], measured_step(name), 3.0);
    report
}

#[test]
fn a_healthy_job_on_an_h100_has_no_finding() {
    assert_eq!(report_on_culprit("healthy")["findings"], json!([]));
}

#[test]
fn on_an_h100_the_first_finding_is_the_planted_fault_with_its_measured_cost() {
    for (name, kind, words) in [
        // This recording has no ranges and no stacks, so nothing in it shows the loader.
        ("loader", "host_stall", "while the host launches nothing"),
        ("loader-system", "input_stall", "for the thread pt_data_pin (the DataLoader)"),
        ("item", "synchronization", "after synchronizations"),
        ("pageable", "pageable_copy", "pageable host memory"),
    ] {
        let first = &report_on_culprit(name)["findings"][0];
        assert_eq!(first["kind"], kind);
        assert_has(first["summary"].text(), words);
        assert_near(&first["cost_ns"], measured_step(name) - measured_step("healthy"), 10.0);
    }
}

#[test]
fn backward_owns_the_autograd_threads_work() {
    let ranges = &Lab::new().report("data/format-1/train.pftrace")["ranges"];
    assert_near(&ranges.row("name", "backward")["gpu_ns"], 48 * MS, 2.0);
    let step = ranges.row("name", "step");
    let inside = json!(["forward", "backward", "optimizer"].map(|name| ranges.row("name", name)));
    assert_eq!(step["gpu_ns"], inside.sum("gpu_ns"));
    assert_eq!(inside.column("depth"), [step["depth"].int() + 1; 3]);
}

#[test]
fn start_up_does_not_hide_that_decoding_is_launch_bound() {
    let report = Lab::new().report("data/format-1/generate.pftrace");
    assert_eq!(report["findings"][0]["kind"], "launch_bound");
    assert!(report["steps"][0]["warm_up"].int() > 0);
}

#[test]
fn waits_from_outside_a_capture_range_raise_no_warning() {
    assert_eq!(Lab::new().report("data/format-1/jax.pftrace")["warnings"], json!([]));
}

#[test]
fn xlas_scopes_lose_their_wrapping() {
    let names = Lab::new().report("data/format-1/jax.pftrace")["ranges"].column("name");
    assert!(names.contains(&json!("jit_train_step")));
    assert!(names.contains(&json!("jit(train_step)/jvp(layer1)/dot_general")));
    names.iter().for_each(|name| assert_lacks(name.text(), "#"));
}

#[test]
fn replayed_nodes_keep_their_operators() {
    let report = Lab::new().report("data/format-1/compiled-graphs.pftrace --top 1000");
    let launches_work = |row: &&Value| {
        ["aten::", "triton"].iter().any(|start| row["name"].text().starts_with(start))
    };
    let operators =
        Value::from_iter(report["operators"].rows().iter().filter(launches_work).cloned());
    assert!(operators.sum("count") >= report["kernels"].sum("count"));
}

#[test]
fn both_of_jaxs_files_give_its_steps_and_scopes() {
    for name in ["vm.xplane.pb", "vm.trace.json.gz"] {
        let report = Lab::new().report(&format!("data/jax/{name}"));
        let steps = report["steps"].only();
        assert_eq!((steps["range"].text(), steps["durations_ns"].rows().len()), ("train", 4));
        assert_eq!(report["operators"].row("name", "jit(f)/layer1/dot_general")["count"], 8);
        assert_eq!(fields(&report, "syncs warnings"), json!([[], []]));
    }
}

#[test]
fn faults_in_the_data_are_warned_of_before_and_after_converting() {
    for (name, kind, words) in [
        ("gpu-rows-stop", "launches_without_work", "8 of 10 launches have no work"),
        ("impossible-duration", "impossible_duration", "`small` at "),
    ] {
        let (lab, source) = (Lab::new(), format!("data/faults/{name}.json"));
        lab.convert(&source);
        for path in [&source, "out.pftrace"] {
            let report = lab.report(path);
            let warning = report["warnings"].only();
            assert_eq!(warning["kind"], kind);
            assert_has(warning["message"].text(), words);
            assert_has(&lab.succeed(&format!("report {path}")).stdout, words);
        }
    }
}
