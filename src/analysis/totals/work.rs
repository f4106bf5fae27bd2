//! Work added up over all that is asked about: by name, by direction, by GPU and by range.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use crate::analysis::short_names::ShortNames;
use crate::analysis::tables::range_tree::Node;
use crate::analysis::tables::rows::WorkRow;
use crate::analysis::timeline::attribution::communication_and_compute;
use crate::analysis::timeline::steps::quantile;
use crate::analysis::timeline::view::View;
use crate::analysis::totals::shapes::{self, ShapeTotal};
use crate::analysis::totals::sums::{Digest, Sum};
use crate::trace::activity::{Name, Nanos, WorkKind};

#[derive(Debug, Serialize)]
pub struct KernelTotal {
    pub name: Name,
    #[serde(skip)]
    pub short_name: String,
    pub count: u64,
    pub total_ns: Nanos,
    pub mean_ns: Nanos,
}

#[derive(Debug, Serialize)]
pub struct CopyTotal {
    pub direction: &'static str,
    pub count: u64,
    pub bytes: Option<u64>,
    pub total_ns: Nanos,
}

/// From the start of a launch to the start of its kernel. Skewed clocks can make it negative.
#[derive(Debug, Serialize)]
pub struct LaunchDelay {
    pub gpu: u32,
    pub median_ns: i64,
    pub p99_ns: i64,
    pub max_ns: i64,
}

#[derive(Debug, Serialize)]
pub struct Communication {
    pub gpu: u32,
    pub total_ns: Nanos,
    pub overlapped_ns: Nanos,
}

#[derive(Debug, Serialize)]
pub struct RangeTotal {
    pub name: Name,
    /// 0 for one that lies inside no other. Its parent is the nearest earlier one that is less deep.
    pub depth: usize,
    /// With the ranges inside it, and without.
    pub gpu_ns: Nanos,
    pub self_ns: Nanos,
    /// Of its work, with that of the ranges inside it.
    pub count: u64,
}

/// The work whose innermost range has this name, wherever in the tree.
#[derive(Debug, Serialize)]
pub struct OperatorTotal {
    pub name: Name,
    pub gpu_ns: Nanos,
    pub count: u64,
    /// Empty where the trace does not have its inputs.
    pub shapes: Vec<ShapeTotal>,
}

/// The `top` names with the most time.
fn longest<'a>(sums: impl Iterator<Item = (&'a Name, Sum)>, top: usize) -> Vec<(&'a Name, Sum)> {
    let mut by_name = BTreeMap::<_, Sum>::new();
    sums.filter(|(_, sum)| sum.count > 0)
        .for_each(|(name, sum)| by_name.entry(name).or_default().add(sum));
    let mut longest = Vec::from_iter(by_name);
    longest.sort_by_key(|(_, sum)| Reverse(sum.time));
    longest.truncate(top);
    longest
}

pub fn kernels(digest: &Digest, top: usize) -> Vec<KernelTotal> {
    let kernels = digest.by_type().filter(|(it, _)| it.kind == WorkKind::Kernel);
    let kernels = longest(kernels.map(|(it, sum)| (&it.name, sum)), top);
    let names = ShortNames::new(kernels.iter().map(|&(name, _)| name));
    let total = |(name, Sum { time, count, .. }): (&Name, Sum)| KernelTotal {
        name: name.clone(),
        short_name: names.get(name),
        count,
        total_ns: time,
        mean_ns: time / count,
    };
    kernels.into_iter().map(total).collect()
}

pub fn copies(digest: &Digest) -> Vec<CopyTotal> {
    let mut sums = BTreeMap::<_, Sum>::new();
    for (work_type, sum) in digest.by_type() {
        if let WorkKind::Copy(direction) = work_type.kind {
            sums.entry(direction.name()).or_default().add(sum);
        }
    }
    let total = |(direction, Sum { time, count, bytes })| CopyTotal {
        direction,
        count,
        bytes,
        total_ns: time,
    };
    let mut totals = Vec::from_iter(sums.into_iter().map(total));
    totals.sort_by_key(|total| Reverse(total.total_ns));
    totals
}

pub fn launch_delays(view: &View<'_>) -> Vec<LaunchDelay> {
    let tables = view.tables;
    let delay = |work: &WorkRow| {
        Some(work.time.start.wrapping_sub(tables.launch_of(work)?.time.start).cast_signed())
    };
    let of_gpu = view.gpus.iter().filter_map(|lane| {
        let delays = Vec::from_iter(
            view.works_in(lane).filter(|work| tables.is_kernel(work)).filter_map(delay),
        );
        let [median_ns, p99_ns] = [0.5, 0.99].map(|share| quantile(delays.iter().copied(), share));
        Some(LaunchDelay { gpu: lane.gpu, median_ns, p99_ns, max_ns: *delays.iter().max()? })
    });
    of_gpu.collect()
}

pub fn communication(view: &View<'_>) -> Vec<Communication> {
    let of_gpu = view.gpus.iter().map(|lane| {
        let (talking, computing) = communication_and_compute(view, view.works_in(lane));
        let mut total = Communication { gpu: lane.gpu, total_ns: 0, overlapped_ns: 0 };
        for &(time, _) in talking.stretches() {
            total.total_ns += time.duration();
            computing.split(time, |time, beside| {
                total.overlapped_ns += beside.map_or(0, |()| time.duration())
            });
        }
        total
    });
    of_gpu.filter(|total| total.total_ns > 0).collect()
}

/// Every range with work in it, each followed by those inside it, and the `top` operators.
pub fn ranges(digest: &Digest, top: usize) -> (Vec<RangeTotal>, Vec<OperatorTotal>) {
    let tree = &digest.ranges;
    let own = digest.works_by(tree.nodes().len(), |key| key.range.index());
    let mut inclusive = own.clone();
    for node in tree.nodes().skip(1).rev() {
        let sum = inclusive[node.index()];
        inclusive[tree.parent(node).index()].add(sum);
    }

    let mut ranges = Vec::new();
    let mut pending = vec![(Node::ROOT, 0)];
    while let Some((node, level)) = pending.pop() {
        if node != Node::ROOT {
            let (name, Sum { time, count, .. }) =
                (tree.name(node).clone(), inclusive[node.index()]);
            ranges.push(RangeTotal {
                name,
                depth: level - 1,
                gpu_ns: time,
                self_ns: own[node.index()].time,
                count,
            });
        }
        let mut children =
            Vec::from_iter(tree.children(node).filter(|it| inclusive[it.index()].count > 0));
        children.sort_by_key(|&child| (inclusive[child.index()].time, Reverse(child)));
        pending.extend(children.into_iter().map(|child| (child, level + 1)));
    }
    let operators =
        longest(tree.nodes().skip(1).map(|node| (tree.name(node), own[node.index()])), top);
    let mut shapes = shapes::totals(digest, top);
    let total = |(name, sum): (&Name, Sum)| OperatorTotal {
        name: name.clone(),
        gpu_ns: sum.time,
        count: sum.count,
        shapes: shapes.remove(name).unwrap_or_default(),
    };
    (ranges, operators.into_iter().map(total).collect())
}
