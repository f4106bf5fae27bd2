//! Which row each piece of work goes on in the `gpu` layout, and what the row is called.
//!
//! The stock UI lists a GPU's rows by name, and cannot follow an arrow once two rows hold
//! slices that overlap. So a row belongs to one process, and overlapping work takes another lane.

use std::collections::BTreeMap;
use std::fmt;

use rustc_hash::FxHashMap;

use super::facts::ProcessFacts;
use super::lanes::{Lanes, Nesting};
use super::titles::{COMPUTE_QUEUE, COPY_QUEUE};
use crate::trace::activity::{DeviceId, MILLISECOND, Name, Nanos, Queue, StreamId, Work};
use crate::trace::correlate::Recent;
use crate::trace::proto::GpufettoRow;

/// This many of a GPU's streams get a row as soon as they have work.
pub const FIRST_STREAMS: usize = 16;
/// Further streams get a row once they are named or have had work for `LASTING`, up to this many.
const MAX_STREAMS: usize = 48;
const LASTING: Nanos = 100 * MILLISECOND;
/// No real GPU has this many hardware queues.
const MAX_QUEUES: usize = 1024;

/// What a row stands for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RowsBy {
    #[default]
    Streams,
    /// A row stands for a hardware queue, if the source says which one ran the work.
    Queues,
}

/// What a row of a GPU stands for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum RowKey {
    Stream(StreamId),
    ComputeQueue(u32),
    CopyQueue(u32),
    OtherStreams,
}

/// The rows of each GPU that a process has used.
pub struct Rows {
    pub by: RowsBy,
    gpus: BTreeMap<DeviceId, FxHashMap<RowKey, GpuRow>>,
    /// When each stream that has no row of its own first had work.
    first_seen: Recent<StreamId, Nanos, 4096>,
    next_number: u64,
    /// Counts fresh starts from 1, so that one need not visit every row.
    generation: u64,
}

/// One row of a GPU on Perfetto's timeline.
#[derive(Default)]
struct GpuRow {
    /// The stream's first name. Perfetto would start a new row for each later one.
    label: Option<Name>,
    lanes: Lanes,
    /// Each lane's number, and the generation in which it was last defined.
    numbers: Vec<(u64, u64)>,
}

/// One lane of a row.
pub struct RowLane<'a> {
    /// The lane's number, which is unique in the recording and stays the same after a fresh start.
    pub number: u64,
    /// This is set if the lane has yet to be defined.
    pub title: Option<RowTitle<'a>>,
}

/// The name of one lane of a row, as in "Stream 7 nccl (rank 3), lane 2".
pub struct RowTitle<'a> {
    key: RowKey,
    label: Option<&'a str>,
    lane: u32,
    facts: &'a ProcessFacts,
}

impl Rows {
    /// Perfetto tells rows apart by name and number, so processes count from different numbers.
    pub fn new(by: RowsBy, pid: u32) -> Self {
        const ROWS_APART: u64 = 16;
        let next_number = u64::from(pid) % 509 * ROWS_APART;
        Self {
            by,
            gpus: BTreeMap::new(),
            first_seen: Recent::default(),
            next_number,
            generation: 1,
        }
    }

    pub fn forget_definitions(&mut self) {
        self.generation += 1;
    }

    /// Picks the row and the lane for `work`.
    #[inline]
    pub fn place<'a>(&'a mut self, work: &Work, facts: &'a ProcessFacts) -> RowLane<'a> {
        let mut key = match (self.by, work.queue) {
            (RowsBy::Queues, Queue::Compute(number)) => RowKey::ComputeQueue(number),
            (RowsBy::Queues, Queue::Copy(number)) => RowKey::CopyQueue(number),
            _ => RowKey::Stream(work.stream),
        };
        let rows = self.gpus.entry(work.device).or_default();
        if rows.len() >= FIRST_STREAMS && !rows.contains_key(&key) {
            let deserves_row = match key {
                RowKey::Stream(stream) if rows.len() <= MAX_STREAMS => {
                    facts.stream_label(stream).is_some() || has_lasted(&mut self.first_seen, work)
                }
                RowKey::Stream(_) => false,
                _ => rows.len() < MAX_QUEUES,
            };
            if !deserves_row {
                key = RowKey::OtherStreams;
            }
        }

        let row = rows.entry(key).or_default();
        let lane = row.lanes.place(work.time, Nesting::Never);
        if row.numbers.len() <= lane as usize {
            row.numbers.push((self.next_number, 0));
            self.next_number += 1;
        }
        let (number, defined_in) = &mut row.numbers[lane as usize];
        if std::mem::replace(defined_in, self.generation) == self.generation {
            return RowLane { number: *number, title: None };
        }
        if let (None, RowKey::Stream(stream)) = (&row.label, key) {
            row.label = facts.stream_label(stream).map(Name::from);
        }
        RowLane {
            number: *number,
            title: Some(RowTitle { key, label: row.label.as_deref(), lane, facts }),
        }
    }
}

fn has_lasted(first_seen: &mut Recent<StreamId, Nanos, 4096>, work: &Work) -> bool {
    match first_seen.get(&work.stream) {
        Some(&first) => work.time.start.saturating_sub(first) >= LASTING,
        None => {
            first_seen.insert(work.stream, work.time.start);
            false
        }
    }
}

impl RowTitle<'_> {
    /// Returns what the row stands for, in the form that the decoder reads.
    pub fn kind(&self) -> GpufettoRow {
        match self.key {
            RowKey::Stream(_) | RowKey::OtherStreams => GpufettoRow::Streams,
            RowKey::ComputeQueue(_) => GpufettoRow::ComputeQueue,
            RowKey::CopyQueue(_) => GpufettoRow::CopyQueue,
        }
    }
}

impl fmt::Display for RowTitle<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Padding puts 7 before 13, and the UI shows its spaces as one.
        match self.key {
            RowKey::Stream(stream) => write!(f, "Stream {:4}", stream.number)?,
            RowKey::ComputeQueue(number) => write!(f, "{COMPUTE_QUEUE} {number}")?,
            RowKey::CopyQueue(number) => write!(f, "{COPY_QUEUE} {number}")?,
            RowKey::OtherStreams => write!(f, "Streams, other")?,
        }
        if let Some(label) = self.label {
            write!(f, " {label}")?;
        }
        let process = &self.facts.process;
        match (process.rank, self.key) {
            (Some(rank), _) => write!(f, " (rank {rank})")?,
            (None, RowKey::Stream(_) | RowKey::OtherStreams) => {
                write!(f, " (pid {})", process.pid)?
            }
            (None, RowKey::ComputeQueue(_) | RowKey::CopyQueue(_)) => {}
        }
        if self.lane > 0 {
            write!(f, ", lane {:2}", self.lane + 1)?;
        }
        Ok(())
    }
}
