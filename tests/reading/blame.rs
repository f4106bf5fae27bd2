//! What a finding names as its cause, what it advises, and what the report prints around it.

use serde_json::json;

use crate::support::*;

fn stalled(stall: impl Fn(&mut Job)) -> Job {
    Job::with_steps(8, |job, _| {
        stall(job);
        compute(job);
        job.synchronize();
    })
}

#[test]
fn the_advice_fits_what_covers_the_stall() {
    let report = stalled(|job| job.python("Python GC", |job| job.host(20_000))).report("");
    assert_finding(report["findings"].only(), "garbage_collection", 20 * MS, "longest pause");
    assert_has(report["findings"][0]["advice"].text(), "gc.freeze()");
    for (function, kind, advice) in [
        ("torch/_dynamo/convert_frame.py(9): _compile", "compilation", "Keep shapes the same"),
        ("train.py(9): tokenize", "host_stall", "Make that code faster"),
        ("train.py(9): get_batch", "input_stall", "Prepare the next batch"),
        ("torch/utils/data/dataloader.py(9): __next__", "input_stall", "more workers"),
    ] {
        let report = stalled(|job| job.python(function, |job| job.host(20_000))).report("");
        let finding = report["findings"].only();
        assert_finding(finding, kind, 20 * MS, function.rsplit(' ').next().unwrap());
        assert_has(finding["advice"].text(), advice);
    }
}

#[test]
fn several_ranges_share_a_stall() {
    let job = stalled(|job| {
        job.range("augment", |job| job.host(12_000));
        job.range("metrics", |job| job.host(8000));
    });
    let evidence = "For 60.0% of it, the host is in ProfilerStep > augment. \
                    For 40.0% of it, the host is in ProfilerStep > metrics.";
    assert_finding(job.report("")["findings"].only(), "host_stall", 20 * MS, evidence);
}

#[test]
fn a_function_around_the_whole_run_is_not_a_cause() {
    let mut job = Job::new(0);
    job.python("train.py(1): main", |job| {
        for _ in 0..8 {
            job.host(20_000);
            job.range("step", compute);
            job.synchronize();
        }
    });
    let report = job.report("");
    assert_has(report["findings"].only()["evidence"].text(), "was not recorded");
    assert_eq!(report["findings"][0]["source"], json!(null));
}

#[test]
fn a_short_allocation_is_not_blamed_for_the_lead_that_a_wait_took() {
    let job = stalled(|job| {
        job.call("cudaMalloc", 10);
        job.host(900);
    });
    assert_eq!(job.report("")["findings"].column("kind"), ["synchronization"]);
}

#[test]
fn a_blocking_download_is_not_blamed_for_the_host_code_after_it() {
    let job = Job::with_steps(8, |job, _| {
        job.launch("gemm", 2000);
        job.copy("Memcpy DtoH (Device -> Pinned)", 20_000, 1 << 28);
        job.synchronize();
        job.host(10_000);
    });
    assert_eq!(job.report("")["findings"].column("kind"), ["exposed_copy", "host_stall"]);
}

#[test]
fn a_call_that_is_slow_in_many_ranges_is_one_suspect() {
    let job = Job::with_steps(8, |job, step| {
        job.range(&format!("level {step}"), |job| job.call("cudaMalloc", 5000));
        compute(job);
        job.synchronize();
    });
    let evidence = "100.0% of it is due to cudaMalloc.";
    assert_finding(job.report("")["findings"].only(), "allocation", 5 * MS, evidence);
}

#[test]
fn nsights_own_pauses_are_not_the_programs() {
    let lab = Lab::new();
    let pause = "CREATE TABLE PROFILER_OVERHEAD (start, end, globalTid, nameId);
        INSERT INTO StringIds VALUES (990001, 'CUDA profiling data flush');
        INSERT INTO PROFILER_OVERHEAD SELECT min(start), max(end), min(globalTid), 990001
        FROM CUPTI_ACTIVITY_KIND_RUNTIME";
    lab.database("paused.sqlite", "nsys/nodes.sql", pause);
    let report = lab.report("paused.sqlite");
    assert_has(report["tracer"].only()["evidence"].text(), "CUDA profiling data flush");
    assert!(!report["findings"].column("kind").contains(&json!("host_stall")));
}

#[test]
fn only_the_tables_that_bear_on_the_findings_are_printed() {
    let lab = Lab::new();
    let text = lab.succeed("report data/judged/wrong-sync-blamed.json").stdout;
    let titles = Vec::from_iter(text.lines().filter(|line| line.starts_with(|c: char| c != ' ')));
    let expected = [
        "Where the 57.9 ms went (pid 100, GPU 0)",
        "Findings",
        "Steps after the warm-up",
        "Synchronizations",
        "--all prints the other tables.",
    ];
    assert_eq!(titles, expected);
    assert_has(
        &lab.succeed("report --all data/judged/wrong-sync-blamed.json").stdout,
        "Top kernels",
    );
}

#[test]
fn no_findings_comes_with_how_busy_the_gpu_was() {
    let text = Lab::new().succeed("report data/format-2/decode.pftrace").stdout;
    assert_has(
        &text,
        "No findings. Kernels run for 76.2% of the steps' time.\n\nThe tracer's own cost",
    );
}

#[test]
fn the_page_marks_each_finding_on_a_typical_step() {
    let lab = Lab::new();
    lab.succeed("report data/judged/copy-blamed-for-host.json --html page.html");
    let page = lab.read_text("page.html");
    let (_, timeline) = page.split_once("<section id=\"timeline\">").unwrap();
    let lane = |label: &str| {
        timeline.split_once(label).unwrap().1.split_once("</div></div></div>").unwrap().0
    };
    // The stall is the second half of the step, and a copy is the first sixth of it.
    assert_has(lane("Finding 1: host stall"), "left: 50.01%; width: 49.99%");
    assert_has(lane("Finding 2: pageable copy"), "left: 0.00%; width: 16.6");
    assert_has(lane("Stream 7"), "title=\"axpy: 20.0 ms\"");
    assert_has(timeline, "title=\"MPI_Recv: 60.0 ms\"");
}
