//! The sampler's thread. It wakes every millisecond, and looks at the job's threads if they have
//! stalled.
//!
//! We cannot ask whether the GPU has run dry without calling into its driver. So a stall is any
//! time in which the process launches nothing, and the analysis keeps the part that the GPU sat
//! out.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::SamplerState;
use super::launchers::{Launchers, Progress};
use super::python::{InterpreterStatus, PythonThreads};
use super::task::{SchedulerTotals, TaskFiles};
use super::throttling::Throttling;
use crate::os::{self, clock, lock};
use crate::trace::activity::{
    Count, HostSample, Interval, MILLISECOND, Nanos, SECOND, SampleStatus, ThreadId, ThreadState,
};
use crate::tracer::intake::Intake;

/// The thread wakes this often, and a process has stalled once it has launched nothing for as long.
const TICK: Nanos = MILLISECOND;
/// The looks at a stall are this share of its length apart, so that a long one costs little.
const LOOKS_IN_A_STALL: Nanos = 100;
/// No sample stands for more than this.
const LONGEST_INTERVAL: Nanos = 20 * MILLISECOND;
/// A healthy job spends most of its time in calls that wait for the GPU. A call brings its own
/// stack when it returns, so it counts as a stall only if it has not done so after this long.
const OVERDUE_CALL: Nanos = 100 * MILLISECOND;
/// Shorter waits for a CPU come with every wake-up of a thread.
const SHORTEST_WAIT_FOR_CPU: Nanos = TICK / 2;
/// Beside the launching threads, the latest few threads that held the GIL are kept open.
const MAX_GIL_HOLDERS: usize = 4;
const PYTHON_SEARCH_PAUSE: Nanos = SECOND / 20;

/// Whether standard error has been told that the samples lack thread states, and Python stacks.
static HAS_WARNED_OF_STATES: AtomicBool = AtomicBool::new(false);
static HAS_WARNED_OF_STACKS: AtomicBool = AtomicBool::new(false);

/// The state of the sampler's thread.
pub struct Watcher<'a> {
    shared: &'a SamplerState,
    launchers: &'static Launchers,
    intake: &'static Intake,
    /// The threads that only held the GIL are in the order in which they were first seen.
    threads: Vec<WatchedThread>,
    python: PythonSearch,
    throttling: Throttling,
    /// When the stall that is being sampled began, and when it is to be looked at again.
    stall_start: Nanos,
    next_look: Nanos,
}

enum PythonSearch {
    /// The next search is due at this time.
    NotFoundYet(Nanos),
    Found(Box<PythonThreads>),
    Unreadable,
}

struct WatchedThread {
    id: ThreadId,
    files: TaskFiles,
    /// Whether the thread launches work, or is the main thread, which may have others do that. Any
    /// other thread is sampled only while it holds the GIL.
    drives_gpu: bool,
    totals: Option<SchedulerTotals>,
    /// How long its waits for a CPU that ended since the previous tick took.
    waited: Nanos,
    /// What the latest look in this stall found, and the thread's totals before that look.
    latest: Option<(HostSample, Option<SchedulerTotals>)>,
    /// The time up to which the thread's stall is accounted for.
    covered_until: Nanos,
}

impl<'a> Watcher<'a> {
    pub fn new(
        shared: &'a SamplerState,
        launchers: &'static Launchers,
        intake: &'static Intake,
    ) -> Self {
        Self {
            shared,
            launchers,
            intake,
            threads: Vec::new(),
            python: PythonSearch::NotFoundYet(0),
            throttling: Throttling::find(),
            stall_start: 0,
            next_look: 0,
        }
    }

    pub fn run(mut self) {
        if !TaskFiles::open(os::thread::current()).is_readable() {
            self.report_lack("thread states: /proc cannot be read", &HAS_WARNED_OF_STATES);
        }
        while !self.shared.must_end.load(Ordering::Relaxed) {
            std::thread::sleep(Duration::from_nanos(TICK));
            let (progress, now) = (self.launchers.progress(), clock::now());
            if progress.last != 0 {
                self.follow_threads();
                self.sample_if_stalled(progress, now);
                self.record_waits_for_cpu(now);
            }
        }
    }

    /// Closes the files of the threads that have ended, and opens those of new launching threads.
    fn follow_threads(&mut self) {
        let launchers = self.launchers;
        let drivers = || launchers.threads().chain([ThreadId(std::process::id())]);
        self.threads.retain_mut(|thread| {
            thread.read_totals() && (!thread.drives_gpu || drivers().any(|id| id == thread.id))
        });
        for id in drivers() {
            self.watch(id).drives_gpu = true;
        }
    }

    fn sample_if_stalled(&mut self, progress: Progress, now: Nanos) {
        let is_in_call = now.saturating_sub(progress.in_call_since) < OVERDUE_CALL;
        if is_in_call || progress.last != self.stall_start {
            (self.stall_start, self.next_look) = (progress.last, progress.last + TICK);
            let start = if is_in_call { now } else { progress.last };
            for thread in &mut self.threads {
                thread.latest = None;
                thread.covered_until = thread.covered_until.max(start);
            }
        }
        if is_in_call {
            return;
        }
        if now < self.next_look {
            self.prolong_samples(now);
        } else {
            self.next_look = now + ((now - progress.last) / LOOKS_IN_A_STALL).min(LONGEST_INTERVAL);
            self.look(now);
        }
    }

    fn watch(&mut self, id: ThreadId) -> &mut WatchedThread {
        let known = self.threads.iter().position(|thread| thread.id == id);
        let index = known.unwrap_or_else(|| {
            let holders = self.threads.iter().enumerate().filter(|(_, thread)| !thread.drives_gpu);
            if let Some((oldest, _)) = holders.rev().nth(MAX_GIL_HOLDERS - 1) {
                self.threads.remove(oldest);
            }
            self.threads.push(WatchedThread::new(id));
            self.threads.len() - 1
        });
        &mut self.threads[index]
    }

    /// This is done on every tick, because a thread may lose its CPU inside a call, and because a
    /// throttled cgroup stops our thread too, so that it never sees the stall itself.
    fn record_waits_for_cpu(&mut self, now: Nanos) {
        let mut throttled = None;
        for thread in &mut self.threads {
            let waited = thread.waited;
            if waited < SHORTEST_WAIT_FOR_CPU || !(thread.drives_gpu || thread.latest.is_some()) {
                continue;
            }
            let throttled = *throttled.get_or_insert_with(|| self.throttling.take_throttled_time());
            let time = Interval::new(now.saturating_sub(waited), now);
            let mut buffer = lock(&self.shared.buffer);
            let is_kept = buffer.push_wait_for_cpu(thread.id, time, throttled >= waited / 2);
            self.intake.count(Count::DroppedSamples, (!is_kept).into());
            thread.covered_until = thread.covered_until.max(now);
        }
    }

    /// Lets each thread's latest sample stand for the time until the next look.
    fn prolong_samples(&mut self, now: Nanos) {
        for thread in &mut self.threads {
            if let Some((sample, _)) = &thread.latest {
                let time = Interval::new(thread.covered_until, now);
                keep(HostSample { time, ..sample.clone() }, self.shared, self.intake);
                thread.covered_until = now;
            }
        }
    }

    fn look(&mut self, now: Nanos) {
        self.search_python(now);
        let interpreter = self.python.threads(self.shared).and_then(PythonThreads::look);
        let holder = interpreter.as_ref().and_then(|interpreter| interpreter.gil_holder);
        if let Some(holder) = holder {
            self.watch(holder);
        }
        for thread in &mut self.threads {
            if !thread.drives_gpu && Some(thread.id) != holder {
                thread.latest = None;
                thread.covered_until = thread.covered_until.max(now);
                continue;
            }
            let python = interpreter.as_ref().zip(self.python.threads(self.shared));
            let has_python = python.is_some();
            let Some(sample) = thread.sample(now, python) else {
                // The next sample stands for this one's time too.
                self.intake.count(Count::DroppedSamples, 1);
                continue;
            };
            thread.covered_until = thread.covered_until.max(now);
            // Autograd's thread, for one, sleeps like this whenever it has nothing to do.
            let is_idle_helper = has_python
                && sample.stack.is_none()
                && sample.status.state == Some(ThreadState::Sleeping)
                && !sample.status.waits_for_gil;
            if !is_idle_helper && (sample.stack.is_some() || sample.status.state.is_some()) {
                thread.latest = Some((sample.clone(), thread.totals));
                keep(sample, self.shared, self.intake);
            }
        }
    }

    /// Says in every trace what the samples lack and why, and on standard error only once.
    fn report_lack(&self, lack: &str, has_warned: &AtomicBool) {
        let message = format!("host samples have no {lack}");
        if has_warned.swap(true, Ordering::Relaxed) {
            self.intake.inform(message);
        } else {
            self.intake.warn(message);
        }
    }

    fn search_python(&mut self, now: Nanos) {
        let PythonSearch::NotFoundYet(due) = self.python else { return };
        if now < due || !self.shared.reads_python.load(Ordering::Relaxed) {
            return;
        }
        self.python = match PythonThreads::find() {
            None => PythonSearch::NotFoundYet(now + PYTHON_SEARCH_PAUSE),
            Some(Ok(threads)) => PythonSearch::Found(Box::new(threads)),
            Some(Err(why)) => {
                self.report_lack(&format!("Python stacks: {why}"), &HAS_WARNED_OF_STACKS);
                PythonSearch::Unreadable
            }
        };
    }
}

/// Adds `sample` to the buffer. If our thread was so late that the sample would stand for too long,
/// the looks that it missed are counted as dropped.
fn keep(mut sample: HostSample, shared: &SamplerState, intake: &Intake) {
    let missed = sample.time.duration().saturating_sub(LONGEST_INTERVAL);
    sample.time.start += missed;
    let is_kept = lock(&shared.buffer).push(sample);
    intake.count(Count::DroppedSamples, missed.div_ceil(LONGEST_INTERVAL) + u64::from(!is_kept));
}

impl PythonSearch {
    fn threads(&mut self, shared: &SamplerState) -> Option<&mut PythonThreads> {
        match self {
            Self::Found(threads) if shared.reads_python.load(Ordering::Relaxed) => Some(threads),
            _ => None,
        }
    }
}

impl WatchedThread {
    fn new(id: ThreadId) -> Self {
        let files = TaskFiles::open(id);
        let totals = files.scheduler_totals();
        // A sample that began before its thread did would make Perfetto show two threads.
        let covered_until = clock::now();
        Self { id, files, drives_gpu: false, totals, waited: 0, latest: None, covered_until }
    }

    /// Returns false if the thread has ended, or if the program has closed its files.
    fn read_totals(&mut self) -> bool {
        // Where /proc has no `schedstat`, we read `stat` to learn whether the thread has ended. That
        // is not needed for a launching thread, which leaves the list of launchers when it ends.
        let Some(before) = self.totals else { return self.drives_gpu || !self.files.has_ended() };
        self.totals = self.files.scheduler_totals();
        self.waited = self.totals.map_or(0, |now| now.run_delay.saturating_sub(before.run_delay));
        self.totals.is_some()
    }

    /// Returns `None` if the thread's stack changed too fast to be read.
    fn sample(
        &mut self,
        now: Nanos,
        python: Option<(&InterpreterStatus, &mut PythonThreads)>,
    ) -> Option<HostSample> {
        let previous = self.latest.take();
        let (state, call) = self.files.state();
        let mut status =
            SampleStatus { state, system_call: call.map(|call| call.name()), ..Default::default() };
        let mut stack = None;
        if let Some((interpreter, threads)) = python {
            status.gil_holder = interpreter.gil_holder;
            let holds_gil = interpreter.gil_holder == Some(self.id);
            let futex = call.and_then(|call| call.futex());
            status.waits_for_gil = futex.is_some_and(|futex| interpreter.is_gil_futex(futex));
            status.is_collecting = interpreter.is_collecting && (holds_gil || status.waits_for_gil);
            stack = match previous {
                // A thread that was blocked, and has had no CPU since, is still where it was.
                Some((sample, totals @ Some(_)))
                    if totals == self.totals
                        && sample.status.system_call.is_some()
                        && call.is_some() =>
                {
                    sample.stack
                }
                _ => threads.stack_of(self.id).ok()?,
            };
        }
        let time = Interval::new(self.covered_until, now);
        Some(HostSample { thread: self.id, time, stack, status })
    }
}
