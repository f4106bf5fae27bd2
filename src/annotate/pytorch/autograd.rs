//! What `correlate` needs to give backward work the stack of its forward operation.
//!
//! Observing every operator would be too dear. But autograd numbers its nodes as it makes them,
//! and a launch can ask for the latest number.

use std::cell::Cell;

use super::record::{PyTorch, Record};
use crate::activity::{AutogradNode, Stack};
use crate::annotate::current_stack;
use crate::intake::{Entry, Intake};
use crate::os::clock;

thread_local! {
    static LAST_WRITTEN: Cell<Option<AutogradNode>> = const { Cell::new(None) };
}

/// The first launch after a node was made is that of the node's own operation.
#[inline]
pub fn on_launch(stack: &Stack, intake: &'static Intake) {
    if let Some(node) = PyTorch::found().and_then(PyTorch::latest_node)
        && LAST_WRITTEN.replace(Some(node)) != Some(node)
    {
        intake.write(&[], Entry::Forward { time: clock::now(), node, stack: stack.clone() });
    }
}

pub fn on_backward_node(record: &Record, intake: &'static Intake) {
    let (time, node, stack) = (clock::now(), record.node(), current_stack());
    intake.write(record.name(), Entry::Backward { time, node, stack });
}
