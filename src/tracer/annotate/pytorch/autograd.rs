//! What `correlate` needs to give backward work the stack of its forward operation.
//!
//! Observing every operator would be too dear, and so would observing every backward node. But
//! autograd numbers its nodes as it makes them. A forward launch asks for the latest number, and
//! a backward one for the node that it runs in.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::sync::atomic::{AtomicU8, Ordering};

use super::build::NodeLayout;
use super::node_check;
use crate::os::library::{Library, function_table};
use crate::os::memory::{Class, Foreign};
use crate::trace::activity::{AutogradNode, Nanos, Stack};
use crate::tracer::intake::{Entry, Intake};

/// Of a `shared_ptr`'s control block, and of an `intrusive_ptr`'s target.
const REFERENCE_COUNT: usize = 8;

/// What is known of the nodes' layout. The first node that launches work settles it.
const UNCHECKED: u8 = 0;
const CONFIRMED: u8 = 1;
const REFUTED: u8 = 2;

const UNKNOWN_NODES: &str = "there are no stacks of backward work: this gpufetto cannot confirm \
                             that this PyTorch's autograd nodes are laid out as in its release";

function_table! {
    /// Each only reads a thread-local.
    Functions {
        thread = "_ZN2at14RecordFunction15currentThreadIdEv"() -> u64;
        next_sequence = "_ZN2at15sequence_number4peekEv"() -> u64;
        running_node = "_ZN5torch8autograd16get_current_nodeEv"(*mut SmartPointer);
    }
}

/// C++ returns it through a hidden first argument. Only a `shared_ptr` has the second word.
#[derive(Default)]
#[repr(C)]
pub struct SmartPointer {
    target: Option<Foreign>,
    control_block: Option<Foreign>,
}

pub struct Autograd {
    functions: Functions,
    layout: NodeLayout,
    layout_state: AtomicU8,
}

thread_local! {
    static LAST_WRITTEN: Cell<Option<AutogradNode>> = const { Cell::new(None) };
}

impl Autograd {
    pub fn new(library: &Library, layout: NodeLayout) -> Result<Self, String> {
        let functions = Functions::from_library(library)?;
        Ok(Self { functions, layout, layout_state: AtomicU8::new(UNCHECKED) })
    }

    /// The first launch after a node was made is that of the node's own operation.
    #[inline]
    pub fn note_forward(&self, time: Nanos, stack: &Stack, intake: &'static Intake) {
        // SAFETY: it takes nothing, and may be called at any time.
        let Some(sequence) = unsafe { (self.functions.next_sequence)() }.checked_sub(1) else {
            return;
        };
        // SAFETY: as above.
        let node = AutogradNode { thread: unsafe { (self.functions.thread)() }, sequence };
        if LAST_WRITTEN.replace(Some(node)) != Some(node) {
            intake.write(&[], Entry::Forward { time, node, stack: stack.clone() });
        }
    }

    #[inline]
    pub fn note_backward(&self, time: Nanos, intake: &'static Intake) {
        let Some(running) = self.running_node(intake) else { return };
        let NodeLayout { sequence, thread, .. } = self.layout;
        // SAFETY: the node lives while it runs, its layout is checked, and Python unloads nothing.
        let (sequence, thread, class) =
            unsafe { (running.read(sequence), running.read(thread), Class::of(running)) };
        let node = (sequence != u64::MAX).then_some(AutogradNode { thread, sequence });
        intake.write(&[], Entry::Backward { time, node, class });
    }

    /// The engine holds two references while a node runs, so ours can be given back at once, and
    /// is neither the last nor the one that would touch the node's Python object.
    #[inline]
    fn running_node(&self, intake: &Intake) -> Option<Foreign> {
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
        // SAFETY: the count's place is confirmed, and we hold one reference.
        unsafe { give_back(counted, 1) };
        Some(node)
    }

    #[inline]
    fn take_reference(&self) -> SmartPointer {
        let mut pointer = SmartPointer::default();
        // SAFETY: there is room for either kind of pointer.
        unsafe { (self.functions.running_node)(&mut pointer) };
        pointer
    }

    /// Returns `node` if it can be read. The caller passes on its reference. If the count is not
    /// where we expect it, the references stay taken, and that one node is never freed.
    #[cold]
    #[inline(never)]
    fn check_layout(&self, node: Foreign, counted: Foreign, intake: &Intake) -> Option<Foreign> {
        let mut references = 1;
        let count = counted.address().wrapping_add(REFERENCE_COUNT);
        let has_count = node_check::is_reference_count(count, || {
            self.take_reference();
            references += 1;
        });
        if has_count {
            // SAFETY: the count rose with a reference that we took, and we hold this many.
            unsafe { give_back(counted, references) };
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

/// # Safety
/// `counted` has the running node's count at [`REFERENCE_COUNT`], and the caller holds that many
/// `references`.
#[inline]
unsafe fn give_back(counted: Foreign, references: u32) {
    // SAFETY: the caller's promise. Both kinds of pointer count references alike.
    unsafe { counted.atomic_u32(REFERENCE_COUNT) }.fetch_sub(references, Ordering::Release);
}
