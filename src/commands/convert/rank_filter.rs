//! Leaves out the processes of the ranks that are not wanted.

use std::collections::BTreeSet;
use std::slice;

use anyhow::{Result, bail};

use crate::commands::look_ahead::LookAhead;
use crate::text;
use crate::trace::activity::{Counts, Fact, Nanos, Process, Symbols};
use crate::trace::correlate::{Anchor, Item, RecordingId, Recordings};

/// Hands on only the recordings of some ranks.
pub struct RankFilter<'a> {
    out: &'a mut dyn Recordings,
    wanted: &'a [u32],
    /// If this is set, its ranks replace those that the processes claim.
    look_ahead: Option<&'a LookAhead>,
    /// These are the look-ahead's processes that the current input has yet to open.
    upcoming: slice::Iter<'a, Process>,
    pub ranks_seen: BTreeSet<u32>,
    /// This has the id that each recording has in `out`, unless it is left out.
    recordings: Vec<Option<RecordingId>>,
}

impl<'a> RankFilter<'a> {
    pub fn new(
        wanted: &'a [u32],
        look_ahead: Option<&'a LookAhead>,
        out: &'a mut dyn Recordings,
    ) -> Self {
        let upcoming = [].iter();
        Self {
            out,
            wanted,
            look_ahead,
            upcoming,
            ranks_seen: BTreeSet::new(),
            recordings: Vec::new(),
        }
    }
}

/// An empty list wants every process, even one that has no rank.
pub fn is_wanted(rank: Option<u32>, wanted: &[u32]) -> bool {
    wanted.is_empty() || rank.is_some_and(|rank| wanted.contains(&rank))
}

/// Fails if a rank that is wanted is not present.
pub fn check_ranks(wanted: &[u32], present: BTreeSet<u32>) -> Result<()> {
    let Some(missing) = wanted.iter().find(|rank| !present.contains(rank)) else { return Ok(()) };
    if present.is_empty() {
        bail!("there is no rank {missing}: no input says its rank");
    }
    bail!(
        "there is no rank {missing}, only {}",
        text::list(&Vec::from_iter(present.iter().map(u32::to_string)))
    )
}

impl Recordings for RankFilter<'_> {
    fn begin_input(&mut self, index: usize) {
        if let Some(look_ahead) = self.look_ahead {
            self.upcoming = look_ahead.processes_of_entry(index).iter();
        }
    }

    fn open(&mut self, mut process: Process) -> RecordingId {
        if !process.is_placeholder()
            && let Some(corrected) = self.upcoming.find(|other| !other.is_placeholder())
        {
            process.set_rank(corrected.rank);
        }
        if let Some(rank) = process.rank {
            self.ranks_seen.insert(rank);
        }
        // The placeholder has the notes on losses, which a smaller trace must not hide.
        let is_kept = is_wanted(process.rank, self.wanted) || process.is_placeholder();
        self.recordings.push(if is_kept { Some(self.out.open(process)) } else { None });
        RecordingId(self.recordings.len() - 1)
    }

    fn learn(&mut self, recording: RecordingId, fact: &Fact) {
        if let Some(recording) = self.recordings[recording.0] {
            self.out.learn(recording, fact);
        }
    }

    #[inline]
    fn emit(&mut self, recording: RecordingId, item: Item<'_>) -> Option<Anchor> {
        self.out.emit(self.recordings[recording.0]?, item)
    }

    fn close(&mut self, recording: RecordingId, ending: Option<(Nanos, &Counts)>) {
        if let Some(recording) = self.recordings[recording.0] {
            self.out.close(recording, ending);
        }
    }

    fn name_addresses(&mut self, symbols: &Symbols) {
        self.out.name_addresses(symbols);
    }
}
