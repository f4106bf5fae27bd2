//! The GPU waits while the host launches nothing for a long time.
//!
//! A range or a function may say what the host did then. If none does, the finding says only where
//! the stall lies. The line of the next launch is never its cause, so it is not the `source`.

use super::common::facts::{START_UP_ADVICE, WasteWords};
use super::common::finding::Finding;
use super::common::rule::{Check, Rule};
use super::common::wasted_time::WastedTime;
use crate::analysis::tables::framework::Framework;
use crate::analysis::tables::meanings::Meaning;
use crate::analysis::tables::range_names::is_internal;
use crate::analysis::timeline::suspect::Suspect;
use crate::analysis::timeline::waste::Waste;

pub const RULE: Rule = Rule {
    kind: WORDS.waste.name(),
    meaning: "The host launched nothing for 1 ms or more. The finding names the range, function \
              or thread that covers that time, or says that the cause was not recorded.",
    check: Check::Waste(&WORDS, check),
};

const WORDS: WasteWords = WasteWords {
    waste: Waste::HostStall,
    reason: "while the host launches nothing",
    advice: "Make that code faster, move it to another thread or process, or launch GPU work \
             before it.",
};

fn check(wasted: &WastedTime<'_, '_>) -> Option<Finding> {
    let is_recorded = !matches!(wasted.suspect, Suspect::Unrecorded(_));
    let cause = if is_recorded {
        ""
    } else if wasted.mostly_means(Meaning::Compilation) {
        "The calls on both sides of most of it come from a compiler."
    } else {
        "What the host does then was not recorded."
    };
    let evidence = [cause.to_owned(), wasted.suspect_sentence(), wasted.surroundings_sentence()];
    let mut finding = wasted.finding(evidence);
    (finding.source, finding.advice) = (wasted.function_line(), advice(wasted, is_recorded));
    if wasted.has_one_suspect() {
        let (cost, suspect) = (wasted.cost_in_words(), wasted.in_words(wasted.suspect));
        match wasted.suspect {
            Suspect::Unrecorded(_) => {}
            Suspect::Thread(_) => finding.summary = format!("The GPU waits {cost} for {suspect}."),
            _ => finding.summary = format!("The GPU waits {cost} while the host is {suspect}."),
        }
    }
    Some(finding)
}

fn advice(wasted: &WastedTime<'_, '_>, is_recorded: bool) -> &'static str {
    // An operator's first call sets up the library behind it.
    let is_in_operator = matches!(wasted.suspect, Suspect::Range(range) if is_internal(wasted.tables().ranges.name(range)));
    if wasted.mostly_means(Meaning::HostCommunication) {
        "The host waits there for other processes. See whether one of them is late, or launch GPU \
         work before the exchange."
    } else if wasted.mostly_means(Meaning::WaitingForResult) {
        "The host waits there for a result, perhaps that of another GPU. Launch the next step before \
         you wait."
    } else if wasted.mostly_means(Meaning::GarbageCollection) {
        "Call `gc.freeze()` after start-up, or keep fewer objects alive."
    } else if wasted.mostly_means(Meaning::Compilation) {
        "Warm the program up before you measure it. If it compiles again later, keep shapes the \
         same from step to step."
    } else if is_in_operator && wasted.facts.may_be_start_up() {
        START_UP_ADVICE
    } else if is_recorded {
        WORDS.advice
    } else if wasted.framework() == Framework::PyTorch {
        "Put ranges around the code there with `gpufetto.range`, or use torch.profiler with \
         with_stack=True. `record --system` shows whether the thread ran or slept."
    } else {
        "Put NVTX or ROCTx ranges around the code there, and record again. `record --system` \
         shows whether the thread ran or slept."
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::test_job::{TestJob, describe_finding};

    #[test]
    fn the_range_around_the_stall_is_named() {
        let jobs = [TestJob::with_steps(0, |job| {
            job.range("metrics", |job| job.host(3000));
            job.launch("gemm", 1000);
        })];
        insta::assert_snapshot!(describe_finding(&RULE, jobs), @r"
        The GPU waits 2.0 ms of each 3.0 ms step while the host is in step > metrics.
        For 99.8% of it, the host is in step > metrics.
        The worst instance lasts 2.0 ms.
        Make that code faster, move it to another thread or process, or launch GPU work before it.
        ");
    }
}
