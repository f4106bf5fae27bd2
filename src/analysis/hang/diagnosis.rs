//! All that `gpufetto stacks` says. The names of the fields are the keys of `--json`.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::activity::Activity;
use super::listing::ProcessListing;
use super::names::ProcessNames;
use super::verdict::{Verdict, judge};
use super::watched_process::{WatchedProcess, latest_of_each};
use crate::analysis::time_span::TimeSpan;
use crate::analysis::timeline::worker::WorkerId;
use crate::text;

/// Whether a job is stuck, and where all its processes are.
#[derive(Debug, Serialize)]
pub struct Diagnosis {
    pub verdict: Verdict,
    pub is_stuck: bool,
    /// These say what was found, with the gravest first. They are safe to print.
    pub statements: Vec<String>,
    pub advice: Option<&'static str>,
    /// The processes that the first statement points to, as indexes into `processes`.
    pub suspects: Vec<usize>,
    /// The groups with suspects come first, then the smaller ones, and launchers last.
    pub groups: Vec<StackGroup>,
    pub processes: Vec<ProcessListing>,
    /// These two say where in a trace the first suspect is.
    #[serde(skip)]
    pub(in crate::analysis) worker: WorkerId,
    #[serde(skip)]
    pub(in crate::analysis) span: TimeSpan,
}

/// Processes whose threads have the same Python stacks.
#[derive(Debug, Serialize)]
pub struct StackGroup {
    /// This is safe to print.
    pub title: String,
    /// These are indexes into the list of processes.
    pub processes: Vec<usize>,
}

impl Diagnosis {
    /// Returns `None` if there are no snapshots.
    pub fn of(snapshots: Vec<WatchedProcess>) -> Option<Self> {
        let watched = &latest_of_each(snapshots);
        let activities = Vec::from_iter(watched.iter().map(|it| Activity::of(&it.snapshot)));
        let statements = judge(watched, &activities);
        let (verdict, suspects) = statements.first().map(|it| (it.verdict, it.suspects.clone()))?;
        let listings = watched.iter().zip(&activities);
        let processes = Vec::from_iter(listings.map(|(it, its)| ProcessListing::new(it, its)));
        let first = &watched[*suspects.first()?];
        Some(Self {
            verdict,
            is_stuck: verdict.is_stuck(),
            statements: statements.into_iter().map(|statement| statement.text).collect(),
            advice: verdict.advice(),
            groups: group_by_stacks(&processes, &suspects, &ProcessNames::new(watched)),
            suspects: suspects.into_iter().collect(),
            processes,
            worker: WorkerId::new(&first.identity, 0),
            span: TimeSpan::new(first.snapshot.time),
        })
    }
}

fn group_by_stacks(
    processes: &[ProcessListing],
    suspects: &BTreeSet<usize>,
    names: &ProcessNames<'_>,
) -> Vec<StackGroup> {
    let mut groups = BTreeMap::<_, BTreeSet<usize>>::new();
    for (index, process) in processes.iter().enumerate() {
        let threads = process.threads.iter().filter(|it| it.is_main || !it.stack.is_empty());
        let stacks = BTreeSet::from_iter(threads.map(|thread| (thread.is_main, &thread.stack)));
        let order = (!suspects.contains(&index), process.is_launcher);
        let key = (order, process.activity, &process.why_no_answer, stacks);
        groups.entry(key).or_default().insert(index);
    }
    let mut groups = Vec::from_iter(groups);
    groups.sort_by_key(|&((order, ..), ref members)| {
        (order, members.len(), members.first().copied())
    });
    let group = |(_, members)| StackGroup {
        title: text::capitalized(&names.of(&members)),
        processes: members.into_iter().collect(),
    };
    groups.into_iter().map(group).collect()
}
