//! Checks that autograd's nodes are laid out as in the release that PyTorch claims to be.
//!
//! A vendor's patched build can have a release's version and other offsets. So the first running
//! node is examined with reads that cannot fault, before anything is written or followed.

use super::layout::NodeLayout;
use crate::os::memory::{CppClass, checked_read};

/// PyTorch numbers its threads from 1. A pointer or a cleared field falls outside this range.
const THREAD_IDS: std::ops::Range<u64> = 1..1 << 32;
/// The engine's task and its thread-local each hold the running node, and so do we.
const LEAST_REFERENCES: u32 = 3;
/// Another thread can take or drop a reference between two of our reads, so we try several times.
const ATTEMPTS: usize = 8;

/// Returns whether the word at `address` counts the references to the running node. The caller
/// holds one reference, and `take_reference` has PyTorch give it another.
pub fn is_reference_count(address: usize, mut take_reference: impl FnMut()) -> bool {
    let read = || checked_read(address).map(u32::from_ne_bytes);
    for _ in 0..ATTEMPTS {
        let Some(before) = read() else { return false };
        take_reference();
        if before >= LEAST_REFERENCES && read() == Some(before.wrapping_add(1)) {
            return true;
        }
    }
    false
}

/// Returns whether the fields that we use are readable and hold plausible values.
///
/// A program may give a node any sequence number, so that field cannot be judged by its value. But
/// the thread id lies after it, so a patch that moves the number also moves the id.
pub fn has_fields(node: usize, layout: NodeLayout) -> bool {
    let read = |offset| checked_read(node.wrapping_add(offset)).map(u64::from_ne_bytes);
    read(layout.sequence).is_some()
        && read(layout.thread).is_some_and(|thread| THREAD_IDS.contains(&thread))
        && CppClass::checked(node).is_some()
}
