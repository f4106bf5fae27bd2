//! `report` and `diff` on traces in which only some replays of each graph were recorded by nodes.

use serde_json::{Value, json};

use crate::support::*;

const DECODE: &str = "format-2/decode.pftrace";

/// Launches a model whose kernels take 1 ms, of which `gemm` has 600 µs.
fn model(job: &mut Job) {
    job.launch("embed", 100);
    for _ in 0..3 {
        job.launch("gemm", 200);
        job.launch("norm", 50);
    }
    job.launch("pick", 150);
}

/// Each of 100 steps replays one graph and waits for it. One replay in `period` is sampled.
fn decoding(period: u32, nodes: impl Fn(&mut Job, u32)) -> Job {
    Job::with_steps(100, |job, step| {
        job.replay(1, step % period == 0, |job| nodes(job, step));
        job.synchronize();
    })
}

fn lab_with<const N: usize>(traces: [(&str, Vec<u8>); N]) -> Lab {
    let lab = Lab::new();
    traces.into_iter().for_each(|(name, trace)| lab.write(name, trace));
    lab
}

fn report(job: &Job, flags: &str) -> Value {
    lab_with([("job", job.to_sampled_trace())]).report(&format!("job {flags}"))
}

fn diff(before: &Job, after: &Job) -> Value {
    let lab =
        lab_with([("before", before.to_sampled_trace()), ("after", after.to_sampled_trace())]);
    lab.succeed("diff --json before after").json()
}

/// Checks that the ten kernels with the most time have their true counts, and their times to
/// within `percent`.
#[track_caller]
fn assert_like_full_recording(full: Vec<u8>, period: usize, percent: f64) {
    let lab = lab_with([("sampled", sample_graphs(&full, period)), ("full", full)]);
    let [full, sampled] = ["full", "sampled --top 1000"].map(|input| lab.report(input));
    for [full, sampled] in [[&full, &sampled], [&full["steady"], &sampled["steady"]]] {
        assert_eq!(full["kernels"].rows().len(), 10);
        for kernel in full["kernels"].rows() {
            let estimate = sampled["kernels"].row("name", kernel["name"].clone());
            assert_eq!(estimate["count"], kernel["count"], "{estimate}");
            assert_near(&estimate["total_ns"], kernel["total_ns"].int(), percent);
        }
        assert_lacks(&sampled["kernels"].to_string(), "CUDA graph");
    }
    assert_eq!(sampled["copies"].sum("count"), full["copies"].sum("count"));
    for line in full["stacks"].rows() {
        let is_same = |it: &&Value| fields(it, "file line") == fields(line, "file line");
        let estimate = sampled["stacks"].rows().iter().find(is_same).unwrap();
        assert_eq!(estimate["launches"], line["launches"], "{estimate}");
    }
    let [steps, sampled_steps] = [&full, &sampled].map(|report| report["steps"].only());
    assert_near(&sampled_steps["median_ns"], steps["median_ns"].int(), 1.0);
    assert_eq!(fields(sampled_steps, "count warm_up"), fields(steps, "count warm_up"));
    assert_eq!(sampled["warnings"], full["warnings"]);
    assert_eq!(sampled["findings"].column("kind"), full["findings"].column("kind"));

    let diff = lab.succeed("diff --json full sampled").json();
    let mut changes = diff["changes"].rows().iter();
    assert!(changes.all(|change| change["kind"] == "idle"), "{diff:#}");
    assert_eq!(diff["stacks"], json!([]));
}

#[test]
fn the_top_kernels_of_real_jobs_are_within_3_percent_of_a_full_recording() {
    for period in [10, 40] {
        assert_like_full_recording(data(DECODE), period, 3.0);
    }
    if let Some(path) = shared("jobs/serve.pftrace") {
        assert_like_full_recording(std::fs::read(path).unwrap(), 100, 3.0);
    }
}

#[test]
fn a_cold_first_replay_alone_gives_the_top_kernels_to_5_percent() {
    assert_like_full_recording(data(DECODE), 100, 5.0);
}

#[test]
fn the_text_and_the_page_mark_the_estimates() {
    let lab = lab_with([("job", sample_graphs(&data(DECODE), 10))]);
    insta::assert_snapshot!(lab.succeed("report job --html page --folded folded").stdout);
    let page = lab.read_text("page");
    assert_has(&page, "The trace has the kernels of 5 of 41 replays.");
    assert_has(&page, "GPU time by stack, estimated from the sampled replays");
    assert_has(&page, "<td>~624</td>");

    let weights = lab.read_text("folded");
    assert_lacks(&weights, "CUDA graph");
    let weights = weights.lines().map(|line| line.rsplit(' ').next().unwrap().parse::<i64>());
    let kernel_time = lab.report("job")["classes"].sum("total_ns");
    assert_near(&weights.map(Result::unwrap).sum::<i64>().into(), kernel_time, 1.0);
}

#[test]
fn each_graph_has_its_own_ratio_and_other_work_stays_exact() {
    let job = Job::with_steps(100, |job, step| {
        job.range("model", |job| job.replay(1, step % 50 == 0, model));
        job.launch("attention", 300);
        job.replay(2, true, |job| job.launch("small", 20));
        if step % 4 == 0 {
            job.range("tail", |job| {
                job.replay(3, step % 20 == 0, |job| job.copy(UPLOAD, 10, 1000))
            });
        }
        job.synchronize();
    });
    let report = report(&job, "");
    let kernel = |name: &str| report["kernels"].row("name", name);
    assert_eq!(fields(kernel("gemm"), "count total_ns is_estimate"), json!([300, 60 * MS, true]));
    for (name, time) in [("attention", 30 * MS), ("small", 2 * MS)] {
        assert_eq!(fields(kernel(name), "count total_ns"), json!([100, time]));
        assert_eq!(kernel(name).get("is_estimate"), None);
    }
    assert_eq!(report["copies"].columns("count bytes is_estimate"), json!([[25, 25_000, true]]));
    let range = report["ranges"].row("name", "model");
    assert_eq!(fields(range, "count gpu_ns is_estimate"), json!([800, 100 * MS, true]));
    let sampling = report["graph_sampling"].columns("graphs replays sampled_replays");
    assert_eq!(sampling, json!([[2, 125, 7]]));
    assert_eq!(report["warnings"], json!([]));
}

#[test]
fn an_estimate_lies_in_the_range_of_its_own_launch() {
    let job = Job::with_steps(30, |job, step| {
        let range = if step < 10 { "early" } else { "late" };
        job.range(range, |job| job.replay(1, step == 0, model));
    });
    let ranges = &report(&job, "")["ranges"];
    assert_eq!(ranges.row("name", "early")["gpu_ns"], 10 * MS);
    assert_eq!(ranges.row("name", "late")["gpu_ns"], 20 * MS);
}

#[test]
fn a_cold_first_replay_and_a_sample_that_was_cut_short_stand_only_for_themselves() {
    let job = decoding(33, |job, step| {
        job.launch("gemm", if step == 0 { 900 } else { 500 });
        if step != 99 {
            job.launch("pick", 100);
        }
    });
    let totals = report(&job, "")["kernels"].columns("name total_ns");
    assert_eq!(totals, json!([["gemm", (900 + 99 * 500) * US], ["pick", 99 * 100 * US]]));
}

#[test]
fn a_sample_that_was_held_up_stands_only_for_itself() {
    let held_up_at = |late: u32| {
        move |job: &mut Job, step| job.launch("wait", if step == late { 50_000 } else { 500 })
    };
    let kernels = &report(&decoding(33, held_up_at(33)), "")["kernels"];
    assert_eq!(kernels.columns("count total_ns"), json!([[100, (50_000 + 99 * 500) * US]]));
    let alone = report(&decoding(100, held_up_at(0)), "");
    assert_eq!(alone["kernels"].columns("name count"), json!([["wait", 1], ["CUDA graph 1", 99]]));
    assert_eq!(alone["warnings"].column("kind"), ["whole_graphs"]);
}

#[test]
fn a_scope_without_a_sample_takes_one_from_elsewhere() {
    let report = report(&decoding(100, |job, _| model(job)), "--from 50ms");
    let sampling = report["graph_sampling"].only();
    assert_eq!(fields(sampling, "sampled_replays step"), json!([0, null]));
    assert_eq!(report["kernels"].row("name", "gemm")["count"], 3 * sampling["replays"].int());
    assert_eq!(report["warnings"], json!([]));
}

#[test]
fn a_graph_with_no_sample_at_all_stays_one_kernel() {
    let job = Job::with_steps(20, |job, step| {
        job.replay(1, step % 10 == 0, model);
        job.replay(2, false, model);
    });
    let report = report(&job, "");
    assert_eq!(report["kernels"].row("name", "CUDA graph 2")["count"], 20);
    assert_lacks(&report["kernels"].to_string(), "CUDA graph 1");
    assert_has(report["warnings"].only()["message"].text(), "20 graph replays were recorded whole");
}

#[test]
fn a_sampled_step_is_like_the_others_and_its_cost_is_measured() {
    let lab = lab_with([("job", decoding(5, |job, _| model(job)).to_sampled_trace())]);
    assert_has(
        &lab.succeed("report job").stdout,
        "As measured, recording a replay's nodes adds 300.0 µs to a step of 1.1 ms (over 20 steps), \
         and 300.0 µs to a launch of 100.0 µs (over 20 launches).",
    );
    let report = lab.report("job");
    let steps = report["steps"].only();
    let usual = steps["durations_ns"][1].int();
    assert_eq!(steps["durations_ns"][5], usual + 300 * US);
    assert_eq!(
        fields(steps, "warm_up median_ns p90_ns max_ns outliers"),
        json!([0, usual, usual, usual, []])
    );
    assert_eq!(steps["kinds"].columns("phase count"), json!([["steps", 100]]));
    assert_eq!(steps["sampled_steps"].rows().len(), 20);
    assert_eq!(report["findings"], json!([]));
    let latency = report["latencies"].only();
    assert_eq!(fields(latency, "calls p99_ns"), json!([100, latency["median_ns"]]));

    let sampling = report["graph_sampling"].only();
    assert_eq!(sampling["step"], json!({"count": 20, "unsampled_ns": usual, "cost_ns": 300 * US}));
    assert_eq!(fields(&sampling["launch"], "unsampled_ns cost_ns"), json!([100 * US, 300 * US]));
    assert_lacks(report["tracer"].only()["advice"].text(), "graphs=");
}

#[test]
fn a_cost_that_noise_has_made_negative_is_not_measurable() {
    let job = Job::with_steps(100, |job, step| {
        job.host(if step % 5 == 0 { 0 } else { 320 });
        job.replay(1, step % 5 == 0, model);
        job.synchronize();
    });
    let lab = lab_with([("job", job.to_sampled_trace())]);
    assert!(lab.report("job")["graph_sampling"].only()["step"]["cost_ns"].int() < 0);
    assert_has(&lab.succeed("report job").stdout, "adds no measurable time to a step of");
}

#[test]
fn a_step_that_stalls_is_slow_although_it_has_a_sample() {
    let job = Job::with_steps(100, |job, step| {
        job.host(if step == 50 { 1_500_000 } else { 0 });
        job.replay(1, step % 25 == 0, model);
        job.synchronize();
    });
    let report = report(&job, "");
    let steps = report["steps"].only();
    assert_eq!(steps["outliers"].column("step"), [50]);
    assert_near(&steps["max_ns"], 1500 * MS, 1.0);
    assert_eq!(report["findings"].column("kind"), ["slow_steps"]);
}

#[test]
fn steps_are_inferred_across_several_graphs_and_the_kernels_between_them() {
    let mut job = Job::new(0);
    for step in 0..60 {
        for graph in 0..4 {
            job.replay(graph + 1, (step + graph) % 20 == 0, |job| match graph {
                0 => model(job),
                _ => job.launch("mlp", 200),
            });
            job.launch("attention", 100);
        }
        job.synchronize();
    }
    let steps = &report(&job, "")["steps"][0];
    assert_eq!(fields(steps, "range count warm_up outliers"), json!([null, 60, 0, []]));
}

#[test]
fn steps_are_inferred_for_a_server_with_a_graph_for_each_batch_size() {
    let mut job = Job::new(0);
    for step in 0..240 {
        job.replay(step / 20 % 3 + 1, step % 20 == 0 && step < 120, model);
        job.synchronize();
    }
    let steps = &report(&job, "")["steps"][0];
    assert_eq!(fields(steps, "count outliers"), json!([240, []]));
}

#[test]
fn steps_are_inferred_from_replays_that_stand_for_millions_of_kernels() {
    let mut job = Job::new(0);
    job.replay(1, true, |job| {
        (0..500).for_each(|layer| job.launch(["gemm", "norm"][layer % 2], 2));
        model(job);
    });
    job.synchronize();
    for _ in 1..10_000 {
        job.replay(1, false, |job| job.launch("all the nodes", 2000));
        job.synchronize();
    }
    let report = report(&job, "");
    assert_eq!(report["steps"].only()["count"], 10_000);
    assert_eq!(report["kernels"].row("name", "gemm")["count"], 253 * 10_000);
}

#[test]
fn findings_inside_graphs_cost_what_they_do_in_a_full_recording() {
    let attention = |job: &mut Job| {
        job.launch("nvjet_scores_gemm", 300);
        job.launch("softmax_warp_forward", 200);
        job.launch("nvjet_values_gemm", 300);
    };
    let communication = |job: &mut Job| job.launch("ncclDevKernel_AllReduce", 500);
    let upload = |job: &mut Job| job.copy(UPLOAD, 500, 10 << 20);
    let gaps = |job: &mut Job| {
        for _ in 0..20 {
            job.hold_gpu(50);
            job.launch("add", 5);
        }
    };
    let cases = [
        ("unfused_attention", attention as fn(&mut Job), "1 time a step"),
        ("exposed_communication", communication, "due to ncclDevKernel_AllReduce"),
        ("exposed_copy", upload, "moves 10.0 MiB a step"),
        ("short_gaps", gaps, "comes before add"),
    ];
    for (kind, nodes, evidence) in cases {
        let [full, sampled] = [1, 50].map(|period| {
            let job = decoding(period, |job, _| {
                model(job);
                nodes(job);
                job.launch("pick", 10);
            });
            report(&job, "")["findings"].row("kind", kind).clone()
        });
        assert_finding(&sampled, kind, full["cost_ns"].int(), evidence);
        assert_has(sampled["evidence"].text(), "The cost is an estimate");
        assert_eq!(
            [full.get("is_estimate"), sampled.get("is_estimate")],
            [None, Some(&json!(true))]
        );
    }
}

#[test]
fn diff_finds_no_change_in_the_kernels_of_the_same_job() {
    let [full, sampled, denser] = [1, 50, 7].map(|period| decoding(period, |job, _| model(job)));
    let same = diff(&sampled, &denser);
    assert_eq!(fields(&same["step"], "change_ns before_steps after_steps"), json!([0, 98, 85]));
    assert_eq!(fields(&same, "changes warnings"), json!([[], []]));
    assert_eq!(
        diff(&full, &sampled)["changes"].columns("kind name"),
        json!([["idle", "host late"]])
    );
}

#[test]
fn diff_finds_a_change_inside_a_sampled_graph() {
    let before = decoding(50, |job, _| model(job));
    let after = decoding(20, |job, _| {
        model(job);
        job.launch("gemm", 200);
        job.launch("clip", 100);
    });
    let changes = &diff(&before, &after)["changes"];
    assert_eq!(
        changes.columns("name status change_ns after_count is_estimate"),
        json!([["gemm", "slower", 200 * US, 4.0, true], ["clip", "new", 100 * US, 1.0, true]])
    );
    let lab =
        lab_with([("before", before.to_sampled_trace()), ("after", after.to_sampled_trace())]);
    insta::assert_snapshot!(lab.succeed("diff before after").stdout);
}

#[test]
fn diff_takes_a_kernel_that_varies_among_few_samples_for_noise() {
    // The kernel takes 500 µs on average in both runs, but the later one samples the long ones more.
    let time = |step: u32| [300, 700][step as usize % 2];
    let sampling = |samples: [u32; 5]| {
        Job::with_steps(400, |job, step| {
            job.replay(1, samples.contains(&step), |job| job.launch("experts", time(step)));
            job.synchronize();
        })
    };
    let diff = diff(&sampling([0, 50, 151, 250, 350]), &sampling([0, 51, 150, 251, 351]));
    assert_eq!(diff["changes"], json!([]));
}

#[test]
fn ranks_that_sample_different_replays_are_neither_late_nor_mismatched() {
    for has_sequence_numbers in [true, false] {
        let mut cluster = Cluster::new(2);
        cluster.has_sequence_numbers = has_sequence_numbers;
        let replay = |job: &mut Job, step| {
            job.begin_replay(1, step == 0 || step % 20 == 5 + 10 * job.rank);
            job.launch("gemm", 600);
        };
        let cluster = cluster.steps_with(100, replay, |cluster| {
            cluster.collective(Collective::ALL_REDUCE);
            cluster.jobs.iter_mut().for_each(Job::end_replay);
        });
        let [first, second] = [0, 1].map(|rank| cluster.jobs[rank].to_sampled_trace());
        let lab = lab_with([("job/0", first), ("job/1", second)]);
        let report = lab.report("job");
        assert_eq!(fields(&report, "stragglers absences warnings"), json!([[], [], []]));
        let collectives = report["collectives"].columns("count paired total_ns is_estimate");
        assert_eq!(collectives, json!([[200, 0, 20 * MS, true]]));
        assert_eq!(report["communication"].column("total_ns"), [10 * MS, 10 * MS]);
        for steps in report["steps"].rows() {
            assert_eq!(steps["kinds"].column("phase"), ["steps"]);
            assert_eq!(steps["outliers"], json!([]));
        }
        let finding = report["findings"].only();
        assert_finding(finding, "exposed_communication", 100 * US, "not paired");
        assert_has(finding["advice"].text(), "graphs=nodes");

        let (records, _) = lab.convert("job --annotate");
        assert!(records.work.iter().all(|work| !work.slice.args.contains_key("last_rank")));
    }
}
