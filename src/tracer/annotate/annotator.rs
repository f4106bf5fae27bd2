//! Finds Python and PyTorch in the process, and switches the annotations on and off.

use std::sync::atomic::Ordering;

use super::memory::{AllocatorHook, WANTS_MEMORY};
use super::native::Loader;
use super::python::Interpreter;
use super::pytorch::{self, PyTorch, operators};
use super::{AnnotationOptions, INTERPRETER, LOADER, WANTS_OPERATORS, WANTS_PYTORCH, WANTS_STACKS};
use crate::os::{self, clock};
use crate::trace::activity::{MILLISECOND, Nanos};
use crate::tracer::intake::Intake;

/// The program may load Python or PyTorch at any time, so we keep looking for them. A search reads
/// all the process's mappings, so each pause is twice as long as the one before.
const FIRST_PAUSE: Nanos = 200 * MILLISECOND;

const NO_ALLOCATOR: &str = "PyTorch's memory is shown only as the driver sees it";

/// The worker's side of the annotations. It sets the statics that [`super::on_call`] reads.
pub struct Annotator {
    intake: &'static Intake,
    /// This is called once PyTorch has our observer. PyTorch destroys its list of observers at
    /// exit, so our exit handler has to be registered again, to run before that.
    after_first_observer: fn(),
    options: AnnotationOptions,
    python: LibrarySearch,
    pytorch: LibrarySearch,
    allocator: LibrarySearch,
    /// This is set while `allocator` is `Found`.
    allocator_hook: Option<AllocatorHook>,
    next_search: Nanos,
    pause: Nanos,
}

/// How far the search for Python, for PyTorch or for its allocator has come.
enum LibrarySearch {
    NotBegun,
    NotFoundYet,
    Found,
    /// The process has a build that we cannot read.
    Unsupported {
        message: String,
        /// Whether the traces of the current sessions have the message.
        is_reported: bool,
    },
}

impl Annotator {
    pub fn new(intake: &'static Intake, after_first_observer: fn()) -> Self {
        Self {
            intake,
            after_first_observer,
            options: AnnotationOptions::NONE,
            python: LibrarySearch::NotBegun,
            pytorch: LibrarySearch::NotBegun,
            allocator: LibrarySearch::NotBegun,
            allocator_hook: None,
            next_search: 0,
            pause: FIRST_PAUSE,
        }
    }

    /// Switches on the annotations in `options`, and switches off the others. `sees_calls` says
    /// whether every backend calls [`super::on_call`].
    pub fn configure(&mut self, options: AnnotationOptions, sees_calls: bool) {
        if self.options == AnnotationOptions::NONE {
            for search in [&mut self.python, &mut self.pytorch, &mut self.allocator] {
                if let LibrarySearch::Unsupported { is_reported, .. } = search {
                    *is_reported = false;
                }
            }
        }
        let has_changed = std::mem::replace(&mut self.options, options) != options;
        (self.next_search, self.pause) = (clock::now() + FIRST_PAUSE, FIRST_PAUSE);
        WANTS_STACKS.store(options.stacks, Ordering::Relaxed);
        WANTS_OPERATORS.store(options.operators, Ordering::Relaxed);
        WANTS_PYTORCH.store(options.pytorch, Ordering::Relaxed);
        WANTS_MEMORY.store(options.memory, Ordering::Relaxed);
        self.switch_allocator_hook();
        operators::KEEPS_ALL.store(!sees_calls, Ordering::Relaxed);
        // Once the process is exiting, PyTorch may have destroyed its list of observers.
        if let Some(found) = PyTorch::found()
            && has_changed
            && !os::exit::has_begun()
        {
            pytorch::observe(found, options);
        }
    }

    pub fn search_if_due(&mut self, now: Nanos) {
        if let Some(loader) = LOADER.get()
            && (self.options.stacks || self.options.memory)
        {
            loader.look_for_unloads();
        }
        self.switch_allocator_hook();
        if self.next_search <= now {
            self.pause = self.pause.saturating_mul(2);
            self.next_search = now.saturating_add(self.pause);
            self.search();
        }
    }

    /// Looks for Python and PyTorch, if they are wanted and not yet found. This may take the
    /// loader's lock.
    pub fn search(&mut self) {
        if self.options.stacks {
            let is_first_search = matches!(self.python, LibrarySearch::NotBegun);
            let publish = |interpreter| {
                INTERPRETER.get_or_init(|| interpreter);
            };
            let find = || Some(Interpreter::find(is_first_search)?.map(publish));
            self.python.advance(find, "there are no Python stacks", self.intake);
            // Under a Python that we cannot read, native stacks would show only the interpreter.
            if !matches!(self.python, LibrarySearch::Unsupported { .. }) {
                LOADER.get_or_init(Loader::find).look_for_unloads();
            }
        }
        if self.options.pytorch {
            let observe = |found| {
                pytorch::observe(found, self.options);
                (self.after_first_observer)();
            };
            let find = || Some(PyTorch::find()?.map(observe));
            let consequence =
                "there are no `record_function` ranges, operators or stacks of backward work";
            self.pytorch.advance(find, consequence, self.intake);
        }
        if self.options.memory && self.options.pytorch {
            let keep = |hook| self.allocator_hook = Some(hook);
            self.allocator.advance(
                || Some(AllocatorHook::find()?.map(keep)),
                NO_ALLOCATOR,
                self.intake,
            );
            self.switch_allocator_hook();
        }
    }

    fn switch_allocator_hook(&mut self) {
        let Some(hook) = &mut self.allocator_hook else { return };
        if !self.options.memory || !self.options.pytorch {
            hook.switch_off();
        } else if let Err(allocator) = hook.switch_on() {
            self.allocator = LibrarySearch::unsupported(&allocator, NO_ALLOCATOR, self.intake);
            self.allocator_hook = None;
        }
    }
}

impl LibrarySearch {
    /// Calls `find` unless the search is over. `find` returns `None` if the library is not loaded,
    /// and an error that names the build if we cannot read it.
    ///
    /// An unsupported build is reported with its `consequence`: once on standard error, and again
    /// in each later trace.
    fn advance(
        &mut self,
        find: impl FnOnce() -> Option<Result<(), String>>,
        consequence: &str,
        intake: &Intake,
    ) {
        match self {
            Self::NotBegun | Self::NotFoundYet => match find() {
                None => *self = Self::NotFoundYet,
                Some(Ok(())) => *self = Self::Found,
                Some(Err(build)) => *self = Self::unsupported(&build, consequence, intake),
            },
            Self::Unsupported { message, is_reported: is_reported @ false } => {
                *is_reported = true;
                intake.inform(message.clone());
            }
            Self::Found | Self::Unsupported { .. } => {}
        }
    }

    fn unsupported(build: &str, consequence: &str, intake: &Intake) -> Self {
        let message = format!("{consequence}: this gpufetto cannot read {build}");
        intake.warn(message.clone());
        Self::Unsupported { message, is_reported: true }
    }
}
