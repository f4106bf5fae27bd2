//! Leaves out the ranks that are not wanted, and tells the others' collectives who was last.

use rustc_hash::FxHashMap;

use super::overview::Overview;
use crate::trace::activity::collective::{LAST_RANK, WAIT};
use crate::trace::activity::{Arg, Collective, Counts, Fact, Name, Nanos, Process, Value, Work};
use crate::trace::correlate::{Anchor, Item, RecordingId, Recordings};

pub struct Ranks<'a> {
    out: &'a mut dyn Recordings,
    /// All, if it is empty.
    wanted: &'a [u32],
    pub seen: Vec<u32>,
    /// None for one that is left out.
    recordings: Vec<Option<RecordingId>>,
    /// The last rank and the wait for it, by a kernel's communicator, start and end.
    verdicts: FxHashMap<(Name, Nanos, Nanos), (u32, Nanos)>,
}

impl<'a> Ranks<'a> {
    pub fn new(wanted: &'a [u32], overview: &Overview, out: &'a mut dyn Recordings) -> Self {
        let mut ranks = Self {
            out,
            wanted,
            seen: Vec::new(),
            recordings: Vec::new(),
            verdicts: FxHashMap::default(),
        };
        let settled = &overview.settled;
        for member in settled.members.iter().filter(|it| is_among(it.id.rank, wanted)) {
            let correction = overview.correction_of_clock(member.clock);
            ranks.verdicts.extend(member.visits.iter().filter_map(|visit| {
                let (wait, last) = settled.wait(visit)?;
                // One process may have all the ranks.
                let rank = settled.members[last].id.rank.or_else(|| {
                    settled
                        .visits(settled.meeting_of(visit)?)
                        .find(|it| it.0 == last)?
                        .1
                        .kind
                        .group_rank
                })?;
                let [start, end] =
                    [visit.time.start, visit.time.end].map(|it| it.wrapping_add_signed(correction));
                Some(((visit.kind.communicator.clone()?, start, end), (rank, wait)))
            }));
        }
        ranks
    }

    fn with_verdict(&self, work: &Work) -> Option<Work> {
        let key = (Collective::of(work)?.communicator?, work.time.start, work.time.end);
        let &(rank, wait) = self.verdicts.get(&key)?;
        // An earlier merge that found a longer wait had more ranks.
        if matches!(work.args.get(WAIT), Some(&Value::Uint(earlier)) if earlier >= wait) {
            return None;
        }
        let others = work.args.own.iter().filter(|it| ![LAST_RANK, WAIT].contains(&&*it.name));
        let own =
            others.cloned().chain([Arg::new(LAST_RANK, rank), Arg::new(WAIT, wait)]).collect();
        let mut work = work.clone();
        work.args.own = own;
        Some(work)
    }
}

pub fn is_among(rank: Option<u32>, wanted: &[u32]) -> bool {
    wanted.is_empty() || rank.is_some_and(|rank| wanted.contains(&rank))
}

impl Recordings for Ranks<'_> {
    fn open(&mut self, process: Process) -> RecordingId {
        self.seen.extend(process.rank);
        // The recording with no pid has the notes on losses.
        let is_kept = is_among(process.rank, self.wanted) || process.pid == 0;
        self.recordings.push(is_kept.then(|| self.out.open(process)));
        RecordingId(self.recordings.len() - 1)
    }

    fn learn(&mut self, recording: RecordingId, fact: &Fact) {
        if let Some(recording) = self.recordings[recording.0] {
            self.out.learn(recording, fact);
        }
    }

    #[inline]
    fn emit(&mut self, recording: RecordingId, item: Item<'_>) -> Option<Anchor> {
        let recording = self.recordings[recording.0]?;
        match item {
            Item::Work(work, links) if !self.verdicts.is_empty() => {
                let told = self.with_verdict(work);
                self.out.emit(recording, Item::Work(told.as_ref().unwrap_or(work), links))
            }
            _ => self.out.emit(recording, item),
        }
    }

    fn close(&mut self, recording: RecordingId, ending: Option<(Nanos, &Counts)>) {
        if let Some(recording) = self.recordings[recording.0] {
            self.out.close(recording, ending);
        }
    }
}
