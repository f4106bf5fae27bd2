//! The kernels and the lines whose kernel metrics have changed.

use std::hash::Hash;

use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;

use crate::analysis::kernels::metrics::sums::{FittedGpus, MetricSum, MetricSums};
use crate::analysis::kernels::metrics::verdict::{Bound, KernelMetrics};
use crate::analysis::short_names::ShortNames;
use crate::analysis::tables::call_tree::SourceLine;
use crate::analysis::timeline::view::View;
use crate::analysis::timeline::worker::Worker;
use crate::trace::activity::{CodeOwner, Name};

/// A kernel or a line is compared if it has this share of the kernels' time in either trace.
const MIN_SHARE: f64 = 0.02;

/// A kernel or a line whose verdict or share of a peak has changed, or that only one trace has. The
/// names of the fields are keys of `--json`.
#[derive(Debug, Serialize)]
pub struct BoundChange {
    /// A row has either a kernel or a source.
    pub kernel: Option<Name>,
    pub source: Option<SourceLine>,
    #[serde(skip)]
    pub short_name: String,
    pub before: Option<KernelMetrics>,
    pub after: Option<KernelMetrics>,
}

/// Returns the lines and then the kernels, each with the most time first. Returns `None` unless
/// both traces have kernel metrics.
pub fn bound_changes(
    views: &[View<'_>; 2],
    workers: &[Vec<Worker<'_>>; 2],
) -> Option<Vec<BoundChange>> {
    let [before, after] = [sums_of(&views[0], &workers[0])?, sums_of(&views[1], &workers[1])?];
    let totals = [&before, &after].map(|sums| sums.by_kernel.values().map(|sum| sum.time).sum());
    let lines = changed([&before.by_line, &after.by_line], totals);
    let lines = lines.into_iter().map(|((line, inner), [before, after])| {
        let short_name = match inner {
            Some(inner) => format!("{}, in {}", line.in_words(), inner.in_words()),
            None => line.in_words(),
        };
        let source = Some(inner.as_ref().unwrap_or(line).clone());
        BoundChange { kernel: None, source, short_name, before, after }
    });
    let kernels = changed([&before.by_kernel, &after.by_kernel], totals);
    let names = ShortNames::new(kernels.iter().map(|&(name, _)| name));
    let kernels = kernels.into_iter().map(|(name, [before, after])| BoundChange {
        kernel: Some(name.clone()),
        source: None,
        short_name: names.get(name),
        before,
        after,
    });
    Some(lines.chain(kernels).collect())
}

fn sums_of(view: &View<'_>, workers: &[Worker<'_>]) -> Option<MetricSums> {
    let (fits, tables) = (FittedGpus::of(view), view.tables);
    if fits.is_empty() {
        return None;
    }
    let works = workers.iter().flat_map(|worker| {
        tables.weigh(view.indexes_in_scope(worker.list).filter(|&index| {
            let launched = tables.launch_time(&tables.works[index as usize]);
            worker.steps.counted_step_of_call(launched).is_some()
        }))
    });
    let mut sums = fits.sums(tables, works);
    // A framework's line only repeats what the line that called it shows.
    sums.by_line.retain(|(_, inner), _| {
        inner.as_ref().is_none_or(|inner| CodeOwner::of(&inner.file) == CodeOwner::Library)
    });
    Some(sums)
}

fn changed<K: Eq + Hash + Ord>(
    sides: [&FxHashMap<K, MetricSum>; 2],
    totals: [f64; 2],
) -> Vec<(&K, [Option<KernelMetrics>; 2])> {
    let share = |key: &K| {
        let share_in =
            |side: usize| sides[side].get(key).map_or(0.0, |sum| sum.time / totals[side]);
        share_in(0).max(share_in(1))
    };
    let keys = FxHashSet::from_iter(sides.into_iter().flat_map(|side| side.keys()));
    let mut keys = Vec::from_iter(keys.into_iter().filter(|key| share(key) >= MIN_SHARE));
    keys.sort_by(|one, other| share(other).total_cmp(&share(one)).then(one.cmp(other)));
    let row = |key| {
        let metrics = sides.map(|side| side.get(key).map(MetricSum::metrics));
        let is_sure = |it: &KernelMetrics| it.bound != Bound::Unsure;
        let has_changed = match metrics {
            [Some(Some(before)), Some(Some(after))] => before.differs_from(&after),
            [None, Some(Some(only))] | [Some(Some(only)), None] => is_sure(&only),
            _ => false,
        };
        if has_changed { Some((key, metrics.map(Option::flatten))) } else { None }
    };
    keys.into_iter().filter_map(row).collect()
}
