//! Kernels that communicate run with no other kernel beside them.
//!
//! The GPU is not idle then, but it computes nothing. A kernel that waits for another rank looks
//! just like one that moves data, and the two have opposite cures. Only paired kernels tell which.

use super::common::facts::{JobFacts, WasteWords};
use super::common::finding::{Finding, paragraph, rank_name};
use super::common::rule::{Check, Rule};
use super::common::wasted_time::WastedTime;
use crate::analysis::ranks::exposure::{Exposure, Transfer};
use crate::analysis::statistics::is_significant;
use crate::analysis::timeline::waste::Waste;
use crate::text;
use crate::trace::activity::{Nanos, Operation};

pub const RULE: Rule = Rule {
    kind: WORDS.waste.name(),
    meaning: "Kernels that communicate ran with no other kernel beside them. If they were \
              [paired](collectives.md#pairing), waiting for other ranks is told from moving data.",
    check: Check::WasteAcrossRanks(&WORDS, check, divide),
};

const WORDS: WasteWords = WasteWords {
    waste: Waste::ExposedCommunication,
    reason: "while communication runs alone",
    advice: "Record the same steps on all ranks and report on their files together, which tells \
             waiting from moving data.",
};

const ADVICE_WITHOUT_PAIRS: &str = "Look at the ranks side by side, with `gpufetto convert`. A \
    kernel that is long on every rank moves data, and one that is short on some rank waits for it.";
const ADVICE_ON_SAMPLES: &str = "Record a few steps of all ranks with `--set graphs=nodes`, which \
    tells waiting from moving data. The collectives of sampled graphs are not paired.";
const ADVICE_ON_MESSAGES: &str = "The link is not the limit. In a pipeline, balance the stages, or \
    keep them busy with more microbatches or an interleaved schedule.";
const ADVICE_ON_WAITING: &str =
    "The link is not the limit. Find what delays the late ranks, and give all ranks equal work.";
const ADVICE_ON_TRANSFER: &str = "Overlap it with compute, or send less or less often.";

fn check(wasted: &WastedTime<'_, '_>) -> Option<Finding> {
    let summary =
        format!("The GPU computes nothing for {}, {}.", wasted.cost_in_words(), WORDS.reason);
    Some(Finding { summary, ..wasted.finding([wasted.suspect_sentence(), wasted.line_sentence()]) })
}

/// Says how much of the time is waiting, and gives the advice that fits the largest part.
fn divide(facts: &JobFacts<'_>, finding: &mut Finding) {
    let exposure = Exposure::of(facts.matches, finding.worker);
    let (waiting, cost_ns) = (exposure.waiting(), finding.cost_ns);
    // Kernels on several streams may be exposed at once, so their sums give only the shares.
    let in_step =
        |part: Nanos| text::duration(cost_ns as f64 * part as f64 / exposure.total() as f64);
    let evidence = std::mem::take(&mut finding.evidence);
    if waiting == 0 && exposure.transfer == 0 {
        let verdict = "The trace cannot tell waiting for other ranks from moving data, since these \
                       kernels were not paired with another rank's.";
        finding.evidence = paragraph([verdict.to_owned(), evidence]);
        finding.advice = advice_without_pairs(facts, finding);
        return;
    }

    if exposure.unpaired > waiting.max(exposure.transfer) {
        finding.advice = advice_without_pairs(facts, finding);
    } else if waiting > exposure.transfer {
        let (whom, advice) = if exposure.waiting_in_messages > exposure.waiting_in_collectives {
            ("the other stage to send or receive", ADVICE_ON_MESSAGES)
        } else {
            ("other ranks", ADVICE_ON_WAITING)
        };
        add_to_summary(finding, &format!("{} of that is waiting for {whom}", in_step(waiting)));
        finding.advice = advice;
    } else if exposure.has_all_ranks {
        add_to_summary(finding, &format!("{} of that is moving data", in_step(exposure.transfer)));
        finding.advice = ADVICE_ON_TRANSFER;
    }
    finding.evidence = paragraph([
        waiting_sentence(&exposure, in_step),
        exposure.main_transfer.as_ref().map(transfer_sentence).unwrap_or_default(),
        doubt_sentences(&exposure, in_step),
        evidence,
    ]);
}

fn add_to_summary(finding: &mut Finding, clause: &str) {
    finding.summary = format!("{}; {clause}.", finding.summary.trim_end_matches('.'));
}

/// More files do not help if the trace has several ranks already, and nothing to pair them by.
fn advice_without_pairs(facts: &JobFacts<'_>, finding: &Finding) -> &'static str {
    let ranks = facts.matches.ranks.iter().filter(|rank| !rank.kernels.is_empty());
    if finding.is_estimate {
        ADVICE_ON_SAMPLES
    } else if ranks.count() > 1 && facts.matches.unaligned.is_empty() {
        ADVICE_WITHOUT_PAIRS
    } else {
        WORDS.advice
    }
}

fn waiting_sentence(exposure: &Exposure, in_step: impl Fn(Nanos) -> String) -> String {
    match exposure.most_awaited {
        _ if !is_significant(exposure.waiting(), exposure.total()) => String::new(),
        Some((rank, time)) if time > exposure.waiting() / 2 => {
            format!("It waits {} for {}.", in_step(time), rank_name(rank))
        }
        _ => format!("It waits {} for one rank or another.", in_step(exposure.waiting())),
    }
}

fn transfer_sentence(&Transfer { operation, bytes, time }: &Transfer) -> String {
    let (name, who) = match operation {
        _ if operation.is_point_to_point() => ("message".to_owned(), "both ends"),
        Operation::Mixed | Operation::Other => ("collective".to_owned(), "the ranks"),
        _ => (operation.name().replace('_', "-"), "the ranks"),
    };
    let size = bytes.map(|bytes| format!(" of {}", text::size(bytes))).unwrap_or_default();
    format!("One {name}{size} takes {} once {who} have arrived.", text::nanos(time))
}

fn doubt_sentences(exposure: &Exposure, in_step: impl Fn(Nanos) -> String) -> String {
    let mut sentences = [String::new(), String::new()];
    if !exposure.has_all_ranks {
        sentences[0] = "That may include waiting for ranks that are not in the trace.".to_owned();
    }
    if exposure.unpaired > 0 {
        sentences[1] = format!(
            "For {}, the kernels were not paired, so the trace cannot tell waiting from moving data.",
            in_step(exposure.unpaired)
        );
    }
    paragraph(sentences)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::test_job::{TestJob, describe_finding};

    #[test]
    fn the_kernel_is_named() {
        let jobs = [TestJob::with_steps(0, |job| {
            job.launch("gemm", 1000);
            job.all_reduce(2000);
        })];
        insta::assert_snapshot!(describe_finding(&RULE, jobs), @r"
        The GPU computes nothing for 2.0 ms of each 3.0 ms step, while communication runs alone.
        The trace cannot tell waiting for other ranks from moving data, since these kernels were not paired with another rank's. 100.0% of it is due to ncclDevKernel_AllReduce in step.
        The worst instance lasts 2.0 ms.
        Record the same steps on all ranks and report on their files together, which tells waiting from moving data.
        ");
    }
}
