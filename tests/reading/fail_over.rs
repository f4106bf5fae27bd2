//! `diff --fail-over` must stop a large regression wherever it hides, and must let chance pass.

use serde_json::json;

use crate::support::*;

const SLOWER: i32 = 3;

/// Returns a rank whose steps take these numbers of milliseconds.
fn rank_with_steps(rank: u32, lengths: &[i64]) -> String {
    let job = Job::new(rank).steps(lengths.len() as u32, |job, step| {
        job.launch("gemm", lengths[step as usize] * 1000);
        job.synchronize();
    });
    job.to_json()
}

/// Returns `count` steps that take `usual`, except the last of each `period`, which takes `slow`.
fn periodic(count: usize, period: usize, usual: i64, slow: i64) -> Vec<i64> {
    (1..=count).map(|step| if step % period == 0 { slow } else { usual }).collect()
}

/// Checks the exit status, and returns the text.
#[track_caller]
fn check(before: &[i64], after: &[i64], status: i32) -> String {
    let lab = Lab::new();
    lab.write("before.json", rank_with_steps(0, before));
    lab.write("after.json", rank_with_steps(0, after));
    let output = lab.run("diff before.json after.json --fail-over 5%");
    assert_eq!(output.status, status, "{}", output.stdout);
    output.stdout
}

#[test]
fn the_pause_between_windows_hides_nothing() {
    let arguments = "diff --json data/diff/windows data/diff/windows-slower --fail-over 5%";
    let step = &Lab::new().run(arguments).with_status(SLOWER).json()["step"];
    assert_eq!(fields(step, "status change_ns after_steps"), json!(["slower", 5 * MS, 6]));
}

#[test]
fn an_outlier_among_few_steps_hides_nothing() {
    for count in 2..=6 {
        for position in 0..count {
            let with_outlier = |usual| {
                Vec::from_iter((0..count).map(|step| if step == position { 80 } else { usual }))
            };
            check(&with_outlier(10), &vec![15; count], SLOWER);
            check(&vec![10; count], &with_outlier(15), SLOWER);
            check(&vec![10; count], &with_outlier(10), 0);
        }
    }
}

#[test]
fn one_step_is_enough() {
    assert_has(&check(&[10], &[15], SLOWER), "only one steady step");
}

#[test]
fn a_trace_with_no_steps_fails_too() {
    let lab = Lab::new();
    for (name, length) in [("before.json", 1000), ("after.json", 1500)] {
        let mut job = Job::new(0);
        job.launch("gemm", length);
        lab.write(name, job.to_json());
    }
    assert_eq!(lab.run("diff before.json after.json --fail-over 5%").status, SLOWER);
}

#[test]
fn noise_does_not_excuse_a_half() {
    let text = check(&[20, 4, 30, 10, 6, 34], &[30, 6, 45, 15, 9, 51], SLOWER);
    assert_has(&text, "The step may be ");
    assert_has(&text, "record more of them");
    assert_lacks(&text, "has not changed");
}

#[test]
fn a_regression_in_recurring_slow_steps_alone_fails() {
    for (count, period) in [(10, 5), (12, 4), (200, 50)] {
        let slow = 10 + 5 * period as i64;
        let text = check(&vec![10; count], &periodic(count, period, 10, slow), SLOWER);
        assert!(text.starts_with("With the slow steps (0 and "), "{text}");
        assert_has(&text, "The usual step has not changed");
    }
    let text = check(&periodic(12, 4, 10, 50), &periodic(12, 4, 10, 60), SLOWER);
    assert_has(&text, "(3 and 3), the mean step is 12.5% slower");
}

#[test]
fn long_slow_steps_do_not_dilute_a_regression_of_the_others() {
    let text = check(&periodic(30, 10, 10, 2000), &periodic(30, 10, 15, 2000), SLOWER);
    assert!(text.starts_with("The usual step is "), "{text}");
}

#[test]
fn the_same_slow_steps_in_a_shorter_run_pass() {
    check(&periodic(39, 10, 10, 100), &periodic(30, 10, 10, 100), 0);
}

#[test]
fn what_is_left_out_gets_a_warning() {
    let text = check(&[10; 12], &periodic(12, 8, 10, 500), 0);
    assert_has(&text, "the later trace has a slow step of 500.0 ms, which is left out");
    let text = check(&[10; 9], &[40, 40, 40, 40, 40, 40, 10, 10, 10], 0);
    assert_has(&text, "6 of the later trace's 9 steps are left out as warm-up");
}

#[test]
fn a_difference_between_ranks_is_not_noise() {
    let lab = Lab::new();
    for (folder, lengths) in [("before", [10, 100]), ("after", [12, 120])] {
        for (rank, length) in (0..).zip(lengths) {
            lab.write(&format!("{folder}/{rank}.json"), rank_with_steps(rank, &[length; 4]));
        }
    }
    let result = lab.run("diff --json before after --fail-over 5%").with_status(SLOWER).json();
    assert_eq!(result["step"]["status"], "slower");
}
