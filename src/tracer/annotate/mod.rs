//! What the program says of itself: its Python stacks, and PyTorch's marks and operators.
//! It serves every backend that calls [`on_call`]. While nothing is recorded, none of it runs.

mod annotator;
mod python;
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

/// What a session asks the program for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Detail {
    pub stacks: bool,
    pub operators: bool,
    /// Whether PyTorch is observed at all.
    pub pytorch: bool,
}

impl Default for Detail {
    fn default() -> Self {
        Self { stacks: true, operators: false, pytorch: true }
    }
}

impl Detail {
    pub const NONE: Self = Self { stacks: false, operators: false, pytorch: false };

    pub fn union(self, other: Self) -> Self {
        Self {
            stacks: self.stacks || other.stacks,
            operators: self.operators || other.operators,
            pytorch: self.pytorch || other.pytorch,
        }
    }
}

/// For a backend that is about to record a call that the calling thread began at `start`.
/// Returns the thread's own stack.
#[inline]
pub fn on_call(role: Role, start: Nanos, intake: &'static Intake) -> Option<Stack> {
    if WANTS_OPERATORS.load(Ordering::Relaxed) {
        pytorch::operators::on_gpu_call(intake);
    }
    let stack = python::stack(INTERPRETER.get().filter(|_| WANTS_STACKS.load(Ordering::Relaxed))?);
    if let Some(pytorch) = PyTorch::found().filter(|_| WANTS_PYTORCH.load(Ordering::Relaxed)) {
        pytorch.autograd.note_backward(start, intake);
        if let Some(stack) = stack.as_ref().filter(|_| role.launches()) {
            pytorch.autograd.note_forward(start, stack, intake);
        }
    }
    stack
}
