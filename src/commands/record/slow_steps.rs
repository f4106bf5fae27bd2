//! Looks for slow steps in a ring, with the same analysis that `report` will use on the saved file.

use super::ring::{Ring, RingProgress, Segment, chunks_of};
use crate::analysis::{Scope, StepTimes, TableBuilder};
use crate::read::decode::{Placement, decode};
use crate::trace::activity::{MILLISECOND, Nanos, Numbers};

/// One search reads about this many of a recording's latest records, which bounds its memory.
const MAX_RECORDS: u64 = 600_000;
/// A search is due once this share of what it would read is new. Each step is then seen with
/// plenty of steps before it, and each record is read about this many times.
const SEARCHES_FOR_EACH_TURN: u64 = 3;

/// How slow a step has to be. It must also stand out from the others, as the report's slow steps do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Slowness {
    /// The step takes twice the median, and 100 ms more than it. That spares a job with very short
    /// steps a file for each hiccup of its scheduler.
    Notable,
    /// The step takes this many times the median.
    Times(f64),
    Longer(Nanos),
}

/// A step that was found to be slow enough.
pub struct SlowStep {
    pub duration: Nanos,
    pub median: Nanos,
}

/// Searches a ring again and again, and tells of each slow step once.
pub struct SlowStepSearch {
    slowness: Slowness,
    searched: RingProgress,
    /// The end of the latest slow step that was found.
    told_until: Nanos,
}

impl Slowness {
    fn threshold(self, median: Nanos) -> Nanos {
        match self {
            Self::Notable => median.saturating_add(median.max(100 * MILLISECOND)),
            Self::Times(factor) => (median as f64 * factor) as Nanos,
            Self::Longer(duration) => duration,
        }
    }
}

impl SlowStepSearch {
    pub fn new(slowness: Slowness) -> Self {
        Self { slowness, searched: RingProgress::default(), told_until: 0 }
    }

    pub fn is_due(&self, ring: &Ring, recordings: usize) -> bool {
        let progress = ring.progress();
        let new_time = progress.clock - self.searched.clock;
        let new_records = progress.records_received - self.searched.records_received;
        let read = MAX_RECORDS.saturating_mul(recordings.max(1) as u64);
        // Until the ring has had to drop records, it turns over by time alone.
        let is_turning_over = progress.records_held < progress.records_received;
        let turn = if is_turning_over { progress.records_held.min(read) } else { read };
        new_time >= ring.length() / SEARCHES_FOR_EACH_TURN
            || new_time > 0 && new_records > turn / SEARCHES_FOR_EACH_TURN
    }

    /// Returns the slowest of the steps that are slow enough, and that no search has returned yet.
    pub fn search(&mut self, ring: &Ring) -> Option<SlowStep> {
        self.searched = ring.progress();
        let (mut slowest, told_until) = (None::<SlowStep>, self.told_until);
        for steps in ring.contents().recordings.iter().flat_map(|segments| steps_in(segments)) {
            // A step of a longer kind is not slow merely for being longer than the main kind.
            let median = steps.kinds.iter().map(|kind| kind.lengths.median_ns).max().unwrap_or(0);
            for span in steps.outliers.iter().map(|outlier| outlier.span) {
                let (duration, end) = (span.duration_ns, span.ts.saturating_add(span.duration_ns));
                if span.ts >= told_until && duration >= self.slowness.threshold(median) {
                    self.told_until = self.told_until.max(end);
                    if slowest.as_ref().is_none_or(|known| known.duration < duration) {
                        slowest = Some(SlowStep { duration, median });
                    }
                }
            }
        }
        slowest
    }
}

/// Returns the steps in the latest of a recording's segments. Packets that cannot be read have none.
fn steps_in(segments: &[Segment]) -> Vec<StepTimes> {
    let mut records = 0;
    let is_too_early = |segment: &Segment| {
        let has_enough = records >= MAX_RECORDS;
        records += segment.records();
        has_enough
    };
    let first = segments.iter().rposition(is_too_early).map_or(0, |index| index + 1);
    let packets =
        Vec::from_iter(chunks_of(&segments[first..]).map(|chunk| &*chunk.packets)).concat();
    let scope = Scope::default();
    let mut tables = TableBuilder::new(&scope);
    match decode(&mut &packets[..], Placement::AsRecorded, &mut Numbers::default(), &mut tables) {
        Ok(_) => StepTimes::all_in(&tables.finish(), &scope).unwrap_or_default(),
        Err(_) => Vec::new(),
    }
}
