//! GPU idle time by host stack.

use gpufetto::test_support::records::ThreadState;

use crate::support::*;

const TOKENIZE: &str = "train.py(3): main > train.py(14): tokenize";

#[test]
fn samples_keep_their_place_among_the_launches_of_a_converted_trace() {
    let job = Job::with_steps(1, |job, _| {
        job.sampled(2000, [Sample::running(TOKENIZE).collecting()]);
        let holder = Sample::running("").on_thread(7).in_state(ThreadState::Runnable);
        job.sampled(3000, [Sample::running(TOKENIZE).waiting_for_gil(7), holder]);
        job.launch("embed", 1000);
    });
    let (records, _) = Lab::new().convert_bytes(job.to_trace());
    let launch = records.work[0].launch.unwrap();
    let samples = records.samples.iter().map(|sample| {
        let [start, end] = [sample.time.start, sample.time.end].map(|time| (launch - time) / 1000);
        (sample.thread.0, start, end, sample.title())
    });
    let mut samples = Vec::from_iter(samples);
    samples.sort();
    let expected = [
        (7, 3000, 0, "waiting for a CPU"),
        (100, 3000, 0, "waiting for the GIL"),
        (100, 5000, 3000, "garbage collection"),
    ];
    assert_eq!(samples, expected);
    assert_eq!(job.report("")["kernels"].only()["name"], "embed");
}
