//! The GPU waits while the host is inside one call into the runtime or the driver.
//!
//! That time is not the program's own code. The trace does not show what the call does meanwhile.

use super::common::facts::WasteWords;
use super::common::finding::Finding;
use super::common::rule::{Check, Rule};
use super::common::wasted_time::WastedTime;
use crate::analysis::timeline::suspect::Suspect;
use crate::analysis::timeline::waste::Waste;
use crate::trace::activity::Role;

pub const RULE: Rule = Rule {
    kind: WORDS.waste.name(),
    meaning: "The GPU waited for 0.25 ms or more while the launching thread was inside one call, \
              such as a launch.",
    check: Check::Waste(&WORDS, check),
};

const WORDS: WasteWords = WasteWords {
    waste: Waste::SlowCall,
    reason: "while the host is inside slow calls to the driver",
    advice: "Look for a wait on another GPU or on a host function, and for another process on this \
             GPU. `record --system` shows whether the thread ran or slept.",
};
const KERNEL_ADVICE: &str = "A kernel's first launch may load its code, so warm the program up \
    before you record. If it recurs, `record --system` shows whether the thread ran or slept.";
const GRAPH_ADVICE: &str = "Launch the next graph while the GPU still runs this one, or give the \
                            graph fewer nodes.";

fn check(wasted: &WastedTime<'_, '_>) -> Option<Finding> {
    let cause = "What the driver does in them was not recorded.".to_owned();
    let mut finding = wasted.finding([wasted.suspect_sentence(), wasted.line_sentence(), cause]);
    if let Suspect::Call { call_type, .. } = wasted.suspect {
        match wasted.tables().call_types[call_type as usize].role {
            Role::LaunchKernel => finding.advice = KERNEL_ADVICE,
            Role::LaunchGraph => finding.advice = GRAPH_ADVICE,
            _ => {}
        }
    }
    Some(finding)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::test_job::{TestJob, describe_finding};

    #[test]
    fn a_slow_launch_is_not_host_code() {
        let jobs = [TestJob::with_steps(0, |job| {
            job.launch_slowly("gemm", 3000, 1000);
            job.synchronize();
        })];
        insta::assert_snapshot!(describe_finding(&RULE, jobs), @r"
        The GPU waits 3.0 ms of each 4.0 ms step while the host is inside slow calls to the driver.
        100.0% of it is due to cudaLaunchKernel in step. What the driver does in them was not recorded.
        The worst instance lasts 3.0 ms.
        A kernel's first launch may load its code, so warm the program up before you record. If it recurs, `record --system` shows whether the thread ran or slept.
        ");
    }
}
