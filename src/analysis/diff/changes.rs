//! The kernels, copies, synchronizations, ranges, host code and causes of idle time that changed.
//!
//! A change is said once, at its cause. Kernels, copies and synchronizations are causes. A range or
//! a line of the host's is listed only for the rest of its time, which no listed cause accounts
//! for. A kind of idle time is listed for what those lines leave in turn.

use std::cmp::Reverse;

use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;

use super::host_pairs::{HostSubject, host_pairs};
use super::host_profile::HostWait;
use super::noise::{ChangeStatus, Comparison, Samples, TimeChange, Total, counts_differ};
use super::places::{Occurrence, Places};
use super::profile::{ChangeKind, Profile, Subject};
use crate::analysis::short_names::ShortNames;
use crate::analysis::tables::call_tree::SourceLine;
use crate::analysis::tables::range_tree::{RangeNode, RangeTree};
use crate::analysis::tables::schedule::ThreadStatus;
use crate::analysis::timeline::idle::IdleCause;
use crate::text;
use crate::trace::activity::Name;

/// The rest of a change is not listed if it is less than this share of the whole change.
const MIN_SHARE_OF_REST: f64 = 0.2;
/// A row within its noise is worth showing if it has this share of the step's change.
const MIN_SHARE_WITHIN_NOISE: f64 = 0.1;
/// A line of the host's is not listed if this share of its change may be time that the other trace
/// has too, but with no sample.
const MAX_SHARE_UNPLACED: f64 = 0.5;

/// One thing that changed. The names of the fields are keys of `--json`.
#[derive(Debug, Serialize)]
pub struct Change {
    pub kind: ChangeKind,
    /// A range is named by its whole path, as in "step > loss".
    pub name: Name,
    #[serde(skip)]
    pub short_name: String,
    /// This is the path of the range in which a kernel, a copy or a synchronization changed.
    pub range: Option<Name>,
    #[serde(skip)]
    pub short_range: Option<String>,
    /// This is the line at which the host kept the GPU waiting.
    pub source: Option<SourceLine>,
    #[serde(flatten)]
    pub figures: ChangeFigures,
}

/// How one thing changed. The figures are means for a step.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct ChangeFigures {
    pub status: ChangeStatus,
    #[serde(flatten)]
    pub times: TimeChange,
    pub before_count: f64,
    pub after_count: f64,
    /// This is true if the figures leave out time that other rows have.
    pub is_rest: bool,
    /// This is true if the figures of either trace are scaled up from sampled replays.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_estimate: bool,
}

/// Returns the changes with the largest first. `trees` has the ranges of each profile's tables.
pub fn changes(
    profiles: &[Profile; 2],
    trees: [&RangeTree; 2],
    comparison: &Comparison,
) -> Vec<Change> {
    let places = Places::new(profiles, trees);
    let (mut changes, mut causes) = (Vec::new(), FxHashSet::default());
    for (subject, samples) in subjects(profiles).filter(|((kind, _), _)| *kind != ChangeKind::Idle)
    {
        if let Some(figures) = ChangeFigures::of_cause(subject.0, samples, comparison) {
            changes.push(Change::new(subject, figures).located(subject, &places, comparison));
            causes.insert(subject);
        }
    }
    let (of_hosts, host_totals) = host_changes(profiles, &causes, comparison);
    changes.extend(of_hosts);
    changes.extend(idle_changes(profiles, &causes, host_totals, comparison));
    changes.extend(range_changes(&places, &causes, comparison));
    named_and_sorted(changes)
}

/// Returns the work and the idle time that changed most in the way that the step did, although each
/// stayed within its own noise.
pub fn largest_within_noise(
    profiles: &[Profile; 2],
    comparison: &Comparison,
    step: TimeChange,
) -> Vec<Change> {
    let changes = subjects(profiles).filter_map(|(subject, samples)| {
        let figures = ChangeFigures::new(samples, comparison);
        let share = figures.times.change_ns as f64 / step.change_ns as f64;
        // The time of a synchronization is a part of the idle time.
        let is_shown = subject.0 != ChangeKind::Synchronization
            && figures.status == ChangeStatus::Same
            && share >= MIN_SHARE_WITHIN_NOISE
            && (subject.0 == ChangeKind::Idle
                || ChangeFigures::of_cause(subject.0, samples, comparison).is_none());
        if is_shown { Some(Change::new(subject, figures)) } else { None }
    });
    named_and_sorted(changes.collect())
}

/// Returns all that either profile has by name, with its samples in both.
fn subjects(profiles: &[Profile; 2]) -> impl Iterator<Item = (&Subject, [Samples; 2])> {
    let [before, after] = profiles.each_ref().map(|profile| &profile.by_name);
    let new = after.keys().filter(|subject| !before.contains_key(subject));
    before.keys().chain(new).map(move |subject| {
        (subject, [before, after].map(|side| side.get(subject).copied().unwrap_or_default()))
    })
}

/// Returns the lines and the obstacles for which the GPU waits more or less, and all their time.
fn host_changes(
    profiles: &[Profile; 2],
    causes: &FxHashSet<&Subject>,
    comparison: &Comparison,
) -> (Vec<Change>, [Total; 2]) {
    let (mut changes, mut totals) = (Vec::new(), [Total::default(); 2]);
    let [Some(before), Some(after)] = profiles.each_ref().map(|profile| profile.host.as_ref())
    else {
        return (changes, totals);
    };
    let unplaced_change =
        after.unplaced.time / comparison.steps(1) - before.unplaced.time / comparison.steps(0);
    for (subject, waits) in host_pairs([before, after], comparison) {
        let samples = waits.map(|wait| wait.map(|wait| wait.samples).unwrap_or_default());
        let listed = waits.map(|wait| time_after_listed_syncs(wait, causes));
        if let Some(figures) = ChangeFigures::of_idle_rest(samples, listed, comparison)
            && -unplaced_change / (figures.times.change_ns as f64) < MAX_SHARE_UNPLACED
        {
            changes.push(Change::of_host(subject, figures));
            for side in 0..2 {
                totals[side] += samples[side].without(listed[side]).total();
            }
        }
    }
    (changes, totals)
}

fn time_after_listed_syncs(wait: Option<&HostWait>, causes: &FxHashSet<&Subject>) -> Total {
    let mut listed = Total::default();
    for (function, &total) in wait.iter().flat_map(|wait| &wait.after_syncs) {
        if causes.contains(&(ChangeKind::Synchronization, function.clone())) {
            listed += total;
        }
    }
    listed
}

/// `host_totals` is the time of the listed lines and obstacles.
fn idle_changes(
    profiles: &[Profile; 2],
    causes: &FxHashSet<&Subject>,
    host_totals: [Total; 2],
    comparison: &Comparison,
) -> Vec<Change> {
    let host_late = IdleCause::HostLate(ThreadStatus::default()).name();
    let mut listed = FxHashMap::from_iter([(host_late, host_totals)]);
    for (side, profile) in profiles.iter().enumerate() {
        for ((source, cause), &total) in &profile.idle_by_source {
            if causes.contains(source) {
                listed.entry(cause).or_default()[side] += total;
            }
        }
    }
    let idle = subjects(profiles).filter(|((kind, _), _)| *kind == ChangeKind::Idle);
    let changes = idle.filter_map(|(subject, samples)| {
        let listed = listed.get(&*subject.1).copied().unwrap_or_default();
        Some(Change::new(subject, ChangeFigures::of_idle_rest(samples, listed, comparison)?))
    });
    changes.collect()
}

fn range_changes(
    places: &Places<'_>,
    causes: &FxHashSet<&Subject>,
    comparison: &Comparison,
) -> Vec<Change> {
    let mut listed = vec![[Total::default(); 2]; places.work.len()];
    for cause in causes.iter().filter(|(kind, _)| kind.is_work()) {
        for &Occurrence { side, range, total } in places.occurrences(cause) {
            listed[range.index()][side] += total;
        }
    }
    let mut changes = Vec::new();
    // This goes from the inside out, so that the ranges around a listed one leave its time out.
    for node in places.tree.nodes().rev().filter(|&node| node != RangeNode::ROOT) {
        let (samples, mut inside) = (places.work[node.index()], listed[node.index()]);
        if let Some(figures) = ChangeFigures::of_rest(samples, inside, comparison) {
            let (name, short_name) = path_names(&places.tree, node);
            changes.push(Change { short_name, ..Change::new(&(ChangeKind::Range, name), figures) });
            inside = samples.map(Samples::total);
        }
        for (around, inside) in listed[places.tree.parent(node).index()].iter_mut().zip(inside) {
            *around += inside;
        }
    }
    changes
}

/// Returns a range's whole path, and a form of it that fits in a table.
fn path_names(tree: &RangeTree, node: RangeNode) -> (Name, String) {
    let path = tree.path(node);
    (path.join(text::RANGE_SEPARATOR).into(), text::range_path(&path))
}

fn named_and_sorted(mut changes: Vec<Change>) -> Vec<Change> {
    let kernels = changes.iter().filter(|change| change.kind == ChangeKind::Kernel);
    let names = ShortNames::new(kernels.map(|change| &change.name));
    for change in changes.iter_mut().filter(|change| change.short_name.is_empty()) {
        change.short_name = names.get(&change.name);
    }
    changes.sort_unstable_by(|one, other| {
        let size =
            |change: &Change| (Reverse(change.figures.times.change_ns.unsigned_abs()), change.kind);
        size(one).cmp(&size(other)).then_with(|| one.name.cmp(&other.name))
    });
    changes
}

impl Change {
    fn new((kind, name): &Subject, figures: ChangeFigures) -> Self {
        let (kind, name) = (*kind, name.clone());
        Self {
            kind,
            name,
            short_name: String::new(),
            range: None,
            short_range: None,
            source: None,
            figures,
        }
    }

    fn of_host(subject: HostSubject<'_>, figures: ChangeFigures) -> Self {
        let (name, short_name, source) = match subject {
            HostSubject::Line(line) => (line.function.clone(), line.in_words(), Some(line.clone())),
            HostSubject::Obstacle(obstacle) => {
                (obstacle.title().into(), obstacle.title().into(), None)
            }
        };
        Self { short_name, source, ..Self::new(&(ChangeKind::Host, name), figures) }
    }

    /// Adds the range in which the time of some work changed. A synchronization, and work that is
    /// too brief for its time to count, get the range in which their number changed.
    fn located(self, subject: &Subject, places: &Places<'_>, comparison: &Comparison) -> Self {
        let goes_by_time = self.kind.is_work() && self.figures.times.status() != ChangeStatus::Same;
        let node = places.locate(subject, |Occurrence { side, total, .. }| {
            let amount = if goes_by_time { total.time } else { total.count as f64 };
            [-amount, amount][side] / comparison.steps(side)
        });
        let (range, short_range) = node.map(|node| path_names(&places.tree, node)).unzip();
        Self { range, short_range, ..self }
    }
}

impl ChangeFigures {
    fn new(samples: [Samples; 2], comparison: &Comparison) -> Self {
        let times = comparison.row_change(samples);
        let [before_count, after_count] = comparison.per_step(samples.map(|side| side.count));
        let (status, is_estimate) = (times.status(), samples.iter().any(|side| side.is_estimate));
        Self { status, times, before_count, after_count, is_rest: false, is_estimate }
    }

    /// Returns `None` if a kernel, a copy or a synchronization has not changed beyond the noise.
    fn of_cause(kind: ChangeKind, samples: [Samples; 2], comparison: &Comparison) -> Option<Self> {
        let figures = Self::new(samples, comparison).marked_if_new_or_gone(samples);
        let counts_differ = counts_differ([figures.before_count, figures.after_count]);
        let is_listed = match figures.times.status() {
            // What is new or gone is listed however little time it takes.
            ChangeStatus::Same => counts_differ && figures.status != ChangeStatus::Same,
            // If as many calls as before have more idle time after them, they are not the cause.
            _ => counts_differ || kind != ChangeKind::Synchronization,
        };
        if is_listed { Some(figures) } else { None }
    }

    /// Returns the figures without the `listed` part, unless that part explains the change.
    fn of_rest(samples: [Samples; 2], listed: [Total; 2], comparison: &Comparison) -> Option<Self> {
        let rest = Self::new([0, 1].map(|side| samples[side].without(listed[side])), comparison);
        let [of_rest, of_whole] = [rest.times, comparison.row_change(samples)]
            .map(|times| times.change_ns.unsigned_abs() as f64);
        if rest.status == ChangeStatus::Same || of_rest < MIN_SHARE_OF_REST * of_whole {
            return None;
        }
        let is_rest = listed.iter().any(|part| part.count > 0);
        Some(Self { is_rest, ..rest }.marked_if_new_or_gone(samples))
    }

    /// Does the same for idle time. A new synchronization also takes over idle time that was there
    /// before it. The rest then shrinks, although nothing has become faster.
    fn of_idle_rest(
        samples: [Samples; 2],
        listed: [Total; 2],
        comparison: &Comparison,
    ) -> Option<Self> {
        let rest = Self::of_rest(samples, listed, comparison)?;
        let is_real = rest.times.status() == comparison.row_change(samples).status();
        if is_real { Some(rest) } else { None }
    }

    fn marked_if_new_or_gone(self, samples: [Samples; 2]) -> Self {
        let status = match samples.map(|side| side.count) {
            [0, _] => ChangeStatus::New,
            [_, 0] => ChangeStatus::Gone,
            _ => self.status,
        };
        Self { status, ..self }
    }
}
