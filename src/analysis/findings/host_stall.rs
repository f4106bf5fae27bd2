//! The GPU waits while the host runs other code for a long time.
//!
//! This is any stall that nothing ties to input or to an earlier blocking call.

use super::common::facts::WasteWords;
use super::common::finding::Finding;
use super::common::rule::{Check, Rule};
use super::common::wasted_time::WastedTime;
use crate::analysis::timeline::waste::{MIN_STALL, Waste};
use crate::text;

pub const RULE: Rule = Rule {
    kind: WORDS.waste.name(),
    meaning: "The host launched nothing for 1 ms or more, and nothing points to its input.",
    check: Check::Waste(&WORDS, check),
};

const WORDS: WasteWords = WasteWords {
    waste: Waste::HostStall,
    reason: "for long stretches of host code",
    advice: "Move that code to another thread, or launch GPU work before it. Ranges and \
             `record --system` show what it is.",
};

fn check(wasted: &WastedTime<'_, '_>) -> Option<Finding> {
    let stall =
        format!("The host launches nothing for {} or more at a time.", text::nanos(MIN_STALL));
    Some(wasted.finding([stall, wasted.suspect_sentence(), wasted.next_launch_sentence()]))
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
        The GPU waits 2.0 ms of each 3.0 ms step for long stretches of host code.
        The host launches nothing for 1.0 ms or more at a time. For 100.0% of it, the host is in step > metrics.
        The worst instance lasts 2.0 ms.
        Move that code to another thread, or launch GPU work before it. Ranges and `record --system` show what it is.
        ");
    }
}
