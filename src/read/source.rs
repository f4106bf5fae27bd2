//! Where the bytes of one input come from.
//!
//! The catalogue reads the head of every file before any file is read whole. A source keeps those
//! first bytes and goes on from there, so that no byte has to be read twice.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::format::Bytes;
use crate::text;

/// A head that is longer than this is rare, and keeping thousands of them would cost too much.
const MAX_KEPT_BYTES: usize = 128 << 10;

/// A file, a pipe, or bytes in memory.
pub struct Source {
    /// Messages call the input by this path, even if it has no file.
    pub path: PathBuf,
    /// This is 0 for a pipe.
    pub size: u64,
    /// These first bytes have been read already.
    kept: Vec<u8>,
    rest: Rest,
}

/// Where the bytes after the kept ones are.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Rest {
    File,
    NamedPipe,
    StandardInput,
    Nowhere,
}

impl Source {
    pub fn file(path: PathBuf, size: u64) -> Self {
        Self { path, size, kept: Vec::new(), rest: Rest::File }
    }

    /// Takes anything that can be read only once, such as a FIFO or a device.
    pub fn pipe(path: PathBuf) -> Self {
        Self { path, size: 0, kept: Vec::new(), rest: Rest::NamedPipe }
    }

    pub fn standard_input() -> Self {
        Self { rest: Rest::StandardInput, ..Self::pipe("standard input".into()) }
    }

    pub fn in_memory(path: PathBuf, bytes: Vec<u8>) -> Self {
        Self { path, size: bytes.len() as u64, kept: bytes, rest: Rest::Nowhere }
    }

    pub fn is_pipe(&self) -> bool {
        matches!(self.rest, Rest::NamedPipe | Rest::StandardInput)
    }

    /// Returns the path of a regular file that starts with `magic`, so that it can be read in
    /// place.
    pub fn file_starting_with(&self, magic: &[u8]) -> Option<&Path> {
        if self.rest == Rest::File && self.kept.starts_with(magic) {
            Some(&self.path)
        } else {
            None
        }
    }

    /// Lets `inspect` read from the first byte for as long as it likes, and keeps what it read.
    pub fn peek<T>(&mut self, inspect: impl FnOnce(Bytes<'_>) -> Result<T>) -> Result<T> {
        let (rest, mut newly_read) = (self.open_rest()?, Vec::new());
        let result = inspect(Box::new(self.kept.chain(Tee { input: rest, copy: &mut newly_read })));
        newly_read.truncate(MAX_KEPT_BYTES);
        self.kept.reserve_exact(newly_read.len());
        self.kept.extend(newly_read);
        result
    }

    /// Returns all the bytes from the first, and counts them on `progress` as they are read.
    pub fn open(&self, progress: &ProgressBar) -> Result<Bytes<'_>> {
        let rest =
            self.open_rest().with_context(|| format!("cannot read {}", text::file(&self.path)))?;
        Ok(Box::new(progress.wrap_read(self.kept.chain(rest))))
    }

    fn open_rest(&self) -> io::Result<Bytes<'static>> {
        Ok(match self.rest {
            Rest::File => {
                let mut file = File::open(&self.path)?;
                file.seek(SeekFrom::Start(self.kept.len() as u64))?;
                Box::new(file)
            }
            Rest::NamedPipe => Box::new(File::open(&self.path)?),
            Rest::StandardInput => Box::new(io::stdin()),
            Rest::Nowhere => Box::new(io::empty()),
        })
    }
}

/// A reader that keeps a copy of all that it reads.
struct Tee<'a> {
    input: Bytes<'static>,
    copy: &'a mut Vec<u8>,
}

impl Read for Tee<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.input.read(buffer)?;
        self.copy.extend(&buffer[..length]);
        Ok(length)
    }
}

/// Returns a bar for reading this many bytes. It shows only on a terminal, until it is dropped.
pub fn progress_bar(bytes: u64) -> Result<ProgressBar> {
    let style = ProgressStyle::with_template("{bar:30} {bytes}/{total_bytes} {wide_msg}")?;
    Ok(ProgressBar::new(bytes).with_style(style).with_finish(ProgressFinish::AndClear))
}
