//! Reads files into which people have merged several ranks, whose ids may be equal.

use serde_json::{Value, json};

use crate::support::kineto::{call, kernel, plain_file, with};
use crate::support::*;

#[test]
fn ranks_are_told_by_the_labels_in_their_pids() {
    let (lab, file) = (Lab::new(), "data/faults/merged-labelled-pids.json");
    let (records, said) = lab.convert(file);
    assert_eq!(records.launches(), [("rank0_kernel", 100, 1000), ("rank1_kernel", 101, 1500)]);
    assert_has(&said, "2 host calls");
    assert_eq!(lab.convert(&format!("{file} --ranks 1")).0.work_names(), ["rank1_kernel"]);
}

#[test]
fn labels_may_have_other_forms() {
    for label in ["rank RANK", "rankRANK_PID", "nodeRANK:PID"] {
        let events = [0, 1].map(|rank| {
            kineto::launch(&format!("k{rank}"), 1, 1000 + rank).map(|event| {
                let label = label.replace("RANK", &rank.to_string());
                let pid = label.replace("PID", &event["pid"].to_string());
                with(event, json!({"pid": pid}))
            })
        });
        let (records, _) = Lab::new().convert_bytes(plain_file(events.concat()));
        let launches = Vec::from_iter(records.launches().iter().map(|&(name, _, ts)| (name, ts)));
        assert_eq!(launches, [("k0", 1000), ("k1", 1001)], "{label}");
        assert_eq!(records.gpus_processes_and_launches(), [2, 2, 2], "{label}");
    }
}

/// Returns the two events of Kineto's own arrow from a call to its kernel.
fn arrow(id: u64, call: &Value, kernel: &Value) -> [Value; 2] {
    [("s", call), ("f", kernel)].map(|(phase, at)| {
        json!({
            "ph": phase, "cat": "ac2g", "name": "ac2g", "id": id,
            "pid": at["pid"], "tid": at["tid"], "ts": at["ts"],
        })
    })
}

#[test]
fn ranks_with_equal_correlation_ids_keep_their_own_arrows() {
    type SortKey = fn(&Value) -> i64;
    let as_written: SortKey = |_| 0;
    let kernels_first: SortKey = |event| (event["cat"] != "kernel").into();
    let by_time: SortKey = |event| event["ts"].int();
    for (gpus, order) in
        [([0, 1], as_written), ([0, 0], as_written), ([0, 0], kernels_first), ([1, 0], by_time)]
    {
        let (mut events, mut expected) = (Vec::new(), Vec::new());
        for (rank, delays) in [(0, [1, 60, 1]), (1, [10, 10, 10])] {
            for (id, delay) in (1..).zip(delays) {
                let (name, pid) = (format!("k{rank}{id}"), 100 + rank);
                let ts = 1000 * id + 3 * u64::from(rank);
                let call = call("cudaLaunchKernel", id, ts, pid);
                let kernel = kernel(&name, id, ts + delay, gpus[rank as usize]);
                let arrow = arrow(id, &call, &kernel);
                events.extend([[call, kernel], arrow].concat());
                expected.push((name, pid, ts));
            }
        }
        events.sort_by_key(order);
        let (records, _) = Lab::new().convert_bytes(plain_file(events));
        assert_eq!(json!(records.launches()), json!(expected));
        assert_eq!(records.gpus_processes_and_launches(), [2, 2, 6]);
    }
}

#[test]
fn too_many_ranks_to_compare_in_full_still_keep_their_own_arrows() {
    let (mut events, mut expected) = (Vec::new(), Vec::new());
    for rank in 0..1100 {
        let (name, pid, ts) = (format!("k{rank:04}"), 10_000 + rank, 1000 + u64::from(rank));
        events.extend([call("cudaLaunchKernel", 1, ts, pid), kernel(&name, 1, ts + 2000, rank)]);
        expected.push((name, pid, ts));
    }
    let (records, _) = Lab::new().convert_bytes(plain_file(events));
    assert_eq!(json!(records.launches()), json!(expected));
}
