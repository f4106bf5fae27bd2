//! GPU time, launches and synchronizations by line of source.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use crate::analysis::tables::call_tree::{CallTree, Line, Source};
use crate::analysis::totals::sums::Digest;
use crate::analysis::totals::syncs::SyncCost;
use crate::trace::activity::Nanos;

#[derive(Debug, Serialize)]
pub struct LineTotal {
    #[serde(flatten)]
    pub source: Source,
    #[serde(flatten)]
    pub cost: LineCost,
    /// The libraries' lines that it spends this in.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub inside: Vec<LineTotal>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct LineCost {
    /// With the backward pass of its operations, and that alone.
    pub gpu_ns: Nanos,
    pub backward_ns: Nanos,
    /// Kernels, copies and fills.
    pub launches: u64,
    pub syncs: u64,
    pub blocked_ns: Nanos,
    pub idle_after_ns: Nanos,
}

impl LineCost {
    fn add(&mut self, other: Self) {
        self.gpu_ns = self.gpu_ns.saturating_add(other.gpu_ns);
        self.backward_ns = self.backward_ns.saturating_add(other.backward_ns);
        self.launches += other.launches;
        self.syncs += other.syncs;
        self.blocked_ns = self.blocked_ns.saturating_add(other.blocked_ns);
        self.idle_after_ns = self.idle_after_ns.saturating_add(other.idle_after_ns);
    }
}

/// The user's `top` lines, by the GPU time that each causes, busy or idle.
pub fn totals(digest: &Digest, top: usize) -> Vec<LineTotal> {
    let tree = &digest.stacks;
    let mut by_site = vec![LineCost::default(); tree.sites().len()];
    for (key, sum) in &digest.sums.works {
        let cost = LineCost { gpu_ns: sum.time, launches: sum.count, ..LineCost::default() };
        by_site[key.stack.index()].add(cost);
    }
    for (key, &SyncCost { count, blocked_ns, idle_after_ns }) in &digest.sums.syncs {
        let cost = LineCost { syncs: count, blocked_ns, idle_after_ns, ..LineCost::default() };
        by_site[key.stack.index()].add(cost);
    }

    let mut by_line = BTreeMap::<Line, LineCost>::new();
    let mut inside = BTreeMap::<Line, BTreeMap<Line, LineCost>>::new();
    for (site, mut cost) in tree.sites().zip(by_site) {
        let Some(row) = tree.get(site).filter(|_| cost != LineCost::default()) else { continue };
        cost.backward_ns = if row.is_backward { cost.gpu_ns } else { 0 };
        by_line.entry(row.users).or_default().add(cost);
        if let Some(line) = row.inside {
            inside.entry(row.users).or_default().entry(line).or_default().add(cost);
        }
    }
    costliest(tree, by_line, top, |line| {
        costliest(tree, inside.remove(&line).unwrap_or_default(), top, |_| Vec::new())
    })
}

fn costliest(
    tree: &CallTree,
    costs: BTreeMap<Line, LineCost>,
    top: usize,
    mut inside: impl FnMut(Line) -> Vec<LineTotal>,
) -> Vec<LineTotal> {
    let mut costs = Vec::from_iter(costs);
    costs.sort_by_key(|(_, cost)| Reverse(cost.gpu_ns.saturating_add(cost.idle_after_ns)));
    let total =
        |(line, cost)| LineTotal { source: tree.source(line).clone(), cost, inside: inside(line) };
    costs.into_iter().take(top).map(total).collect()
}
