//! Where records wait between the thread that made them and the worker.
//!
//! The program's threads use the journal, which never locks. Vendors' own
//! threads use a bounded queue. When either is full, records are dropped and counted.

mod entry;
#[allow(unsafe_code)]
mod journal;
mod sync;

use std::cell::Cell;
use std::mem::{self, ManuallyDrop};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

pub use entry::{CallType, Domain, Entry};
use journal::{Journal, Reader, Writer};

use crate::activity::{Activity, Count, Counts, Fact, Notice};
use crate::os::per_process::PerProcess;
use crate::os::{self, lock};

const BLOCKS: usize = 2048;
const BLOCK_ENTRIES: usize = 64;
/// A name and its entry share a block. Longer names are cut.
pub const MAX_TEXT_BYTES: usize = 48 * Entry::TEXT_BYTES;
const QUEUE_CAPACITY: usize = 48 << 10;
/// The worker is woken ahead of its timer when this many records are waiting.
const QUEUE_WAKE_LEVEL: usize = QUEUE_CAPACITY / 6;

static INTAKE: PerProcess<Intake> = PerProcess::empty();

pub struct Intake {
    is_recording: AtomicBool,
    journal: Journal<Entry>,
    has_reader: AtomicBool,
    queue: Mutex<Vec<Activity>>,
    counts: [AtomicU64; Count::ALL.len()],
    wake_worker: Box<dyn Fn() + Send + Sync>,
}

/// This process's intake, if a recording is under way.
#[inline]
pub fn recording() -> Option<&'static Intake> {
    INTAKE.get().filter(|intake| intake.is_recording.load(Ordering::Relaxed))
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
            journal: Journal::new(BLOCKS, BLOCK_ENTRIES),
            has_reader: AtomicBool::new(false),
            queue: Mutex::default(),
            counts: [const { AtomicU64::new(0) }; _],
            wake_worker: Box::new(wake_worker),
        }
    }

    pub fn set_recording(&self, recording: bool) {
        self.is_recording.store(recording, Ordering::Relaxed);
    }

    /// Writes `entry`, named `text`, to the calling thread's buffer.
    #[inline]
    pub fn write(&'static self, text: &[u8], entry: Entry) {
        let pieces = text[..text.len().min(MAX_TEXT_BYTES)].chunks(Entry::TEXT_BYTES);
        WRITER.with(|slot| {
            let usable = |writer: &Writer<Entry>| {
                // After a fork the thread still holds a block of its parent's journal.
                writer.belongs_to(&self.journal) && writer.has_room(pieces.len() + 1)
            };
            let (mut writer, keep) = match slot.take().filter(usable) {
                Some(writer) => (writer, true),
                None => match self.claim_block() {
                    Some(writer) => (writer, SEAL_AT_EXIT.try_with(|_| ()).is_ok()),
                    None => return self.count(Count::LostInThreadBuffers, 1),
                },
            };
            writer.append(pieces.map(Entry::text).chain([entry]));
            slot.set(keep.then_some(writer));
        });
    }

    #[cold]
    fn claim_block(&'static self) -> Option<Writer<'static, Entry>> {
        let mut writer = self.journal.claim()?;
        let id = os::thread::current();
        let name = os::thread::current_name();
        writer.append([Entry::Thread { id, name }]);
        Some(writer)
    }

    /// Queues `records` for the worker, leaving the list empty.
    pub fn submit_all(&self, records: &mut Vec<Activity>) {
        self.enqueue(records.drain(..));
    }

    pub fn submit(&self, record: Activity) {
        self.enqueue([record].into_iter());
    }

    fn enqueue(&self, records: impl Iterator<Item = Activity>) {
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
        let wake = before < QUEUE_WAKE_LEVEL && queue.len() >= QUEUE_WAKE_LEVEL;
        drop(queue);
        if wake {
            (self.wake_worker)();
        }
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

    pub fn count(&self, count: Count, amount: u64) {
        self.counts[count as usize].fetch_add(amount, Ordering::Relaxed);
    }

    /// The receiving end, for the first caller only.
    #[allow(unsafe_code)]
    pub fn outlet(&'static self) -> Option<Outlet> {
        let first = !self.has_reader.swap(true, Ordering::Relaxed);
        // SAFETY: the flag lets one caller through.
        let reader = first.then(|| unsafe { self.journal.reader() })?;
        Some(Outlet { intake: self, reader, translator: Default::default(), taken: Vec::new() })
    }
}

pub struct Outlet {
    intake: &'static Intake,
    reader: Reader<'static, Entry>,
    translator: entry::Translator,
    taken: Vec<Activity>,
}

impl Outlet {
    /// Hands over all that is waiting, and returns what was counted meanwhile.
    pub fn drain(&mut self, mut receive: impl FnMut(Activity)) -> Counts {
        mem::swap(&mut self.taken, &mut lock(&self.intake.queue));
        self.taken.drain(..).for_each(&mut receive);
        self.reader.drain(|first, entry| {
            if let Entry::Thread { id, .. } = first
                && let Some(record) = self.translator.translate(id, entry)
            {
                receive(record);
            }
        });
        Counts(self.intake.counts.each_ref().map(|count| count.swap(0, Ordering::Relaxed)))
    }
}
