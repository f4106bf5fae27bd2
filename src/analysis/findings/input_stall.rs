//! The GPU waits while the host waits for the next batch of input.
//!
//! A stall counts as one for input if the launching thread slept until another thread woke it, if
//! it lies in a data loader's range, or if it ends with an upload. Only the first two are evidence.
//! The last is an inference, so the finding then says how to record more.

use super::common::facts::WasteWords;
use super::common::finding::Finding;
use super::common::rule::{Check, Rule};
use super::common::wasted_time::WastedTime;
use crate::analysis::timeline::suspect::{Suspect, is_loading_range};
use crate::analysis::timeline::waste::Waste;

pub const RULE: Rule = Rule {
    kind: WORDS.waste.name(),
    meaning: "The host launched nothing for 1 ms or more. Meanwhile it slept until another \
              thread woke it or was in a data loader's range, or the stall ended with an \
              upload of data.",
    check: Check::Waste(&WORDS, check),
};

const WORDS: WasteWords = WasteWords {
    waste: Waste::InputStall,
    reason: "for its input",
    advice: "Give the DataLoader more workers, or make its samples cheaper to load.",
};

fn check(wasted: &WastedTime<'_, '_>) -> Option<Finding> {
    let line = wasted.next_launch_sentence();
    Some(match wasted.suspect {
        Suspect::Thread(_) => {
            let share = &wasted.suspects_share;
            let sleep =
                format!("For {share} of it, the launching thread slept until that thread woke it.");
            let summary = format!(
                "The GPU waits {} for {}.",
                wasted.cost_in_words(),
                wasted.suspect_in_words()
            );
            Finding { summary, ..wasted.finding([sleep, line]) }
        }
        Suspect::Range(range) if !is_loading_range(wasted.facts.view.tables.ranges.name(range)) => {
            let upload = "The host launches nothing, and then hands the GPU new data. \
                          `record --system` names the thread that it waits for.";
            wasted.finding([upload.to_owned(), wasted.suspect_sentence(), line])
        }
        _ => wasted.finding([wasted.suspect_sentence(), line]),
    })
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
