//! Holds records between the thread that makes them and the worker that drains them.
//!
//! There are two ways in. When either is full, records are dropped and counted.
//!
//! - The journal takes the program's GPU calls, ranges, marks and counters. Writing to it, and
//!   waking the worker when it fills, takes no lock and allocates nothing. There are two
//!   exceptions. A thread's first write registers a thread-local destructor, for which the C
//!   library allocates and takes the loader's lock. A thread that loses a nested range allocates to
//!   remember that.
//! - The queue is a bounded list behind a mutex, which is held only to push or to swap the list.
//!   Vendors' own threads use it. So do the program's threads for what does not fit a journal
//!   entry: the names of threads and streams, `tracing` spans with fields, and an `Accelerator`'s
//!   calls.

mod entry;
mod gaps;
#[allow(unsafe_code)]
mod journal;
mod sync;
mod thread_block;

use std::mem;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Mutex, OnceLock};

pub use entry::{
    CalledFunction, Domain, JournalEntry, LostRangeEvents, Operator, Payload, RunningNode,
};
use journal::{Journal, JournalReader};

use crate::os::lock;
use crate::os::per_process::PerProcess;
use crate::trace::activity::{Activity, Count, Counts, Fact, HostEvent, Nanos, Notice};

/// The journal has enough blocks for a burst of 100,000 ranges, which the worker cannot keep up
/// with. Unused blocks take no memory.
const BLOCKS: usize = 5120;
/// The worker is woken ahead of its timer once this many blocks were begun since its last drain.
const JOURNAL_WAKE_LEVEL: usize = BLOCKS / 10;
/// A worker that has fallen behind takes this many blocks at a time, since an entry grows as it is
/// decoded.
const BLOCKS_AT_A_TIME: usize = BLOCKS / 10;
const BLOCK_ENTRIES: usize = 64;
/// This lasts for 0.1 s of the fastest launching that was measured. With the reserve below, it fills
/// a list of 64 Ki records.
const QUEUE_CAPACITY: usize = 63 << 10;
/// Facts may exceed the capacity by this many. They are few, and the records that survive need
/// them.
const QUEUE_RESERVE_FOR_FACTS: usize = 1024;
/// The worker is woken ahead of its timer when this many records are waiting.
const QUEUE_WAKE_LEVEL: usize = 8 << 10;

static INTAKE: PerProcess<Intake> = PerProcess::empty();

/// The journal, the queue and the counts of a process. Any thread may write to it.
pub struct Intake {
    is_recording: AtomicBool,
    /// Whether a backend has asked for all sessions to end.
    must_end: AtomicBool,
    /// The journal is not made until the first session starts, because even untouched memory counts
    /// against some of the job's limits.
    journal: OnceLock<Journal<JournalEntry>>,
    /// How many blocks were claimed since the last drain.
    blocks_begun: AtomicUsize,
    /// How many times the worker has drained the journal.
    drains: AtomicUsize,
    /// The latest time at which the end of a numbered range was lost, or 0 if none was.
    numbered_end_lost: AtomicU64,
    has_reader: AtomicBool,
    queue: Mutex<Vec<Activity>>,
    counts: [AtomicU64; Count::ALL.len()],
    /// This is called in the middle of a launch, so it must not lock, allocate or wait.
    wake_worker: Box<dyn Fn() + Send + Sync>,
}

/// Returns this process's intake if a session is recording.
#[inline]
pub fn recording() -> Option<&'static Intake> {
    INTAKE.get().filter(|intake| intake.is_recording.load(Ordering::Acquire))
}

/// Returns this process's intake, whether or not a session is recording.
pub fn current() -> Option<&'static Intake> {
    INTAKE.get()
}

/// Returns this process's intake, which the first call makes.
pub fn install(wake_worker: impl Fn() + Send + Sync + 'static) -> &'static Intake {
    INTAKE.get_or_init(|| Intake::new(wake_worker))
}

impl Intake {
    pub fn new(wake_worker: impl Fn() + Send + Sync + 'static) -> Self {
        Self {
            is_recording: AtomicBool::new(false),
            must_end: AtomicBool::new(false),
            journal: OnceLock::new(),
            blocks_begun: AtomicUsize::new(0),
            drains: AtomicUsize::new(0),
            numbered_end_lost: AtomicU64::new(0),
            has_reader: AtomicBool::new(false),
            queue: Mutex::default(),
            counts: [const { AtomicU64::new(0) }; Count::ALL.len()],
            wake_worker: Box::new(wake_worker),
        }
    }

    pub fn set_recording(&self, recording: bool) {
        if recording {
            self.journal.get_or_init(|| Journal::new(BLOCKS, BLOCK_ENTRIES));
        } else {
            self.must_end.store(false, Ordering::SeqCst);
        }
        self.is_recording.store(recording, Ordering::Release);
    }

    /// Has the worker pass on what was written so far, without waiting for its timer.
    pub fn wake_worker(&self) {
        (self.wake_worker)();
    }

    /// Queues `records` for the worker, leaving the list empty.
    pub fn submit_all(&self, records: &mut Vec<Activity>) {
        self.enqueue(records.drain(..));
    }

    /// Queues `record` for the worker, and returns whether there was room for it.
    pub fn submit(&self, record: Activity) -> bool {
        self.enqueue([record].into_iter()) == 1
    }

    /// Returns how many of `records` there was room for.
    fn enqueue(&self, records: impl Iterator<Item = Activity>) -> usize {
        let mut queue = lock(&self.queue);
        let before = queue.len();
        for record in records {
            let capacity = match record {
                Activity::Fact(_) => QUEUE_CAPACITY + QUEUE_RESERVE_FOR_FACTS,
                _ => QUEUE_CAPACITY,
            };
            if queue.len() < capacity {
                queue.push(record);
            } else {
                self.count(Count::LostInQueue, 1);
            }
        }
        let after = queue.len();
        drop(queue);
        if before < QUEUE_WAKE_LEVEL && after >= QUEUE_WAKE_LEVEL {
            self.wake_worker();
        }
        after - before
    }

    /// Queues a fact, such as a device's description or a stream's name.
    pub fn submit_fact(&self, fact: Fact) {
        self.submit(Activity::Fact(fact));
    }

    /// Puts a note in the trace.
    pub fn inform(&self, message: String) {
        self.submit_fact(Fact::Notice(Notice::Info(message)));
    }

    /// Puts a warning in the trace. The worker also prints it.
    pub fn warn(&self, message: String) {
        self.submit_fact(Fact::Notice(Notice::Warning(message)));
    }

    /// Warns that GPU work may be missing from the trace.
    pub fn report_gap(&self, message: String) {
        self.submit_fact(Fact::Notice(Notice::Gap(message)));
    }

    /// Asks the worker to end all sessions, because going on would harm the job.
    pub fn end_recordings(&self, why: &str) {
        if self.is_recording.load(Ordering::Relaxed) && !self.must_end.swap(true, Ordering::SeqCst)
        {
            self.report_gap(format!("the recording ends here: {why}"));
            self.wake_worker();
        }
    }

    pub fn must_end_recordings(&self) -> bool {
        self.must_end.load(Ordering::SeqCst)
    }

    pub fn count(&self, count: Count, amount: u64) {
        self.counts[count as usize].fetch_add(amount, Ordering::Relaxed);
    }

    /// Returns the reading end to the first caller, and `None` to any later one.
    pub fn outlet(&'static self) -> Option<Outlet> {
        if self.has_reader.swap(true, Ordering::Relaxed) {
            return None;
        }
        Some(Outlet {
            intake: self,
            reader: None,
            decoder: entry::EntryDecoder::default(),
            spare_queue: Vec::new(),
        })
    }
}

/// The reading end of the [`Intake`], which the worker drains.
pub struct Outlet {
    intake: &'static Intake,
    /// This is `None` until the intake has a journal.
    reader: Option<JournalReader<'static, JournalEntry>>,
    decoder: entry::EntryDecoder,
    /// An empty list to swap with the queue, so that the queue's lock is held only briefly.
    spare_queue: Vec<Activity>,
}

impl Outlet {
    /// Returns the times, in order, that cut a large backlog into parts for [`Self::drain`].
    /// Usually there are none.
    pub fn cuts_in_backlog(&mut self) -> Vec<Nanos> {
        let mut times = Vec::new();
        let begun = self.intake.blocks_begun.load(Ordering::Relaxed);
        self.connect_reader();
        if let Some(reader) = self.reader.as_mut().filter(|_| begun > BLOCKS_AT_A_TIME) {
            let note_time = |first: &JournalEntry| {
                times.extend(first.block_start());
                false
            };
            reader.drain(note_time, |_, _| {});
        }
        times.sort_unstable();
        // The oldest blocks were open at the last drain already, and have few new entries.
        let new = &times[times.len().saturating_sub(begun)..];
        new.iter().copied().step_by(BLOCKS_AT_A_TIME).skip(1).collect()
    }

    /// Passes the waiting records to `receive`, and returns the counts since the last drain. It leaves
    /// the journal's blocks that were begun from `until` on.
    pub fn drain(&mut self, until: Nanos, mut receive: impl FnMut(Activity)) -> Counts {
        mem::swap(&mut self.spare_queue, &mut lock(&self.intake.queue));
        self.spare_queue.drain(..).for_each(&mut receive);
        // Only a worker that has fallen behind needs more room than this.
        self.spare_queue.shrink_to(2 * QUEUE_WAKE_LEVEL);
        if let time @ 1.. = self.intake.numbered_end_lost.swap(0, Ordering::Relaxed) {
            receive(Activity::Host(HostEvent::NumberedRangeGap { time }));
        }
        self.intake.blocks_begun.store(0, Ordering::Relaxed);
        self.intake.drains.fetch_add(1, Ordering::Relaxed);
        self.connect_reader();
        if let Some(reader) = &mut self.reader {
            let is_due = |first: &JournalEntry| first.block_start() < Some(until);
            reader.drain(is_due, |first, entry| {
                if let JournalEntry::Thread { id, .. } = *first {
                    self.decoder.decode(id, entry, &mut receive);
                }
            });
        }
        Counts(self.intake.counts.each_ref().map(|count| count.swap(0, Ordering::Relaxed)))
    }

    /// Makes the journal's reader, once there is a journal.
    #[allow(unsafe_code)]
    fn connect_reader(&mut self) {
        if let (None, Some(journal)) = (&self.reader, self.intake.journal.get()) {
            // SAFETY: an intake has one outlet, which makes one reader.
            self.reader = Some(unsafe { journal.reader() });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_wakes_the_worker_once_and_long_before_anything_is_lost() {
        static WAKES: AtomicUsize = AtomicUsize::new(0);
        let wake = || _ = WAKES.fetch_add(1, Ordering::Relaxed);
        let intake = Box::leak(Box::new(Intake::new(wake)));
        let mut outlet = intake.outlet().unwrap();
        intake.set_recording(true);
        for round in 1..=2 {
            for time in 0..50_000 {
                intake.write(&[], JournalEntry::ScopeEnd { time, number: 0 });
            }
            assert_eq!(
                (WAKES.load(Ordering::Relaxed), outlet.drain(Nanos::MAX, drop).lost()),
                (round, 0)
            );
        }
    }

    #[test]
    fn a_large_backlog_comes_in_parts_that_follow_each_other() {
        let intake = Box::leak(Box::new(Intake::new(|| ())));
        let mut outlet = intake.outlet().unwrap();
        intake.set_recording(true);
        let mut times = 0..;
        let mut write = |count| {
            for time in times.by_ref().take(count) {
                intake.write(&[], JournalEntry::ScopeEnd { time, number: 0 });
            }
        };
        write(200_000);
        let cuts = outlet.cuts_in_backlog();
        assert_eq!(cuts.len(), 6);
        let mut next = 0;
        for until in cuts.into_iter().chain([Nanos::MAX]) {
            // These entries go into the blocks that the previous part has freed.
            write(3000);
            let mut part = Vec::new();
            outlet.drain(until, |record| {
                if let Activity::Host(event) = record {
                    part.push(event.time().start);
                }
            });
            part.sort_unstable();
            assert!(part.len() < 40_000 && part.iter().copied().eq(next..next + part.len() as u64));
            next += part.len() as u64;
        }
        assert_eq!(next, 221_000);
    }

    #[test]
    fn records_that_do_not_fit_in_the_queue_are_counted() {
        let intake = Box::leak(Box::new(Intake::new(|| ())));
        let mut outlet = intake.outlet().unwrap();
        let record =
            Activity::Host(crate::trace::activity::HostEvent::NumberedRangeGap { time: 1 });
        intake.submit_all(&mut vec![record; QUEUE_CAPACITY + 7]);
        let mut kept = 0;
        let counts = outlet.drain(Nanos::MAX, |_| kept += 1);
        assert_eq!((kept, counts[Count::LostInQueue]), (QUEUE_CAPACITY, 7));
    }
}
