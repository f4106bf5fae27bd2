//! What `correlate` needs to give backward work the stack of its forward operation.
//!
//! Observing every operator would be too dear, and so would observing every backward node. But
//! autograd numbers its nodes as it makes them. A forward launch asks for the latest number, and
//! a backward one for the node that it runs in.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::sync::atomic::Ordering;

use super::build::NodeLayout;
use crate::activity::{AutogradNode, Nanos, Stack};
use crate::intake::{Entry, Intake};
use crate::os::library::{Library, function_table};
use crate::os::memory::{Class, Foreign};

/// Of a `shared_ptr`'s control block, and of an `intrusive_ptr`'s target.
const REFERENCE_COUNT: usize = 8;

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
}

thread_local! {
    static LAST_WRITTEN: Cell<Option<AutogradNode>> = const { Cell::new(None) };
}

impl Autograd {
    pub fn new(library: &Library, layout: NodeLayout) -> Result<Self, String> {
        Ok(Self { functions: Functions::from_library(library)?, layout })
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
        let Some(running) = self.running_node() else { return };
        let NodeLayout { sequence, thread } = self.layout;
        // SAFETY: the node lives while it runs, its layout is checked, and Python unloads nothing.
        let (sequence, thread, class) =
            unsafe { (running.read(sequence), running.read(thread), Class::of(running)) };
        let node = (sequence != u64::MAX).then_some(AutogradNode { thread, sequence });
        intake.write(&[], Entry::Backward { time, node, class });
    }

    /// The engine holds two references while a node runs, so ours can be given back at once, and
    /// is neither the last nor the one that would touch the node's Python object.
    #[inline]
    fn running_node(&self) -> Option<Foreign> {
        let mut pointer = SmartPointer::default();
        // SAFETY: there is room for either kind of pointer, and both count references alike.
        unsafe {
            (self.functions.running_node)(&mut pointer);
            let counted = pointer.control_block.unwrap_or(pointer.target?);
            counted.atomic_u32(REFERENCE_COUNT).fetch_sub(1, Ordering::Release);
        }
        pointer.target
    }
}
