//! The samples of the host's threads.

use rustc_hash::FxHashMap;

use super::call_tree::{CallTree, StackId};
use super::meanings::Meaning;
use crate::analysis::interval_map::IntervalMap;
use crate::trace::activity::{Interval, Obstacle, ThreadState};

/// What one thread was doing for a while.
#[derive(Clone, Copy)]
pub struct SampleRow {
    pub time: Interval,
    pub thread: u32,
    pub stack: StackId,
    pub state: Option<ThreadState>,
    /// This is an index into the tables' names of system calls.
    pub system_call: Option<u32>,
    pub obstacle: Option<Obstacle>,
    /// This is an index into the tables' threads.
    pub gil_holder: Option<u32>,
    pub is_throttled: bool,
    /// This is true for a part of a traced call. Its times are exact, but its lines are only those
    /// at which its functions begin.
    pub is_traced_call: bool,
}

/// Puts the stacks of autograd's threads under that of the call which started the backward pass,
/// since they have no line of the program's by themselves. `samples` are in order of their starts.
pub fn join_backward_stacks(
    samples: &mut [SampleRow],
    is_autograd_thread: impl Fn(u32) -> bool,
    stacks: &mut CallTree,
) {
    let is_autograd = |sample: &SampleRow| is_autograd_thread(sample.thread);
    let callers = samples.iter().filter(|sample| {
        !is_autograd(sample) && stacks.meanings(sample.stack).has(Meaning::Backward)
    });
    let callers = IntervalMap::new(callers.map(|sample| (sample.time, sample.stack)));
    let mut joined = FxHashMap::default();
    for sample in samples.iter_mut().filter(|sample| is_autograd(sample)) {
        let mut caller = None;
        callers.split(sample.time, |_, stack| caller = caller.or(stack));
        if let Some(caller) = caller {
            let join = || stacks.nest(sample.stack, caller);
            sample.stack = *joined.entry((caller, sample.stack)).or_insert_with(join);
        }
    }
}
