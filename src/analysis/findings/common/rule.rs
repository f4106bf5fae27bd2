//! What a finding's file defines, and how the checks of all findings are run.

use std::collections::BTreeMap;

use super::facts::{JobFacts, WasteCheck, WasteGlossary, WasteWords, WorkerFacts};
use super::finding::{Finding, paragraph};
use super::phase_kernels::PhaseKernels;
use super::wasted_time::WastedTime;

/// One kind of finding.
pub struct Rule {
    /// The finding's `kind` in `--json`. Programs rely on it.
    pub kind: &'static str,
    /// The finding's row in the manual's table, in Markdown.
    #[cfg_attr(not(test), expect(dead_code, reason = "A test writes the manual's table from it."))]
    pub meaning: &'static str,
    pub check: Check,
}

/// When a finding's check runs, and what it is given.
pub enum Check {
    /// The check runs for each worker that loses a significant time to one kind of waste.
    Waste(&'static WasteWords, fn(&WastedTime<'_, '_>) -> Option<Finding>),
    /// The first check runs as for `Waste`. The second revises the finding that is reported, once
    /// all ranks have been compared.
    WasteAcrossRanks(
        &'static WasteWords,
        fn(&WastedTime<'_, '_>) -> Option<Finding>,
        fn(&JobFacts<'_>, &mut Finding),
    ),
    /// The check runs for each worker, and is given its main phase.
    Worker(fn(&WorkerFacts<'_, '_>) -> Option<Finding>),
    /// The check runs for each kind of step of each worker. It is given the kernels of those steps,
    /// of which the rules before it may have blamed some.
    Kernels(fn(&mut PhaseKernels<'_, '_>) -> Option<Finding>),
    /// The check runs once, when all ranks have been compared. It is given the other findings, with
    /// the costliest first, and inserts its own where it belongs.
    Job(fn(&JobFacts<'_>, &mut Vec<Finding>)),
}

impl Rule {
    /// Returns the words and the check of a rule about one kind of waste.
    fn waste_check(&self) -> Option<(&'static WasteWords, WasteCheck)> {
        match self.check {
            Check::Waste(words, check) | Check::WasteAcrossRanks(words, check, _) => {
                Some((words, Box::new(move |facts| check(&WastedTime::of(facts, words)?))))
            }
            Check::Worker(_) | Check::Kernels(_) | Check::Job(_) => None,
        }
    }
}

pub fn glossary(rules: &[Rule]) -> WasteGlossary {
    WasteGlossary(rules.iter().filter_map(Rule::waste_check).collect())
}

/// Returns the findings about one worker.
pub fn check_worker(rules: &[Rule], facts: &WorkerFacts<'_, '_>) -> Vec<Finding> {
    let run = |rule: &Rule| match rule.check {
        Check::Waste(words, _) | Check::WasteAcrossRanks(words, ..) => check_waste(words, facts),
        Check::Worker(check) => check(facts),
        Check::Kernels(_) | Check::Job(_) => None,
    };
    rules.iter().filter_map(run).chain(check_kernels(rules, facts)).collect()
}

/// Returns each finding about slow kernels once, for the kind of step that it costs most.
fn check_kernels(rules: &[Rule], facts: &WorkerFacts<'_, '_>) -> Vec<Finding> {
    let phases = facts.phase_totals.keys().filter(|it| it.is_steady());
    let mut findings = Vec::new();
    for mut kernels in phases.filter_map(|&phase| PhaseKernels::of(facts.in_phase(phase))) {
        for rule in rules {
            if let Check::Kernels(check) = rule.check {
                findings.extend(check(&mut kernels));
            }
        }
    }
    worst_of_each_kind(findings, 1)
}

/// Returns the finding for the phase that has most of one kind of waste. Its evidence also gives the
/// time in each other phase that has enough for a finding.
fn check_waste(words: &WasteWords, facts: &WorkerFacts<'_, '_>) -> Option<Finding> {
    let phases = facts.phase_totals.keys().map(|&phase| facts.in_phase(phase));
    let mut costly = Vec::from_iter(phases.filter(|facts| facts.is_worth_telling(words.waste)));
    costly.sort_by_key(|facts| facts.waste.total(facts.phase, words.waste));
    let mut finding = costly.pop()?.finding_about(words.waste)?;
    if !costly.is_empty() {
        let costs = costly.iter().rev().map(|facts| facts.cost_in_words(words.waste));
        let costs = Vec::from_iter(costs).join(", and ");
        let also = format!("The GPU also waits {costs} {}.", words.reason);
        finding.evidence = paragraph([finding.evidence, also]);
    }
    Some(finding)
}

/// Returns the findings of the whole report, given those of each of `worker_count` workers.
pub fn check_job(
    rules: &[Rule],
    facts: &JobFacts<'_>,
    of_workers: Vec<Finding>,
    worker_count: usize,
) -> Vec<Finding> {
    let mut findings = worst_of_each_kind(of_workers, worker_count);
    findings.sort_by(|one, other| other.share.total_cmp(&one.share));
    for rule in rules {
        match rule.check {
            Check::Job(check) => check(facts, &mut findings),
            Check::WasteAcrossRanks(.., revise) => {
                if let Some(finding) = findings.iter_mut().find(|found| found.kind == rule.kind) {
                    revise(facts, finding);
                }
            }
            Check::Waste(..) | Check::Worker(_) | Check::Kernels(_) => {}
        }
    }
    findings
}

/// Each kind of finding is told once, for the worker that it costs most.
fn worst_of_each_kind(findings: Vec<Finding>, worker_count: usize) -> Vec<Finding> {
    let mut by_kind = BTreeMap::<_, Vec<Finding>>::new();
    for finding in findings {
        by_kind.entry(finding.kind).or_default().push(finding);
    }
    let worst_of = |alike: Vec<Finding>| {
        let affected = alike.len();
        let mut worst = alike.into_iter().min_by(|one, other| other.share.total_cmp(&one.share))?;
        worst.name_worker(affected, worker_count);
        Some(worst)
    };
    by_kind.into_values().filter_map(worst_of).collect()
}
