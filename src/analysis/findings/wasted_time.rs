//! What costs a step most, in sentences.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use crate::analysis::short_names::ShortNames;
use crate::analysis::tables::call_tree::{Line, Source};
use crate::analysis::tables::range_tree::Node;
use crate::analysis::tables::rows::UNKNOWN_BYTES;
use crate::analysis::timeline::attribution::{
    self as waste, Ledger, Suspect, Waste, names_loading,
};
use crate::analysis::timeline::counters::{self as gauges, CounterMeans};
use crate::analysis::timeline::steps::{FoundBy, quantile};
use crate::analysis::timeline::suspect::{describe, phrases};
use crate::analysis::timeline::view::View;
use crate::analysis::timeline::worker::{Worker, WorkerId};
use crate::text::{self, count, duration};
use crate::trace::activity::{Interval, Nanos, Owner};

/// Anything under this share of a step, or under this time, is no finding.
const LEAST_SHARE: f64 = 0.05;
const LEAST_COST: Nanos = 20_000;

#[derive(Debug, Serialize)]
pub struct Finding {
    pub kind: &'static str,
    pub summary: String,
    pub evidence: String,
    pub advice: &'static str,
    /// The user's line that most of it goes back to.
    pub source: Option<Source>,
    /// Both are means for a step, or totals if no steps were found.
    pub cost_ns: Nanos,
    pub step_ns: Nanos,
    /// Its worst instance.
    #[serde(flatten)]
    pub place: Moment,
    #[serde(flatten)]
    pub worker: WorkerId,
}

/// A stretch of the trace.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Moment {
    /// From the first event, as `--from` counts.
    pub at_ns: Nanos,
    /// As Perfetto's `ts`.
    pub ts: Nanos,
    pub duration_ns: Nanos,
}

impl Moment {
    /// `at_ns` is set as the report is finished.
    pub fn new(time: Interval) -> Self {
        Self { at_ns: 0, ts: time.start, duration_ns: time.duration() }
    }
}

/// One worker's.
pub fn find<'v>(
    view: &'v View<'v>,
    worker: &Worker<'v>,
    ledger: &Ledger,
    counters: Option<&CounterMeans>,
    names: &ShortNames,
) -> Vec<Finding> {
    let step_ns = worker.steps.mean_duration();
    let case = Case { view, worker, ledger, names, step_ns };
    let found = Waste::ALL.into_iter().filter_map(|waste| case.finding(waste));
    let throttling = counters.and_then(|it| gauges::throttling(view, worker, it, step_ns));
    found.chain(case.slow_steps()).chain(throttling).collect()
}

/// The costliest first. Of one kind, only that of the worker that it costs most.
pub fn costliest(of_all_workers: Vec<Finding>, workers: usize) -> Vec<Finding> {
    let mut by_kind = BTreeMap::<_, Vec<Finding>>::new();
    for finding in of_all_workers {
        by_kind.entry(finding.kind).or_default().push(finding);
    }
    let mut findings = Vec::from_iter(by_kind.into_values().filter_map(|alike| {
        let affected = alike.len();
        let mut worst = alike.into_iter().min_by_key(|finding| Reverse(finding.cost_ns))?;
        if workers > 1 {
            let name = worst.worker.name();
            worst.evidence += &format!(
                " This is {name}. It is found on {affected} of {workers} processes or GPUs."
            );
        }
        Some(worst)
    }));
    findings.sort_by_key(|finding| Reverse(finding.cost_ns));
    findings
}

pub fn matters(cost: Nanos, step: Nanos) -> bool {
    cost >= LEAST_COST && cost as f64 >= LEAST_SHARE * step as f64
}

struct Case<'a, 'v> {
    view: &'v View<'v>,
    worker: &'a Worker<'v>,
    ledger: &'a Ledger,
    names: &'a ShortNames,
    step_ns: Nanos,
}

impl Case<'_, '_> {
    fn has_steps(&self) -> bool {
        self.worker.steps.found_by != FoundBy::Nothing
    }

    fn finding(&self, waste: Waste) -> Option<Finding> {
        let cost_ns = self.worker.steps.mean(|step| self.ledger.by_step[step][waste as usize]);
        // Without steps, start-up cannot be told from the rest.
        let may_be_start_up =
            matches!(waste, Waste::Allocation | Waste::ModuleLoad) && !self.has_steps();
        if !matters(cost_ns, self.step_ns) || may_be_start_up {
            return None;
        }
        let account = &self.ledger.accounts[waste as usize];
        let (&suspect, &own) =
            account.by_suspect.iter().max_by_key(|&(suspect, time)| (time, suspect))?;
        let share = text::percent(own as f64, account.by_suspect.values().sum::<Nanos>() as f64);
        let (kind, reason, advice) = phrases(waste);
        let (cost, step) = (duration(cost_ns as f64), duration(self.step_ns as f64));
        let time = match self.has_steps() {
            true => format!("{cost} of each {step} step"),
            false => format!("{cost} of {step}"),
        };
        let summary = match (waste, suspect) {
            (Waste::ExposedCommunication, _) => {
                format!("The GPU computes nothing for {time}, {reason}.")
            }
            (_, Suspect::Thread(_)) => {
                format!("The GPU waits {time} for {}.", self.describe(suspect))
            }
            _ => format!("The GPU waits {time} {reason}."),
        };
        let (source, line) = self.blame_line(waste).unzip();
        let evidence = self.evidence(waste, suspect, &share) + &line.unwrap_or_default();
        Some(Finding {
            kind,
            summary,
            evidence: evidence.trim_start().to_owned(),
            advice,
            source,
            cost_ns,
            step_ns: self.step_ns,
            place: Moment::new(account.longest),
            worker: self.worker.id,
        })
    }

    /// The user's line with the largest share, and a sentence on it.
    fn blame_line(&self, waste: Waste) -> Option<(Source, String)> {
        let tree = &self.view.tables.stacks;
        let by_stack = &self.ledger.accounts[waste as usize].by_stack;
        let rows = || by_stack.iter().filter_map(|(&site, &time)| Some((tree.get(site)?, time)));
        let (line, own) = largest(rows().map(|(row, time)| (row.users, time)))?;
        let share = text::percent(own as f64, by_stack.values().sum::<Nanos>() as f64);
        let in_libraries = rows().filter(|(row, _)| row.users == line).filter_map(|(row, time)| {
            Some((row.inside.filter(|&inside| tree.owner(inside) == Owner::Library)?, time))
        });
        let mut place = tree.source(line).in_words();
        if let Some((inside, _)) = largest(in_libraries).filter(|&(_, time)| time > own / 2) {
            place += &format!(", mostly in {}", tree.source(inside).in_words());
        }
        let sentence = match waste {
            Waste::InputStall | Waste::HostStall | Waste::LaunchBound => {
                format!(" {share} of it ends with a launch from {place}.")
            }
            _ => format!(" The line behind {share} of it is {place}."),
        };
        Some((tree.source(line).clone(), sentence))
    }

    fn evidence(&self, waste: Waste, suspect: Suspect, share: &str) -> String {
        let tables = self.view.tables;
        let steps = &self.worker.steps;
        let (counted, each) =
            (steps.counted().count() as f64, if self.has_steps() { " a step" } else { "" });
        let is_counted = |time| steps.counted_on_host(time).is_some();
        let works = || {
            self.view.works_in(self.worker.lane).filter(|work| is_counted(tables.launch_time(work)))
        };
        let facts = match (waste, suspect) {
            (_, Suspect::Thread(_)) => {
                return format!(
                    "For {share} of it, the launching thread slept until that thread woke it."
                );
            }
            (Waste::InputStall, Suspect::Range(range))
                if !names_loading(tables.ranges.name(range)) =>
            {
                "The host launches nothing, and then hands the GPU new data. `record --system` \
                 names the thread that it waits for."
                    .to_owned()
            }
            (Waste::HostStall, _) => {
                format!(
                    "The host launches nothing for {} or more at a time.",
                    duration(waste::STALL as f64)
                )
            }
            (Waste::LaunchBound, _) => {
                let kernels = Vec::from_iter(
                    works().filter(|it| tables.is_kernel(it)).map(|it| it.time.duration()),
                );
                let median = duration(quantile(kernels.iter().copied(), 0.5) as f64);
                let interval =
                    duration(self.step_ns as f64 * counted / kernels.len().max(1) as f64);
                let kernels = count(kernels.len() as f64 / counted, "kernel", "kernels");
                return format!(
                    "It gets {kernels}{each}, one every {interval}, and the median one runs for {median}."
                );
            }
            (Waste::Synchronization, _) => {
                let syncs = || {
                    self.worker
                        .syncs
                        .iter()
                        .filter(|it| it.holds_launches && is_counted(it.time.start))
                };
                let blocked =
                    duration(syncs().map(|it| it.time.duration() as f64).sum::<f64>() / counted);
                let calls = count(syncs().count() as f64 / counted, "call", "calls");
                format!(
                    "The host is blocked for {blocked} in {calls}{each}, and the GPU's queue runs dry."
                )
            }
            (Waste::PageableCopy | Waste::ExposedCopy, Suspect::Work { work_type, .. }) => {
                let copies =
                    || works().filter(|it| it.work_type == work_type && it.bytes != UNKNOWN_BYTES);
                let bytes: f64 = copies().map(|copy| copy.bytes as f64).sum();
                let rate =
                    bytes / copies().map(|copy| copy.time.duration() as f64).sum::<f64>().max(1.0);
                format!(
                    "They move {}{each}, at {rate:.1} GB/s.",
                    text::size((bytes / counted) as u64)
                )
            }
            _ => String::new(),
        };
        let blame = match suspect {
            Suspect::Range(Node::ROOT) => String::new(),
            Suspect::Range(_) => {
                format!("For {share} of it, the host is{}.", self.describe(suspect))
            }
            _ if matches!(waste, Waste::OtherProcess | Waste::HeldBack) => {
                format!("{share} of it comes before {}.", self.describe(suspect))
            }
            _ => format!("{share} of it is due to {}.", self.describe(suspect)),
        };
        format!("{facts} {blame}").trim().to_owned()
    }

    fn describe(&self, suspect: Suspect) -> String {
        describe(suspect, self.view.tables, self.names)
    }

    fn slow_steps(&self) -> Option<Finding> {
        let steps = &self.worker.steps;
        let slow = Vec::from_iter(steps.steady().filter(|&step| steps.is_slow(step)));
        let slowest = *slow.iter().max_by_key(|&&step| steps.duration(step))?;
        let wasted = |step: usize, waste: Waste| self.ledger.by_step[step][waste as usize];
        let usual =
            Waste::ALL.map(|waste| quantile(steps.steady().map(|step| wasted(step, waste)), 0.5));
        let extra = |step, waste: Waste| wasted(step, waste).saturating_sub(usual[waste as usize]);
        let excess = |&step: &usize| {
            // The other findings already count slow steps that recur.
            let told = if steps.do_slow_ones_recur {
                Waste::ALL.map(|it| extra(step, it)).iter().sum()
            } else {
                0
            };
            (steps.duration(step) - steps.median).saturating_sub(told)
        };
        let cost_ns = slow.iter().map(excess).sum::<Nanos>() / steps.steady().len() as Nanos;
        if !matters(cost_ns, self.step_ns) {
            return None;
        }
        let (lost, waste) =
            Waste::ALL.map(|waste| (extra(slowest, waste), waste)).into_iter().max()?;
        let evidence = match lost >= (steps.duration(slowest) - steps.median) / 2 {
            true => format!(
                "In step {slowest}, the GPU waits {} more {}.",
                duration(lost as f64),
                phrases(waste).1
            ),
            false => format!("In step {slowest}, the GPU has more work, or runs it more slowly."),
        };
        let [slowest_ns, median, cost] =
            [steps.duration(slowest), steps.median, cost_ns].map(|it| duration(it as f64));
        Some(Finding {
            kind: "slow_steps",
            summary: format!(
                "Slow steps add {cost} to the mean step: {} of {} take up to {slowest_ns}, where the median is {median}.",
                slow.len(),
                steps.steady().len()
            ),
            evidence,
            advice: "Report on that step alone, with --from and --to. Checkpoints, evaluation, \
                     recompilation and garbage collection are the usual causes.",
            source: None,
            cost_ns,
            step_ns: self.step_ns,
            place: Moment::new(steps.all[slowest].time),
            worker: self.worker.id,
        })
    }
}

fn largest(times: impl Iterator<Item = (Line, Nanos)>) -> Option<(Line, Nanos)> {
    let mut sums = BTreeMap::new();
    times.for_each(|(line, time)| *sums.entry(line).or_default() += time);
    sums.into_iter().max_by_key(|&(_, time)| time)
}
