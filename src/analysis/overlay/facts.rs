//! All that the overlay needs to know beside the report's own figures.

use std::collections::BTreeMap;

use super::source_lines::MissingSourceLines;
use super::worker_timeline::WorkerTimeline;
use crate::analysis::interval_map::IntervalMap;
use crate::analysis::ranks::matching::Matches;
use crate::analysis::tables::event_density::EventDensity;
use crate::analysis::tables::rows::Tables;
use crate::analysis::timeline::worker::WorkerId;
use crate::trace::activity::{Interval, Nanos};

/// The times here are those of the trace, and do not count from its first event.
#[derive(Debug, Default)]
pub struct OverlayFacts {
    pub(super) workers: Vec<WorkerTimeline>,
    /// This runs from the first event to the last.
    pub extent: Interval,
    pub density: EventDensity,
    pub missing_lines: MissingSourceLines,
    /// This has the start of each sample of the host that has a stack.
    pub sample_times: Vec<Nanos>,
    pub has_memory_profiles: bool,
}

impl OverlayFacts {
    /// Adds what one group of inputs has.
    pub(in crate::analysis) fn add(&mut self, tables: &Tables, workers: Vec<WorkerTimeline>) {
        self.workers.extend(workers);
        self.density.extend(&tables.density);
        self.missing_lines.add(tables);
        for process in &tables.processes {
            let samples = process.samples.iter().filter(|it| tables.stacks.get(it.stack).is_some());
            self.sample_times.extend(samples.map(|sample| sample.time.start));
            self.has_memory_profiles |= process.memory.values().any(|it| !it.profiles.is_empty());
        }
    }

    /// Adds what is known only once all ranks have been compared.
    pub(in crate::analysis) fn finish(&mut self, matches: &Matches, extent: Interval) {
        let mut late_ranks = BTreeMap::<WorkerId, Vec<(Interval, WorkerId)>>::new();
        for rank in &matches.ranks {
            let kernels = rank.kernels.iter().filter(|kernel| !kernel.is_on_host);
            late_ranks.entry(rank.id).or_default().extend(kernels.filter_map(|kernel| {
                let (wait, last) = matches.wait_of(kernel)?;
                let start = kernel.time.start;
                Some((Interval::new(start, start + wait), matches.ranks[last].id))
            }));
        }
        for worker in &mut self.workers {
            let mut waits = late_ranks.remove(&worker.id).unwrap_or_default();
            waits.sort();
            worker.waits.add_communication(&IntervalMap::new(waits));
        }
        self.workers.sort_by_key(|worker| worker.id);
        self.extent = extent;
    }

    pub(super) fn worker(&self, id: WorkerId) -> Option<&WorkerTimeline> {
        self.workers.iter().find(|worker| worker.id == id)
    }
}
