//! The buffer that we share with `traced`. We always put one chunk in each page.
//!
//! ```text
//! 0        4          8          12          14            16
//! +--------+----------+----------+-----------+-------------+------------------+
//! | state  | reserved | chunk id | writer id | count:10    | fragments, each  |
//! |        |          |          |           | flags:6     | after its length |
//! +--------+----------+----------+-----------+-------------+------------------+
//! \---- page header --/\---------- chunk header -----------/
//!
//!   Free --(us)--> Writing --(us)--> Complete --(traced)--> Reading --(traced)--> Free
//! ```
//!
//! The service may also copy ("scrape") a page in the state Writing, up to its count of fragments.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::OwnedFd;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, AtomicU32, Ordering};

use rustix::fs::SealFlags;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

const FREE: u32 = 0;
const ONE_CHUNK: u32 = 1 << 28;
const WRITING: u32 = ONE_CHUNK | 1;
const READING: u32 = ONE_CHUNK | 2;
const COMPLETE: u32 = ONE_CHUNK | 3;
const MAX_BYTES: usize = 32 << 20;

/// The page header and the chunk header of the diagram above.
#[repr(C)]
struct PageHeader {
    state: AtomicU32,
    reserved: AtomicU32,
    chunk_id: AtomicU32,
    writer_id: AtomicU16,
    fragments: AtomicU16,
}
const _: () = assert!(size_of::<PageHeader>() == 16);

/// The error for a page header that neither we nor `traced` can have written.
#[derive(Debug)]
pub struct Damaged;

/// Our mapping of the buffer that `traced` created for this producer.
pub struct SharedMemory {
    start: NonNull<u8>,
    len: usize,
    page_len: usize,
}

// SAFETY: the mapping belongs to no thread, so any thread may use it and unmap it.
unsafe impl Send for SharedMemory {}
// SAFETY: headers are atomics, and a payload is written only through its one `Page`, by `&mut`.
unsafe impl Sync for SharedMemory {}

/// The exclusive right to write to one page, which is in the state Writing.
pub struct Page {
    memory: Arc<SharedMemory>,
    index: usize,
}

impl SharedMemory {
    pub fn map(fd: OwnedFd, page_kib: u32) -> io::Result<Self> {
        let len = usize::try_from(rustix::fs::fstat(&fd)?.st_size).unwrap_or(0);
        let page_len = page_kib as usize * 1024;
        let fits = matches!(page_kib, 4 | 8 | 16 | 32 | 64) && len.is_multiple_of(page_len);
        if !fits || !(1..=MAX_BYTES).contains(&len) {
            let why = format!("{len} bytes of shared memory in pages of {page_kib} KiB");
            return Err(io::Error::other(why));
        }
        // If it could shrink, touching it could kill the program with SIGBUS.
        if !rustix::fs::fcntl_get_seals(&fd).is_ok_and(|seals| seals.contains(SealFlags::SHRINK)) {
            return Err(io::Error::other("the shared memory is not sealed"));
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so the mapping replaces no memory that is in use.
        let start = unsafe { mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED, &fd, 0)? };
        // A failure does no harm, since a forked child never uses the mapping.
        // SAFETY: the range is exactly the mapping made above, and this advice leaves its contents
        // alone.
        let _ = unsafe { mm::madvise(start, len, Advice::LinuxDontFork) };
        let start = NonNull::new(start.cast()).ok_or(io::ErrorKind::AddrNotAvailable)?;
        Ok(Self { start, len, page_len })
    }

    pub fn payload_len(&self) -> usize {
        self.page_len - size_of::<PageHeader>()
    }

    /// Returns whether `wanted` pages are free. They stay free until we acquire them, since
    /// `traced` never takes a free page.
    pub fn has_free(&self, wanted: usize) -> Result<bool, Damaged> {
        Ok(self.free_pages().take(wanted).try_fold(0, |n, page| page.map(|_| n + 1))? == wanted)
    }

    /// Takes the lowest free page, so that few pages ever become resident.
    pub fn acquire(self: &Arc<Self>, writer_id: u16, chunk_id: u32) -> Result<Page, Damaged> {
        let index = self.free_pages().next().ok_or(Damaged)??;
        let header = self.header(index);
        header.fragments.store(0, Ordering::Relaxed);
        self.transition(index, FREE, WRITING)?;
        header.writer_id.store(writer_id, Ordering::Relaxed);
        header.chunk_id.store(chunk_id, Ordering::Relaxed);
        Ok(Page { memory: self.clone(), index })
    }

    fn free_pages(&self) -> impl Iterator<Item = Result<usize, Damaged>> {
        (0..self.len / self.page_len).filter_map(|index| {
            match self.header(index).state.load(Ordering::Acquire) {
                FREE => Some(Ok(index)),
                WRITING | READING | COMPLETE => None,
                _ => Some(Err(Damaged)),
            }
        })
    }

    fn transition(&self, index: usize, from: u32, to: u32) -> Result<(), Damaged> {
        let state = &self.header(index).state;
        let swapped = state.compare_exchange(from, to, Ordering::AcqRel, Ordering::Acquire);
        swapped.map(drop).map_err(|_| Damaged)
    }

    #[inline]
    fn header(&self, index: usize) -> &PageHeader {
        assert!(index * self.page_len < self.len);
        // SAFETY: the page is inside the mapping and aligned, and any bits are a valid header.
        unsafe { self.start.add(index * self.page_len).cast().as_ref() }
    }
}

impl Page {
    #[inline]
    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        let memory = &*self.memory;
        assert!(offset + bytes.len() <= memory.payload_len());
        // SAFETY: the range is inside the page, which nobody else writes to.
        unsafe {
            let payload = memory.start.add(self.index * memory.page_len + size_of::<PageHeader>());
            ptr::copy_nonoverlapping(bytes.as_ptr(), payload.add(offset).as_ptr(), bytes.len());
        }
    }

    /// Stores the count of fragments and the flags, which makes those fragments visible to
    /// `traced`.
    #[inline]
    pub fn publish(&self, fragments: u16) {
        self.memory.header(self.index).fragments.store(fragments, Ordering::Release);
    }

    /// Hands the page to `traced`, and returns its index for the `CommitData` request.
    pub fn complete(self) -> Result<u32, Damaged> {
        self.memory.transition(self.index, WRITING, COMPLETE).map(|()| self.index as u32)
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        // SAFETY: the range is exactly our mapping, and no `Page` is left, since each holds an
        // `Arc` to it.
        let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) };
    }
}
