//! Opens one input, and parses it as far as its format needs before any record can be handed on.

use std::cell::RefCell;
use std::io::{Cursor, Read};

use anyhow::{Context, Result, anyhow, bail};
use indicatif::ProgressBar;

use super::entry::Entry;
use super::format::{self, Bytes, Format, SQLITE_MAGIC};
use super::import::{self, ImportedFile, ReadError};
use crate::text;

/// An input that is ready for a [`Reader`](super::Reader).
pub struct LoadedFile<'a> {
    /// The file's index among the entries of the plan.
    pub index: usize,
    pub entry: &'a Entry,
    pub(super) content: Content<'a>,
}

pub(super) enum Content<'a> {
    /// Another tool's file can be read any number of times.
    Imported(ImportedFile),
    /// The file has no events for us, and this says why.
    Empty(String),
    /// The packets of a Perfetto trace are decoded as they are read, so only once.
    Packets(RefCell<Bytes<'a>>),
    PacketsInMemory(Vec<u8>),
}

impl<'a> LoadedFile<'a> {
    pub fn load(entries: &'a [Entry], index: usize, progress: &ProgressBar) -> Result<Self> {
        let entry = &entries[index];
        progress.set_message(text::file(entry.path()));
        let input = entry.source.open(progress)?;
        let content =
            load_content(entry, input, progress).with_context(|| text::file(entry.path()))?;
        Ok(Self { index, entry, content })
    }

    /// Reads the rest of the file into memory, so that it can be read more than once. A Perfetto
    /// trace that is larger than `max_bytes` is not held, and can still be read once.
    pub fn hold_in_memory(mut self, max_bytes: u64) -> Result<Self> {
        if let Content::Packets(packets) = self.content {
            let mut rest = packets.into_inner();
            let bytes = format::read_up_to(&mut rest, max_bytes)
                .with_context(|| text::file(self.entry.path()))?;
            self.content = if (bytes.len() as u64) < max_bytes {
                Content::PacketsInMemory(bytes)
            } else {
                Content::Packets(RefCell::new(Box::new(Cursor::new(bytes).chain(rest))))
            };
        }
        Ok(self)
    }

    pub fn can_be_read_again(&self) -> bool {
        !matches!(self.content, Content::Packets(_))
    }

    /// Returns whether the file may have the kernels of more than one rank.
    pub fn may_have_several_ranks(&self) -> bool {
        match &self.content {
            Content::Imported(file) => file.traces.len() > 1,
            Content::Empty(_) => false,
            Content::Packets(_) | Content::PacketsInMemory(_) => true,
        }
    }
}

/// This is the one table of formats and their importers.
fn load_content<'a>(
    entry: &Entry,
    input: Bytes<'a>,
    progress: &ProgressBar,
) -> Result<Content<'a>> {
    // SQLite reads a file in place, which spares making a copy of it.
    let imported = if let Some(path) = entry.source.file_starting_with(SQLITE_MAGIC) {
        progress.inc(entry.size());
        import::read_database_at(path)
    } else {
        let (format, mut bytes) = format::unpack(input)?;
        match format {
            Format::Empty => bail!("it is empty"),
            Format::Unsupported(format) => bail!(format.advice(&entry.path().to_string_lossy())),
            Format::Perfetto => return Ok(Content::Packets(RefCell::new(bytes))),
            Format::Json => import::read_json(&mut bytes),
            Format::XPlane => import::read_xplane(&mut bytes),
            Format::Database => import::read_database(&mut bytes),
        }
    };
    // An error may quote the file, so it is made safe to print.
    match imported {
        Ok(file) => Ok(Content::Imported(file)),
        Err(ReadError::NothingToRead(reason)) => Ok(Content::Empty(text::printable(&reason))),
        Err(error) => Err(anyhow!(text::printable(&error.to_string()))),
    }
}
