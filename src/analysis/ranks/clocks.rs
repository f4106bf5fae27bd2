//! How far hosts' clocks are apart, from collectives that all their ranks leave at once.

use crate::analysis::ranks::matching::Settled;
use crate::analysis::timeline::steps::quantile;
use crate::trace::activity::{Nanos, Operation};

#[derive(Clone, Copy, Debug, Default)]
pub struct Correction {
    /// To be added to the clock's times.
    pub nanos: i64,
    /// How many kernels it is the median of. 0 for the clock that the others are set by.
    pub samples: usize,
}

/// For each of `clocks`. None for one that no chain of collectives ties to the first that has any.
pub fn corrections(settled: &Settled, clocks: usize) -> Vec<Option<Correction>> {
    let clock_of = |member: usize| settled.members[member].clock;
    let usable = || {
        settled.meetings.iter().filter_map(|meeting| {
            let operation = settled.visits(meeting).next()?.1.kind.operation;
            let (transfer, _) = meeting.last.filter(|_| operation.holds_all())?;
            Some((meeting, (operation != Operation::AllReduce, transfer)))
        })
    };
    let mut corrections = vec![None; clocks];
    let attendees = usable().flat_map(|(meeting, _)| meeting.attendees());
    let first = attendees.map(|(member, _)| clock_of(member)).min();
    corrections[first.unwrap_or(0)] = Some(Correction::default());
    loop {
        let mut samples = vec![Vec::<((bool, Nanos), i64)>::new(); clocks];
        for (meeting, coarseness) in usable() {
            let ends = || settled.visits(meeting).map(|(it, visit)| (clock_of(it), visit.time.end));
            let corrected = |(clock, end): (usize, Nanos)| {
                Some(end.wrapping_add_signed(corrections[clock]?.nanos))
            };
            let Some(true_end) = ends().find_map(corrected) else { continue };
            for (clock, end) in ends().filter(|&(clock, _)| corrections[clock].is_none()) {
                samples[clock].push((coarseness, true_end.wrapping_sub(end).cast_signed()));
            }
        }
        if samples.iter().all(Vec::is_empty) {
            return corrections;
        }
        for (clock, mut samples) in samples.into_iter().enumerate().filter(|it| !it.1.is_empty()) {
            // The ends of small all-reduces lie closest together.
            samples.sort_by_key(|&(coarseness, _)| coarseness);
            samples.truncate(samples.len().div_ceil(2));
            let nanos = quantile(samples.iter().map(|&(_, difference)| difference), 0.5);
            corrections[clock] = Some(Correction { nanos, samples: samples.len() });
        }
    }
}
