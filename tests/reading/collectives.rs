//! Collectives and stragglers, across the ranks of made-up jobs.

use serde_json::{Value, json};

use crate::support::*;

fn report(cluster: &Cluster, flags: &str) -> Value {
    let lab = Lab::new();
    cluster.save(&lab);
    lab.report(&format!("job {flags}"))
}

/// Returns a step in which the `ranks` run `delay` before they compute.
fn late(ranks: &[u32], delay: impl Fn(&mut Job, u32)) -> impl Fn(&mut Job, u32) {
    move |job, step| {
        job.python("train.py(10): step", |job| {
            if ranks.contains(&job.rank) {
                delay(job, step);
            }
            compute(job);
        });
    }
}

fn stall(job: &mut Job, _step: u32) {
    job.host(30_000);
}

fn has_finding(report: &Value, kind: &str) -> bool {
    report["findings"].column("kind").contains(&json!(kind))
}

#[test]
fn the_straggler_is_named_whatever_the_clocks_say() {
    let load = |job: &mut Job, step| {
        let name = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__";
        if step != 7 {
            job.range(name, |job| job.host(48_000));
        }
    };
    for has_sequence_numbers in [true, false] {
        let mut cluster = Cluster::new(8);
        cluster.has_sequence_numbers = has_sequence_numbers;
        cluster = cluster.steps(12, late(&[5], load));
        let exact = report(&cluster, "");
        for job in &mut cluster.jobs {
            job.clock_error = (i64::from(job.rank) * 7 % 8 - 4) * 3_000_000;
        }
        let skewed = report(&cluster, "");
        for first in [&exact["findings"][0], &skewed["findings"][0]] {
            assert_eq!(
                first["summary"],
                "Rank 5 arrives 48.0 ms late at 92% of all-reduces; it was waiting for its \
                 DataLoader."
            );
            assert_has(first["evidence"].text(), "holds up 7 other ranks");
            assert_has(first["advice"].text(), "DataLoader");
            assert_near(&first["cost_ns"], 48 * MS * 11 / 12, 0.1);
        }
        assert_eq!(fields(&exact, "collectives ranks"), fields(&skewed, "collectives ranks"));
        let by_step = exact["ranks"][5]["late_by_step_ns"].rows();
        let by_step_ms = Vec::from_iter(by_step.iter().map(|ns| (ns.int() + MS / 2) / MS));
        assert_eq!(by_step_ms, [48, 48, 48, 48, 48, 48, 48, 0, 48, 48, 48, 48]);
    }
}

#[test]
fn time_is_split_and_gives_bandwidths() {
    // Entering the function takes a microsecond too.
    let sort = |job: &mut Job, _| {
        job.python("data.py(77): sort_by_length", |job| job.launch("radix_sort", 19_999));
    };
    let cluster = Cluster::new(4).steps_with(10, late(&[2], sort), |cluster| {
        cluster.collective(Collective::ALL_REDUCE);
        let (name, floats, transfer) = ("_allgather_base", 1_000_000, 200);
        cluster.collective(Collective { name, floats, transfer, ..Collective::ALL_REDUCE });
    });
    let report = report(&cluster, "");
    let [reduce, gather] = report["collectives"].rows() else { panic!("{report}") };
    let expected = json!({
        "operation": "all_reduce", "communicator": "4", "bytes": 1_000_000, "group_size": 4,
        "data_type": "float32", "algorithm": null, "ranks": 4, "count": 40, "paired": 40,
        "total_ns": 604 * MS, "wait_ns": 600 * MS, "transfer_ns": 4 * MS, "exposed_ns": 604 * MS,
        "algorithm_gb_per_s": 10.0, "bus_gb_per_s": 15.0,
    });
    assert_eq!(reduce, &expected);
    assert_eq!(fields(gather, "wait_ns algorithm_gb_per_s bus_gb_per_s"), json!([0, 20.0, 15.0]));
    let straggler = report["stragglers"].only();
    assert_eq!((straggler["cause"].text(), straggler["source"]["line"].int()), ("compute", 77));
    assert_has(report["findings"][0]["evidence"].text(), "due to radix_sort");
}

#[test]
fn what_compute_hides_is_not_exposed() {
    let communicate = |cluster: &mut Cluster| {
        for job in &mut cluster.jobs {
            job.synchronize();
            job.on_stream(9, |job| job.launch("beside", 304));
        }
        cluster.collective(Collective { transfer: 1000, ..Collective::ALL_REDUCE });
    };
    let report = report(&Cluster::new(2).steps_with(5, |job, _| compute(job), communicate), "");
    assert_eq!(report["collectives"].columns("total_ns exposed_ns"), json!([[10 * MS, 7 * MS]]));
}

/// The wait at the end of each step is longer than the stall, and must not get its blame.
#[test]
fn a_stall_lies_between_two_lines_even_after_a_long_wait() {
    let cluster = Cluster::new(2).steps(12, |job, _| {
        job.python("train.py(1): load", |job| job.call("cudaEventRecord", 4));
        if job.rank == 1 {
            job.host(5000);
        }
        job.python("train.py(2): upload", |job| job.call("cudaEventRecord", 4));
        job.python("train.py(3): forward", compute);
    });
    let report = report(&cluster, "");
    let straggler = report["stragglers"].only();
    assert_eq!(straggler["cause"], "host_stall");
    assert_eq!([&straggler["after"]["line"], &straggler["source"]["line"]], [1, 2]);
    let evidence = report["findings"].row("kind", "straggler")["evidence"].text();
    assert_has(evidence, "between train.py:1 (load) and train.py:2 (upload)");
    assert_eq!(report["findings"].row("kind", "straggler")["source"], json!(null));
    let lab = Lab::new();
    cluster.save(&lab);
    assert_has(&lab.succeed("report job").stdout, "it was in host code between train.py:1");
}

#[test]
fn an_upload_after_a_stall_in_a_few_steps_does_not_make_two_causes() {
    let cluster = Cluster::new(2).steps(12, |job, step| {
        if job.rank == 1 {
            job.host(30_000);
        }
        job.launch("add", 2);
        if step % 3 == 0 {
            job.copy(UPLOAD, 2, 8);
        }
        compute(job);
    });
    let report = report(&cluster, "");
    let straggler = report["stragglers"].only();
    assert_eq!(straggler["cause"], "host_stall");
    assert_near(&straggler["cause_ns"], 30 * MS, 2.0);
    assert!(!has_finding(&report, "input_stall"));
}

#[test]
fn a_recorded_rank_that_stalls_once_is_placed_between_two_lines() {
    let Some(trace) = shared("jobs/late-rank.pftrace") else { return };
    let first = &Lab::new().report(&trace)["findings"][0];
    assert_has(first["summary"].text(), "Rank 1 arrives 5.0 s late");
    assert_has(first["evidence"].text(), "between demo/hang.py:28 (<module>) and demo/hang.py:21");
}

#[test]
fn all_the_ranks_of_a_slow_host_are_late() {
    let report = report(&Cluster::new(8).steps(12, late(&[4, 5, 6, 7], stall)), "");
    assert_eq!(report["stragglers"].column("rank"), [4, 5, 6, 7]);
    assert_eq!(report["stragglers"].column("cause"), ["host_stall"; 4]);
    assert_has(report["findings"][0]["evidence"].text(), "Also late: rank 5, rank 6, rank 7.");
}

#[test]
fn those_whom_the_straggler_held_up_are_not_blamed() {
    let groups: [&[u32]; 6] = [&[0, 1, 2, 3], &[4, 5, 6, 7], &[0, 4], &[1, 5], &[2, 6], &[3, 7]];
    let cluster = Cluster::new(8).steps_with(12, late(&[6], stall), |cluster| {
        for group in groups {
            cluster.collective(Collective { group: Some(group.into()), ..Collective::ALL_REDUCE });
        }
    });
    let report = report(&cluster, "");
    let stragglers = report["stragglers"].columns("rank cause cost_ns");
    assert_eq!(stragglers, json!([[6, "host_stall", 30 * MS]]));
    assert_eq!(report["collectives"].column("paired"), report["collectives"].column("count"));
}

#[test]
fn where_ranks_take_turns_or_are_even_none_is_blamed() {
    for delay in [8000, 0] {
        let cluster = Cluster::new(4).steps(12, |job, step| {
            if job.rank == step % 4 {
                job.host(delay);
            }
            compute(job);
        });
        let report = report(&cluster, "");
        assert_eq!(report["stragglers"], json!([]));
        assert!(!has_finding(&report, "straggler"));
        assert_eq!(has_finding(&report, "rotating_straggler"), delay > 0);
        assert_eq!(report["collectives"][0]["wait_ns"].int() > 0, delay > 0);
    }
}

#[test]
fn in_a_short_trace_ranks_that_were_late_once_each_are_one_finding() {
    let cluster = Cluster::new(16).steps(4, |job, step| {
        job.launch("gemm", if job.rank == 3 * step { 8000 } else { 10 });
        compute(job);
    });
    let report = report(&cluster, "");
    assert_eq!(report["stragglers"], json!([]));
    assert_has(report["findings"][0]["summary"].text(), "A different rank arrives 8.0 ms late");
    assert_has(report["findings"][0]["advice"].text(), "equal work in each step");
}

#[test]
fn jitter_blames_nobody() {
    for size in [2, 8] {
        let cluster = Cluster::new(size).steps(40, |job, step| {
            let jitter = |seed: u32| i64::from((job.rank * 31 + step * seed).pow(2) % 1009);
            let (on_host, on_gpu) = (jitter(17), jitter(59));
            job.host(on_host);
            job.launch("gemm", 1 + on_gpu);
            compute(job);
        });
        let report = report(&cluster, "");
        assert!(report["collectives"][0]["wait_ns"].int() > 0);
        assert!(!has_finding(&report, "straggler") && !has_finding(&report, "rotating_straggler"));
    }
}

#[test]
fn one_long_delay_counts_too() {
    let once = late(&[1], |job, step| job.host(if step == 9 { 500_000 } else { 0 }));
    let stragglers = &report(&Cluster::new(2).steps(12, once), "")["stragglers"];
    let expected = json!([["host_stall", 500 * MS, 1.0 / 12.0]]);
    assert_eq!(stragglers.columns("cause late_ns share"), expected);
}

#[test]
fn a_rank_alone_still_shows_whom_it_waited_for() {
    let report = report(&Cluster::new(4).steps(12, late(&[2], stall)), "--rank 0");
    assert_eq!(report["collectives"].columns("count wait_ns"), json!([[12, 12 * 30 * MS]]));
    assert_eq!(report["ranks"].column("last"), [0]);
}

/// Rank 2 goes on to other work, while the others enter an all-gather that lasts for `transfer`.
fn report_without_rank_2(transfer: i64) -> Value {
    let mut cluster = Cluster::new(4).steps(12, |job, _| compute(job));
    cluster.jobs[2].python("train.py(90): evaluate", |job| job.launch("accuracy", 1000));
    let (name, absent) = ("_allgather_base", Some(2));
    cluster.collective(Collective { name, transfer, absent, ..Collective::ALL_REDUCE });
    report(&cluster, "")
}

#[test]
fn a_rank_that_the_others_hung_for_is_missing() {
    let report = report_without_rank_2(600_000_000);
    let first = &report["findings"][0];
    let summary = "Rank 2 never reached all-gather number 12, which 3 other ranks entered.";
    assert_eq!(fields(first, "kind summary rank"), json!(["missing_rank", summary, 2]));
    assert_eq!(first["source"]["line"], 90);
    assert_eq!(report["absences"].rows().len(), 1);
}

#[test]
fn a_rank_whose_recording_only_ended_earlier_is_not_missing() {
    let report = report_without_rank_2(100);
    assert!(!has_finding(&report, "missing_rank"));
    assert_eq!(report["absences"], json!([]));
}

#[test]
fn communication_kernels_are_known_by_their_names() {
    for (name, operations) in [
        (
            "void tensorrt_llm::kernels::oneShotAllReduceKernel<half, 8>(Params)",
            &["all_reduce"][..],
        ),
        ("void c10d::symmetric_memory::barrier_kernel(unsigned int**)", &["barrier"]),
        ("void sglang::cross_device_reduce_2stage<half, 8>(RankData*)", &["all_reduce"]),
        ("void deep_ep::intranode::combine<8>(int4* recv_x)", &["other"]),
        ("nvshmemi_signal_op_kernel", &["other"]),
        ("small_gather_kernel", &[]),
    ] {
        let mut cluster = Cluster::new(1);
        cluster.jobs[0].launch(name, 10);
        assert_eq!(report(&cluster, "")["collectives"].column("operation"), operations, "{name}");
    }
}
