//! Per-thread buffers that the program's threads append to without a lock or
//! an allocation, and that one reader drains.
//!
//! Memory is a fixed pool of blocks. A block goes round this cycle:
//!
//! ```text
//!          a writer claims it            its writer seals it
//!   free ----------------------> open ------------------------> sealed
//!     ^                    (one writer appends)                    |
//!     +------------------ the reader has read all -----------------+
//! ```
//!
//! A writer publishes entries by storing the block's length, and the reader
//! never looks beyond that length, so the two never touch the same entry. The
//! reader drops a block's entries as it frees the block.

// tests/journal_model.rs includes this file, and supplies a `sync` made of loom's types.
use super::sync::{AtomicU64, AtomicUsize, Ordering, UnsafeCell};
use std::mem::MaybeUninit;

/// This bit is set in a block's length once nothing more will be appended to the block.
const SEALED: usize = 1 << (usize::BITS - 1);

/// A pool of blocks, each of which has room for `block_len` entries.
pub struct Journal<T> {
    /// There is one bit for each block. It is set while the block is open or sealed.
    claimed: Box<[AtomicU64]>,
    blocks: Box<[Block]>,
    entries: Box<[MaybeUninit<UnsafeCell<T>>]>,
    block_len: usize,
}

/// A block's published length. Each has a cache line to itself, so that writers do not slow each
/// other down.
#[repr(align(128))]
struct Block {
    len: AtomicUsize,
}

// SAFETY: an entry is written by the one holder of the block's `BlockWriter`, and
// read only after the release store of a length that covers it.
unsafe impl<T: Send> Sync for Journal<T> {}

impl<T> Journal<T> {
    pub fn new(blocks: usize, block_len: usize) -> Self {
        // The entries are left uninitialized, so that only the blocks in use become resident.
        let mut entries = Box::new_uninit_slice(blocks * block_len);
        super::sync::prepare(&mut entries);
        Self {
            claimed: (0..blocks.div_ceil(64)).map(|_| AtomicU64::new(0)).collect(),
            blocks: (0..blocks).map(|_| Block { len: AtomicUsize::new(0) }).collect(),
            entries,
            block_len,
        }
    }

    /// Takes the lowest free block, if there is one.
    pub fn claim(&self) -> Option<BlockWriter<'_, T>> {
        for (word_index, word) in self.claimed.iter().enumerate() {
            let mut bits = word.load(Ordering::Relaxed);
            while bits != u64::MAX {
                let bit = bits.trailing_ones();
                let block = word_index * 64 + bit as usize;
                if block >= self.blocks.len() {
                    return None;
                }
                bits = word.fetch_or(1 << bit, Ordering::Acquire);
                if bits & 1 << bit == 0 {
                    let slots = &self.entries[block * self.block_len..][..self.block_len];
                    return Some(BlockWriter { published: &self.blocks[block].len, slots, len: 0 });
                }
            }
        }
        None
    }

    /// Returns the reading end.
    ///
    /// # Safety
    /// This is called at most once for each journal.
    pub unsafe fn reader(&self) -> JournalReader<'_, T> {
        JournalReader { journal: self, read: vec![0; self.blocks.len()] }
    }

    fn entry(&self, block: usize, index: usize) -> &UnsafeCell<T> {
        cell_in(&self.entries[block * self.block_len + index])
    }
}

#[inline(always)]
fn cell_in<T>(slot: &MaybeUninit<UnsafeCell<T>>) -> &UnsafeCell<T> {
    // SAFETY: the real cell only wraps a `MaybeUninit`, so it needs no initialization. The model
    // checker's cell was initialized by `prepare`.
    unsafe { slot.assume_init_ref() }
}

/// The right to append to one block. Dropping it seals the block.
pub struct BlockWriter<'a, T> {
    published: &'a AtomicUsize,
    slots: &'a [MaybeUninit<UnsafeCell<T>>],
    len: usize,
}

impl<T> BlockWriter<'_, T> {
    /// Returns whether the last of `entries` more entries would have a slot. `entries` is not 0.
    #[inline(always)]
    pub fn has_room(&self, entries: usize) -> bool {
        self.len + (entries - 1) < self.slots.len()
    }

    /// Appends as many entries as fit. The reader sees all of them or none.
    pub fn append(&mut self, entries: impl IntoIterator<Item = T>) {
        entries.into_iter().for_each(|entry| self.put(entry));
        self.publish();
    }

    /// Appends one entry if it fits.
    #[inline(always)]
    pub fn push(&mut self, entry: T) {
        self.put(entry);
        self.publish();
    }

    #[inline(always)]
    fn put(&mut self, entry: T) {
        if let Some(cell) = self.slots.get(self.len).map(cell_in) {
            // SAFETY: the block is ours, and this entry is beyond its published length.
            cell.with_mut(|slot| _ = unsafe { (*slot).write(entry) });
            self.len += 1;
        }
    }

    #[inline(always)]
    fn publish(&self) {
        self.published.store(self.len, Ordering::Release);
        // The reader had the next slots last, and fetching them from its core would stall the
        // writer. Two are fetched, since a call from PyTorch writes two entries in a row.
        let slots = self.slots.as_ptr().wrapping_add(self.len).cast::<[T; 2]>();
        super::sync::prefetch_for_writing(slots);
    }
}

impl<T> Drop for BlockWriter<'_, T> {
    fn drop(&mut self) {
        self.published.store(self.len | SEALED, Ordering::Release);
    }
}

/// The one reading end of a [`Journal`].
pub struct JournalReader<'a, T> {
    journal: &'a Journal<T>,
    /// How many entries of each block have already been read.
    read: Vec<usize>,
}

impl<T> JournalReader<'_, T> {
    /// Calls `visit(first, entry)` for each new entry, where `first` is the first entry of its
    /// block. Frees the blocks that are sealed. A block whose first entry `is_wanted` refuses is left
    /// for a later drain.
    pub fn drain(&mut self, mut is_wanted: impl FnMut(&T) -> bool, mut visit: impl FnMut(&T, &T)) {
        let journal = self.journal;
        for (word_index, word) in journal.claimed.iter().enumerate() {
            let mut bits = word.load(Ordering::Relaxed);
            while bits != 0 {
                let bit = bits.trailing_zeros();
                bits &= bits - 1;
                let block = word_index * 64 + bit as usize;
                let state = journal.blocks[block].len.load(Ordering::Acquire);
                let len = state & !SEALED;
                let get = |index| {
                    // SAFETY: entries below the published length are written, and
                    // stay so until the block is freed below.
                    journal.entry(block, index).with(|slot| unsafe { (*slot).assume_init_ref() })
                };
                if len > 0 && !is_wanted(get(0)) {
                    continue;
                }
                for index in self.read[block]..len {
                    visit(get(0), get(index));
                }
                self.read[block] = len;
                if state & SEALED != 0 {
                    for entry in (0..len).map(|index| journal.entry(block, index)) {
                        // SAFETY: the entry was written, its block is sealed, and nothing reads
                        // it after this.
                        entry.with_mut(|slot| unsafe { (*slot).assume_init_drop() });
                    }
                    self.read[block] = 0;
                    journal.blocks[block].len.store(0, Ordering::Relaxed);
                    word.fetch_and(!(1 << bit), Ordering::Release);
                }
            }
        }
    }
}
