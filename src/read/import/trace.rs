//! What a reader makes of a file, whatever its format.

use std::io;

use crate::trace::activity::{Activity, Counts, Interval, Nanos, Numbers, Process};

/// How many records a receiver is given between two advances.
pub const BATCH: usize = 2048;

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("the file ends early")]
    CutShort,
    #[error("line {line}, byte {offset}: {cause}")]
    Invalid { line: u64, offset: u64, cause: String },
    /// It has nothing for us, which need not keep other files from being read.
    #[error("{0}")]
    NothingToRead(String),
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

/// All that is in one file.
#[derive(Default)]
pub struct ImportedFile {
    pub traces: Vec<Box<dyn ImportedTrace>>,
    pub warnings: Vec<ReadWarning>,
    /// How many events were too damaged to read.
    pub malformed: u64,
}

/// Where a file comes from, as far as that can be told without reading its events.
///
/// A field is empty if the file does not say, or says it only further on.
#[allow(dead_code)]
#[derive(Clone, Debug, Default)]
pub struct FileIdentity {
    pub host: Option<String>,
    pub rank: Option<u32>,
    /// All GPUs that the file describes, which may include some that ran no work.
    pub gpu_uuids: Vec<[u8; 16]>,
}

/// A warning about a file.
#[derive(PartialEq, Eq)]
pub enum ReadWarning {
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
        receiver: &mut dyn Receiver,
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

/// Enough of a trace to tell whether another is a copy of it, or goes on from it.
#[derive(Clone, Debug, Default)]
pub struct TraceSummary {
    pub host: Option<String>,
    pub rank: Option<u32>,
    /// Of its main process, as the file spells it.
    pub pid: String,
    pub has_wall_clock: bool,
    pub is_cut_short: bool,
    pub span: Interval,
    pub works: u64,
    pub work_span: Option<Interval>,
    /// Of the names and times of its events. None where that would take another pass over the file.
    pub digest: Option<u64>,
}

/// Takes a trace's processes one after the other, each in order of time.
pub trait Receiver {
    fn open(&mut self, process: Process);

    fn push(&mut self, record: Activity);

    /// All host events that start before `now` have been pushed, with their work.
    fn advance(&mut self, now: Nanos);

    /// `lost` is what the reader had to leave out.
    fn close(&mut self, end: Nanos, lost: &Counts);
}

/// What a file says of one of its processes.
#[derive(Default)]
pub struct Identity<'a> {
    /// Empty if it has none.
    pub pid: &'a str,
    pub name: Option<&'a str>,
    pub rank: Option<u32>,
    pub host: Option<&'a str>,
    pub labels: Vec<String>,
}

impl Identity<'_> {
    pub fn into_process(self, label: Option<&str>, numbers: &mut Numbers) -> Process {
        let Self { pid: spelled, name, rank, host, mut labels } = self;
        let which = rank.map(|rank| format!("rank {rank}")).or(label.map(str::to_owned));
        let name = match (name, which) {
            (Some(name), Some(which)) => format!("{name} ({which})"),
            (name, which) => name.map(str::to_owned).or(which).unwrap_or_default(),
        };
        let pid = numbers.task(spelled);
        let is_renumbered = pid.to_string() != spelled && !spelled.is_empty();
        labels.extend(is_renumbered.then(|| format!("pid {spelled}")));
        Process { pid, name, host: host.map(str::to_owned), rank, labels }
    }
}
