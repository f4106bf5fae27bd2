//! Follows one thread through a watch, and decides how much it has moved.

use std::fs;

use super::native_stack::NativeStackWatch;
use crate::os;
use crate::trace::activity::snapshot::{Motion, STANDARD_INPUT, ThreadSnapshot};
use crate::trace::activity::{Name, Stack, ThreadId, ThreadState};
use crate::tracer::sampler::python::{InterpreterStatus, Torn};
use crate::tracer::sampler::task::TaskFiles;

/// A thread is moving if its Python stack changed in more than one of this many looks.
const LOOKS_FOR_EACH_CHANGE: u32 = 5;
/// A thread that sleeps in a call on one of these devices waits for its GPU.
const GPU_DEVICES: [&str; 3] = ["/dev/nvidia", "/dev/kfd", "/dev/dri/"];

/// What has been seen of one thread so far.
pub struct ThreadWatch {
    id: ThreadId,
    /// This is `None` for a thread that started during the watch.
    start: Option<SchedulerView>,
    /// The latest Python stack that could be read.
    stack: Option<Stack>,
    looks: u32,
    /// In how many looks the Python stack had changed, or was changing.
    changes: u32,
    pub native: NativeStackWatch,
}

#[derive(Clone, Copy)]
struct SchedulerView {
    state: Option<ThreadState>,
    /// How often the thread has been given a CPU, if the kernel says.
    timeslices: Option<u64>,
}

impl ThreadWatch {
    pub fn begin(id: ThreadId) -> Self {
        let files = TaskFiles::open(id);
        let start = SchedulerView { state: files.state().0, timeslices: timeslices(&files) };
        Self { start: Some(start), ..Self::of_new_thread(id) }
    }

    pub fn of_new_thread(id: ThreadId) -> Self {
        let native = NativeStackWatch::default();
        Self { id, start: None, stack: None, looks: 0, changes: 0, native }
    }

    pub fn is_main(&self) -> bool {
        self.id.0 == std::process::id()
    }

    /// Returns whether the thread was running when the watch began.
    pub fn was_running(&self) -> bool {
        self.start.is_some_and(|start| start.state == Some(ThreadState::Running))
    }

    pub fn see_python_stack(&mut self, stack: Result<Option<Stack>, Torn>) {
        let has_changed = match stack {
            Ok(stack) => {
                let before = std::mem::replace(&mut self.stack, stack);
                let [before, now] =
                    [&before, &self.stack].map(|it| it.iter().flat_map(|it| it.frames()));
                self.looks > 0 && !before.eq(now)
            }
            Err(Torn) => true,
        };
        self.looks += 1;
        self.changes += u32::from(has_changed);
    }

    /// Returns `None` if the thread has ended.
    pub fn finish(&self, interpreter: Option<&InterpreterStatus>) -> Option<ThreadSnapshot> {
        let files = TaskFiles::open(self.id);
        let (state, call) = files.state();
        let file = call.and_then(|call| file_behind(call.descriptor()?));
        let futex = call.and_then(|call| call.futex());
        let waits_for_gil = interpreter.zip(futex).is_some_and(|(it, at)| it.is_gil_futex(at));
        let is_in_gpu_driver = match (state, &file) {
            (Some(ThreadState::Running), _) => self.native.has_run_only_gpu_driver(),
            (_, Some(file)) => GPU_DEVICES.iter().any(|device| file.starts_with(device)),
            (_, None) => false,
        };
        // A thread that waits for the GIL or for a GPU wakes now and then only to wait again.
        let end = SchedulerView { state, timeslices: timeslices(&files) };
        let has_run = self.has_run(end) && !waits_for_gil && !is_in_gpu_driver;
        Some(ThreadSnapshot {
            id: self.id,
            name: os::thread::name_of(self.id)?,
            is_main: self.is_main(),
            stack: self.stack.clone(),
            state,
            system_call: call.map(|call| call.name()),
            file,
            holds_gil: interpreter.is_some_and(|it| it.gil_holder == Some(self.id)),
            waits_for_gil,
            is_in_gpu_driver,
            motion: self.motion(has_run),
        })
    }

    fn has_run(&self, end: SchedulerView) -> bool {
        let Some(start) = self.start else { return true };
        [start.state, end.state].contains(&Some(ThreadState::Running))
            || start.timeslices != end.timeslices
    }

    fn motion(&self, has_run: bool) -> Motion {
        let has_left_its_call = self.native.has_left_a_call();
        if self.start.is_none() || self.changes * LOOKS_FOR_EACH_CHANGE > self.looks {
            Motion::Moving
        } else if self.changes > 0 || has_left_its_call && self.native.has_run_gpu_driver() {
            Motion::Returning
        } else if has_run || has_left_its_call {
            Motion::Busy
        } else {
            Motion::Still
        }
    }
}

fn timeslices(files: &TaskFiles) -> Option<u64> {
    Some(files.scheduler_totals()?.timeslices)
}

fn file_behind(descriptor: usize) -> Option<Name> {
    if descriptor == 0 {
        return Some(STANDARD_INPUT.into());
    }
    Some(fs::read_link(format!("/proc/self/fd/{descriptor}")).ok()?.to_string_lossy().into())
}
