//! GPU time, launches and synchronizations by line of source. The names of the fields are keys of
//! `--json`.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use super::sums::{JobSums, SyncCost, WorkSum};
use crate::analysis::kernels::metrics::sums::MetricSum;
use crate::analysis::kernels::metrics::verdict::KernelMetrics;
use crate::analysis::tables::call_tree::{LineId, SourceLine};
use crate::trace::activity::Nanos;

/// What one line of source costs.
#[derive(Debug, Serialize)]
pub struct LineTotal {
    #[serde(flatten)]
    pub source: SourceLine,
    #[serde(flatten)]
    pub cost: LineCost,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metrics: Option<KernelMetrics>,
    /// These are the lines of libraries in which the line spends that cost.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub inside: Vec<LineTotal>,
}

/// What one line of the program costs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct LineCost {
    /// This includes the backward pass of the line's operations, which is `backward_ns`.
    pub gpu_ns: Nanos,
    pub backward_ns: Nanos,
    /// This counts kernels, copies and fills.
    pub launches: u64,
    pub syncs: u64,
    pub blocked_ns: Nanos,
    pub idle_after_ns: Nanos,
    /// This is true if the figures of its work are scaled up from sampled replays.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_estimate: bool,
}

impl LineCost {
    fn add(&mut self, other: Self) {
        self.gpu_ns = self.gpu_ns.saturating_add(other.gpu_ns);
        self.backward_ns = self.backward_ns.saturating_add(other.backward_ns);
        self.launches += other.launches;
        self.is_estimate |= other.is_estimate;
        self.syncs += other.syncs;
        self.blocked_ns = self.blocked_ns.saturating_add(other.blocked_ns);
        self.idle_after_ns = self.idle_after_ns.saturating_add(other.idle_after_ns);
    }
}

/// Returns the user's `top` lines, by the time for which each keeps the GPU busy or idle.
pub fn line_totals(job: &JobSums, top: usize) -> Vec<LineTotal> {
    let tree = &job.stacks;
    let mut by_stack = vec![LineCost::default(); tree.ids().len()];
    for (key, &WorkSum { time, count, is_estimate, .. }) in &job.sums.works {
        let cost = LineCost { gpu_ns: time, launches: count, is_estimate, ..LineCost::default() };
        by_stack[key.stack.index()].add(cost);
    }
    for (key, &SyncCost { count, blocked_ns, idle_after_ns }) in &job.sums.syncs {
        let cost = LineCost { syncs: count, blocked_ns, idle_after_ns, ..LineCost::default() };
        by_stack[key.stack.index()].add(cost);
    }

    let mut by_line = BTreeMap::<LineId, LineCost>::new();
    let mut inside = BTreeMap::<LineId, BTreeMap<LineId, LineCost>>::new();
    for (stack, mut cost) in tree.ids().zip(by_stack) {
        if let Some(row) = tree.with_user_line(stack)
            && cost != LineCost::default()
        {
            cost.backward_ns = if row.is_backward { cost.gpu_ns } else { 0 };
            by_line.entry(row.user_line).or_default().add(cost);
            if let Some(inner_line) = row.inner_line {
                inside.entry(row.user_line).or_default().entry(inner_line).or_default().add(cost);
            }
        }
    }
    costliest(job, None, by_line, top, |line| {
        costliest(job, Some(line), inside.remove(&line).unwrap_or_default(), top, |_| Vec::new())
    })
}

/// If `costs` are those of the lines inside one of the user's, `outer` is that line.
fn costliest(
    job: &JobSums,
    outer: Option<LineId>,
    costs: BTreeMap<LineId, LineCost>,
    top: usize,
    mut lines_inside: impl FnMut(LineId) -> Vec<LineTotal>,
) -> Vec<LineTotal> {
    let mut costs = Vec::from_iter(costs);
    costs.sort_by_key(|(_, cost)| Reverse(cost.gpu_ns.saturating_add(cost.idle_after_ns)));
    let source = |line| job.stacks.source(line).clone();
    let total = |(line, cost)| {
        let key = (source(outer.unwrap_or(line)), outer.map(|_| source(line)));
        let metrics = job.sums.metrics.by_line.get(&key).and_then(MetricSum::metrics);
        LineTotal { source: source(line), cost, metrics, inside: lines_inside(line) }
    };
    costs.into_iter().take(top).map(total).collect()
}
