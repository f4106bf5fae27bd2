//! Who is blamed for the time that a kernel waits after its launch has returned.

use serde_json::Value;

use crate::support::*;

/// In each step the host waits for the GPU, and is then 20 µs late with a kernel that needs `wait`
/// microseconds more than usual to start.
fn report_on_late_launches(wait: i64) -> Value {
    let job = Job::with_steps(40, |job, _| {
        job.host(20);
        job.hold_gpu(wait);
        job.launch("jacobi", 10);
        job.synchronize();
    });
    job.report("")
}

#[test]
fn a_turn_of_an_unrecorded_process_is_not_blamed_on_a_late_host() {
    let report = report_on_late_launches(278);
    assert_finding(&report["findings"][0], "held_back", 280 * US, "does not show");
    let of_host = report["findings"].rows()[1..].iter().map(|finding| finding["cost_ns"].int());
    assert!(of_host.sum::<i64>() <= 30 * US, "{}", report["findings"]);
}

#[test]
fn the_ordinary_latency_of_a_late_launch_is_the_hosts() {
    let report = report_on_late_launches(30);
    let kinds = report["findings"].column("kind");
    assert!(kinds.iter().all(|kind| kind == "synchronization" || kind == "launch_bound"));
    assert!(report["findings"].sum("cost_ns") > 50 * US, "{}", report["findings"]);
}

#[test]
fn a_turn_of_an_unrecorded_process_is_no_reason_to_fuse_queued_kernels() {
    let job = Job::with_steps(40, |job, _| {
        job.launch("first", 100);
        job.hold_gpu(278);
        job.launch("second", 100);
    });
    assert_finding(job.report("")["findings"].only(), "held_back", 278 * US, "before second");
}
