//! The boxes of the flame graphs: GPU time by the stack that launched it, idle time by the stack
//! that the host was in, and memory by the stack that allocated it.

use std::cmp::Reverse;
use std::hash::Hash;

use rustc_hash::FxHashMap;

use super::idle::IdleTotal;
use super::idle_stacks::unsampled_time;
use super::sums::JobSums;
use crate::analysis::short_names::ShortNames;
use crate::analysis::statistics::{add_saturating, saturating_sum};
use crate::analysis::tables::call_tree::{CallTree, SourceLine, StackId};
use crate::analysis::tables::memory::HolderRow;
use crate::trace::activity::{CodeOwner, Name, Obstacle};

/// One box of a flame graph.
#[derive(Debug)]
pub struct FlameBox {
    /// A box that is no frame has only a name, as its `function`.
    pub source: SourceLine,
    pub kind: FlameKind,
    pub depth: usize,
    /// The weight of all the boxes to its left.
    pub offset: u64,
    /// This is in nanoseconds, or in bytes.
    pub weight: u64,
    /// This is the part of the weight that no box under this one has. It is `None` for a frame that
    /// only passes its weight on.
    pub self_weight: Option<u64>,
}

/// What a box stands for. Only a frame has boxes under it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FlameKind {
    Frame(CodeOwner),
    Work,
    Obstacle,
    /// The box names the allocator or the library that some memory came from.
    Origin,
    /// The time has no sample, or its samples have no stack.
    Unknown,
}

/// A part of a frame's weight. `L` tells the boxes that are no frames from each other.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Callee<L> {
    Frame(StackId),
    Leaf(L),
    /// The frame spent this time in its own code, which gets no box.
    Itself,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum IdleLeaf {
    Obstacle(Obstacle),
    NoStack,
    NoSample,
}

/// Returns GPU time by stack, with the name of the work as the last frame. There are no boxes if no
/// work has a stack.
pub fn work_flame_graph(job: &JobSums) -> Vec<FlameBox> {
    let works = &job.sums.works;
    if works.keys().all(|key| key.stack == StackId::ROOT) {
        return Vec::new();
    }
    let names = ShortNames::new(job.work_types.iter().map(|work_type| &work_type.name));
    let times = works.iter().map(|(key, sum)| (key.stack, Callee::Leaf(key.work_type), sum.time));
    lay_out(&job.stacks, times, |work_type| {
        (FlameKind::Work, names.get(&job.work_types[work_type as usize].name).into())
    })
}

/// Returns the time in which the host was late by stack, with any obstacle as the last frame. There
/// are no boxes if none of that time has a sample.
pub fn idle_flame_graph(job: &JobSums, gpus: &[IdleTotal]) -> Vec<FlameBox> {
    if job.sums.idle.is_empty() {
        return Vec::new();
    }
    let sampled = job.sums.idle.iter().map(|(key, &ns)| {
        let callee = match key.obstacle {
            Some(obstacle) => Callee::Leaf(IdleLeaf::Obstacle(obstacle)),
            None if key.stack == StackId::ROOT => Callee::Leaf(IdleLeaf::NoStack),
            None => Callee::Itself,
        };
        (key.stack, callee, ns)
    });
    let unsampled = (StackId::ROOT, Callee::Leaf(IdleLeaf::NoSample), unsampled_time(job, gpus));
    let times = sampled.chain([unsampled]).filter(|&(.., ns)| ns > 0);
    lay_out(&job.stacks, times, |leaf| match leaf {
        IdleLeaf::Obstacle(obstacle) => (FlameKind::Obstacle, obstacle.title().into()),
        IdleLeaf::NoStack => (FlameKind::Unknown, "no stack".into()),
        IdleLeaf::NoSample => (FlameKind::Unknown, "no sample".into()),
    })
}

/// Returns live bytes by stack, with their origin as the last frame.
pub fn memory_flame_graph(holders: &[HolderRow], tree: &CallTree) -> Vec<FlameBox> {
    let bytes = holders.iter().map(|it| (it.stack, Callee::Leaf(&it.origin), it.bytes));
    lay_out(tree, bytes, |origin| (FlameKind::Origin, origin.title().into()))
}

/// Returns each box followed by those under it, the widest first.
fn lay_out<L: Copy + Ord + Hash>(
    tree: &CallTree,
    weights: impl Iterator<Item = (StackId, Callee<L>, u64)>,
    describe: impl Fn(L) -> (FlameKind, Name),
) -> Vec<FlameBox> {
    let mut callees = callees_by_stack(tree, weights);
    let (mut boxes, mut offset) = (Vec::new(), 0);
    let mut pending = vec![(0, 0, Callee::Frame(StackId::ROOT))];
    while let Some((mut depth, weight, callee)) = pending.pop() {
        match callee {
            Callee::Itself => add_saturating(&mut offset, weight),
            Callee::Leaf(leaf) => {
                let (kind, function) = describe(leaf);
                let source = SourceLine::named(function);
                boxes.push(FlameBox {
                    source,
                    kind,
                    depth,
                    offset,
                    weight,
                    self_weight: Some(weight),
                });
                add_saturating(&mut offset, weight);
            }
            Callee::Frame(stack) => {
                let callees = &mut callees[stack.index()];
                // The root has no box of its own.
                if let Some(row) = tree.get(stack) {
                    let source = tree.source(row.innermost).clone();
                    let kind = FlameKind::Frame(tree.owner(row.innermost));
                    let itself = callees.iter().find(|(_, callee)| *callee == Callee::Itself);
                    let self_weight = itself.map(|&(weight, _)| weight);
                    boxes.push(FlameBox { source, kind, depth, offset, weight, self_weight });
                    depth += 1;
                }
                callees.sort_by_key(|&(weight, callee)| (weight, Reverse(callee)));
                pending.extend(callees.iter().map(|&(weight, callee)| (depth, weight, callee)));
            }
        }
    }
    boxes
}

/// Returns for each stack the parts of its weight, including the frames that it calls.
fn callees_by_stack<L: Copy + Eq + Hash>(
    tree: &CallTree,
    weights: impl Iterator<Item = (StackId, Callee<L>, u64)>,
) -> Vec<Vec<(u64, Callee<L>)>> {
    let mut sums = FxHashMap::<_, u64>::default();
    for (stack, callee, weight) in weights {
        add_saturating(sums.entry((stack, callee)).or_default(), weight);
    }
    let mut callees = vec![Vec::new(); tree.ids().len()];
    for ((stack, callee), weight) in sums {
        callees[stack.index()].push((weight, callee));
    }
    for stack in tree.ids().rev() {
        let weight = saturating_sum(callees[stack.index()].iter().map(|&(weight, _)| weight));
        if let Some(row) = tree.get(stack)
            && weight > 0
        {
            callees[row.caller.index()].push((weight, Callee::Frame(stack)));
        }
    }
    callees
}
