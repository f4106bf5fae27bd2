//! The block of the journal that each thread is writing, and how the thread gets its next one.

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::atomic::Ordering;

use super::journal::BlockWriter;
use super::{BLOCK_ENTRIES, Intake, JOURNAL_WAKE_LEVEL, JournalEntry, gaps};
use crate::os;
use crate::trace::activity::{Count, ThreadId};

/// Longer names are cut, because a name and its entry have to fit in one block.
const MAX_TEXT_BYTES: usize = 48 * JournalEntry::TEXT_BYTES;

thread_local! {
    /// This has no destructor, so that it is still there when another thread-local's destructor
    /// makes a call.
    static BLOCK: ManuallyDrop<RefCell<Option<ThreadBlock>>> =
        const { ManuallyDrop::new(RefCell::new(None)) };
    static SEAL_AT_EXIT: SealAtExit = const { SealAtExit };
}

/// The block that a thread is writing. Dropping it seals the block.
struct ThreadBlock {
    /// After a fork, the thread still holds a block of its parent's intake.
    intake: &'static Intake,
    writer: BlockWriter<'static, JournalEntry>,
    thread: ThreadIdentity,
}

/// A thread's id and name. Reading them takes two system calls, so a thread does that only once
/// between two drains, however many blocks it fills.
#[derive(Clone, Copy)]
struct ThreadIdentity {
    id: ThreadId,
    name: [u8; 16],
    /// The intake's count of drains when they were read.
    drains: usize,
}

/// Seals the thread's block when the thread ends, so that the block can be used again.
struct SealAtExit;

impl Drop for SealAtExit {
    fn drop(&mut self) {
        drop(take_block());
    }
}

/// Returns `None` also in a signal handler that has interrupted a write.
fn take_block() -> Option<ThreadBlock> {
    BLOCK.with(|slot| slot.try_borrow_mut().ok()?.take())
}

impl Intake {
    /// Writes `entry`, named `text`, to the calling thread's buffer.
    #[inline(always)]
    pub fn write(&'static self, text: &[u8], entry: JournalEntry) {
        if text.is_empty() {
            self.write_with(|| entry)
        } else {
            self.write_out_of_line(text, entry)
        }
    }

    /// Writes the entry that `make` returns, which has no name. Usually the thread's block has room
    /// for it, and it is then made in its slot instead of being copied there.
    #[inline(always)]
    pub fn write_with(&'static self, make: impl FnOnce() -> JournalEntry) {
        BLOCK.with(|slot| {
            if let Ok(mut slot) = slot.try_borrow_mut()
                && let Some(block) = &mut *slot
                && ptr::eq(block.intake, self)
                && block.writer.has_room(1)
            {
                return block.writer.push(make());
            }
            self.write_out_of_line(&[], make());
        });
    }

    /// Does what [`Self::write`] does, also if that takes several entries or a new block.
    #[inline(never)]
    fn write_out_of_line(&'static self, text: &[u8], entry: JournalEntry) {
        let pieces = text[..text.len().min(MAX_TEXT_BYTES)].chunks(JournalEntry::TEXT_BYTES);
        let (mut block, may_keep) = match take_block().filter(|block| ptr::eq(block.intake, self)) {
            Some(block) if block.writer.has_room(pieces.len() + 1) => (block, true),
            full => match self.next_block(pieces.len() + 1, full.map(|block| block.thread)) {
                // A thread whose destructors have run cannot keep its block, since nothing would
                // seal it.
                Some(block) => (block, SEAL_AT_EXIT.try_with(|_| ()).is_ok()),
                None => return self.lose(&entry),
            },
        };
        block.writer.append(pieces.map(JournalEntry::text).chain([entry]));
        BLOCK.with(|slot| {
            if may_keep && let Ok(mut slot) = slot.try_borrow_mut() {
                *slot = Some(block);
            }
        });
    }

    /// Returns a new block with room for `entries`. The gaps that the thread's earlier losses left
    /// are written first.
    #[cold]
    fn next_block(
        &'static self,
        entries: usize,
        thread: Option<ThreadIdentity>,
    ) -> Option<ThreadBlock> {
        loop {
            let mut block = self.claim_block(thread)?;
            let mut gaps = gaps::take();
            let unwritten = gaps.split_off(gaps.len().min(BLOCK_ENTRIES - 1));
            gaps::put_back(unwritten);
            block.writer.append(gaps.into_iter().map(JournalEntry::RangeGap));
            if block.writer.has_room(entries) {
                return Some(block);
            }
        }
    }

    fn claim_block(&'static self, known: Option<ThreadIdentity>) -> Option<ThreadBlock> {
        let mut writer = self.journal.get()?.claim()?;
        if self.blocks_begun.fetch_add(1, Ordering::Relaxed) == JOURNAL_WAKE_LEVEL {
            self.wake_worker();
        }
        let drains = self.drains.load(Ordering::Relaxed);
        let thread = known.filter(|known| known.drains == drains).unwrap_or_else(|| {
            ThreadIdentity { id: os::thread::current(), name: os::thread::current_name(), drains }
        });
        writer.append([JournalEntry::Thread {
            id: thread.id,
            name: thread.name,
            since: os::clock::now(),
        }]);
        Some(ThreadBlock { intake: self, writer, thread })
    }

    /// Counts `entry` as lost, and notes what that does to the ranges around it.
    #[cold]
    fn lose(&self, entry: &JournalEntry) {
        gaps::note_lost(entry);
        match *entry {
            // A gap only stands in for entries whose loss is already counted.
            JournalEntry::RangeGap(_) => return,
            JournalEntry::RangeEnd { time, number: Some(_), .. }
            | JournalEntry::ScopeEnd { time, .. } => {
                self.numbered_end_lost.fetch_max(time, Ordering::Relaxed);
            }
            _ => {}
        }
        self.count(Count::LostInThreadBuffers, 1);
    }
}
