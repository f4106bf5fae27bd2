//! One rank arrives late at collectives, and the other ranks wait for it.
//!
//! The ranks that wait show exposed communication, and the late rank shows whatever delays it. This
//! finding ties those together, and names what the late rank does more of than the others.

use super::common::facts::JobFacts;
use super::common::finding::{Finding, at_line, part_of_step, rank_name, share_of_step};
use super::common::late_rank;
use super::common::rule::{Check, Rule};
use crate::analysis::ranks::step_breakdown::{Excess, TimeSink, TimeUse};
use crate::analysis::ranks::stragglers::Straggler;
use crate::analysis::timeline::waste::Waste;
use crate::text;
use crate::trace::activity::{Nanos, Operation};

pub const RULE: Rule = Rule {
    kind: "straggler",
    meaning: "[Another rank](collectives.md#in-the-report) came late to collectives. This is \
              listed before findings of up to twice its cost, which are mostly its effects.",
    check: Check::Job(check),
};

fn check(facts: &JobFacts<'_>, findings: &mut Vec<Finding>) {
    let Some((straggler, others)) = facts.stragglers.split_first() else { return };
    let mut evidence = format!("{} {}", waiting_sentence(straggler), excess_sentence(straggler));
    if !others.is_empty() {
        let names = Vec::from_iter(others.iter().map(|other| rank_name(other.worker)));
        evidence += &format!(" Also late: {}.", text::list(&names));
    }
    // "Host code" says nothing by itself.
    let stall = straggler.sink().filter(|sink| sink.time_use == TimeUse::Waste(Waste::HostStall));
    let line = at_line(stall.and_then(TimeSink::own_line));
    let finding = Finding {
        kind: RULE.kind,
        summary: format!(
            "{} arrives {} late {}; {}{line}.",
            text::capitalized(&rank_name(straggler.worker)),
            text::nanos(straggler.late_ns),
            straggler.how_often(),
            straggler.cause_in_words()
        ),
        evidence,
        advice: late_rank::advice(straggler.sink(), facts.glossary),
        source: straggler.sink().and_then(TimeSink::own_line).cloned(),
        phase: None,
        share: share_of_step(straggler.cost_ns, straggler.step_ns),
        cost_ns: straggler.cost_ns,
        step_ns: straggler.step_ns,
        is_estimate: false,
        span: straggler.span,
        worker: straggler.worker,
    };
    late_rank::insert_before_effects(finding, findings);
}

fn waiting_sentence(straggler: &Straggler) -> String {
    let name = text::name(&straggler.communicator);
    let cost = match in_a_late_step(straggler, straggler.cost_ns) {
        Some(cost) => format!("{cost} in each step in which it is late"),
        None => part_of_step(straggler.cost_ns, straggler.step_ns, straggler.has_steps),
    };
    let others = text::count(straggler.others as f64, "other rank", "other ranks");
    match (straggler.is_on_host, straggler.others) {
        (false, _) => format!("That holds up {others} of communicator {name} for {cost}."),
        (true, 1) => {
            format!("It keeps {} waiting in {name} for {cost}.", rank_name(straggler.waiter))
        }
        (true, _) => format!("It keeps {others} waiting in {name} for {cost}."),
    }
}

/// A rank that is late in only a few steps has no mean step that is like any real one. For such a
/// rank, this turns a mean for all steps into one for the late steps.
fn in_a_late_step(straggler: &Straggler, mean: Nanos) -> Option<String> {
    let is_rare = straggler.has_steps && straggler.share_of_steps < 0.5;
    if is_rare { Some(text::duration(mean as f64 / straggler.share_of_steps)) } else { None }
}

fn excess_sentence(straggler: &Straggler) -> String {
    let Some(Excess { ref sink, in_use, in_sink }) = straggler.excess else {
        return "It has no more of any idle cause, or of compute, than the others.".to_owned();
    };
    let more = in_a_late_step(straggler, in_use).unwrap_or_else(|| text::nanos(in_use));
    let more = format!("It spends {more} more on that than the median rank");
    let place = late_rank::place_in_words(sink);
    if place.is_empty() {
        return more + ".";
    }
    format!("{more}, {} of it{place}.", text::percent(in_sink.min(in_use) as f64, in_use as f64))
}

/// The report's table of stragglers uses these words too.
impl Straggler {
    /// The first of a step's many collectives takes up all the delay. So the share of steps is
    /// given if it is the larger.
    pub fn how_often(&self) -> String {
        let operations = match self.operation {
            Operation::Mixed | Operation::Other => "collectives".to_owned(),
            operation => operation.name().replace('_', "-") + "s",
        };
        if self.has_steps && self.share < self.share_of_steps {
            format!("at {operations} in {:.0}% of steps", 100.0 * self.share_of_steps)
        } else {
            format!("at {:.0}% of {operations}", 100.0 * self.share)
        }
    }

    pub fn cause_in_words(&self) -> String {
        late_rank::cause_in_words(self.sink())
    }

    /// Returns words that begin with a space, or nothing if no line is known.
    pub fn lines_in_words(&self) -> String {
        self.sink().map(late_rank::lines_in_words).unwrap_or_default()
    }

    fn sink(&self) -> Option<&TimeSink> {
        self.excess.as_ref().map(|excess| &excess.sink)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::test_job::{TestJob, describe_finding};

    #[test]
    fn the_late_rank_and_its_cause_are_named() {
        let punctual = TestJob::with_steps(0, |job| {
            job.launch("gemm", 1000);
            job.all_reduce(5100);
            job.synchronize();
        });
        let late = TestJob::with_steps(1, |job| {
            job.range("enumerate(DataLoader)", |job| job.host(5000));
            job.launch("gemm", 1000);
            job.all_reduce(100);
            job.synchronize();
        });
        let jobs = [punctual, late];
        insta::assert_snapshot!(describe_finding(&RULE, jobs), @r"
        Rank 1 arrives 5.0 ms late at 100% of all-reduces; it was waiting for its DataLoader.
        That holds up 1 other rank of communicator world for 5.0 ms of each 6.1 ms step. It spends 5.0 ms more on that than the median rank, 100.0% of it in step > enumerate(DataLoader).
        The worst instance lasts 5.0 ms.
        Give the DataLoader more workers, or make its samples cheaper to load.
        ");
    }
}
