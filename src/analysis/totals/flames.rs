//! The boxes of a flame graph: GPU time by whole stack, with the name of the work as the last
//! frame.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;

use super::sums::JobSums;
use crate::analysis::short_names::ShortNames;
use crate::analysis::statistics::saturating_sum;
use crate::analysis::tables::call_tree::{SourceLine, StackId};
use crate::trace::activity::{CodeOwner, Nanos};

/// One box of a flame graph, which is either a frame or some work.
#[derive(Debug)]
pub struct FlameBox {
    /// For work, this has only the work's name, as its `function`.
    pub source: SourceLine,
    /// This is `None` for work, which calls nothing.
    pub owner: Option<CodeOwner>,
    pub depth: usize,
    /// The time of all the boxes to its left.
    pub offset: Nanos,
    pub gpu_ns: Nanos,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Callee {
    Frame(StackId),
    Work(u32),
}

/// Returns each box followed by those that it calls, the widest first. There are none if the trace
/// has no stacks.
pub fn flame_graph(job: &JobSums) -> Vec<FlameBox> {
    let tree = &job.stacks;
    if tree.is_empty() {
        return Vec::new();
    }
    let names = ShortNames::new(job.work_types.iter().map(|work_type| &work_type.name));
    let mut callees = callees_by_stack(job);
    let (mut boxes, mut offset) = (Vec::new(), 0);
    let mut pending = vec![(0, 0, Callee::Frame(StackId::ROOT))];
    while let Some((mut depth, gpu_ns, callee)) = pending.pop() {
        match callee {
            Callee::Work(work_type) => {
                let function = names.get(&job.work_types[work_type as usize].name).into();
                let source = SourceLine { file: "".into(), line: 0, function };
                boxes.push(FlameBox { source, owner: None, depth, offset, gpu_ns });
                offset = offset.saturating_add(gpu_ns);
            }
            Callee::Frame(stack) => {
                // The root has no box of its own.
                if let Some(row) = tree.get(stack) {
                    let (source, owner) = (tree.source(row.innermost), tree.owner(row.innermost));
                    boxes.push(FlameBox {
                        source: source.clone(),
                        owner: Some(owner),
                        depth,
                        offset,
                        gpu_ns,
                    });
                    depth += 1;
                }
                let callees = &mut callees[stack.index()];
                callees.sort_by_key(|&(time, callee)| (time, Reverse(callee)));
                pending.extend(callees.iter().map(|&(time, callee)| (depth, time, callee)));
            }
        }
    }
    boxes
}

/// Returns for each stack the frames that it calls and the work that it launches, with their times.
fn callees_by_stack(job: &JobSums) -> Vec<Vec<(Nanos, Callee)>> {
    let tree = &job.stacks;
    let mut works = FxHashMap::<(StackId, u32), Nanos>::default();
    for (key, sum) in &job.sums.works {
        let time = works.entry((key.stack, key.work_type)).or_default();
        *time = time.saturating_add(sum.time);
    }
    let mut callees = vec![Vec::new(); tree.ids().len()];
    for ((stack, work_type), time) in works {
        callees[stack.index()].push((time, Callee::Work(work_type)));
    }
    for stack in tree.ids().rev() {
        let time = saturating_sum(callees[stack.index()].iter().map(|&(time, _)| time));
        if let Some(row) = tree.get(stack)
            && time > 0
        {
            callees[row.caller.index()].push((time, Callee::Frame(stack)));
        }
    }
    callees
}
