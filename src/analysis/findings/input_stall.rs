//! The GPU waits while the host waits for the next batch of input.
//!
//! Only a loader's own range, function, stack or thread shows that. An upload after a stall does
//! not, since almost any stall is followed by one.

use super::common::facts::{DATA_LOADER_ADVICE, WasteWords};
use super::common::finding::Finding;
use super::common::rule::{Check, Rule};
use super::common::wasted_time::WastedTime;
use crate::analysis::tables::meanings::Meaning;
use crate::analysis::timeline::suspect::Suspect;
use crate::analysis::timeline::waste::Waste;

pub const RULE: Rule = Rule {
    kind: WORDS.waste.name(),
    meaning: "The host was in the range, the function or the stack of a data loader, or slept until a \
              DataLoader's thread woke it.",
    check: Check::Waste(&WORDS, check),
};

const WORDS: WasteWords = WasteWords {
    waste: Waste::InputStall,
    reason: "for its input",
    advice: "Prepare the next batch on another thread or process while the GPU works, or make \
             its samples cheaper to load.",
};

fn check(wasted: &WastedTime<'_, '_>) -> Option<Finding> {
    let sampled = wasted.sampled();
    let evidence = [
        wasted.suspect_sentence(),
        sampled.line_sentences(|share, place| format!("{share} of it is spent in {place}.")),
        sampled.state_sentence(),
    ];
    let source = sampled.source().or_else(|| wasted.function_line());
    let mut finding = Finding { source, ..wasted.finding(evidence) };
    if let Suspect::Thread(_) = wasted.suspect {
        let (cost, thread) = (wasted.cost_in_words(), wasted.in_words(wasted.suspect));
        finding.summary = format!("The GPU waits {cost} for {thread}.");
    }
    if wasted.mostly_means(Meaning::DataLoader) {
        finding.advice = DATA_LOADER_ADVICE;
    }
    Some(finding)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::test_job::{TestJob, describe_finding};

    #[test]
    fn a_slow_data_loader_is_named() {
        let jobs = [TestJob::with_steps(0, |job| {
            job.range("enumerate(DataLoader)", |job| job.host(3000));
            job.launch("gemm", 1000);
        })];
        insta::assert_snapshot!(describe_finding(&RULE, jobs), @r"
        The GPU waits 2.0 ms of each 3.0 ms step for its input.
        For 100.0% of it, the host is in step > enumerate(DataLoader).
        The worst instance lasts 2.0 ms.
        Give the DataLoader more workers, or make its samples cheaper to load.
        ");
    }
}
