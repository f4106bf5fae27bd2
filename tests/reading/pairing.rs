//! Collectives and messages that their files do not number, and what `report` says once they are
//! paired.

use serde_json::{Value, json};

use crate::support::*;

fn report(input: &str) -> Value {
    Lab::new().report(&format!("data/ranks/{input}"))
}

/// Reports on a folder of two ranks, after `change` has had the text of each rank's file.
fn report_changed(folder: &str, change: impl Fn(u32, String) -> String) -> Value {
    let lab = Lab::new();
    for rank in 0..2 {
        let file = String::from_utf8(data(&format!("ranks/{folder}/rank{rank}.json"))).unwrap();
        lab.write(&format!("job/rank{rank}.json"), change(rank, file));
    }
    lab.report("job")
}

/// Sets the clock of rank 1 three seconds ahead.
fn with_wrong_clock(rank: u32, file: String) -> String {
    let base_time = 10_u64.pow(18) + u64::from(rank) * 3_000_000_000;
    file.replacen('{', &format!(r#"{{"baseTimeNanoseconds": {base_time}, "#), 1)
}

fn change_events(file: &str, change: impl FnOnce(&mut Vec<Value>)) -> String {
    let mut file: Value = serde_json::from_str(file).unwrap();
    change(file["traceEvents"].as_array_mut().unwrap());
    file.to_string()
}

fn exposed(report: &Value) -> &Value {
    report["findings"].row("kind", "exposed_communication")
}

#[test]
fn an_older_file_has_its_collectives_in_ranges() {
    let folder = "old-kineto-straggler";
    for report in [report(folder), report_changed(folder, with_wrong_clock)] {
        let totals = report["collectives"].columns("operation bytes paired transfer_ns");
        assert_eq!(totals, json!([["all_to_all", 1 << 20, 8, 8 * MS]]));
        let stragglers = report["stragglers"].columns("rank late_ns cause");
        assert_eq!(stragglers, json!([[1, 6 * MS, "compute"]]));
        assert_eq!(report["findings"][0]["kind"], "straggler");
        assert_has(exposed(&report)["summary"].text(), "6.0 ms of that is waiting for other ranks");
        assert_has(exposed(&report)["evidence"].text(), "all-to-all of 1.0 MiB takes 1.0 ms");
        assert_lacks(exposed(&report)["advice"].text(), "Overlap");
    }
}

#[test]
fn an_older_file_needs_no_shapes() {
    let report = report_changed("old-kineto-straggler", |_, file| file.replace("Input", "Other"));
    assert_eq!(report["collectives"].columns("bytes paired"), json!([[null, 8]]));
}

/// Each of these files has a random half of its rank's kernels, from two groups. Five are in both.
#[test]
fn real_older_files_are_paired_only_where_kernels_end_together() {
    let [Some(one), Some(other)] =
        [0, 1].map(|rank| shared(&format!("traces/nvidia-multirank-rank{rank}.json.gz")))
    else {
        return;
    };
    let report = Lab::new().report(&format!("{one} {other}"));
    assert_eq!([report["collectives"].sum("count"), report["collectives"].sum("paired")], [20, 10]);
    assert_eq!(report["stragglers"], json!([]));
    assert_has(exposed(&report)["evidence"].text(), "ranks that are not in the trace");
}

#[test]
fn a_pipeline_waits_for_its_other_stage() {
    for report in [report("pipeline"), report_changed("pipeline", with_wrong_clock)] {
        let finding = report["findings"].only();
        assert_has(finding["summary"].text(), "12.0 ms of that is waiting for the other stage");
        assert_has(finding["evidence"].text(), "One message of 1.0 MiB takes 99.0 µs");
        assert_has(finding["advice"].text(), "balance the stages");
        assert_lacks(finding["advice"].text(), "Overlap");
        assert_lacks(finding["advice"].text(), "send less");
        assert_eq!(report["collectives"].sum("paired"), 12);
    }
}

#[test]
fn an_older_file_names_the_ends_of_a_message_in_its_range() {
    let report = report_changed("old-kineto-straggler", |rank, file| {
        file.replace("all_to_all", ["recv 0<-1", "send 1->0"][rank as usize])
    });
    let totals = report["collectives"].columns("operation paired wait_ns");
    assert_eq!(totals, json!([["recv", 4, 24 * MS], ["send", 4, 0]]));
}

#[test]
fn one_rank_alone_cannot_tell_waiting_from_moving_data() {
    let report = report("pipeline/rank0.json");
    assert_has(exposed(&report)["evidence"].text(), "cannot tell waiting");
    assert_has(exposed(&report)["advice"].text(), "Record the same steps on all ranks");
}

#[test]
fn ranks_that_recorded_different_steps_are_lined_up() {
    let folder = "shifted-windows";
    for report in [report(folder), report_changed(folder, with_wrong_clock)] {
        assert_eq!(report["collectives"].columns("count paired wait_ns"), json!([[10, 8, 0]]));
        assert_eq!(fields(&report, "stragglers warnings"), json!([[], []]));
        let finding = report["findings"].only();
        assert_has(finding["summary"].text(), "is moving data");
        assert_has(finding["advice"].text(), "Overlap");
    }
}

/// These are the NCCL kernels that PyTorch's profiler recorded on an H200, from the GPU tests'
/// `collectives.py fsdp profile sleep`. The kernels of one collective end up to 7 ms apart.
#[test]
fn ranks_that_take_turns_on_one_gpu_are_paired() {
    let report = report("shared-gpu");
    assert_eq!(["count", "paired"].map(|key| report["collectives"].sum(key)), [336, 336]);
    assert_eq!(report["stragglers"].column("rank"), [1]);
}

#[test]
fn ranks_that_cannot_be_lined_up_are_not_paired() {
    let report = report_changed("shifted-windows", |rank, file| {
        change_events(&file, |events| {
            for event in events.iter_mut().filter(|_| rank == 1) {
                event["ts"] = json!(event["ts"].int() * 3);
            }
        })
    });
    assert_eq!(report["collectives"].sum("paired"), 0);
    assert_eq!(report["stragglers"], json!([]));
    assert_has(report["warnings"].row("kind", "unaligned_ranks")["message"].text(), "rank 1");
}

#[test]
fn a_host_waits_in_its_collective_for_the_late_rank() {
    for name in ["gloo:all_reduce", "MPI_Allreduce"] {
        let report = report_changed("host-collective", |rank, file| {
            with_wrong_clock(rank, file.replace("gloo:all_reduce", name))
        });
        let first = &report["findings"][0];
        assert_has(first["summary"].text(), "Rank 1 arrives 8.0 ms late");
        assert_has(first["evidence"].text(), &format!("rank 0 waiting in {name} for 8.0 ms"));
        assert_eq!(report["stragglers"].column("cause"), ["compute"]);
    }
}

#[test]
fn a_host_that_waits_beside_a_busy_gpu_blames_nobody() {
    let report = report_changed("host-collective", |_, file| {
        file.replace(r#""dur":4000"#, r#""dur":12100"#)
    });
    assert_eq!(report["collectives"].columns("on_host wait_ns"), json!([[true, 24 * MS]]));
    assert_eq!(report["stragglers"], json!([]));
}

#[test]
fn a_late_rank_that_changes_is_found_with_its_cause() {
    let report = report("rotating-straggler");
    let first = &report["findings"][0];
    assert_eq!(first["kind"], "rotating_straggler");
    assert_has(first["summary"].text(), "8.0 ms late in 100% of steps");
    assert_has(first["summary"].text(), "it was collecting garbage");
    assert_has(first["advice"].text(), "gc.collect()");
    assert_near(&first["cost_ns"], 8 * MS, 0.1);
    assert_eq!(report["stragglers"], json!([]));
    assert_has(exposed(&report)["evidence"].text(), "takes 199.0 µs");
}

#[test]
fn deepseeks_expert_kernels_communicate() {
    assert_eq!(exposed(&report("expert-comm.json"))["cost_ns"], 10 * MS);
}
