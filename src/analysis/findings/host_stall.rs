//! The GPU waits while the host launches nothing for a long time.
//!
//! Samples, a range or a function may say what the host did then, and the `source` is the line that
//! ran. If none does, the finding says only where the stall lies. The line of the next launch is
//! never its cause, so it is not the `source`.

use super::common::facts::{CHECKPOINT_ADVICE, START_UP_ADVICE, WasteWords};
use super::common::finding::Finding;
use super::common::rule::{Check, Rule};
use super::common::wasted_time::WastedTime;
use crate::analysis::tables::framework::Framework;
use crate::analysis::tables::meanings::Meaning;
use crate::analysis::tables::range_names::is_internal;
use crate::analysis::timeline::phases::Phase;
use crate::analysis::timeline::suspect::Suspect;
use crate::analysis::timeline::waste::{HostActivity, Waste};
use crate::trace::activity::{Nanos, ThreadState};

pub const RULE: Rule = Rule {
    kind: WORDS.waste.name(),
    meaning: "The host launched nothing for 1 ms or more. The finding names the line, range or \
              thread that has that time, or says that the cause was not recorded.",
    check: Check::Waste(&WORDS, check),
};

const WORDS: WasteWords = WasteWords {
    waste: Waste::HostStall,
    reason: "while the host launches nothing",
    advice: "Make that code faster, move it to another thread or process, or launch GPU work \
             before it.",
};

fn check(wasted: &WastedTime<'_, '_>) -> Option<Finding> {
    let sampled = wasted.sampled();
    let source = wasted.function_line().or_else(|| sampled.source());
    let is_recorded = source.is_some() || !matches!(wasted.suspect, Suspect::Unrecorded(_));
    let cause = match activity(wasted) {
        Some((activity, time)) => {
            format!("For {} of it, the host is {}.", wasted.share(time), activity.in_words())
        }
        None if is_recorded => String::new(),
        None if wasted.mostly_means(Meaning::Compilation) => {
            "The calls on both sides of most of it come from a compiler.".to_owned()
        }
        None => "Which code the host runs then was not recorded.".to_owned(),
    };
    let mut lines = String::new();
    if wasted.function_line().is_none() {
        lines =
            sampled.line_sentences(|share, place| format!("{share} of it is spent in {place}."));
    }
    let evidence = [
        cause,
        wasted.suspect_sentence(),
        lines,
        sampled.state_sentence(),
        wasted.surroundings_sentence(),
    ];
    let mut finding =
        Finding { source, advice: advice(wasted, is_recorded), ..wasted.finding(evidence) };
    if let Some(reason) = sole_reason(wasted) {
        finding.summary = format!("The GPU waits {} {reason}.", wasted.cost_in_words());
    }
    Some(finding)
}

/// Returns what the host mostly does, unless the name of the phase says that already.
fn activity(wasted: &WastedTime<'_, '_>) -> Option<(HostActivity, Nanos)> {
    match (wasted.sampled().main_activity(), wasted.facts.phase) {
        (Some((HostActivity::Evaluating, _)), Phase::Evaluation) => None,
        (activity, _) => activity,
    }
}

/// Returns the words that end the summary, if one thing has nearly all of the time.
fn sole_reason(wasted: &WastedTime<'_, '_>) -> Option<String> {
    let suspect = wasted.in_words(wasted.suspect);
    match wasted.suspect {
        Suspect::Thread(_) if wasted.has_one_suspect() => Some(format!("for {suspect}")),
        Suspect::Range(_) | Suspect::Function(_) if wasted.has_one_suspect() => {
            Some(format!("while the host is {suspect}"))
        }
        _ => Some(format!("while the host is {}", wasted.sampled().common_place()?)),
    }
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
    } else if wasted.mostly_means(Meaning::Compilation) {
        "Warm the program up before you measure it. If it compiles again later, keep shapes the \
         same from step to step."
    } else if let Some((activity, _)) = activity(wasted) {
        advice_on(activity)
    } else if is_in_operator && wasted.facts.may_be_start_up() {
        START_UP_ADVICE
    } else if is_recorded && wasted.sampled().main_state() == Some(ThreadState::Sleeping) {
        "The host waits there. Do that on another thread, or launch GPU work before it."
    } else if is_recorded {
        WORDS.advice
    } else if wasted.sampled().main_state().is_some() {
        "Put NVTX or ROCTx ranges around the code there, and record again."
    } else if wasted.framework() == Framework::PyTorch {
        "Record with `gpufetto record`, which samples Python's stacks by default, or use \
         torch.profiler with with_stack=True."
    } else {
        "Record with `gpufetto record`, which samples Python's stacks by default. Other code needs \
         NVTX or ROCTx ranges around it."
    }
}

fn advice_on(activity: HostActivity) -> &'static str {
    match activity {
        HostActivity::SavingCheckpoint => CHECKPOINT_ADVICE,
        HostActivity::Importing => "Import those modules before the loop.",
        HostActivity::ReadingFiles => {
            "Read those files ahead of time on another thread or process, or keep them in memory."
        }
        HostActivity::Evaluating => "Evaluate less often, or compute the metrics on the GPU.",
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::test_job::{TestJob, describe_finding};
    use crate::trace::activity::SampleStatus;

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

    #[test]
    fn samples_name_the_line_and_the_function_that_holds_all_of_them() {
        let jobs = [TestJob::with_steps(0, |job| {
            let (outer, running) = (("train.py", 20, "main"), TestJob::running);
            job.sampled(
                &[outer, ("train.py", 5, "tokenize"), ("torch/re.py", 1, "sub")],
                running(),
                6000,
            );
            job.sampled(&[outer, ("train.py", 6, "tokenize")], running(), 4000);
            job.launch("gemm", 1000);
        })];
        insta::assert_snapshot!(describe_finding(&RULE, jobs), @r"
        The GPU waits 9.1 ms of each 10.1 ms step while the host is in tokenize, called from train.py:20 (main).
        56.0% of it is spent in train.py:5 (tokenize), mostly in sub. 43.9% of it is spent in train.py:6 (tokenize). The thread runs for 99.9% of it.
        The worst instance lasts 10.0 ms.
        Make that code faster, move it to another thread or process, or launch GPU work before it.
        ");
    }

    #[test]
    fn a_read_from_disk_is_named_by_the_threads_state() {
        let jobs = [TestJob::with_steps(0, |job| {
            let (state, system_call) = (Some(ThreadState::InIo), Some("pread64".into()));
            let status = SampleStatus { state, system_call, ..SampleStatus::default() };
            job.sampled(&[("train.py", 8, "main")], status, 9000);
            job.launch("gemm", 1000);
        })];
        insta::assert_snapshot!(describe_finding(&RULE, jobs), @r"
        The GPU waits 8.1 ms of each 9.1 ms step while the host is in train.py:8 (main).
        For 99.9% of it, the host is reading files. 99.9% of it is spent in train.py:8 (main). The thread waits for I/O in `pread64` for 99.9% of it.
        The worst instance lasts 9.0 ms.
        Read those files ahead of time on another thread or process, or keep them in memory.
        ");
    }
}
