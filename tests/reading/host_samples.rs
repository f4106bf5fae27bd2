//! What the findings make of the samples of the host's threads.

use gpufetto::test_support::records::ThreadState;
use serde_json::{Value, json};

use crate::support::*;

const METRIC: &str = "train.py(20): main > train.py(7): score";
const COMPILER: &str = "train.py(9): main > torch/_dynamo/convert_frame.py(1): _compile";

fn stalled(stall: impl Fn(&mut Job)) -> Job {
    Job::with_steps(8, |job, _| {
        stall(job);
        compute(job);
        job.synchronize();
    })
}

fn source_of(finding: &Value) -> Value {
    json!([finding["source"]["file"], finding["source"]["line"]])
}

#[test]
fn a_stack_says_what_kind_of_stall_it_is() {
    let import = "train.py(9): main > <frozen importlib._bootstrap>(1): _find_and_load";
    for (stack, kind, evidence) in [
        (COMPILER, "compilation", "set off by train.py:9"),
        (
            "train.py(9): main > torch/utils/data/dataloader.py(1): __next__",
            "input_stall",
            "train.py:9",
        ),
        (import, "host_stall", "importing modules"),
        ("train.py(9): main > torch/serialization.py(1): load", "host_stall", "reading files"),
        (
            "train.py(9): main > torch/serialization.py(1): save",
            "host_stall",
            "saving a checkpoint",
        ),
        ("train.py(9): tokenize", "host_stall", "The thread runs"),
    ] {
        let report = stalled(|job| job.sampled(20_000, [Sample::running(stack)])).report("");
        let finding = report["findings"].only();
        assert_finding(finding, kind, 20 * MS, evidence);
        assert_eq!(source_of(finding), json!(["train.py", 9]), "{stack}");
    }
}

#[test]
fn code_between_steps_is_blamed_even_if_a_lead_would_have_hidden_it() {
    let report = stalled(|job| job.sampled(4000, [Sample::running(METRIC)])).report("");
    assert_finding(report["findings"].only(), "host_stall", 4 * MS, "train.py:7 (score)");
}

#[test]
fn within_a_step_the_wait_that_took_the_lead_is_blamed() {
    let job = Job::with_steps(8, |job, _| {
        compute(job);
        job.synchronize();
        job.sampled(4000, [Sample::running(METRIC)]);
        compute(job);
    });
    assert_eq!(job.report("")["findings"].only()["kind"], "synchronization");
}

#[test]
fn host_code_that_the_gpu_does_not_wait_for_is_no_finding() {
    let job = Job::with_steps(8, |job, _| {
        compute(job);
        job.sampled(8000, [Sample::running(METRIC).collecting()]);
        compute(job);
        job.synchronize();
    });
    assert_eq!(job.report("")["findings"], json!([]));
}

#[test]
fn a_busy_thread_that_holds_nobody_up_is_not_blamed() {
    let job = stalled(|job| {
        let upload = Sample::running("train.py(3): upload").asleep_in("recvfrom");
        job.sampled(20_000, [upload, Sample::running("log.py(5): format").on_thread(7)]);
    });
    let report = job.report("");
    assert_finding(report["findings"].only(), "host_stall", 20 * MS, "sleeps in `recvfrom`");
    assert_eq!(source_of(&report["findings"][0]), json!(["train.py", 3]));
}

#[test]
fn another_threads_collection_is_a_collection_and_not_contention() {
    let job = stalled(|job| {
        let collector = Sample::running("log.py(5): format").on_thread(7).collecting();
        job.sampled(20_000, [Sample::running(METRIC).waiting_for_gil(7).collecting(), collector]);
    });
    let report = job.report("");
    assert_finding(report["findings"].only(), "garbage_collection", 20 * MS, "the thread 7");
    assert_eq!(source_of(&report["findings"][0]), json!(["log.py", 5]));
}

#[test]
fn a_compilers_own_garbage_counts_as_compilation() {
    let job = stalled(|job| {
        job.sampled(12_000, [Sample::running(COMPILER)]);
        job.sampled(8000, [Sample::running(COMPILER).collecting()]);
    });
    assert_finding(job.report("")["findings"].only(), "compilation", 20 * MS, "train.py:9");
}

#[test]
fn the_kernels_that_a_compiler_times_count_as_compilation() {
    let job = stalled(|job| {
        job.sampled(12_000, [Sample::running(COMPILER)]);
        job.python("triton/runtime/autotuner.py(1): _bench", |job| {
            for _ in 0..16 {
                job.launch("candidate", 400);
                job.synchronize();
                job.host(100);
            }
        });
    });
    assert_finding(&job.report("")["findings"][0], "compilation", 20 * MS - 100 * US, "autotuning");
}

#[test]
fn a_thread_with_no_stack_still_has_its_state() {
    let report =
        stalled(|job| job.sampled(20_000, [Sample::running("").asleep_in("read")])).report("");
    let finding = report["findings"].only();
    assert_finding(finding, "host_stall", 20 * MS, "was not recorded. The thread sleeps in `read`");
    assert_eq!(finding["source"], json!(null));
}

#[test]
fn a_checkpoint_that_makes_no_gpu_call_is_found_by_its_samples() {
    let job = Job::with_steps(12, |job, step| {
        job.python("train.py(2): main", |job| {
            compute(job);
            job.synchronize();
        });
        if step % 5 == 4 {
            let save = "train.py(30): main > train.py(12): save_checkpoint";
            job.sampled(50_000, [Sample::running(save)]);
            // This sample has lost its inner frames, and must not cut the checkpoint in two.
            job.sampled(1000, [Sample::running("train.py(30): main")]);
            job.sampled(49_000, [Sample::running(save)]);
        }
    });
    let report = job.report("");
    assert_finding(&report["findings"][0], "checkpoint", 200 * MS, "train.py:12 (save_checkpoint)");
    assert_has(report["findings"][0]["summary"].text(), "for 2 checkpoints");
    assert_eq!(source_of(&report["findings"][0]), json!(["train.py", 30]));
}

#[test]
fn a_straggler_gets_the_same_causes() {
    let holder = Sample::running("log.py(5): format").on_thread(7);
    let own = || Sample::running(METRIC);
    let load = Sample::running("train.py(9): main > torch/serialization.py(1): load");
    for (samples, cause, source) in [
        (vec![own()], "it was in host code at train.py:7 (score).", json!(["train.py", 7])),
        (vec![own().collecting()], "it was collecting garbage.", json!(["train.py", 7])),
        (
            vec![own().waiting_for_gil(7), holder],
            "it was waiting for the GIL.",
            json!(["log.py", 5]),
        ),
        (vec![Sample::running(COMPILER)], "it was compiling.", json!(["train.py", 9])),
        (vec![load], "it was reading files at train.py:9 (main).", json!(["train.py", 9])),
        (
            vec![own().in_state(ThreadState::Runnable)],
            "it was waiting for a CPU.",
            json!([null, null]),
        ),
    ] {
        let lab = Lab::new();
        let cluster = Cluster::new(3).steps(8, |job, _| {
            if job.rank == 1 {
                job.sampled(20_000, samples.clone());
            }
            compute(job);
        });
        cluster.save(&lab);
        let report = lab.report("job");
        let first = &report["findings"][0];
        assert_eq!(fields(first, "kind rank"), json!(["straggler", 1]));
        assert_has(first["summary"].text(), cause);
        assert_eq!(source_of(first), source, "{cause}");
    }
}
