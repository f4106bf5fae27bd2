//! Adds the program's own context to a trace: its Python or native stacks, PyTorch's ranges and
//! operators, and who allocates memory.
//!
//! This works for every backend that calls [`on_call`]. None of it runs while no session records.

mod annotator;
pub mod memory;
pub mod native;
pub mod python;
mod pytorch;

use std::sync::atomic::{AtomicBool, Ordering};

pub use annotator::Annotator;

use crate::os::per_process::PerProcess;
use crate::trace::activity::{Nanos, Role, Stack};
use crate::tracer::intake::{Intake, JournalEntry, RunningNode};
use native::{Loader, OwnFrames};
use python::Interpreter;
use pytorch::PyTorch;

static INTERPRETER: PerProcess<Interpreter> = PerProcess::empty();
static HAS_SEARCHED_EXECUTABLE: PerProcess<()> = PerProcess::empty();
static UNREADABLE_PYTHON: PerProcess<String> = PerProcess::empty();
static LOADER: PerProcess<Loader> = PerProcess::empty();
static WANTS_STACKS: AtomicBool = AtomicBool::new(false);
static WANTS_OPERATORS: AtomicBool = AtomicBool::new(false);
static WANTS_PYTORCH: AtomicBool = AtomicBool::new(false);

/// Returns the process's CPython, once the [`Annotator`] has found one that we can read.
pub fn interpreter() -> Option<&'static Interpreter> {
    INTERPRETER.get()
}

/// Returns the process's CPython, and looks for it if it is not known yet. That may take the
/// loader's lock. The error says why its stacks cannot be read.
pub fn find_interpreter() -> Option<Result<&'static Interpreter, String>> {
    if let Some(known) = INTERPRETER.get() {
        return Some(Ok(known));
    }
    // The program may be stuck while it holds the loader's lock, so the lock is not asked for again
    // unless the program has loaded Python as a library since.
    let is_first_search = HAS_SEARCHED_EXECUTABLE.get().is_none();
    HAS_SEARCHED_EXECUTABLE.get_or_init(|| ());
    Some(match Interpreter::find(is_first_search) {
        Some(Ok(found)) => Ok(INTERPRETER.get_or_init(|| found)),
        Some(Err(build)) => {
            Err(UNREADABLE_PYTHON.get_or_init(|| format!("gpufetto cannot read {build}")).clone())
        }
        None => Err(UNREADABLE_PYTHON.get()?.clone()),
    })
}

/// Which annotations a session wants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AnnotationOptions {
    pub stacks: bool,
    pub operators: bool,
    /// Whether PyTorch is observed at all.
    pub pytorch: bool,
    /// Whether to find out who holds the GPUs' memory.
    pub memory: bool,
}

impl Default for AnnotationOptions {
    fn default() -> Self {
        Self { stacks: true, operators: false, pytorch: true, memory: true }
    }
}

impl AnnotationOptions {
    pub const NONE: Self = Self { stacks: false, operators: false, pytorch: false, memory: false };

    /// Returns the annotations that either side wants.
    pub fn union(self, other: Self) -> Self {
        Self {
            stacks: self.stacks || other.stacks,
            operators: self.operators || other.operators,
            pytorch: self.pytorch || other.pytorch,
            memory: self.memory || other.memory,
        }
    }
}

/// Annotates a GPU call that the calling thread began at `start`, and returns the thread's stack. A
/// backend calls this just before it records the call.
#[inline]
pub fn on_call(role: Role, start: Nanos, intake: &'static Intake) -> Option<Stack> {
    let wants_native = role.launches() || role.waits();
    annotate(role, start, intake, if wants_native { Some(OwnFrames::InOwnModule) } else { None })
}

/// Does what [`on_call`] does, for a call that adds a node to a graph.
pub fn on_graph_node(time: Nanos, intake: &'static Intake) -> Option<Stack> {
    annotate(Role::Other, time, intake, Some(OwnFrames::InOwnModule))
}

/// Does what [`on_call`] does, for a launch that the program reports itself. `local` is a variable
/// of the function that reports it, at which a native stack ends.
#[inline]
pub fn on_reported_launch<T>(local: &T, start: Nanos, intake: &'static Intake) -> Option<Stack> {
    let own_frames = OwnFrames::Below(std::ptr::from_ref(local).addr());
    annotate(Role::LaunchKernel, start, intake, Some(own_frames))
}

/// Returns the stack under which the calling thread asks for memory at `time`.
fn on_allocation(time: Nanos, intake: &'static Intake) -> Option<Stack> {
    ProgramPlace::here(intake, Some(OwnFrames::InOwnModule)).into_stack(time, intake)
}

/// Returns the calling thread's native stack, even if the thread runs Python or autograd.
fn native_stack() -> Option<Stack> {
    native::stack_of_any_thread(LOADER.get()?)
}

#[inline]
fn annotate(
    role: Role,
    start: Nanos,
    intake: &'static Intake,
    own_frames: Option<OwnFrames>,
) -> Option<Stack> {
    if WANTS_OPERATORS.load(Ordering::Relaxed) {
        pytorch::operators::on_gpu_call(intake);
    }
    let place = ProgramPlace::here(intake, own_frames);
    let is_in_python = place.stack.as_ref().is_some_and(|stack| stack.address.is_none());
    let stack = place.into_stack(start, intake)?;
    if role.launches()
        && is_in_python
        && let Some(pytorch) = observed_pytorch()
    {
        pytorch.autograd.note_forward(start, &stack, intake);
    }
    Some(stack)
}

#[inline]
fn observed_pytorch() -> Option<&'static PyTorch> {
    PyTorch::found().filter(|_| WANTS_PYTORCH.load(Ordering::Relaxed))
}

/// Where in the program a thread is.
#[derive(Default)]
struct ProgramPlace {
    stack: Option<Stack>,
    node: Option<RunningNode>,
}

impl ProgramPlace {
    /// Reads the calling thread's Python stack. If the thread has none and runs no node of
    /// autograd's, this reads its native stack, unless `own_frames` is `None`.
    #[inline]
    fn here(intake: &Intake, own_frames: Option<OwnFrames>) -> Self {
        if !WANTS_STACKS.load(Ordering::Relaxed) {
            return Self::default();
        }
        if let Some(interpreter) = INTERPRETER.get() {
            let stack = python::stack(interpreter);
            let node = observed_pytorch().and_then(|it| it.autograd.backward_node(intake));
            if stack.is_some() || node.is_some() {
                return Self { stack, node };
            }
        }
        let stack =
            LOADER.get().zip(own_frames).and_then(|(loader, own)| native::stack(loader, own));
        Self { stack, node: None }
    }

    /// Records the node, for what the thread does at `time`, and returns the stack.
    #[inline]
    fn into_stack(self, time: Nanos, intake: &'static Intake) -> Option<Stack> {
        if let Some(node) = self.node {
            intake.write(&[], JournalEntry::Backward { time, node });
        }
        self.stack
    }
}
