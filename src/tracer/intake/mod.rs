//! Where records wait between the thread that made them and the worker.
//!
//! The program's threads use the journal, which never locks. Vendors' own
//! threads use a bounded queue. When either is full, records are dropped and counted.

mod entry;
mod gaps;
#[allow(unsafe_code)]
mod journal;
mod sync;

use std::cell::Cell;
use std::mem::{self, ManuallyDrop};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Mutex, OnceLock};

pub use entry::{CallType, Domain, Entry, Gap, Operator, Payload};
use journal::{Journal, Reader, Writer};

use crate::os::per_process::PerProcess;
use crate::os::{self, lock};
use crate::trace::activity::{Activity, Count, Counts, Fact, HostEvent, Notice};

/// Enough for a burst of 100,000 ranges, which outruns the worker. Unused blocks take no memory.
const BLOCKS: usize = 5120;
/// The worker is woken ahead of its timer when this many blocks were begun since it last came.
const JOURNAL_WAKE_LEVEL: usize = BLOCKS / 10;
const BLOCK_ENTRIES: usize = 64;
/// A name and its entry share a block. Longer names are cut.
pub const MAX_TEXT_BYTES: usize = 48 * Entry::TEXT_BYTES;
const QUEUE_CAPACITY: usize = 48 << 10;
/// The worker is woken ahead of its timer when this many records are waiting.
const QUEUE_WAKE_LEVEL: usize = QUEUE_CAPACITY / 6;

static INTAKE: PerProcess<Intake> = PerProcess::empty();

pub struct Intake {
    is_recording: AtomicBool,
    must_end: AtomicBool,
    /// Made for the first recording, since it counts against limits on the job's memory.
    journal: OnceLock<Journal<Entry>>,
    blocks_begun: AtomicUsize,
    /// When the end of a numbered range was last lost, or 0.
    numbered_end_lost: AtomicU64,
    has_reader: AtomicBool,
    queue: Mutex<Vec<Activity>>,
    counts: [AtomicU64; Count::ALL.len()],
    wake_worker: Box<dyn Fn() + Send + Sync>,
}

/// This process's intake, if a recording is under way.
#[inline]
pub fn recording() -> Option<&'static Intake> {
    INTAKE.get().filter(|intake| intake.is_recording.load(Ordering::Acquire))
}

/// This process's intake, whether or not anything is being recorded.
pub fn current() -> Option<&'static Intake> {
    INTAKE.get()
}

pub fn install(wake_worker: impl Fn() + Send + Sync + 'static) -> &'static Intake {
    INTAKE.get_or_init(|| Intake::new(wake_worker))
}

thread_local! {
    /// Has no destructor, so it is still there for calls made by other destructors.
    static WRITER: ManuallyDrop<Cell<Option<Writer<'static, Entry>>>> =
        const { ManuallyDrop::new(Cell::new(None)) };
    static SEAL_AT_EXIT: SealAtExit = const { SealAtExit };
}

struct SealAtExit;

impl Drop for SealAtExit {
    fn drop(&mut self) {
        WRITER.with(|writer| drop(writer.take()));
    }
}

impl Intake {
    pub fn new(wake_worker: impl Fn() + Send + Sync + 'static) -> Self {
        Self {
            is_recording: AtomicBool::new(false),
            must_end: AtomicBool::new(false),
            journal: OnceLock::new(),
            blocks_begun: AtomicUsize::new(0),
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

    /// Writes `entry`, named `text`, to the calling thread's buffer.
    #[inline]
    pub fn write(&'static self, text: &[u8], entry: Entry) {
        let pieces = text[..text.len().min(MAX_TEXT_BYTES)].chunks(Entry::TEXT_BYTES);
        WRITER.with(|slot| {
            let usable = |writer: &Writer<Entry>| {
                // After a fork the thread still holds a block of its parent's journal.
                self.journal.get().is_some_and(|journal| writer.belongs_to(journal))
                    && writer.has_room(pieces.len() + 1)
            };
            let (mut writer, keep) = match slot.take().filter(usable) {
                Some(writer) => (writer, true),
                None => match self.next_block(pieces.len() + 1) {
                    Some(writer) => (writer, SEAL_AT_EXIT.try_with(|_| ()).is_ok()),
                    None => return self.lose(&entry),
                },
            };
            match text {
                [] => writer.append([entry]),
                _ => writer.append(pieces.map(Entry::text).chain([entry])),
            }
            slot.set(keep.then_some(writer));
        });
    }

    /// A block with room for `entries`, after all that the thread has to say about its losses.
    #[cold]
    fn next_block(&'static self, entries: usize) -> Option<Writer<'static, Entry>> {
        loop {
            let mut writer = self.claim_block()?;
            let mut gaps = gaps::take();
            let unwritten = gaps.split_off(gaps.len().min(BLOCK_ENTRIES - 1));
            gaps::keep(unwritten);
            writer.append(gaps.into_iter().map(Entry::RangeGap));
            if writer.has_room(entries) {
                return Some(writer);
            }
        }
    }

    #[cold]
    fn lose(&self, entry: &Entry) {
        gaps::note_lost(entry);
        match *entry {
            // A gap only stands in for entries whose loss is already counted.
            Entry::RangeGap(_) => return,
            Entry::RangeEnd { time, number: Some(_), .. } | Entry::ScopeEnd { time, .. } => {
                self.numbered_end_lost.fetch_max(time, Ordering::Relaxed);
            }
            _ => {}
        }
        self.count(Count::LostInThreadBuffers, 1);
    }

    fn claim_block(&'static self) -> Option<Writer<'static, Entry>> {
        let mut writer = self.journal.get()?.claim()?;
        if self.blocks_begun.fetch_add(1, Ordering::Relaxed) == JOURNAL_WAKE_LEVEL {
            (self.wake_worker)();
        }
        let id = os::thread::current();
        let name = os::thread::current_name();
        writer.append([Entry::Thread { id, name }]);
        Some(writer)
    }

    /// Queues `records` for the worker, leaving the list empty.
    pub fn submit_all(&self, records: &mut Vec<Activity>) {
        self.enqueue(records.drain(..));
    }

    /// Returns whether there was room.
    pub fn submit(&self, record: Activity) -> bool {
        self.enqueue([record].into_iter()) == 1
    }

    fn enqueue(&self, records: impl Iterator<Item = Activity>) -> usize {
        let mut queue = lock(&self.queue);
        let before = queue.len();
        for record in records {
            // Facts are few, and the records that survive need them.
            let capacity = QUEUE_CAPACITY + usize::from(matches!(record, Activity::Fact(_))) * 1024;
            if queue.len() < capacity {
                queue.push(record);
            } else {
                self.count(Count::LostInQueue, 1);
            }
        }
        let after = queue.len();
        drop(queue);
        if before < QUEUE_WAKE_LEVEL && after >= QUEUE_WAKE_LEVEL {
            (self.wake_worker)();
        }
        after - before
    }

    pub fn state(&self, fact: Fact) {
        self.submit(Activity::Fact(fact));
    }

    pub fn inform(&self, message: String) {
        self.state(Fact::Notice(Notice::Info(message)));
    }

    pub fn warn(&self, message: String) {
        self.state(Fact::Notice(Notice::Warning(message)));
    }

    /// Warns that GPU work may be missing from the trace.
    pub fn report_gap(&self, message: String) {
        self.state(Fact::Notice(Notice::Gap(message)));
    }

    /// Has the worker end all recordings, because going on would harm the job.
    pub fn end_recordings(&self, why: &str) {
        if self.is_recording.load(Ordering::Relaxed) && !self.must_end.swap(true, Ordering::SeqCst)
        {
            self.report_gap(format!("the recording ends here: {why}"));
            (self.wake_worker)();
        }
    }

    pub fn must_end_recordings(&self) -> bool {
        self.must_end.load(Ordering::SeqCst)
    }

    pub fn count(&self, count: Count, amount: u64) {
        self.counts[count as usize].fetch_add(amount, Ordering::Relaxed);
    }

    /// The receiving end, for the first caller only.
    pub fn outlet(&'static self) -> Option<Outlet> {
        if self.has_reader.swap(true, Ordering::Relaxed) {
            return None;
        }
        Some(Outlet {
            intake: self,
            reader: None,
            translator: Default::default(),
            taken: Vec::new(),
        })
    }
}

pub struct Outlet {
    intake: &'static Intake,
    /// None until there is a journal.
    reader: Option<Reader<'static, Entry>>,
    translator: entry::Translator,
    taken: Vec<Activity>,
}

impl Outlet {
    /// Hands over all that is waiting, and returns what was counted meanwhile.
    #[allow(unsafe_code)]
    pub fn drain(&mut self, mut receive: impl FnMut(Activity)) -> Counts {
        mem::swap(&mut self.taken, &mut lock(&self.intake.queue));
        self.taken.drain(..).for_each(&mut receive);
        if let time @ 1.. = self.intake.numbered_end_lost.swap(0, Ordering::Relaxed) {
            receive(Activity::Host(HostEvent::NumberedRangeGap { time }));
        }
        self.intake.blocks_begun.store(0, Ordering::Relaxed);
        if let Some(journal) = self.intake.journal.get() {
            // SAFETY: an intake has one outlet, which makes one reader.
            let reader = self.reader.get_or_insert_with(|| unsafe { journal.reader() });
            reader.drain(|first, entry| {
                if let Entry::Thread { id, .. } = *first
                    && let Some(record) = self.translator.translate(id, entry)
                {
                    receive(record);
                }
            });
        }
        Counts(self.intake.counts.each_ref().map(|count| count.swap(0, Ordering::Relaxed)))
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
                intake.write(&[], Entry::ScopeEnd { time, number: 0 });
            }
            assert_eq!((WAKES.load(Ordering::Relaxed), outlet.drain(drop).lost()), (round, 0));
        }
    }

    #[test]
    fn records_that_do_not_fit_in_the_queue_are_counted() {
        let intake = Box::leak(Box::new(Intake::new(|| ())));
        let mut outlet = intake.outlet().unwrap();
        let record =
            Activity::Host(crate::trace::activity::HostEvent::NumberedRangeGap { time: 1 });
        intake.submit_all(&mut vec![record; QUEUE_CAPACITY + 7]);
        let mut kept = 0;
        let counts = outlet.drain(|_| kept += 1);
        assert_eq!((kept, counts[Count::LostInQueue]), (QUEUE_CAPACITY, 7));
    }
}
