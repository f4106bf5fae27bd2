//! One input, with all that its first few kilobytes say about it.

use std::fs::File;
use std::hash::BuildHasher;
use std::io::Read;
use std::path::Path;

use anyhow::{Result, bail};
use rustc_hash::FxBuildHasher;

use super::decode::{self, Header};
use super::format::{self, Format, SQLITE_MAGIC};
use super::import::{self, FileIdentity, ReadWarning};
use super::source::Source;
use super::unsupported::UnsupportedFormat;
use crate::trace::proto::GpufettoExcerpt;

/// This many unpacked bytes are inspected.
const HEAD_BYTES: u64 = 16 << 10;
/// The list of events in a JSON file is looked for this far in.
const MAX_JSON_HEAD_BYTES: usize = 16 << 20;

/// One input in the catalogue.
pub struct Entry {
    pub(super) source: Source,
    /// This is true if the user named the file itself, and not only a folder that has it.
    pub is_named: bool,
    pub kind: FileKind,
    /// Whatever the head does not say is missing here.
    pub(super) identity: FileIdentity,
    /// Copies of a file have the same hash, however they are compressed.
    pub(super) head_hash: Option<u64>,
}

/// What the head of a file shows it to be.
pub enum FileKind {
    /// A pipe is not inspected, because opening it may wait for a writer that is busy with another.
    Pipe,
    Perfetto {
        header: Header,
        /// A system trace may have our first packet anywhere, so false does not rule one out.
        has_recordings: bool,
        is_from_convert: bool,
        is_of_earlier_release: bool,
    },
    JsonTrace,
    XPlane,
    Database,
    /// The file is JSON, but no list of events begins near its start.
    OtherJson,
    Unsupported(UnsupportedFormat),
    /// The file is empty, or is nothing that we recognise.
    Unrecognised,
    /// This says why the head could not be read.
    Unreadable(String),
}

impl Entry {
    /// Inspects the head of a source. It does not fail, since reading the file will give the error.
    pub(super) fn new(source: Source, is_named: bool) -> Self {
        let mut entry = Self {
            source,
            is_named,
            kind: FileKind::Pipe,
            identity: FileIdentity::default(),
            head_hash: None,
        };
        if !entry.source.is_pipe() {
            entry.kind =
                entry.inspect().unwrap_or_else(|error| FileKind::Unreadable(error.to_string()));
        }
        entry
    }

    /// Inspects a regular file that is no input, such as an output that exists already.
    pub fn kind_of(path: &Path) -> FileKind {
        Self::new(Source::file(path.to_owned(), 0), true).kind
    }

    pub fn path(&self) -> &Path {
        &self.source.path
    }

    /// Returns the size on disk, which is 0 for a pipe.
    pub fn size(&self) -> u64 {
        self.source.size
    }

    /// Returns whether the input is a file of packets as it lies on the disk, and not packed in gzip.
    pub fn is_plain_perfetto_file(&self) -> bool {
        matches!(self.kind, FileKind::Perfetto { .. })
            && self.source.file_starting_with(b"\n").is_some()
    }

    /// Returns what the head says if the trace is one of several that one `record` has written.
    pub fn excerpt(&self) -> Option<&GpufettoExcerpt> {
        match &self.kind {
            FileKind::Perfetto { header, .. } => header.excerpt.as_ref(),
            _ => None,
        }
    }

    /// Returns the header of a trace that `traced` wrote.
    pub fn system_trace_header(&self) -> Option<&Header> {
        match &self.kind {
            FileKind::Perfetto { header, .. }
                if header.has_other_data && header.clocks.is_some() =>
            {
                Some(header)
            }
            _ => None,
        }
    }

    fn inspect(&mut self) -> Result<FileKind> {
        let (format, head) = self.source.peek(|input| {
            let (format, mut bytes) = format::unpack(input)?;
            let mut head = format::read_up_to(&mut bytes, HEAD_BYTES)?;
            if format == Format::Json {
                extend_to_events(&mut head, &mut bytes)?;
            } else if format == Format::Perfetto {
                head.extend(format::read_up_to(&mut bytes, decode::missing_head_bytes(&head))?);
            }
            Ok((format, head))
        })?;
        self.head_hash = Some(FxBuildHasher.hash_one(&head));
        Ok(match format {
            Format::Empty => FileKind::Unrecognised,
            Format::Unsupported(format) => FileKind::Unsupported(format),
            Format::Json if import::is_json_trace(&head) => {
                self.identity = import::identify_json(&head);
                FileKind::JsonTrace
            }
            Format::Json if looks_like_json(&head) => FileKind::OtherJson,
            Format::Json => FileKind::Unrecognised,
            // These two have their host's name far from the start, where only a file that is not
            // compressed can be looked at cheaply.
            Format::XPlane => {
                if let Some(path) = self.source.file_starting_with(b"\n") {
                    self.identity = import::identify_xplane(&File::open(path)?);
                }
                FileKind::XPlane
            }
            Format::Database => {
                if let Some(path) = self.source.file_starting_with(SQLITE_MAGIC) {
                    self.identity = import::identify_database(path);
                }
                FileKind::Database
            }
            Format::Perfetto => self.inspect_packets(&head)?,
        })
    }

    fn inspect_packets(&mut self, bytes: &[u8]) -> Result<FileKind> {
        let is_surely_a_trace = decode::has_compressed_packet(bytes);
        let head = match decode::inspect_head(bytes) {
            Ok(head) if head.has_packets => head,
            Ok(_) if is_surely_a_trace => bail!("it has no whole packet at its start"),
            Err(error) if self.is_named_like_a_trace() || is_surely_a_trace => {
                return Err(error.into());
            }
            // Any text that starts with an empty line looks like a packet at first.
            _ => return Ok(FileKind::Unrecognised),
        };
        self.identity.host = head.header.host.clone();
        self.identity.gpu_uuids = head.gpu_uuids;
        Ok(FileKind::Perfetto {
            header: head.header,
            has_recordings: head.has_recordings,
            is_from_convert: head.is_from_convert,
            is_of_earlier_release: head.is_of_earlier_release,
        })
    }

    /// Returns why the file is not to be read, if it only lies in a folder and is no trace.
    pub(super) fn skip_reason(&self) -> Option<ReadWarning> {
        Some(match &self.kind {
            _ if self.is_named => return None,
            FileKind::Pipe
            | FileKind::Perfetto { .. }
            | FileKind::JsonTrace
            | FileKind::XPlane
            | FileKind::Database => return None,
            // A rank that was killed may have left nothing, or only the start of its file.
            FileKind::OtherJson | FileKind::Unrecognised if self.is_named_like_a_trace() => {
                ReadWarning::MayBeIncomplete("named like a trace, but with none in it".to_owned())
            }
            FileKind::OtherJson | FileKind::Unrecognised => {
                ReadWarning::Note(NOT_A_TRACE.to_owned())
            }
            FileKind::Unsupported(format) => format.skip_reason(self.path()),
            FileKind::Unreadable(error) => ReadWarning::MayBeIncomplete(error.clone()),
        })
    }

    fn is_named_like_a_trace(&self) -> bool {
        let name = self.path().to_string_lossy();
        name.contains("trace.json") || name.ends_with(".pftrace")
    }
}

pub(super) const NOT_A_TRACE: &str = "not a trace";

/// Reads on until the head of a JSON object has the start of its events, which may follow metadata
/// of any size.
fn extend_to_events(head: &mut Vec<u8>, rest: &mut dyn Read) -> Result<()> {
    while head.trim_ascii_start().starts_with(b"{")
        && head.len() < MAX_JSON_HEAD_BYTES
        && !import::is_json_trace(head)
    {
        let more = format::read_up_to(rest, head.len() as u64)?;
        if more.is_empty() {
            break;
        }
        head.extend(more);
    }
    Ok(())
}

fn looks_like_json(head: &[u8]) -> bool {
    match head.trim_ascii_start() {
        // Folded stacks are not JSON, though they may begin with a frame such as `[unknown]`.
        [b'[', rest @ ..] => matches!(rest.trim_ascii_start(), [] | [b'{' | b']', ..]),
        head => head.starts_with(b"{"),
    }
}
