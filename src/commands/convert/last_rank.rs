//! Adds to the kernel of each collective which rank came last, and how long the kernel waited for
//! it.

use anyhow::Result;
use rustc_hash::FxHashMap;

use super::rank_filter::is_wanted;
use crate::analysis::{MatchedCollective, Matches};
use crate::commands::look_ahead::LookAhead;
use crate::trace::activity::collective::{LAST_RANK, WAIT};
use crate::trace::activity::{
    Arg, Collective, Counts, Fact, Name, Nanos, Process, Symbols, Value, Work,
};
use crate::trace::correlate::{Anchor, Item, RecordingId, Recordings};

/// The last rank and the wait for it, for each rank's kernel, or for the first of several parts.
#[derive(Default)]
pub struct LastRanks(FxHashMap<KernelKey, (u32, Nanos)>);

/// The communicator, the rank in it, the start and the end. A first part does not end with its
/// collective, so it has no end here.
type KernelKey = (Name, Option<u32>, Nanos, Option<Nanos>);

fn key_of(collective: &Collective, start: Nanos, end: Nanos) -> Option<KernelKey> {
    let end = if collective.parts.is_none() { Some(end) } else { None };
    Some((collective.communicator.clone()?, collective.group_rank, start, end))
}

impl LastRanks {
    /// Keeps the kernels of the wanted ranks. The last rank may be any of all the ranks.
    pub fn new(look_ahead: &LookAhead, wanted: &[u32]) -> Self {
        let (matches, mut last_ranks) = (&look_ahead.matches, Self::default());
        for rank in matches.ranks.iter().filter(|rank| is_wanted(rank.id.rank, wanted)) {
            let correction = look_ahead.correction_of_clock(rank.clock);
            last_ranks.0.extend(rank.kernels.iter().filter_map(|kernel| {
                let (wait, last) = matches.wait_of(kernel)?;
                let last_rank = number_of_rank(matches, matches.collective_of(kernel)?, last)?;
                let [start, end] = [kernel.time.start, kernel.time.end]
                    .map(|time| time.wrapping_add_signed(correction));
                Some((key_of(&kernel.description, start, end)?, (last_rank, wait)))
            }));
        }
        last_ranks
    }

    /// Returns a copy of `kernel` with the two args, if there is anything to add.
    fn annotate(&self, kernel: &Work) -> Option<Work> {
        if self.0.is_empty() {
            return None;
        }
        let key = key_of(&Collective::of(kernel)?, kernel.time.start, kernel.time.end)?;
        let &(rank, wait) = self.0.get(&key)?;
        // If an earlier conversion found a longer wait, it had more of the ranks to go by.
        if matches!(kernel.args.get(WAIT), Some(&Value::Uint(earlier)) if earlier >= wait) {
            return None;
        }
        let others = kernel.args.own.iter().filter(|arg| ![LAST_RANK, WAIT].contains(&&*arg.name));
        let mut annotated = kernel.clone();
        annotated.args.own =
            others.cloned().chain([Arg::new(LAST_RANK, rank), Arg::new(WAIT, wait)]).collect();
        Some(annotated)
    }
}

/// Returns the rank of the member of `collective` that has this index among the matches. If the
/// rank of its process does not tell it from the others, its rank in the communicator does.
fn number_of_rank(matches: &Matches, collective: &MatchedCollective, index: usize) -> Option<u32> {
    let rank = matches.ranks[index].id.rank;
    let namesakes = collective.rank_indexes().filter(|&other| matches.ranks[other].id.rank == rank);
    if rank.is_some() && namesakes.count() == 1 {
        return rank;
    }
    matches.kernels_of(collective).find(|&(other, _)| other == index)?.1.description.group_rank
}

/// Hands all records on, and calls `find` for the last ranks when the first collective comes.
pub struct LastRankAnnotator<'a, F> {
    out: &'a mut dyn Recordings,
    find: F,
    found: Option<Result<LastRanks>>,
}

impl<'a, F: Fn() -> Result<LastRanks>> LastRankAnnotator<'a, F> {
    pub fn new(find: F, out: &'a mut dyn Recordings) -> Self {
        Self { out, find, found: None }
    }

    /// Returns the error if `find` failed.
    pub fn finish(self) -> Result<()> {
        self.found.transpose().map(drop)
    }
}

impl<F: Fn() -> Result<LastRanks>> Recordings for LastRankAnnotator<'_, F> {
    fn open(&mut self, process: Process) -> RecordingId {
        self.out.open(process)
    }

    fn learn(&mut self, recording: RecordingId, fact: &Fact) {
        self.out.learn(recording, fact);
    }

    #[inline]
    fn emit(&mut self, recording: RecordingId, item: Item<'_>) -> Option<Anchor> {
        if let Item::Work(work, links) = item
            && Collective::is_among(&work.args)
            && let Ok(last_ranks) = self.found.get_or_insert_with(&self.find)
            && let Some(annotated) = last_ranks.annotate(work)
        {
            return self.out.emit(recording, Item::Work(&annotated, links));
        }
        self.out.emit(recording, item)
    }

    fn close(&mut self, recording: RecordingId, ending: Option<(Nanos, &Counts)>) {
        self.out.close(recording, ending);
    }

    fn name_addresses(&mut self, symbols: &Symbols) {
        self.out.name_addresses(symbols);
    }
}
