//! Records what the correlator needs to give backward work the stack of its forward operation.
//!
//! Observing every operator would cost too much, and so would observing every backward node. But
//! autograd numbers its nodes as it makes them. So a forward launch records the latest number, and
//! a backward launch records the number of the node that it runs in.
//!
//! This is the only place that writes to PyTorch's objects. PyTorch hands out the running node as a
//! smart pointer, whose destructor is inline C++ that we cannot call. We do the destructor's work
//! ourselves, by decrementing the reference count, after `node_check` has confirmed where it is.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::sync::atomic::{AtomicU8, Ordering};

use super::layout::NodeLayout;
use super::node_check;
use crate::os::library::{Library, function_table};
use crate::os::memory::{CppClass, ForeignObject};
use crate::trace::activity::{AutogradNode, Nanos, Stack};
use crate::tracer::intake::{Intake, JournalEntry, RunningNode};

/// The offset of the 32-bit reference count, both in a `shared_ptr`'s control block and in an
/// `intrusive_ptr`'s target.
const REFERENCE_COUNT: usize = 8;

// These are the values of `Autograd::layout_state`, in rising order of precedence.
const UNCHECKED: u8 = 0;
const CONFIRMED: u8 = 1;
const REFUTED: u8 = 2;

const UNKNOWN_NODES: &str = "there are no stacks of backward work: this gpufetto cannot confirm \
                             that this PyTorch's autograd nodes are laid out as in its release";

function_table! {
    /// The functions of autograd that we call. Each works on the calling thread's own state, and
    /// none needs the GIL.
    AutogradFunctions {
        thread = "_ZN2at14RecordFunction15currentThreadIdEv"() -> u64;
        next_sequence = "_ZN2at15sequence_number4peekEv"() -> u64;
        running_node = "_ZN5torch8autograd16get_current_nodeEv"(*mut SmartPointer);
    }
}

/// Room for the `shared_ptr` or `intrusive_ptr` that C++ returns through a hidden first argument.
/// Only a `shared_ptr` fills in the second word.
#[derive(Default)]
#[repr(C)]
pub struct SmartPointer {
    target: Option<ForeignObject>,
    control_block: Option<ForeignObject>,
}

/// Asks PyTorch's autograd which node a launch belongs to.
pub struct Autograd {
    functions: AutogradFunctions,
    layout: NodeLayout,
    /// Whether the nodes really have that layout. The first node that makes a GPU call settles it.
    layout_state: AtomicU8,
}

thread_local! {
    /// The last node for which this thread has written a forward stack.
    static LAST_FORWARD_NODE: Cell<Option<AutogradNode>> = const { Cell::new(None) };
}

impl Autograd {
    pub fn new(library: &Library, layout: NodeLayout) -> Result<Self, String> {
        let functions = AutogradFunctions::from_library(library)?;
        Ok(Self { functions, layout, layout_state: AtomicU8::new(UNCHECKED) })
    }

    /// Records `stack` for the thread's newest node, unless the node has one already. The first
    /// launch after a node was made belongs to the node's own forward operation.
    #[inline]
    pub fn note_forward(&self, time: Nanos, stack: &Stack, intake: &'static Intake) {
        // SAFETY: the function takes no arguments, and may be called at any time.
        let Some(sequence) = unsafe { (self.functions.next_sequence)() }.checked_sub(1) else {
            return;
        };
        // SAFETY: this function also takes no arguments, and may be called at any time.
        let node = AutogradNode { thread: unsafe { (self.functions.thread)() }, sequence };
        if LAST_FORWARD_NODE.replace(Some(node)) != Some(node) {
            intake.write(&[], JournalEntry::Forward { time, node, stack: stack.clone() });
        }
    }

    /// Returns which node the thread is running, if it is in a backward pass.
    #[inline]
    pub fn backward_node(&self, intake: &Intake) -> Option<RunningNode> {
        let running = self.running_node(intake)?;
        let NodeLayout { sequence, thread, .. } = self.layout;
        // SAFETY: the node stays alive while this thread runs it. `node_check` has confirmed these
        // offsets and the type information on the first node, and all nodes share that base class.
        // Python never unloads the library that holds a node's class.
        let (sequence, thread, class) =
            unsafe { (running.read(sequence), running.read(thread), CppClass::of(running)) };
        Some(RunningNode { numbers: AutogradNode { thread, sequence }, class })
    }

    /// Returns the node that this thread is running, or `None` if there is none or we cannot read
    /// it.
    ///
    /// Our reference is released at once, with a plain decrement. That is all that the destructor
    /// would do. The reference is a copy of this thread's thread-local one, so it is never the
    /// last. The engine's task holds another, so the count does not fall to 1 either, at which
    /// PyTorch would release the node's Python object.
    #[inline]
    fn running_node(&self, intake: &Intake) -> Option<ForeignObject> {
        let state = self.layout_state.load(Ordering::Relaxed);
        if state == REFUTED {
            return None;
        }
        let pointer = self.take_reference();
        let node = pointer.target?;
        let counted = pointer.control_block.unwrap_or(node);
        if state == UNCHECKED {
            return self.check_layout(node, counted, intake);
        }
        // SAFETY: `check_layout` has confirmed where the count is. We hold one reference, and the
        // engine holds others.
        unsafe { release_references(counted, 1) };
        Some(node)
    }

    /// Has PyTorch make a new reference to the running node. The pointer is null if there is none.
    #[inline]
    fn take_reference(&self) -> SmartPointer {
        let mut pointer = SmartPointer::default();
        // SAFETY: the function writes one smart pointer, and there is room for either kind. A build
        // whose pointer was patched to be longer than two words would overflow it, and that cannot
        // be checked beforehand.
        unsafe { (self.functions.running_node)(&mut pointer) };
        pointer
    }

    /// Checks the layout on `node`, and returns the node if it is as expected. `counted` is the
    /// object that should hold its reference count.
    ///
    /// This takes over the caller's reference. If the count is not where we expect it, nothing is
    /// written: our references are leaked, and that one node is never freed.
    #[cold]
    #[inline(never)]
    fn check_layout(
        &self,
        node: ForeignObject,
        counted: ForeignObject,
        intake: &Intake,
    ) -> Option<ForeignObject> {
        let mut references = 1;
        let count = counted.address().wrapping_add(REFERENCE_COUNT);
        let has_count = node_check::is_reference_count(count, || {
            self.take_reference();
            references += 1;
        });
        if has_count {
            // SAFETY: the word rose by one when we took a reference, so it is the count. We hold
            // `references` references, and the engine holds others.
            unsafe { release_references(counted, references) };
        }
        let is_expected_pointer = (counted != node) == self.layout.has_control_block;
        // Several threads may be checking at once, and one failure outweighs the others.
        if has_count && is_expected_pointer && node_check::has_fields(node.address(), self.layout) {
            self.layout_state.fetch_max(CONFIRMED, Ordering::Relaxed);
            return Some(node);
        }
        if self.layout_state.swap(REFUTED, Ordering::Relaxed) != REFUTED {
            intake.warn(UNKNOWN_NODES.to_owned());
        }
        None
    }
}

/// Subtracts `references` from the running node's reference count.
///
/// # Safety
/// `counted` has that count at [`REFERENCE_COUNT`]. The caller holds `references` references, and
/// they are not the last ones.
#[inline]
unsafe fn release_references(counted: ForeignObject, references: u32) {
    // SAFETY: our references keep `counted` alive, and both kinds of pointer keep their count in a
    // 32-bit atomic at this offset.
    unsafe { counted.atomic_u32(REFERENCE_COUNT) }.fetch_sub(references, Ordering::Release);
}
