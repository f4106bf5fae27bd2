//! Checks the lock-free journal under every interleaving that `loom` can find.
#![allow(unsafe_code, dead_code)]

#[path = "../src/tracer/intake/journal.rs"]
mod journal;

/// Takes the place of src/tracer/intake/sync.rs, with types whose every access loom can see.
mod sync {
    use std::mem::MaybeUninit;

    pub use loom::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

    pub type UnsafeCell<T> = loom::cell::UnsafeCell<MaybeUninit<T>>;

    pub fn prefetch_for_writing<T>(_: *const T) {}

    pub fn prepare<T>(cells: &mut [MaybeUninit<UnsafeCell<T>>]) {
        for cell in cells {
            cell.write(UnsafeCell::new(MaybeUninit::uninit()));
        }
    }
}

use journal::Journal;
use loom::thread;

/// Checks that every entry that was written is read exactly once, together with the first entry of
/// its block. Each writer is a thread, which appends each of its batches to a new block if it can
/// get one.
fn check(blocks: usize, writers: &'static [&'static [[u32; 2]]]) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(move || {
        let journal: &'static Journal<u32> = Box::leak(Box::new(Journal::new(blocks, 2)));
        let write = |batch: &[u32; 2]| {
            let mut writer = journal.claim()?;
            batch.iter().for_each(|&entry| writer.append([entry]));
            Some(*batch)
        };
        let spawn = |batches: &&'static [[u32; 2]]| {
            let batches = *batches;
            thread::spawn(move || Vec::from_iter(batches.iter().filter_map(write)))
        };
        let threads = Vec::from_iter(writers.iter().map(spawn));

        // SAFETY: this is the only reader.
        let mut reader = unsafe { journal.reader() };
        let mut read = Vec::new();
        reader.drain(|_| true, |&first, &entry| read.push((first, entry)));
        let written = Vec::from_iter(threads.into_iter().flat_map(|thread| thread.join().unwrap()));
        reader.drain(|_| true, |&first, &entry| read.push((first, entry)));

        read.sort_unstable();
        assert_eq!(read, Vec::from_iter(written.iter().flat_map(|&[a, b]| [(a, a), (a, b)])));
        assert!(journal.claim().is_some());
    });
}

#[test]
fn two_writers_race_for_blocks() {
    check(2, &[&[[1, 2]], &[[3, 4]]]);
}

#[test]
fn a_block_is_reused_only_after_it_was_read() {
    check(1, &[&[[1, 2], [3, 4]], &[[5, 6]]]);
}
