//! The flags that narrow what `report` is asked about, and how it names what it finds.

use serde_json::json;

use crate::support::*;

/// The folder `logs` has three ranks, of which the last waits for its host.
fn three_ranks() -> Lab {
    let lab = Lab::new();
    for rank in 0..3 {
        let job = Job::new(rank).steps(10, |job, _| {
            job.range("forward", compute);
            job.range("backward", |job| job.launch("grad", 3000));
            if rank == 2 {
                job.host(30_000);
            }
        });
        lab.write(&format!("logs/rank{rank}.json"), job.to_json());
    }
    lab
}

#[test]
fn a_folder_of_ranks_names_the_rank_and_not_its_pid() {
    let lab = three_ranks();
    assert_eq!(lab.report("logs")["findings"].columns("rank pid"), json!([[2, 102]]));
    let text = lab.succeed("report logs").stdout;
    assert_has(text.lines().next().unwrap(), "rank 2");
    assert_lacks(&text, "pid");
}

#[test]
fn a_rank_is_read_however_it_is_spelled() {
    let lab = Lab::new();
    for rank in [json!(2.0), json!("2")] {
        let metadata = json!({"distributedInfo": {"rank": rank}});
        lab.write("job.json", kineto::file(kineto::launch("gemm", 1, 0), metadata));
        assert_eq!(lab.report("job.json")["processes"].column("rank"), [2]);
    }
}

#[test]
fn flags_narrow_the_question() {
    let lab = three_ranks();
    let report = |flags| lab.report(&format!("logs {flags}"));
    let counts = |flags| report(flags)["kernels"].columns("name count");
    assert_eq!(counts(""), json!([["gemm", 120], ["grad", 30], ["embed", 30], ["update", 30]]));
    assert_eq!(counts("--top 2"), json!([["gemm", 120], ["grad", 30]]));
    assert_eq!(counts("--range backward"), json!([["grad", 30]]));
    assert_eq!(report("--rank 0,1")["findings"], json!([]));
    assert_eq!(report("--pid 102"), report("--rank 2"));
    assert_eq!(report("--pid 102")["kernels"].row("name", "grad")["count"], 10);
    let window = report("--rank 0 --from 13.5ms --to 38ms");
    assert_eq!(window["kernels"].row("name", "grad")["count"], 2);
    assert_eq!(window["gpus"][0]["span_ns"], 26 * MS);
}

#[test]
fn a_question_that_has_no_answer_is_an_error() {
    let lab = three_ranks();
    for (flags, error) in [
        ("--rank 7", "no rank 7, only rank 0, rank 1, rank 2"),
        ("--range backwards", "no range named `backwards`"),
        ("--step round", "no range named `round`"),
        ("--from 1h", "none of its GPU work lies within"),
        ("--from 2s --to 1s", "--from must be before --to"),
        ("--html missing/page.html", "cannot write missing/page.html"),
        ("logs/rank0.json --html logs/rank0.json", "both an input and the output"),
    ] {
        assert_has(&lab.fail(&format!("report logs {flags}")), error);
    }
}

#[test]
fn short_names_tell_kernels_apart() {
    let (lab, mut job) = (Lab::new(), Job::new(0));
    let functors = ["MulFunctor", "AddFunctor"];
    for functor in functors {
        let arguments = format!("128, 4, at::native::{functor}<float> ");
        job.launch(&format!("void at::native::elementwise_kernel<{arguments}>(int)"), 1000);
    }
    lab.write("job.json", job.to_json());
    let text = lab.succeed("report job.json").stdout;
    functors.iter().for_each(|functor| assert_has(&text, functor));
    assert_lacks(&text, "at::native");
}

#[test]
fn the_sql_is_printed_for_the_ui() {
    assert_eq!(Lab::new().succeed("report --sql").stdout, include_str!("../../sql/gpufetto.sql"));
}
