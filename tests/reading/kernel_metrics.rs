//! `report` on real kernel metrics. The trace has two seconds of `ten_kernels.py mixed graph` on an
//! H200, so each kernel runs once in a step, between two others.

use serde_json::{Value, json};

use crate::support::*;

const TRACE: &str = "data/kernel-metrics/ten-kernels.pftrace";

fn metrics_of<'a>(report: &'a Value, part_of_name: &str) -> &'a Value {
    let mut kernels = report["steady"]["kernels"].rows().iter();
    &kernels.find(|kernel| kernel["name"].text().contains(part_of_name)).unwrap()["metrics"]
}

/// The shares of the tensor cores and of DRAM are Nsight Compute's, from the same GPU.
#[test]
fn kernels_that_are_shorter_than_a_sample_get_nsight_computes_shares() {
    let report = Lab::new().report(TRACE);
    for (name, bound, tensor, dram) in [
        ("simt_sgemm", "instructions", 0.0, 4.0),
        ("s1688gemm", "nothing", 33.0, 2.0),
        ("tst_256x128", "tensor_cores", 90.0, 13.0),
        ("erfinv", "memory", 1.0, 81.0),
        ("MulFunctor", "memory", 0.0, 84.0),
        ("softmax", "memory", 0.0, 75.0),
        ("hsh_256x128", "tensor_cores", 73.0, 7.0),
    ] {
        let metrics = metrics_of(&report, name);
        assert_eq!(metrics["bound"], bound, "{name}");
        for (key, expected) in [("tensor_pipe", tensor), ("dram_throughput", dram)] {
            let percent = metrics[key]["percent"].as_f64().unwrap();
            assert!((percent - expected).abs() <= 10.0, "{name}: {key} is {percent}");
        }
    }
}

#[test]
fn a_kernel_of_five_microseconds_between_long_ones_gets_no_verdict() {
    let report = Lab::new().report(TRACE);
    assert_eq!(fields(metrics_of(&report, "silu"), "bound of_peak"), json!(["unsure", null]));
}

#[test]
fn a_gpu_that_only_the_job_used_gets_no_warning() {
    assert_eq!(Lab::new().report(TRACE)["warnings"], json!([]));
}
