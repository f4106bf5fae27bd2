//! Lists the interpreter's thread states, with the kernel's id of each thread.
//!
//! A state has no such id before Python 3.11, and a forked child may keep its parent's. But each
//! state has a `pthread_t`, which points to the C library's descriptor of the thread. The C library
//! keeps the id in there up to date, also across a fork.
#![allow(unsafe_code)]

use std::path::Path;

use super::frames::follow;
use super::memory::{Fields, ReadAhead, WORD, copy_of, span};
use crate::os::memory_copier::MemoryCopier;
use crate::os::thread;
use crate::trace::activity::ThreadId;
use crate::tracer::annotate::python::layout::{self, PythonLayout};

/// The id lies within this many bytes of a descriptor. glibc has it at 720 on x86-64.
const MAX_TID_OFFSET: usize = 1024;
const TID_SIZE: usize = size_of::<u32>();

/// One of the interpreter's thread states.
pub struct ListedState {
    pub state: usize,
    pub pthread: usize,
}

/// A thread state whose thread was alive when it was listed.
pub struct PythonThread {
    pub id: ThreadId,
    pub state: usize,
    pub pthread: usize,
    /// Where the C library keeps `id`. It holds another number once the thread has ended.
    pub tid_address: usize,
}

/// Returns the thread states of `interpreter`, newest first, or `None` if the list was changing.
/// The interpreter points to the first state at `first_thread`.
pub fn list_states(
    interpreter: usize,
    first_thread: usize,
    layout: &PythonLayout,
    memory: &mut ReadAhead<'_>,
) -> Option<Vec<ListedState>> {
    let mut previous = 0;
    follow(memory.word(interpreter, first_thread)?, |state| {
        let fields = memory.read(state, layout.pthread + WORD)?;
        if fields.word(layout::THREAD_INTERPRETER) != interpreter
            || fields.word(layout::PREVIOUS_THREAD) != previous
        {
            return None;
        }
        previous = state;
        let listed = ListedState { state, pthread: fields.word(layout.pthread) };
        Some((listed, fields.word(layout::NEXT_THREAD)))
    })
}

/// Where the C library keeps a thread's id in its descriptor, which no header says.
#[derive(Clone, Copy)]
pub struct TidOffset(usize);

impl TidOffset {
    /// Finds the offset at which the calling thread's descriptor has its own id, and that of one of
    /// `states` has the id of another live thread.
    pub fn find(states: &[ListedState], copier: &mut MemoryCopier) -> Option<Self> {
        // SAFETY: the function has no preconditions.
        let (own_pthread, own_id) = (unsafe { libc::pthread_self() } as usize, thread::current());
        (0..MAX_TID_OFFSET).step_by(TID_SIZE).map(Self).find(|offset| {
            let mut id_in = |pthread: usize| {
                let id = copy_of(span(pthread.checked_add(offset.0)?, TID_SIZE), copier)?;
                thread_id(Fields(&id).int(0))
            };
            let is_another_thread = |id: ThreadId| {
                id != own_id && Path::new(&format!("/proc/self/task/{}", id.0)).exists()
            };
            id_in(own_pthread) == Some(own_id)
                && states.iter().any(|state| id_in(state.pthread).is_some_and(is_another_thread))
        })
    }

    /// Returns `None` if the state's thread has ended, or has not started yet.
    pub fn identify(
        self,
        listed: &ListedState,
        memory: &mut ReadAhead<'_>,
    ) -> Option<PythonThread> {
        let &ListedState { state, pthread } = listed;
        let id = thread_id(memory.int(pthread, self.0)?)?;
        Some(PythonThread { id, state, pthread, tid_address: pthread + self.0 })
    }
}

fn thread_id(number: i32) -> Option<ThreadId> {
    if number > 0 { Some(ThreadId(number.cast_unsigned())) } else { None }
}
