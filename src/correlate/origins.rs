//! Gives a backward pass's calls the stacks of the forward operations that they differentiate.
//!
//! ```text
//! the forward operation's frames ─► the node's name ─► any Python that the node runs
//! ```

use std::collections::VecDeque;
use std::ptr;

use super::recent::Recent;
use crate::activity::{AutogradNode, Callsite, Callsites, Frame, Name, Stack, ThreadId};

/// For each thread that runs forward passes.
const MAX_FORWARD: usize = 32 << 10;
/// Backward passes nest when one recomputes its forward pass.
const MAX_NESTING: usize = 16;

#[derive(Default)]
pub struct Origins {
    /// By autograd's number for the thread. Each stack stands for the nodes since the one before.
    forward: Recent<u64, VecDeque<(u64, Stack)>, 16>,
    backward: Recent<ThreadId, Vec<Running>, 256>,
    callsites: Callsites,
    no_file: Name,
}

/// A thread's latest node. The sums that follow a node, of its gradients, count as its work.
struct Running {
    name: Name,
    forward: Option<Stack>,
    /// The thread's own frames as the node began, which belong to the call of `backward()`.
    beneath: Option<Stack>,
}

impl Origins {
    pub fn on_forward(&mut self, thread: ThreadId, node: AutogradNode, stack: &Stack) {
        let Some(stack) = self.of_call(thread, Some(stack)) else { return };
        let stacks = self.forward.get_or_default(node.thread);
        match stacks.back() {
            Some(&(latest, _)) if node.sequence < latest => return,
            Some(&(latest, _)) if node.sequence == latest => _ = stacks.pop_back(),
            _ if stacks.len() == MAX_FORWARD => _ = stacks.pop_front(),
            _ => {}
        }
        stacks.push_back((node.sequence, stack));
    }

    /// A node that no operation made follows the one whose gradient it takes.
    pub fn on_backward(
        &mut self,
        thread: ThreadId,
        name: &Name,
        node: Option<AutogradNode>,
        beneath: Option<&Stack>,
    ) {
        let forward = node.map(|node| self.forward_of(node).cloned());
        let running = self.backward.get_or_default(thread);
        let is_around = |outer: &Running| {
            let outer = outer.beneath.as_ref();
            frames_above(outer, beneath).is_some_and(|mut frames| frames.next().is_some())
        };
        let mut previous = None;
        while let Some(ended) = running.pop_if(|outer| !is_around(outer)) {
            previous = ended.forward;
        }
        if running.len() < MAX_NESTING {
            let (name, forward) = (name.clone(), forward.unwrap_or(previous));
            running.push(Running { name, forward, beneath: beneath.cloned() });
        }
    }

    /// The stack of a call that `thread` made from its `own` frames.
    #[inline]
    pub fn of_call(&mut self, thread: ThreadId, own: Option<&Stack>) -> Option<Stack> {
        let Some(running) = self.backward.get_mut(&thread) else { return own.cloned() };
        while running.pop_if(|node| frames_above(node.beneath.as_ref(), own).is_none()).is_some() {}
        let Some(Running { name, forward: Some(forward), beneath }) = running.last() else {
            return own.cloned();
        };
        let node = Frame { file: self.no_file.clone(), function: name.clone(), line: 0 };
        let frames = Vec::from_iter(frames_above(beneath.as_ref(), own)?);
        let start = self.callsites.inside(Some(forward), &node);
        Some(frames.iter().rfold(start, |stack, frame| self.callsites.inside(Some(&stack), frame)))
    }

    /// An operation that launched nothing, such as a view, takes the stack of the next that did.
    fn forward_of(&self, node: AutogradNode) -> Option<&Stack> {
        let stacks = self.forward.get(&node.thread)?;
        let index = stacks.partition_point(|&(sequence, _)| sequence < node.sequence);
        let (sequence, stack) = stacks.get(index)?;
        (index > 0 || *sequence == node.sequence).then_some(stack)
    }
}

/// The frames that `stack` has inside `base`, from the innermost. None if it is not inside it.
fn frames_above<'a>(
    base: Option<&Stack>,
    stack: Option<&'a Stack>,
) -> Option<impl Iterator<Item = &'a Frame> + use<'a>> {
    let sites = stack.into_iter().flat_map(|stack| stack.sites());
    let depth = base.map_or(0, |base| base.depth);
    let is_base = |site: &Callsite| base.is_some_and(|base| ptr::eq(site, &**base));
    let is_inside = base.is_none() || stack.is_some_and(|stack| stack.sites().any(is_base));
    is_inside.then(|| sites.take_while(move |site| site.depth > depth).map(|site| &site.frame))
}
