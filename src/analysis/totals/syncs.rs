//! Synchronizations added up by function, and by where they were made. The names of the fields are
//! keys of `--json`.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use super::sums::{JobSums, SyncCost};
use crate::analysis::tables::call_tree::SourceLine;
use crate::text;
use crate::trace::activity::Name;

/// The synchronizations that were made through one function.
#[derive(Debug, Serialize)]
pub struct SyncTotal {
    pub name: Name,
    #[serde(flatten)]
    pub cost: SyncCost,
    pub sources: Vec<SyncSource>,
}

/// The synchronizations that were made through one function at one place in the program.
#[derive(Debug, Serialize)]
pub struct SyncSource {
    /// The ranges around the calls, from the outermost, as in "step > loss".
    pub range: String,
    /// The same ranges in a form that fits a line and is safe to print.
    #[serde(skip)]
    pub short_range: String,
    pub thread: Option<Name>,
    pub source: Option<SourceLine>,
    /// This is the GPU that the calls waited for, if their process has several.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu: Option<u32>,
    #[serde(flatten)]
    pub cost: SyncCost,
}

/// Returns each function with its `top` places. Both come with the costliest first.
pub fn sync_totals(job: &JobSums, top: usize) -> Vec<SyncTotal> {
    let mut by_function = BTreeMap::<&Name, BTreeMap<_, SyncCost>>::new();
    for (key, &cost) in &job.sums.syncs {
        let place = (key.range, &key.thread, job.stacks.telling_line(key.stack), key.gpu);
        by_function.entry(&key.function).or_default().entry(place).or_default().add(cost);
    }
    let mut totals = Vec::new();
    for (function, places) in by_function {
        let mut total =
            SyncTotal { name: function.clone(), cost: SyncCost::default(), sources: Vec::new() };
        let mut places = Vec::from_iter(places);
        places.iter().for_each(|&(_, cost)| total.cost.add(cost));
        places.sort_by_key(|&(_, cost)| costliest_first(cost));
        for ((range, thread, line, gpu), cost) in places.into_iter().take(top) {
            let path = job.ranges.path(range);
            total.sources.push(SyncSource {
                range: path.join(text::RANGE_SEPARATOR),
                short_range: text::range_path(&path),
                thread: thread.clone(),
                source: line.map(|line| job.stacks.source(line).clone()),
                gpu,
                cost,
            });
        }
        totals.push(total);
    }
    totals.sort_by_key(|total| costliest_first(total.cost));
    totals
}

fn costliest_first(cost: SyncCost) -> impl Ord {
    Reverse((cost.idle_after_ns, cost.blocked_ns))
}
