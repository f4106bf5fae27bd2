//! GPU time by range and by operator. The names of the fields are keys of `--json`.

use std::cmp::Reverse;

use serde::Serialize;

use super::shapes::{ShapeTotal, shape_totals};
use super::sums::{JobSums, WorkSum, longest_by_name};
use crate::analysis::tables::range_tree::RangeNode;
use crate::trace::activity::{Name, Nanos};

/// The work that was launched inside one range, at one place in the tree of ranges.
#[derive(Debug, Serialize)]
pub struct RangeTotal {
    pub name: Name,
    /// This is 0 for an outermost range. A range's parent is the nearest earlier row that is less
    /// deep.
    pub depth: usize,
    /// This includes the ranges inside it, and `self_ns` does not.
    pub gpu_ns: Nanos,
    pub self_ns: Nanos,
    /// This counts its kernels, copies and fills, including those of the ranges inside it.
    pub count: u64,
    /// This is true if the figures are scaled up from sampled replays.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_estimate: bool,
    #[serde(skip)]
    pub is_self_estimate: bool,
}

/// The work whose innermost range has one name, wherever that is in the tree of ranges.
#[derive(Debug, Serialize)]
pub struct OperatorTotal {
    pub name: Name,
    pub gpu_ns: Nanos,
    pub count: u64,
    /// This is true if the figures are scaled up from sampled replays.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_estimate: bool,
    /// This is empty if the trace does not have the operator's inputs.
    pub shapes: Vec<ShapeTotal>,
}

/// Returns every range that has work in it. Each is followed by those inside it, the longest first.
pub fn range_totals(job: &JobSums) -> Vec<RangeTotal> {
    let (tree, own) = (&job.ranges, own_work_by_range(job));
    let mut inclusive = own.clone();
    for node in tree.nodes().skip(1).rev() {
        let sum = inclusive[node.index()];
        inclusive[tree.parent(node).index()].add(sum);
    }

    let mut totals = Vec::new();
    let mut pending = vec![(RangeNode::ROOT, 0)];
    while let Some((node, level)) = pending.pop() {
        if node != RangeNode::ROOT {
            totals.push(RangeTotal {
                name: tree.name(node).clone(),
                depth: level - 1,
                gpu_ns: inclusive[node.index()].time,
                self_ns: own[node.index()].time,
                count: inclusive[node.index()].count,
                is_estimate: inclusive[node.index()].is_estimate,
                is_self_estimate: own[node.index()].is_estimate,
            });
        }
        let has_work = |child: &RangeNode| inclusive[child.index()].count > 0;
        let mut children = Vec::from_iter(tree.children(node).filter(has_work));
        children.sort_by_key(|&child| (inclusive[child.index()].time, Reverse(child)));
        pending.extend(children.into_iter().map(|child| (child, level + 1)));
    }
    totals
}

/// Returns the `top` operators with the most time, each with its `top` shapes.
pub fn operator_totals(job: &JobSums, top: usize) -> Vec<OperatorTotal> {
    let (tree, own) = (&job.ranges, own_work_by_range(job));
    let by_name = tree.nodes().skip(1).map(|node| (tree.name(node), own[node.index()]));
    let mut shapes = shape_totals(job, top);
    let total = |(name, sum): (&Name, WorkSum)| OperatorTotal {
        name: name.clone(),
        gpu_ns: sum.time,
        count: sum.count,
        is_estimate: sum.is_estimate,
        shapes: shapes.remove(name).unwrap_or_default(),
    };
    longest_by_name(by_name, top).into_iter().map(total).collect()
}

fn own_work_by_range(job: &JobSums) -> Vec<WorkSum> {
    job.works_by(job.ranges.nodes().len(), |key| key.range.index())
}
