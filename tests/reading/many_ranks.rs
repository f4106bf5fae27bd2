//! A folder whose ranks are read side by side gives the same report as one trace of them all.

use std::collections::BTreeSet;

use serde_json::json;

use crate::support::*;

/// This step has something of each kind that a report adds up.
fn varied_step(job: &mut Job, step: u32) {
    let rank = job.rank;
    let delay = 9000 * u32::from(rank == 10) + 3 * rank + 40_000 * u32::from(step == 8);
    job.python(&format!("train.py({}): step", rank % 3 + 1), |job| {
        job.range(&format!("stage{}", rank % 2), |job| {
            job.host(delay.into());
            job.copy(PAGEABLE_UPLOAD, 700 + i64::from(rank), 1 << 20);
            let inputs = json!({"Input Dims": [[8, 64], [64, 32 << (rank % 2)]]});
            job.operator("aten::mm", inputs, |job| {
                job.launch(&format!("gemm_{}", rank % 4), 500 + i64::from(rank));
            });
            compute(job);
            job.synchronize();
        });
    });
}

#[test]
fn many_files_give_the_report_of_one() {
    let (lab, mut cluster) = (Lab::new(), Cluster::new(12).steps(20, varied_step));
    cluster.jobs[0].clock_error = 5000;
    cluster.jobs[4].call("cudaLaunchKernel", 4);
    cluster.save(&lab);
    lab.convert("job");
    for flags in ["", "--from 200ms --to 330ms", "--rank 3,10", "--range stage1"] {
        let apart = lab.report(&format!("job --top 50 {flags}"));
        assert_eq!(apart, lab.report(&format!("out.pftrace --top 50 {flags}")), "{flags}");
        assert!(!apart["stacks"].rows().is_empty() && !apart["syncs"].rows().is_empty());
    }
    let whole = lab.report("job");
    assert_eq!(whole["warnings"].column("kind"), ["launches_without_work"]);
    assert_eq!(whole["stragglers"][0]["rank"], 10);
}

#[test]
fn equal_pids_and_gpus_stay_apart_and_a_bad_file_is_named() {
    let (lab, mut job) = (Lab::new(), Job::with_steps(12, |job, _| compute(job)));
    for rank in 0..10 {
        job.rank = rank;
        lab.write(&format!("job/rank{rank}.json"), job.to_json());
    }
    let report = lab.report("job");
    for (table, key) in [("processes", "pid"), ("gpus", "gpu")] {
        assert_eq!(BTreeSet::from_iter(report[table].column(key).iter().map(Json::int)).len(), 10);
    }
    assert_has(&lab.fail("report job --rank 11"), "it has no rank 11, only rank 0, rank 1");
    for name in ["job/rank4.json", "job/rank5.json"] {
        lab.write(name, r#"{"traceEvents": [}"#);
    }
    assert_has(&lab.fail("report job"), "job/rank4.json: ");
}
