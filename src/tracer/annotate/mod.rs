//! Adds the program's own context to a trace: its Python stacks, and PyTorch's ranges and
//! operators.
//!
//! This works for every backend that calls [`on_call`]. None of it runs while no session records.

mod annotator;
pub mod python;
mod pytorch;

use std::sync::atomic::{AtomicBool, Ordering};

pub use annotator::Annotator;

use crate::os::per_process::PerProcess;
use crate::trace::activity::{Nanos, Role, Stack};
use crate::tracer::intake::Intake;
use python::Interpreter;
use pytorch::PyTorch;

static INTERPRETER: PerProcess<Interpreter> = PerProcess::empty();
static WANTS_STACKS: AtomicBool = AtomicBool::new(false);
static WANTS_OPERATORS: AtomicBool = AtomicBool::new(false);
static WANTS_PYTORCH: AtomicBool = AtomicBool::new(false);

/// Returns the process's CPython, once the [`Annotator`] has found one that we can read.
pub fn interpreter() -> Option<&'static Interpreter> {
    INTERPRETER.get()
}

/// Which annotations a session wants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AnnotationOptions {
    pub stacks: bool,
    pub operators: bool,
    /// Whether PyTorch is observed at all.
    pub pytorch: bool,
}

impl Default for AnnotationOptions {
    fn default() -> Self {
        Self { stacks: true, operators: false, pytorch: true }
    }
}

impl AnnotationOptions {
    pub const NONE: Self = Self { stacks: false, operators: false, pytorch: false };

    /// Returns the annotations that either side wants.
    pub fn union(self, other: Self) -> Self {
        Self {
            stacks: self.stacks || other.stacks,
            operators: self.operators || other.operators,
            pytorch: self.pytorch || other.pytorch,
        }
    }
}

/// Annotates a GPU call that the calling thread began at `start`, and returns the thread's Python
/// stack. A backend calls this just before it records the call.
#[inline]
pub fn on_call(role: Role, start: Nanos, intake: &'static Intake) -> Option<Stack> {
    if WANTS_OPERATORS.load(Ordering::Relaxed) {
        pytorch::operators::on_gpu_call(intake);
    }
    let interpreter = INTERPRETER.get()?;
    if !WANTS_STACKS.load(Ordering::Relaxed) {
        return None;
    }
    let stack = python::stack(interpreter);
    if let Some(pytorch) = PyTorch::found()
        && WANTS_PYTORCH.load(Ordering::Relaxed)
    {
        pytorch.autograd.note_backward(start, intake);
        if let Some(stack) = &stack
            && role.launches()
        {
            pytorch.autograd.note_forward(start, stack, intake);
        }
    }
    stack
}
