//! The kernels, copies, synchronizations, ranges and causes of idle time that changed.

use std::cmp::Reverse;

use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;

use super::noise::{ChangeStatus, Comparison, Samples, TimeChange, counts_differ};
use super::profile::{ChangeKind, Profile};
use crate::analysis::short_names::ShortNames;
use crate::analysis::tables::range_tree::{RangeNode, RangeTree};
use crate::text;
use crate::trace::activity::Name;

/// A range is not listed if one range inside it has at least this share of its change.
const SHARE_THAT_EXPLAINS_PARENT: f64 = 0.8;

/// One thing that changed beyond the noise. The names of the fields are keys of `--json`.
#[derive(Debug, Serialize)]
pub struct Change {
    pub kind: ChangeKind,
    /// A range is named by its whole path, as in "step > loss".
    pub name: Name,
    #[serde(skip)]
    pub short_name: String,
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
}

/// Returns the changes with the largest first. `trees` has the ranges of each profile's tables.
pub fn changes(
    profiles: &[Profile; 2],
    trees: [&RangeTree; 2],
    comparison: &Comparison,
) -> Vec<Change> {
    let mut changes = named_changes(profiles, comparison);
    changes.extend(range_changes(profiles, trees, comparison));
    changes.sort_unstable_by(|one, other| {
        let size =
            |change: &Change| (Reverse(change.figures.times.change_ns.unsigned_abs()), change.kind);
        size(one).cmp(&size(other)).then_with(|| one.name.cmp(&other.name))
    });
    changes
}

fn named_changes([before, after]: &[Profile; 2], comparison: &Comparison) -> Vec<Change> {
    let new_keys = after.by_name.keys().filter(|key| !before.by_name.contains_key(key));
    let mut changes = Vec::new();
    for key @ (kind, name) in before.by_name.keys().chain(new_keys) {
        let samples =
            [before, after].map(|profile| profile.by_name.get(key).copied().unwrap_or_default());
        if let Some(figures) = ChangeFigures::beyond_noise(*kind, samples, comparison) {
            changes.push(Change {
                kind: *kind,
                name: name.clone(),
                short_name: String::new(),
                figures,
            });
        }
    }
    let kernels = changes.iter().filter(|change| change.kind == ChangeKind::Kernel);
    let names = ShortNames::new(kernels.map(|change| &change.name));
    for change in &mut changes {
        change.short_name = names.get(&change.name);
    }
    changes
}

fn range_changes(
    profiles: &[Profile; 2],
    trees: [&RangeTree; 2],
    comparison: &Comparison,
) -> Vec<Change> {
    // In one tree of both traces' ranges, the same path of names is the same node.
    let (mut tree, mut samples) =
        (RangeTree::default(), FxHashMap::<RangeNode, [Samples; 2]>::default());
    for side in 0..2 {
        let nodes = tree.adopt(trees[side]);
        for (node, &of_side) in &profiles[side].by_range {
            samples.entry(nodes[node.index()]).or_default()[side] = of_side;
        }
    }
    let changed = FxHashMap::from_iter(samples.into_iter().filter_map(|(node, samples)| {
        Some((node, ChangeFigures::beyond_noise(ChangeKind::Range, samples, comparison)?))
    }));
    let mut explained = FxHashSet::default();
    for (&node, figures) in &changed {
        if let Some(parent) = changed.get(&tree.parent(node))
            && figures.times.change_ns as f64 / parent.times.change_ns as f64
                >= SHARE_THAT_EXPLAINS_PARENT
        {
            explained.insert(tree.parent(node));
        }
    }
    let listed = changed.into_iter().filter(|(node, _)| !explained.contains(node));
    let change = |(node, figures)| {
        let path = tree.path(node);
        let (name, short_name) = (path.join(text::RANGE_SEPARATOR).into(), text::range_path(&path));
        Change { kind: ChangeKind::Range, name, short_name, figures }
    };
    listed.map(change).collect()
}

impl ChangeFigures {
    /// Returns `None` if nothing changed beyond the noise.
    fn beyond_noise(
        kind: ChangeKind,
        samples: [Samples; 2],
        comparison: &Comparison,
    ) -> Option<Self> {
        let times = comparison.row_change(samples);
        let counts = comparison.per_step(samples.map(|samples| samples.count));
        // If as many calls as before have more idle time after them, the calls are not the cause.
        if kind == ChangeKind::Synchronization && !counts_differ(counts) {
            return None;
        }
        // An event that is new or gone is listed however little time it takes.
        let is_event = !matches!(kind, ChangeKind::Range | ChangeKind::Idle);
        let is_notable =
            times.status() != ChangeStatus::Same || (is_event && counts_differ(counts));
        let status = match (samples[0].count, samples[1].count, times.status()) {
            (0, _, _) if is_notable => ChangeStatus::New,
            (_, 0, _) if is_notable => ChangeStatus::Gone,
            (.., ChangeStatus::Same) => return None,
            (.., status) => status,
        };
        Some(Self { status, times, before_count: counts[0], after_count: counts[1] })
    }
}
