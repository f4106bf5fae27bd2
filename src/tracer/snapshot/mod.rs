//! Answers `gpufetto stacks`: says where the process's threads are, and whether they move.
//!
//! The job may be stuck in anything, so this calls no GPU runtime, takes no GIL, sends no signal and
//! waits for no other thread. It runs on the listener's thread, a few milliseconds at a time.

mod native_stack;
mod thread_watch;

use std::collections::BTreeMap;
use std::fs;
use std::sync::mpsc::Receiver;

use crate::os::memory_copier::MemoryCopier;
use crate::os::memory_limits::{MemoryLimits, Shortage};
use crate::os::{self, clock};
use crate::trace::activity::snapshot::{Snapshot, UnfinishedLaunch};
use crate::trace::activity::{Interval, MILLISECOND, Name, Nanos, Process, ThreadId};
use crate::trace::correlate::WaitingLaunch;
use crate::trace::encode::{Style, encode_snapshot};
use crate::trace::sink::control::SnapshotTaker;
use crate::tracer::annotate;
use crate::tracer::backend::collectives::communicators;
use crate::tracer::sampler::python::PythonThreads;
use native_stack::AddressSpace;
use thread_watch::ThreadWatch;

/// No more threads than this are listed. Those that were started first are kept.
const MAX_THREADS: usize = 1024;
/// The native stacks of no more threads than this are copied in each look.
const MAX_NATIVE_STACKS: usize = 8;
/// A watch takes less memory than this. Most of it holds two copies of each native stack.
const MIN_FREE_BYTES: u64 = 16 << 20;
/// The worker is asked for the unfinished launches this long before the end. If it has not answered
/// by then, the snapshot goes without them.
const WORKER_WAIT: Nanos = 300 * MILLISECOND;
/// The watch goes on for at most this much longer, to get a whole look at what is changing fast.
const MAX_OVERTIME: Nanos = 100 * MILLISECOND;

/// What a snapshot is to be like.
pub struct WatchOptions {
    pub duration: Nanos,
    /// This has the pid by which the caller knows the process.
    pub process: Process,
    pub is_launcher: bool,
    pub style: Style,
    pub wants_stacks: bool,
    /// This asks the worker for the unfinished launches. It is `None` once it has been called.
    pub ask_for_launches: Option<Box<dyn FnOnce() -> Receiver<Vec<WaitingLaunch>>>>,
}

/// A snapshot in the making.
struct Watch {
    options: WatchOptions,
    time: Interval,
    python: Option<PythonThreads>,
    lack_of_stacks: Option<Name>,
    threads: BTreeMap<ThreadId, ThreadWatch>,
    address_space: AddressSpace,
    copier: Option<MemoryCopier>,
    launches: Option<Receiver<Vec<WaitingLaunch>>>,
}

/// The packets of a snapshot that says only why the threads were not watched.
struct Refusal(Vec<u8>);

/// Begins to watch the threads, unless the memory for that could get the job killed.
pub fn begin(options: WatchOptions) -> Box<dyn SnapshotTaker> {
    let Some(Shortage { limit, free_bytes }) = MemoryLimits::find().shortage(MIN_FREE_BYTES) else {
        return Box::new(Watch::begin(options));
    };
    let why = format!("it has only {} MiB of memory left under {limit}", free_bytes >> 20);
    let snapshot = Snapshot {
        time: Interval::new(clock::now(), clock::now()),
        pid: options.process.pid,
        is_launcher: options.is_launcher,
        silence: Some(why.into()),
        ..Snapshot::default()
    };
    Box::new(Refusal(encode_snapshot(options.process, &snapshot, options.style)))
}

impl SnapshotTaker for Refusal {
    fn advance(&mut self) -> Option<Vec<u8>> {
        Some(std::mem::take(&mut self.0))
    }
}

impl Watch {
    fn begin(options: WatchOptions) -> Self {
        let found = annotate::find_interpreter()
            .and_then(|found| found.map_or_else(|why| Some(Err(why)), PythonThreads::of));
        let (python, lack_of_stacks) = match found.transpose() {
            Ok(python) => (python, None),
            Err(why) => (None, Some(why.into())),
        };
        let threads = program_threads().into_iter().map(|id| (id, ThreadWatch::begin(id)));
        let (threads, address_space) = (threads.collect(), AddressSpace::read());
        let start = clock::now();
        Self {
            time: Interval::new(start, start.saturating_add(options.duration)),
            options,
            python,
            lack_of_stacks,
            threads,
            address_space,
            copier: MemoryCopier::new().ok(),
            launches: None,
        }
    }

    /// Reads the Python stack of each thread that has one, and a few native stacks.
    fn look(&mut self) {
        if let Some(python) = &mut self.python
            && python.look().is_some()
        {
            for (&id, thread) in &mut self.threads {
                thread.see_python_stack(python.stack_of(id));
            }
        }
        let Some(copier) = &mut self.copier else { return };
        let mut stacks_left = MAX_NATIVE_STACKS;
        let (main, others): (Vec<_>, Vec<_>) =
            self.threads.iter_mut().partition(|(_, thread)| thread.is_main());
        for (&id, thread) in main.into_iter().chain(others) {
            let stack = if thread.is_main() {
                self.address_space.main_stack()
            } else if thread.was_running() {
                let descriptor = self.python.as_ref().and_then(|python| python.descriptor_of(id));
                descriptor.and_then(|address| self.address_space.stack_below(address))
            } else {
                None
            };
            if let Some(stack) = stack.filter(|_| stacks_left > 0) {
                thread.native.look(stack, &self.address_space, copier);
                stacks_left -= 1;
            }
        }
    }

    /// Returns `None` if another look is needed, because something changed as it was read.
    fn snapshot(&mut self, now: Nanos) -> Option<Snapshot> {
        let is_last_try = now >= self.time.end.saturating_add(MAX_OVERTIME);
        let communicators = match communicators::snapshot(now) {
            None if !is_last_try => return None,
            communicators => communicators.unwrap_or_default(),
        };
        let interpreter = self.python.as_mut().and_then(PythonThreads::look);
        let mut threads = Vec::new();
        for id in program_threads() {
            let thread = self.threads.entry(id).or_insert_with(|| ThreadWatch::of_new_thread(id));
            if let Some(python) = &mut self.python {
                thread.see_python_stack(python.stack_of(id));
            }
            threads.extend(thread.finish(interpreter.as_ref()));
        }
        threads.sort_by_key(|thread| !thread.is_main);
        let waiting = self.launches.take().and_then(|reply| reply.try_recv().ok());
        let launches = waiting.into_iter().flatten().map(|launch| UnfinishedLaunch {
            thread: launch.thread,
            call: launch.name,
            stack: launch.stack,
            age: now.saturating_sub(launch.returned_at),
        });
        let mut snapshot = Snapshot {
            time: Interval::new(self.time.start, now),
            pid: self.options.process.pid,
            is_launcher: self.options.is_launcher,
            silence: None,
            lack_of_stacks: self.lack_of_stacks.take(),
            threads,
            communicators,
            launches: launches.collect(),
        };
        if !self.options.wants_stacks {
            snapshot.threads.iter_mut().for_each(|it| (it.stack, it.file) = (None, None));
            snapshot.launches.iter_mut().for_each(|launch| launch.stack = None);
            snapshot.lack_of_stacks = Some("the recording has the setting stacks=off".into());
        }
        Some(snapshot)
    }
}

impl SnapshotTaker for Watch {
    fn advance(&mut self) -> Option<Vec<u8>> {
        self.look();
        let now = clock::now();
        if now.saturating_add(WORKER_WAIT) >= self.time.end
            && let Some(ask) = self.options.ask_for_launches.take()
        {
            self.launches = Some(ask());
        }
        if now < self.time.end {
            return None;
        }
        let snapshot = self.snapshot(now)?;
        Some(encode_snapshot(self.options.process.clone(), &snapshot, self.options.style))
    }
}

/// Returns the ids of the process's threads, without our own.
fn program_threads() -> Vec<ThreadId> {
    let entries = fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
    let ids = entries.filter_map(|entry| Some(ThreadId(entry.file_name().to_str()?.parse().ok()?)));
    let is_ours = |id: ThreadId| {
        id.0 != std::process::id()
            && os::thread::name_of(id).is_some_and(|name| name.starts_with("gpufetto"))
    };
    ids.filter(|&id| !is_ours(id)).take(MAX_THREADS).collect()
}
