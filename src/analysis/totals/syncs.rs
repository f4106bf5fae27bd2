//! Synchronizations added up by function, and by where they were made.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use crate::analysis::tables::call_tree::{Line, Source};
use crate::analysis::tables::range_tree::Node;
use crate::analysis::totals::sums::Digest;
use crate::trace::activity::{Name, Nanos};

/// The synchronizations made through one function.
#[derive(Debug, Serialize)]
pub struct SyncTotal {
    pub name: Name,
    #[serde(flatten)]
    pub cost: SyncCost,
    pub sources: Vec<SyncSource>,
}

#[derive(Debug, Serialize)]
pub struct SyncSource {
    /// The ranges around the calls, from the outermost.
    pub range: String,
    pub thread: Option<Name>,
    pub source: Option<Source>,
    #[serde(flatten)]
    pub cost: SyncCost,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct SyncCost {
    pub count: u64,
    pub blocked_ns: Nanos,
    pub idle_after_ns: Nanos,
}

impl SyncCost {
    pub fn add(&mut self, other: Self) {
        self.count += other.count;
        self.blocked_ns = self.blocked_ns.saturating_add(other.blocked_ns);
        self.idle_after_ns = self.idle_after_ns.saturating_add(other.idle_after_ns);
    }

    fn costliest_first(self) -> impl Ord {
        Reverse((self.idle_after_ns, self.blocked_ns))
    }
}

pub fn totals(digest: &Digest, top: usize) -> Vec<SyncTotal> {
    let mut by_name =
        BTreeMap::<&Name, BTreeMap<(Node, &Option<Name>, Option<Line>), SyncCost>>::new();
    for (key, &cost) in &digest.sums.syncs {
        let source = (key.range, &key.thread, digest.stacks.users_line(key.stack));
        by_name.entry(&key.function).or_default().entry(source).or_default().add(cost);
    }
    let mut totals = Vec::from_iter(by_name.into_iter().map(|(name, sources)| {
        let mut cost = SyncCost::default();
        sources.values().for_each(|&source| cost.add(source));
        let mut sources = Vec::from_iter(sources);
        sources.sort_by_key(|(_, cost)| cost.costliest_first());
        let sources =
            sources.into_iter().take(top).map(|((range, thread, line), cost)| SyncSource {
                range: digest.ranges.path(range),
                thread: thread.clone(),
                source: line.map(|line| digest.stacks.source(line).clone()),
                cost,
            });
        SyncTotal { name: name.clone(), cost, sources: sources.collect() }
    }));
    totals.sort_by_key(|total| total.cost.costliest_first());
    totals
}
