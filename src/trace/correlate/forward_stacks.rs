//! Gives a backward pass's calls the stacks of the forward operations that they differentiate.
//!
//! ```text
//! the forward operation's frames ─► the node's name ─► any Python that the node runs
//! ```

use std::collections::VecDeque;

use smallvec::SmallVec;

use super::recent::Recent;
use crate::trace::activity::{AutogradNode, Callsites, Frame, Name, Nanos, Stack, ThreadId};

/// This many forward stacks are kept for each thread that runs forward passes.
const MAX_FORWARD: usize = 32 << 10;
/// Backward passes nest when one recomputes its forward pass.
const MAX_NESTING: usize = 16;
/// This is the last Python function on the way from `backward()` to autograd's engine.
const ENGINE: &str = "_engine_run_backward";

/// Remembers the stacks of forward operations, and the backward nodes that each thread is running.
#[derive(Default)]
pub struct ForwardStacks {
    /// Each thread's forward stacks with their sequence numbers, by autograd's number for the
    /// thread. A stack stands for all the nodes that were made since the stack before it.
    forward: Recent<u64, VecDeque<(u64, Stack)>, 16>,
    backward: Recent<ThreadId, BackwardThread, 256>,
    callsites: Callsites,
}

#[derive(Default)]
struct BackwardThread {
    /// The end and the stack of each node that is running, from the outermost to the innermost.
    running: Vec<(Nanos, Option<Stack>)>,
    latest_forward: Option<Stack>,
}

impl ForwardStacks {
    pub fn on_forward(&mut self, thread: ThreadId, time: Nanos, node: AutogradNode, own: &Stack) {
        let Some(stack) = self.of_call(thread, time, Some(own)) else { return };
        let stacks = self.forward.get_or_default(node.thread);
        match stacks.back() {
            Some(&(latest, _)) if node.sequence < latest => return,
            Some(&(latest, _)) if node.sequence == latest => _ = stacks.pop_back(),
            _ if stacks.len() == MAX_FORWARD => _ = stacks.pop_front(),
            _ => {}
        }
        stacks.push_back((node.sequence, stack));
    }

    /// Notes that `thread` runs a backward node up to the time `until`. A node that no operation
    /// made, such as `AccumulateGrad`, takes the forward stack of the node before it.
    pub fn on_backward(
        &mut self,
        thread: ThreadId,
        until: Nanos,
        name: &Name,
        node: Option<AutogradNode>,
    ) {
        let forward = node.map(|node| self.forward_of(node).cloned());
        let BackwardThread { running, latest_forward } = self.backward.get_or_default(thread);
        if let Some(forward) = forward {
            *latest_forward = forward;
        }
        while running.pop_if(|(end, _)| *end <= until).is_some() {}
        if running.len() < MAX_NESTING {
            let frame = Frame { file: Name::default(), function: name.clone(), line: 0 };
            let inside = |forward| self.callsites.inside(Some(forward), &frame);
            running.push((until, latest_forward.as_ref().map(inside)));
        }
    }

    /// Returns the full stack of a call that `thread` began at `time`, given the call's `own`
    /// frames.
    #[inline]
    pub fn of_call(&mut self, thread: ThreadId, time: Nanos, own: Option<&Stack>) -> Option<Stack> {
        let Some(BackwardThread { running, .. }) = self.backward.get_mut(&thread) else {
            return own.cloned();
        };
        while running.pop_if(|(end, _)| *end < time).is_some() {}
        let Some((_, Some(node))) = running.last() else { return own.cloned() };
        let frames = own.into_iter().flat_map(|own| own.frames());
        let frames =
            SmallVec::<[_; 16]>::from_iter(frames.take_while(|frame| *frame.function != *ENGINE));
        Some(
            frames
                .iter()
                .rfold(node.clone(), |stack, frame| self.callsites.inside(Some(&stack), frame)),
        )
    }

    /// Returns the stack of the operation that made `node`. An operation that launched nothing,
    /// such as a view, takes the stack of the next one that did.
    fn forward_of(&self, node: AutogradNode) -> Option<&Stack> {
        let stacks = self.forward.get(&node.thread)?;
        let index = stacks.partition_point(|&(sequence, _)| sequence < node.sequence);
        let (sequence, stack) = stacks.get(index)?;
        if index > 0 || *sequence == node.sequence { Some(stack) } else { None }
    }
}
