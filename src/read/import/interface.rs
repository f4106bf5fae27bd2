//! What an importer gives to the rest of the program, whatever the format.

use std::io;

use crate::trace::activity::{Activity, Counts, Interval, Nanos, Numbers, Process};

/// A receiver is given about this many records between two calls of [`RecordReceiver::advance`].
pub const RECORDS_PER_ADVANCE: usize = 2048;

/// Why a file could not be read.
#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("the file ends early")]
    CutShort,
    #[error("line {line}, byte {offset}: {cause}")]
    Invalid { line: u64, offset: u64, cause: String },
    /// The file has no events for us, which need not keep other files from being read.
    #[error("{0}")]
    NothingToRead(String),
    /// The file is in a form that we do not read, or is past one of our limits.
    #[error("{0}")]
    Unsupported(String),
    #[error("SQLite cannot read it: {0:.200}")]
    Database(String),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<rusqlite::Error> for ReadError {
    fn from(error: rusqlite::Error) -> Self {
        Self::Database(error.to_string())
    }
}

/// Everything that an importer found in one file.
#[derive(Default)]
pub struct ImportedFile {
    /// A file has several traces if it merges several ranks or runs.
    pub traces: Vec<Box<dyn ImportedTrace>>,
    pub warnings: Vec<ReadWarning>,
    /// This many events were too damaged to read.
    pub malformed: u64,
}

/// Where a file comes from, as far as that can be told without reading its events.
///
/// A field is empty if the file does not say, or says it only further on.
#[derive(Clone, Debug, Default)]
pub struct FileIdentity {
    pub host: Option<String>,
    pub rank: Option<u32>,
    /// These are all the GPUs that the file describes, including any that ran no work.
    pub gpu_uuids: Vec<[u8; 16]>,
}

/// Something that the user should know about a file that could be read.
#[derive(PartialEq, Eq)]
pub enum ReadWarning {
    /// No record is missing.
    Note(String),
    /// Records may be missing, and it is not known how many.
    MayBeIncomplete(String),
}

impl ReadWarning {
    pub fn text(&self) -> &str {
        let (Self::Note(text) | Self::MayBeIncomplete(text)) = self;
        text
    }

    pub fn cut_short() -> Self {
        Self::MayBeIncomplete("it is cut short; every whole event in it was kept".to_owned())
    }
}

/// Events that share a clock and a numbering of processes and GPUs.
pub trait ImportedTrace {
    fn summary(&self) -> TraceSummary;

    /// Hands the trace's records to `receiver`. A trace can be fed any number of times.
    fn feed(
        &self,
        options: FeedOptions<'_>,
        numbers: &mut Numbers,
        receiver: &mut dyn RecordReceiver,
    ) -> Result<(), ReadError>;
}

/// How a trace is placed among the other inputs.
#[derive(Clone, Copy, Default)]
pub struct FeedOptions<'a> {
    /// This name tells the trace's processes from those of other inputs, where they have no rank.
    pub label: Option<&'a str>,
    /// These nanoseconds are added to every time.
    pub clock_correction: i64,
}

/// Enough of a trace to tell whether another trace is a copy of it, or continues it.
#[derive(Clone, Debug, Default)]
pub struct TraceSummary {
    pub host: Option<String>,
    pub rank: Option<u32>,
    /// This is the pid of the trace's main process, as the file spells it.
    pub pid: String,
    /// This is false if the times count from a boot, or from the start of the profile.
    pub has_wall_clock: bool,
    pub is_cut_short: bool,
    /// This runs from the start of the first event to the end of the last.
    pub span: Interval,
    /// This counts the kernels, copies, fills and barriers.
    pub works: u64,
    pub work_span: Option<Interval>,
    /// This is a hash of the events' names and times. A database has none, since computing it
    /// would take another pass over the file.
    pub digest: Option<u64>,
}

/// Takes a trace's processes one after the other, and each one's records in order of time.
pub trait RecordReceiver {
    fn open(&mut self, process: Process);

    fn push(&mut self, record: Activity);

    /// Promises that all host events that start before `now` have been pushed, with their work.
    fn advance(&mut self, now: Nanos);

    /// Ends the open process. `lost` counts the records that the importer had to leave out.
    fn close(&mut self, end: Nanos, lost: &Counts);
}
