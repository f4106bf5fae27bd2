//! Copies memory that other threads may change or unmap at any moment.
//!
//! The kernel does the reading, so a bad address gives an error and not a fault.
#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::AsRawFd;
use std::{io, ptr};

use super::fd::GuardedFd;
use super::thread;

/// Copies many ranges of this process's memory with one or two system calls.
///
/// It uses `process_vm_writev`, with the ranges as the source and our own buffer as the target.
/// `process_vm_readv` would pin the pages of each range in turn, which takes six times as long.
///
/// A seccomp filter may kill the process for either call, and there is no way to ask whether it
/// would. So under any filter the bytes go through a pipe instead.
#[derive(Default)]
pub struct MemoryCopier {
    pipe: Option<Pipe>,
    sources: Vec<libc::iovec>,
}

impl MemoryCopier {
    /// Fails if this process may not copy its memory in either way.
    pub fn new() -> io::Result<Self> {
        let (mut copier, known) = (Self::default(), 0_u8);
        let address = (&raw const known).expose_provenance();
        let range = address..address + 1;
        if copier.copy([range.clone()], &mut Vec::new()).is_err() {
            copier.pipe = Some(Pipe::new()?);
            copier.copy([range], &mut Vec::new())?;
        }
        Ok(copier)
    }

    /// Replaces the contents of `bytes` with those of `ranges`, which are read in their order.
    pub fn copy(
        &mut self,
        ranges: impl IntoIterator<Item = Range<usize>>,
        bytes: &mut Vec<u8>,
    ) -> io::Result<()> {
        // The program may install a filter at any time, or close our pipe.
        if self.pipe.as_ref().map_or_else(has_seccomp_filter, Pipe::is_closed) {
            self.pipe = Some(Pipe::new()?);
        }
        self.sources.clear();
        for range in ranges.into_iter().filter(|range| !range.is_empty()) {
            let iov_base = ptr::with_exposed_provenance_mut(range.start);
            self.sources.push(libc::iovec { iov_base, iov_len: range.len() });
        }
        bytes.resize(self.sources.iter().map(|source| source.iov_len).sum(), 0);
        let (mut sources, mut target) = (&mut self.sources[..], &mut bytes[..]);
        while !target.is_empty() {
            let batch = &sources[..sources.len().min(libc::UIO_MAXIOV as usize)];
            let copied = match &self.pipe {
                Some(pipe) => pipe.copy(batch, target)?,
                None => copy_directly(batch, target)?,
            };
            (sources, target) = (skip(sources, copied), &mut target[copied..]);
        }
        Ok(())
    }
}

fn has_seccomp_filter() -> bool {
    // SAFETY: this request takes no pointers.
    unsafe { libc::prctl(libc::PR_GET_SECCOMP) != 0 }
}

/// Copies the start of `sources` to `target`, and returns how many bytes that was.
fn copy_directly(sources: &[libc::iovec], target: &mut [u8]) -> io::Result<usize> {
    let target = libc::iovec { iov_base: target.as_mut_ptr().cast(), iov_len: target.len() };
    // The pid would not do, because it names no memory once the main thread has exited.
    let us = thread::current().0.cast_signed();
    // SAFETY: the kernel checks the sources, and writes only to `target`, which we have borrowed.
    progress(unsafe {
        libc::process_vm_writev(us, sources.as_ptr(), sources.len() as _, &target, 1, 0)
    })
}

/// Turns the result of a system call into a count of bytes that is not zero.
fn progress(result: isize) -> io::Result<usize> {
    match usize::try_from(result) {
        Ok(0) => Err(io::ErrorKind::WriteZero.into()),
        Ok(count) => Ok(count),
        Err(_) => Err(io::Error::last_os_error()),
    }
}

/// Returns `sources` without their first `count` bytes.
fn skip(mut sources: &mut [libc::iovec], mut count: usize) -> &mut [libc::iovec] {
    while sources.first().is_some_and(|first| first.iov_len <= count) {
        count -= sources[0].iov_len;
        sources = &mut sources[1..];
    }
    if let Some(first) = sources.first_mut() {
        first.iov_base = first.iov_base.wrapping_byte_add(count);
        first.iov_len -= count;
    }
    sources
}

/// A pipe that never blocks, and that is empty between copies.
struct Pipe {
    reader: GuardedFd,
    writer: GuardedFd,
}

impl Pipe {
    fn new() -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        rustix::fs::fcntl_setfl(&reader, rustix::fs::OFlags::NONBLOCK)?;
        rustix::fs::fcntl_setfl(&writer, rustix::fs::OFlags::NONBLOCK)?;
        Ok(Self { reader: GuardedFd::for_file(reader), writer: GuardedFd::for_file(writer) })
    }

    fn is_closed(&self) -> bool {
        self.reader.get().is_err() || self.writer.get().is_err()
    }

    /// Copies as much of `sources` as the pipe holds, and returns how many bytes that was.
    fn copy(&self, sources: &[libc::iovec], target: &mut [u8]) -> io::Result<usize> {
        let writer = self.writer.get()?.as_raw_fd();
        // SAFETY: the kernel checks the sources, and only reads them.
        let count =
            progress(unsafe { libc::writev(writer, sources.as_ptr(), sources.len() as _) })?;
        if rustix::io::read(self.reader.get()?, &mut target[..count])? != count {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ways_copy_any_amount_and_outlive_a_bad_address() {
        let source = Vec::from_iter((0..300_000_u32).map(|number| (number % 251) as u8));
        let start = source.as_ptr().expose_provenance();
        // These are more ranges than one call takes, and more bytes than a pipe holds.
        let parts = Vec::from_iter((0..3000).map(|at| at..at + at % 7).chain([5..300_000, 0..1]));
        let ranges = parts.iter().map(|part| start + part.start..start + part.end);
        let expected = Vec::from_iter(parts.iter().flat_map(|part| &source[part.clone()]).copied());
        for pipe in [None, Some(Pipe::new().unwrap())] {
            let (mut copier, mut bytes) = (MemoryCopier { pipe, sources: Vec::new() }, Vec::new());
            let error = copier.copy([start..start + 9000, 8..16], &mut bytes).unwrap_err();
            assert_eq!(error.raw_os_error(), Some(libc::EFAULT));
            copier.copy(ranges.clone(), &mut bytes).unwrap();
            assert!(bytes == expected);
        }
    }
}
