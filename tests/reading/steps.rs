//! Steps are the passes of a program's loop, however the program marks them or fails to.

use serde_json::{Value, json};

use crate::support::*;

/// Launches one pass of a transformer, with the kernels that come before and after its layers.
fn pass(job: &mut Job) {
    job.launch("lookup", 100);
    for _ in 0..12 {
        for kernel in ["norm", "qkv", "flash_fwd_kernel", "projection", "mlp"] {
            job.launch(kernel, 100);
        }
    }
    job.launch("head", 300);
    job.launch("sample", 100);
    job.synchronize();
}

fn passes(count: usize) -> Job {
    let mut job = Job::new(0);
    (0..count).for_each(|_| pass(&mut job));
    job
}

#[test]
fn the_layers_of_one_or_two_passes_are_no_steps() {
    assert_eq!(passes(1).report("")["steps"], json!([]));
    assert_eq!(passes(2).report("")["steps"], json!([]));
    let report = passes(5).report("");
    assert_eq!(report["steps"].only()["count"], 5);
    assert_near(&report["steps"][0]["median_ns"], 6500 * US, 1.0);
}

#[test]
fn repeats_inside_one_forward_are_layers_whatever_they_do() {
    let experts = |job: &mut Job| {
        for _ in 0..10 {
            compute(job);
            job.copy("Memcpy DtoH (Device -> Pageable)", 2, 8);
            job.synchronize();
        }
    };
    for (function, steps) in [("model.py(9): forward", 0), ("run.py(9): main", 1)] {
        let mut job = Job::new(0);
        job.python(function, experts);
        assert_eq!(job.report("")["steps"].rows().len(), steps, "{function}");
    }
}

#[test]
fn a_zoom_into_part_of_a_step_has_no_steps() {
    let mut marked = Job::new(0);
    (0..5).for_each(|_| marked.range("step", |job| (0..5).for_each(|_| compute(job))));
    marked.synchronize();
    for (job, part, whole) in [
        (passes(5), "--from 8ms --to 12ms", "--from 6ms --to 20ms"),
        (marked, "--from 55ms --to 95ms", "--from 49ms --to 151ms"),
    ] {
        assert_eq!(job.report(part)["steps"], json!([]));
        assert_eq!(job.report(whole)["steps"].only()["count"], 2);
    }
}

#[test]
fn a_zoom_that_begins_in_a_stall_still_finds_it() {
    let job = Job::with_steps(6, |job, _| {
        job.range("tokenize", |job| job.host(40_000));
        compute(job);
        job.synchronize();
    });
    let report = job.report("--from 60ms --to 95ms");
    assert_finding(report["findings"].only(), "host_stall", 30 * MS, "tokenize");
}

#[test]
fn the_ranges_of_engines_give_the_kinds_of_step() {
    for [prefill, decode] in [
        ["step[EXTEND bs=1 toks={}]", "step[DECODE bs={}]"],
        ["execute_context_1({})_generation_0(0)", "execute_context_0(0)_generation_{}(9)"],
        [
            "[Executor] _forward_step {}: 1 ctx reqs, 0 gen reqs",
            "[Executor] _forward_step {}: 0 ctx reqs, 3 gen reqs",
        ],
    ] {
        let mut job = Job::new(0);
        for step in 1..=12 {
            let (name, length) = if step % 6 == 1 { (prefill, 30_000) } else { (decode, 2000) };
            job.range(&name.replace("{}", &step.to_string()), |job| job.launch("model", length));
        }
        let report = job.report("");
        let kinds = report["steps"].only()["kinds"].columns("phase count median_ns");
        assert_eq!(kinds[0], json!(["decode", 10, 2 * MS]), "{decode}");
        assert_eq!(
            json!([kinds[1][0], kinds[1][1], report["findings"]]),
            json!(["prefill", 2, []])
        );
    }
}

#[test]
fn a_decoder_in_a_training_loop_is_not_a_servers_step() {
    let mut job = Job::new(0);
    for _ in 0..8 {
        job.range("decode", |job| job.launch("jpeg", 500));
        compute(&mut job);
    }
    let report = job.report("");
    assert_eq!(fields(report["steps"].only(), "range median_ns"), json!([null, 10_500 * US]));
    assert_eq!(report["steps"][0]["kinds"].column("phase"), ["steps"]);
}

#[test]
fn step_takes_a_pattern() {
    let mut job = Job::new(0);
    for name in ["round a", "round b", "round c"] {
        job.range(name, compute);
    }
    assert_eq!(job.report("--step round*")["steps"].only()["count"], 3);
    for name in ["step", "step*", "step[DECODE]"] {
        let report = Lab::new().report(&format!("data/judged/layers-as-steps.json --step {name}"));
        assert_eq!(report["steps"].only()["count"], 2);
    }
}

#[test]
fn an_unknown_range_lists_those_that_exist() {
    let lab = Lab::new();
    for flag in ["--step", "--range"] {
        let error = lab.fail(&format!("report data/judged/prefill-decode.json {flag} token"));
        assert_has(&error, "no range named `token`, only `step[DECODE]`, `step[EXTEND]`");
    }
}

#[test]
fn a_round_of_optimizers_is_one_step() {
    let median_step = |round: &dyn Fn(&mut Job, u32)| -> Value {
        let mut job = Job::new(0);
        (0..24).for_each(|step| round(&mut job, step));
        job.report("")["steps"].only()["median_ns"].clone()
    };
    let train = |job: &mut Job, class: &str, kernels: usize| {
        (0..kernels).for_each(|_| job.launch("gemm", 1000));
        job.range(&format!("Optimizer.step#{class}.step"), |job| job.launch("update", 1000));
    };
    let with_a_critic = |job: &mut Job, _| {
        (0..3).for_each(|_| train(job, "RMSprop", 2));
        train(job, "Adam", 8);
    };
    assert_eq!(median_step(&with_a_critic), 18 * MS);
    let of_one_class =
        |job: &mut Job, _| [2, 8].into_iter().for_each(|size| train(job, "Adam", size));
    assert_eq!(median_step(&of_one_class), 12 * MS);
    // More work in every fourth step is no second optimizer.
    let with_evaluation =
        |job: &mut Job, step| train(job, "Adam", if step % 4 == 3 { 30 } else { 8 });
    assert_eq!(median_step(&with_evaluation), 9 * MS);
}

#[test]
fn whole_graphs_are_steps_although_other_kernels_outnumber_them() {
    let mut job = Job::new(0);
    for _ in 0..4 {
        pass(&mut job);
        (0..10).for_each(|_| job.launch("CUDA graph 1", 2000));
    }
    assert_eq!(job.report("")["steps"].only()["median_ns"], 2 * MS);
}

#[test]
fn the_download_after_a_loop_is_not_its_last_step() {
    let mut job = Job::new(0);
    (0..10).for_each(|_| compute(&mut job));
    job.copy("Memcpy DtoH (Device -> Pinned)", 20_000, 1 << 28);
    assert_eq!(fields(job.report("")["steps"].only(), "count outliers"), json!([10, []]));
}
