//! Weighs what each process does against what the others wait for, and says it in a few sentences.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::activity::{Activity, ActivityKind};
use super::collectives::{Mismatch, PendingCall, SharedSequence, shared_sequences};
use super::names::runs_of;
use super::sentences::{Sentences, by_number};
use super::watched_process::WatchedProcess;
use crate::text;
use crate::trace::activity::Operation;

/// A verdict has at most this many statements of each sort, so that it fits on a screen.
const MAX_STATEMENTS: usize = 3;

/// What a job was found to be doing. Programs rely on the names. The gravest comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Mismatch,
    MissingRank,
    Deadlock,
    WaitsForGpu,
    Blocked,
    NoAnswer,
    Slow,
    Unclear,
    Idle,
    Running,
}

/// One thing that was found, and the processes that it points to.
pub struct Statement {
    pub verdict: Verdict,
    pub text: String,
    pub suspects: BTreeSet<usize>,
}

impl Verdict {
    pub fn is_stuck(self) -> bool {
        self <= Self::Blocked
    }

    pub fn advice(self) -> Option<&'static str> {
        Some(match self {
            Self::Mismatch | Self::Deadlock => {
                "All ranks must make the same calls in the same order, with the same sizes. Look \
                 for a branch or a shape that depends on a rank's own data."
            }
            Self::MissingRank => {
                "Find out what holds that rank there, or why it took another path than the others."
            }
            Self::WaitsForGpu => {
                "A kernel may be stuck, or may only take longer than the watch. `gpufetto stacks \
                 --wait 30s` watches for longer, and under `record --last` it names the launch."
            }
            Self::Blocked => {
                "The call may be stuck, or may only take longer than the watch. `gpufetto stacks \
                 --wait 30s` watches for longer."
            }
            Self::NoAnswer | Self::Slow | Self::Unclear | Self::Idle | Self::Running => {
                return None;
            }
        })
    }
}

/// Collects the statements about one job.
struct Judge<'a> {
    processes: &'a [WatchedProcess],
    activities: &'a [Activity<'a>],
    words: Sentences<'a>,
    statements: Vec<Statement>,
    /// The processes that some statement accounts for.
    mentioned: BTreeSet<usize>,
}

/// Returns at least one statement, with the gravest first.
pub fn judge(processes: &[WatchedProcess], activities: &[Activity<'_>]) -> Vec<Statement> {
    let words = Sentences::new(processes, activities);
    let mut judge =
        Judge { processes, activities, words, statements: Vec::new(), mentioned: BTreeSet::new() };
    let sequences = shared_sequences(processes);
    let is_running = |process: usize| activities[process].kind == ActivityKind::Running;
    for mismatch in sequences.iter().filter_map(|it| it.mismatch(is_running)).take(MAX_STATEMENTS) {
        judge.tell_of_mismatch(&mismatch);
    }
    judge.tell_of_pending_calls(&sequences);
    judge.tell_of_other_processes();
    judge.statements.sort_by_key(|statement| statement.verdict);
    judge.tell_of_unseen_ranks(&sequences);
    judge.statements
}

impl Judge<'_> {
    fn kind_of(&self, process: usize) -> ActivityKind {
        self.activities[process].kind
    }

    fn tell_of_mismatch(&mut self, mismatch: &Mismatch) {
        let [common, rare] = [&mismatch.variants[..1], &mismatch.variants[1..]]
            .map(|variants| BTreeSet::from_iter(variants.iter().flat_map(|it| &it.1).copied()));
        // The ranks that differ need not be the ones at fault, unless they are outnumbered.
        let suspects = if rare.len() < common.len() { rare.clone() } else { &rare | &common };
        let mut text = self.words.mismatch(mismatch);
        for alike in self.alike(&suspects).iter().take(2) {
            text += &format!(" {}", self.words.place(alike));
        }
        self.mentioned.extend(rare.into_iter().chain(common));
        self.statements.push(Statement { verdict: Verdict::Mismatch, text, suspects });
    }

    /// Follows the chains of ranks that wait for each other, to those that wait for no rank.
    fn tell_of_pending_calls(&mut self, sequences: &[SharedSequence<'_>]) {
        let is_running = |process| self.kind_of(process) == ActivityKind::Running;
        let pending = sequences.iter().filter_map(|it| it.pending_call(self.processes, is_running));
        let mut pending = Vec::from_iter(pending);
        pending.sort_by_key(|call| (Reverse(call.waiting.len()), Reverse(call.age)));
        let waiting = BTreeSet::from_iter(pending.iter().flat_map(|call| &call.waiting).copied());
        let absent = BTreeSet::from_iter(pending.iter().flat_map(|call| &call.absent).copied());
        let mut causes = &absent - &waiting;
        if causes.is_empty() {
            // A rank may have left a call pending, and then have stopped for another reason.
            causes = absent.clone();
            causes.retain(|&process| self.kind_of(process) != ActivityKind::WaitsForGpu);
        }
        if causes.is_empty() {
            self.tell_of_deadlock(&pending);
        }
        let mut told = 0;
        for call in &pending {
            let new_causes = &(&call.absent & &causes) - &self.mentioned;
            if !new_causes.is_empty() && told < MAX_STATEMENTS {
                self.tell_of_absence(call, new_causes);
                told += 1;
            }
        }
        let others = &(&waiting - &self.mentioned) - &causes;
        if let (Some(last), false) = (self.statements.last_mut(), others.is_empty()) {
            let [wait, collectives] =
                by_number(&others, ["waits", "another collective"], ["wait", "other collectives"]);
            last.text += &format!(" {} {wait} in {collectives}.", self.words.subject(&others));
            self.mentioned.extend(others);
        }
    }

    fn tell_of_absence(&mut self, call: &PendingCall, causes: BTreeSet<usize>) {
        let kinds = Vec::from_iter(causes.iter().map(|&process| self.kind_of(process)));
        // The workers of an idle server wait like this for the rank that takes the requests.
        let hands_out = matches!(call.operation, Some(Operation::Broadcast | Operation::Receive));
        let verdict = if kinds.iter().all(|&kind| kind == ActivityKind::Running) {
            Verdict::Slow
        } else if hands_out && kinds.iter().all(|&kind| kind == ActivityKind::Idle) {
            Verdict::Idle
        } else {
            Verdict::MissingRank
        };
        let text = self.words.absence(call, &self.alike(&causes));
        self.mentioned.extend(call.waiting.iter().chain(&causes));
        self.statements.push(Statement { verdict, text, suspects: causes });
    }

    fn tell_of_deadlock(&mut self, pending: &[PendingCall]) {
        if pending.is_empty() {
            return;
        }
        let shown = &pending[..pending.len().min(MAX_STATEMENTS)];
        let suspects = BTreeSet::from_iter(shown.iter().flat_map(|call| &call.absent).copied());
        self.mentioned.extend(shown.iter().flat_map(|call| &call.waiting));
        let text = self.words.deadlock(shown);
        self.statements.push(Statement { verdict: Verdict::Deadlock, text, suspects });
    }

    fn tell_of_other_processes(&mut self) {
        let mut others = &BTreeSet::from_iter(0..self.processes.len()) - &self.mentioned;
        // A launcher waits for its ranks whatever they do, so it says nothing about the job.
        let is_launcher = |process: &WatchedProcess| process.snapshot.is_launcher;
        if !self.processes.iter().all(is_launcher) {
            others.retain(|&process| !is_launcher(&self.processes[process]));
        }
        let is_any_running = others.iter().any(|&it| self.kind_of(it) == ActivityKind::Running);
        let mut groups = self.alike(&others);
        let rest = BTreeSet::from_iter(
            groups.split_off(groups.len().min(MAX_STATEMENTS + 1)).into_iter().flatten(),
        );
        for suspects in groups {
            let verdict = match suspects.first().map(|&process| self.kind_of(process)) {
                Some(ActivityKind::WaitsForGpu) => Verdict::WaitsForGpu,
                // It may be a helper, or may wait for the process that runs.
                Some(ActivityKind::Blocked) if is_any_running => Verdict::Unclear,
                Some(ActivityKind::Blocked) => Verdict::Blocked,
                Some(ActivityKind::NoAnswer) => Verdict::NoAnswer,
                Some(ActivityKind::Busy) => Verdict::Slow,
                Some(ActivityKind::Unclear) => Verdict::Unclear,
                Some(ActivityKind::Idle) => Verdict::Idle,
                Some(ActivityKind::Running) | None => Verdict::Running,
            };
            let text = self.words.activity(&suspects);
            self.statements.push(Statement { verdict, text, suspects });
        }
        if !rest.is_empty() {
            let [is] = by_number(&rest, ["is"], ["are"]);
            let text = format!("{} {is} elsewhere.", self.words.subject(&rest));
            self.statements.push(Statement { verdict: Verdict::Running, text, suspects: rest });
        }
    }

    /// Ranks that wait for their GPUs may be waiting for ranks that we know nothing of.
    fn tell_of_unseen_ranks(&mut self, sequences: &[SharedSequence<'_>]) {
        let waits = |process| self.kind_of(process) == ActivityKind::WaitsForGpu;
        let used = sequences.iter().filter_map(|it| Some((it.age_of_latest_call(waits)?, it)));
        let mut used = Vec::from_iter(used);
        used.sort_by_key(|&(age, _)| age);
        let mut lacking = used.iter().map(|(_, sequence)| (sequence, sequence.unseen_ranks()));
        if let Some((sequence, unseen)) = lacking.find(|(_, unseen)| !unseen.is_empty()) {
            let text = format!(
                "Communicator {:#x} has {}, and there are no stacks of its {} {}, which may have \
                 died or be on another host.",
                sequence.communicator,
                text::count(sequence.size.unwrap_or(0).into(), "rank", "ranks"),
                if unseen.len() == 1 { "rank" } else { "ranks" },
                runs_of(&unseen)
            );
            let suspects = BTreeSet::new();
            self.statements.push(Statement { verdict: Verdict::NoAnswer, text, suspects });
        }
    }

    /// Divides processes by what they do and where. The gravest activity comes first, and within it
    /// the smallest group, since the odd one out is the likeliest cause.
    fn alike(&self, processes: &BTreeSet<usize>) -> Vec<BTreeSet<usize>> {
        let mut groups = BTreeMap::<_, BTreeSet<usize>>::new();
        for &process in processes {
            let activity = &self.activities[process];
            let source = activity.source().filter(|_| activity.kind != ActivityKind::Running);
            let key = (activity.kind, source, &self.processes[process].snapshot.silence);
            groups.entry(key).or_default().insert(process);
        }
        let mut groups = Vec::from_iter(groups);
        groups.sort_by_key(|&((kind, ..), ref members)| {
            (kind, members.len(), members.first().copied())
        });
        groups.into_iter().map(|(_, members)| members).collect()
    }
}
