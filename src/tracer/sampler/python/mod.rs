//! Reads the Python stacks of other threads, the GIL's holder and the garbage collector's flag.
//!
//! This takes no GIL, sends no signal and stops no thread. It never follows one of CPython's
//! pointers itself: the kernel copies the memory, and the copy is checked. It sees the main
//! interpreter only, and knows nothing of the sampler.

mod check;
mod code;
mod frames;
mod line_table;
mod memory;
mod passes;
mod stack_reader;
mod threads;

use std::ops::Range;

use rustc_hash::FxHashMap;

pub use stack_reader::Torn;

use crate::os::memory_copier::MemoryCopier;
use crate::trace::activity::{Stack, ThreadId};
use crate::tracer::annotate;
use crate::tracer::annotate::python::Interpreter;
use crate::tracer::annotate::python::layout::{self, InterpreterLayout};
use memory::{ReadAhead, span};
use stack_reader::{PreviousWalk, StackReader};
use threads::{PythonThread, TidOffset};

/// How often the list of threads is read, if threads start or end meanwhile.
const TRIES: usize = 4;
/// The size of the GIL's two condition variables and their mutexes.
const GIL_FUTEXES_SIZE: usize =
    2 * (size_of::<libc::pthread_cond_t>() + size_of::<libc::pthread_mutex_t>());

/// The threads of the process's CPython, as a thread that is not one of them sees them.
pub struct PythonThreads {
    python: &'static Interpreter,
    offsets: InterpreterLayout,
    tid_offset: TidOffset,
    copier: MemoryCopier,
    /// What the previous look read.
    history: Vec<Range<usize>>,
    /// The threads at the latest look, or `None` if that failed.
    threads: Option<Vec<PythonThread>>,
    /// The key is the address of a thread's state.
    previous_walks: FxHashMap<usize, PreviousWalk>,
    stacks: StackReader,
}

/// What the interpreter as a whole was doing at one look.
pub struct InterpreterStatus {
    pub gil_holder: Option<ThreadId>,
    pub is_collecting: bool,
    gil_futexes: Range<usize>,
}

impl InterpreterStatus {
    /// Returns whether a thread that is blocked on the futex at `address` waits to take the GIL.
    pub fn is_gil_futex(&self, address: usize) -> bool {
        self.gil_futexes.contains(&address)
    }
}

impl PythonThreads {
    /// Returns `None` while the process has no initialized CPython that the annotator has found.
    /// The error completes the sentence "host samples have no Python stacks: ...".
    pub fn find() -> Option<Result<Self, String>> {
        Self::of(annotate::interpreter()?)
    }

    /// Does what [`Self::find`] does, for an interpreter that the caller has found.
    pub fn of(python: &'static Interpreter) -> Option<Result<Self, String>> {
        let main = python.main_state()?;
        let mut copier = match MemoryCopier::new() {
            Ok(copier) => copier,
            Err(error) => {
                return Some(Err(format!("the job may not copy its own memory: {error}")));
            }
        };
        // A list that was changing fails the check too, so only a failure that lasts is believed.
        let mut checked = Self::check(python, main, &mut copier);
        for _ in 1..TRIES {
            checked = checked.or_else(|_| {
                std::thread::sleep(std::time::Duration::from_millis(2));
                Self::check(python, main, &mut copier)
            });
        }
        python.main_state()?;
        Some(match checked {
            Ok((offsets, tid_offset)) => Ok(Self {
                python,
                offsets,
                tid_offset,
                copier,
                history: Vec::new(),
                threads: None,
                previous_walks: FxHashMap::default(),
                stacks: StackReader::new(python),
            }),
            Err(part) => Err(format!("this build of Python has an unknown layout for its {part}")),
        })
    }

    fn check(
        python: &Interpreter,
        main: usize,
        copier: &mut MemoryCopier,
    ) -> Result<(InterpreterLayout, TidOffset), &'static str> {
        let mut history = Vec::new();
        let memory = &mut ReadAhead::new(copier, &mut history);
        let offsets = check::checked_layout(python, main, memory)?;
        let states = threads::list_states(main, offsets.first_thread, python.layout, memory);
        let tid_offset = states.and_then(|states| TidOffset::find(&states, copier));
        Ok((offsets, tid_offset.ok_or("threads")?))
    }

    /// Lists the threads for [`Self::stack_of`], and reads the GIL and the collector's flag.
    /// Returns `None` if the interpreter cannot be read just now, as during its shutdown.
    pub fn look(&mut self) -> Option<InterpreterStatus> {
        self.threads = None;
        let main = self.python.main_state()?;
        let (status, threads) = (0..TRIES).find_map(|_| self.read_interpreter(main))?;
        self.previous_walks.retain(|&state, _| threads.iter().any(|thread| thread.state == state));
        self.threads = Some(threads);
        Some(status)
    }

    fn read_interpreter(&mut self, main: usize) -> Option<(InterpreterStatus, Vec<PythonThread>)> {
        let memory = &mut ReadAhead::new(&mut self.copier, &mut self.history);
        let is_collecting = memory.int(main, self.offsets.collecting)? != 0;
        let gil = check::find_gil(self.python, main, self.offsets.gil, memory)?;
        let is_locked = memory.int(gil, layout::GIL_LOCKED)? == 1;
        let last_holder = memory.word(gil, layout::GIL_HOLDER)?;
        let states =
            threads::list_states(main, self.offsets.first_thread, self.python.layout, memory)?;
        let threads = states.iter().filter_map(|state| self.tid_offset.identify(state, memory));
        let threads = Vec::from_iter(threads);
        let holder = threads.iter().find(|thread| is_locked && thread.state == last_holder);
        let status = InterpreterStatus {
            gil_holder: holder.map(|thread| thread.id),
            is_collecting,
            gil_futexes: span(gil + layout::GIL_COND, GIL_FUTEXES_SIZE),
        };
        Some((status, threads))
    }

    /// Returns the threads that had a thread state at the latest look. One may come up twice.
    pub fn ids(&self) -> impl Iterator<Item = ThreadId> {
        self.threads.iter().flatten().map(|thread| thread.id)
    }

    /// Returns the address of the C library's descriptor of `thread`, if it had a thread state at
    /// the latest look. For any but the main thread, that is where its stack begins.
    pub fn descriptor_of(&self, thread: ThreadId) -> Option<usize> {
        Some(self.threads.iter().flatten().find(|listed| listed.id == thread)?.pthread)
    }

    /// Returns the stack that `thread` has now, or `None` if it has no Python frames or had no
    /// thread state at the latest look. Equal stacks are one allocation while they stay cached.
    pub fn stack_of(&mut self, thread: ThreadId) -> Result<Option<Stack>, Torn> {
        let threads = self.threads.as_ref().ok_or(Torn)?;
        // Before Python 3.12, a new thread's state has its parent's id until it starts. So a thread
        // may have several states, and the oldest is the likeliest to have its frames.
        for thread in threads.iter().rev().filter(|listed| listed.id == thread) {
            let previous = self.previous_walks.entry(thread.state).or_default();
            if let Some(stack) = self.stacks.read(thread, previous, &mut self.copier)? {
                // A shutdown frees the states and the code of threads that still have frames.
                self.python.main_state().ok_or(Torn)?;
                return Ok(Some(stack));
            }
        }
        Ok(None)
    }
}
