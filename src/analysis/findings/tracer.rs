//! The GPU waits for the tracer, and would not in an untraced run.
//!
//! The program is not to blame, so the report gives this a line of its own, apart from its findings.

use super::common::facts::WasteWords;
use super::common::finding::Finding;
use super::common::rule::{Check, Rule};
use super::common::wasted_time::WastedTime;
use crate::analysis::timeline::suspect::Suspect;
use crate::analysis::timeline::waste::Waste;
use crate::trace::activity::{GraphNames, Role};

pub const RULE: Rule = Rule {
    kind: WORDS.waste.name(),
    meaning: "The tracer or another profiler held the host up. This is listed under `tracer`, and \
              not among the findings.",
    check: Check::Waste(&WORDS, check),
};

const WORDS: WasteWords = WasteWords {
    waste: Waste::Tracer,
    reason: "for the tracer itself",
    advice: "Subtract that time when you compare this run with an untraced one.",
};
const GRAPH_ADVICE: &str = "`record --set graphs=sampled` costs about a third as much, and still \
                            shows the kernels inside a graph.";

fn check(wasted: &WastedTime<'_, '_>) -> Option<Finding> {
    let mut finding = wasted.finding([wasted.suspect_sentence()]);
    finding.source = None;
    // The time in a call is estimated, while the tracer's pauses are recorded.
    let estimated_call = wasted.main_suspects().find_map(|(suspect, _)| match suspect {
        Suspect::Call { call_type, .. } => Some(&wasted.tables().call_types[call_type as usize]),
        _ => None,
    });
    let Some(call) = estimated_call else { return Some(finding) };
    let cost = wasted.cost_in_words();
    finding.summary = format!("The GPU waits an estimated {cost} {}.", WORDS.reason);
    if call.role == Role::LaunchGraph {
        finding.evidence += " CUPTI works inside that call, which takes about 10 µs untraced.";
        if !wasted.tables().work_types.iter().any(|work| GraphNames::is_one(&work.name)) {
            finding.advice = GRAPH_ADVICE;
        }
    } else {
        finding.evidence += " About a third of a traced launch is CUPTI's work.";
    }
    Some(finding)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::test_job::{TestJob, describe_finding};

    #[test]
    fn the_time_in_a_graphs_launch_is_an_estimate_of_cuptis() {
        let jobs = [TestJob::with_steps(0, |job| {
            job.launch_graph("gemm", 250, 1000);
            job.synchronize();
        })];
        insta::assert_snapshot!(describe_finding(&RULE, jobs), @r"
        The GPU waits an estimated 240.0 µs of each 1.2 ms step for the tracer itself.
        100.0% of it is due to cudaGraphLaunch in step. CUPTI works inside that call, which takes about 10 µs untraced.
        The worst instance lasts 240.0 µs.
        `record --set graphs=sampled` costs about a third as much, and still shows the kernels inside a graph.
        ");
    }

    #[test]
    fn a_third_of_each_late_launch_is_an_estimate_of_cuptis() {
        let jobs = [TestJob::with_steps(0, |job| {
            (0..100).for_each(|_| job.launch_slowly("add", 6, 1));
        })];
        insta::assert_snapshot!(describe_finding(&RULE, jobs), @r"
        The GPU waits an estimated 200.0 µs of each 600.1 µs step for the tracer itself.
        100.0% of it is due to cudaLaunchKernel. About a third of a traced launch is CUPTI's work.
        The worst instance lasts 2.0 µs.
        Subtract that time when you compare this run with an untraced one.
        ");
    }
}
