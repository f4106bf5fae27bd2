//! What PyTorch says of itself, through observers of its `RecordFunction`s.

pub mod autograd;
mod build;
mod marks;
pub mod operators;
mod record;

use std::num::NonZeroU64;
use std::sync::atomic::{AtomicU64, Ordering};

pub use record::PyTorch;

use super::Detail;
use crate::intake::{self, Entry};
use crate::os::clock;
use record::Observer;

/// Adds and removes observers so that `detail` is served, and no more.
pub fn observe(pytorch: &PyTorch, detail: Detail) {
    // Not per process: a forked child has its parent's observers.
    static HANDLES: [AtomicU64; 3] = [const { AtomicU64::new(0) }; 3];
    let [marks, nodes, operators] = &HANDLES;
    switch::<marks::Marks>(pytorch, marks, detail.pytorch);
    switch::<autograd::BackwardNodes>(pytorch, nodes, detail.pytorch && detail.stacks);
    switch::<operators::Operators>(pytorch, operators, detail.pytorch && detail.operators);
}

fn switch<O: Observer>(pytorch: &PyTorch, handle: &AtomicU64, is_wanted: bool) {
    match (NonZeroU64::new(handle.load(Ordering::Relaxed)), is_wanted) {
        (None, true) => handle.store(pytorch.add::<O>().map_or(0, u64::from), Ordering::Relaxed),
        (Some(added), false) => {
            handle.store(0, Ordering::Relaxed);
            pytorch.remove(added);
        }
        _ => {}
    }
}

#[inline]
fn end_scope(number: u64) {
    if let Some(intake) = intake::recording() {
        intake.write(&[], Entry::ScopeEnd { time: clock::now(), number });
    }
}
