//! Finds Python and PyTorch in the process, and switches what they are asked for.

use std::sync::atomic::Ordering;

use super::python::Interpreter;
use super::pytorch::{self, PyTorch, operators};
use super::{Detail, INTERPRETER, WANTS_OPERATORS, WANTS_PYTORCH, WANTS_STACKS};
use crate::os::{self, clock};
use crate::trace::activity::{MILLISECOND, Nanos};
use crate::tracer::intake::Intake;

/// The program may load them at any time, but a search reads all its mappings. So each search
/// waits twice as long as the one before.
const FIRST_PAUSE: Nanos = 200 * MILLISECOND;

pub struct Annotator {
    intake: &'static Intake,
    /// Called once PyTorch has our observer, in a list that it destroys at exit.
    after_first_observer: fn(),
    detail: Detail,
    python: Search,
    pytorch: Search,
    next_search: Nanos,
    pause: Nanos,
}

enum Search {
    NotBegun,
    Unfinished,
    Found,
    /// With a line for the user, and whether the current sessions have had it.
    Refused(String, bool),
}

impl Annotator {
    pub fn new(intake: &'static Intake, after_first_observer: fn()) -> Self {
        Self {
            intake,
            after_first_observer,
            detail: Detail::NONE,
            python: Search::NotBegun,
            pytorch: Search::NotBegun,
            next_search: 0,
            pause: FIRST_PAUSE,
        }
    }

    /// `sees_calls` is whether every backend calls [`super::on_call`].
    pub fn serve(&mut self, detail: Detail, sees_calls: bool) {
        if self.detail == Detail::NONE {
            for search in [&mut self.python, &mut self.pytorch] {
                if let Search::Refused(_, is_told) = search {
                    *is_told = false;
                }
            }
        }
        let has_changed = std::mem::replace(&mut self.detail, detail) != detail;
        (self.next_search, self.pause) = (clock::now() + FIRST_PAUSE, FIRST_PAUSE);
        WANTS_STACKS.store(detail.stacks, Ordering::Relaxed);
        WANTS_OPERATORS.store(detail.operators, Ordering::Relaxed);
        WANTS_PYTORCH.store(detail.pytorch, Ordering::Relaxed);
        operators::KEEPS_ALL.store(!sees_calls, Ordering::Relaxed);
        // Its list of observers may be destroyed by now.
        if let Some(found) = PyTorch::found().filter(|_| has_changed && !os::exit::has_begun()) {
            pytorch::observe(found, detail);
        }
    }

    pub fn search_if_due(&mut self, now: Nanos) {
        if self.next_search <= now {
            self.pause = self.pause.saturating_mul(2);
            self.next_search = now.saturating_add(self.pause);
            self.search();
        }
    }

    /// May take the loader's lock.
    pub fn search(&mut self) {
        if self.detail.stacks {
            let is_first = matches!(self.python, Search::NotBegun);
            let find =
                || Some(Interpreter::find(is_first)?.map(|it| _ = INTERPRETER.get_or_init(|| it)));
            self.python.go_on(find, "there are no Python stacks", self.intake);
        }
        if self.detail.pytorch {
            let observe = |found| {
                pytorch::observe(found, self.detail);
                (self.after_first_observer)();
            };
            let lack =
                "there are no `record_function` ranges, operators or stacks of backward work";
            self.pytorch.go_on(|| Some(PyTorch::find()?.map(observe)), lack, self.intake);
        }
    }
}

impl Search {
    /// Standard error hears of a refusal once, and every trace does.
    fn go_on(
        &mut self,
        find: impl FnOnce() -> Option<Result<(), String>>,
        lack: &str,
        intake: &Intake,
    ) {
        match self {
            Self::NotBegun | Self::Unfinished => match find() {
                None => *self = Self::Unfinished,
                Some(Ok(())) => *self = Self::Found,
                Some(Err(build)) => {
                    let line = format!("{lack}: this gpufetto cannot read {build}");
                    intake.warn(line.clone());
                    *self = Self::Refused(line, true);
                }
            },
            Self::Refused(line, is_told @ false) => {
                *is_told = true;
                intake.inform(line.clone());
            }
            Self::Found | Self::Refused(..) => {}
        }
    }
}
