//! The GPU waits while the host loads code or instantiates a graph.
//!
//! That belongs in start-up. In later steps it usually follows a compilation, which a new shape of
//! input has set off.

use super::common::facts::{START_UP_ADVICE, WasteWords};
use super::common::finding::Finding;
use super::common::rule::{Check, Rule};
use super::common::wasted_time::WastedTime;
use crate::analysis::timeline::waste::Waste;

pub const RULE: Rule = Rule {
    kind: WORDS.waste.name(),
    meaning: "The GPU waited for calls that load a module or a graph, or for the driver to \
              load a kernel at its first launch.",
    check: Check::Waste(&WORDS, check),
};

const WORDS: WasteWords = WasteWords {
    waste: Waste::ModuleLoad,
    reason: "for modules or graphs to be loaded",
    advice: "Load code once, at start-up. If new shapes of input make the program compile, keep \
             them the same from step to step, or pad them.",
};

fn check(wasted: &WastedTime<'_, '_>) -> Option<Finding> {
    let advice = if wasted.facts.may_be_start_up() { START_UP_ADVICE } else { WORDS.advice };
    Some(Finding { advice, ..wasted.finding([wasted.suspect_sentence(), wasted.line_sentence()]) })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::test_job::{TestJob, describe_finding};

    #[test]
    fn the_call_is_named() {
        let jobs = [TestJob::with_steps(0, |job| {
            job.call("cuModuleLoadData", 3000);
            job.launch("gemm", 1000);
        })];
        insta::assert_snapshot!(describe_finding(&RULE, jobs), @r"
        The GPU waits 2.0 ms of each 3.0 ms step for modules or graphs to be loaded.
        100.0% of it is due to cuModuleLoadData in step.
        The worst instance lasts 2.0 ms.
        Load code once, at start-up. If new shapes of input make the program compile, keep them the same from step to step, or pad them.
        ");
    }
}
