//! Traces of an unusual shape get a result from `report` and `diff`, or a refusal that names a
//! limit.

use serde_json::json;

use crate::support::kineto::{call, kernel, launch, plain_file};
use crate::support::*;

#[test]
fn a_process_with_too_many_gpus_is_refused_with_the_limit() {
    let lab = Lab::new();
    let file = |gpus: u32| {
        plain_file((0..gpus).flat_map(|gpu| {
            let (correlation, time) = (u64::from(gpu) + 1, u64::from(gpu) * 100);
            [
                call("cudaLaunchKernel", correlation, time, 100_000),
                kernel("k", correlation, time + 10, gpu),
            ]
        }))
    };
    lab.write("most.json", file(256));
    lab.write("more.json", file(257));
    assert_eq!(lab.report("most.json")["gpus"].rows().len(), 256);
    for command in ["report more.json", "diff most.json more.json"] {
        assert_has(
            &lab.fail(command),
            "more.json: one of its processes uses 257 GPUs, and the limit is 256",
        );
    }
}

#[test]
fn diff_refuses_a_trace_with_too_many_kernel_names() {
    let lab = Lab::new();
    let kernels =
        (1..=100_001).map(|number| kernel(&format!("k{number}"), number, number * 100, 0));
    lab.write("many.json", plain_file(kernels));
    assert_has(
        &lab.fail("diff many.json many.json"),
        "many.json: it has more than 100000 different kernel names, the limit for `diff`",
    );
}

#[test]
fn ranges_that_nest_too_deep_keep_their_names_and_their_work() {
    const DEPTH: u64 = 300;
    let lab = Lab::new();
    let file = |name: &str| {
        plain_file((0..DEPTH).flat_map(|level| {
            let range = json!({"ph": "X", "cat": "user_annotation", "name": format!("level {level}"),
                "pid": 100, "tid": 100, "ts": level * 100, "dur": (DEPTH - level) * 200});
            [range].into_iter().chain(launch(name, level + 1, level * 100 + 10))
        }))
    };
    lab.write("a.json", file("a"));
    lab.write("b.json", file("b"));
    let report = lab.report("a.json");
    assert_eq!(report["warnings"].column("kind"), ["deep_ranges"]);
    assert_eq!(report["ranges"][0]["count"], DEPTH);
    assert_eq!(fields(report["ranges"].row("name", "level 299"), "depth count"), json!([255, 1]));
    assert_eq!(
        lab.succeed("diff --json a.json b.json").json()["changes"].column("name"),
        ["a", "b"]
    );
}

#[test]
fn a_small_file_that_unpacks_to_a_huge_one_is_refused_with_the_limit() {
    let lab = Lab::new();
    let spaces = zstd::encode_all(&vec![b' '; 1 << 20][..], 1).unwrap();
    let start = zstd::encode_all(&b"{\"traceEvents\": ["[..], 1).unwrap();
    let commas = [spaces, zstd::encode_all(&b","[..], 1).unwrap()].concat();
    lab.write("bomb.json.zst", [start, commas.repeat(2048)].concat());
    assert_has(&lab.fail("report bomb.json.zst"), "over 250 times its size, which is the limit");
}
