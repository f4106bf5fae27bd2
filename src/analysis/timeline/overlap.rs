//! When a GPU communicated, and whether it computed at the same time.

use super::view::View;
use crate::analysis::interval_map::IntervalMap;
use crate::analysis::tables::rows::{StandInRow, WorkRow};
use crate::trace::activity::{Interval, Nanos};

/// The times of the work that communicates, and of the kernels that do not.
pub struct Overlap<'a> {
    pub communication: IntervalMap<&'a WorkRow>,
    compute: IntervalMap<()>,
}

impl<'a> Overlap<'a> {
    /// Takes work in order of start.
    pub fn of(view: &View<'a>, works: impl Iterator<Item = &'a WorkRow>) -> Self {
        let tables = view.tables;
        // Nothing asks about compute in a trace with no communication, so no memory is spent on it.
        if !tables.has_communication {
            return Self { communication: IntervalMap::new([]), compute: IntervalMap::new([]) };
        }
        let mut communication = Vec::new();
        let compute = IntervalMap::new(works.filter_map(|work| {
            if tables.type_of(work).is_communication {
                communication.push((tables.communication_time(work), work));
                return None;
            }
            if tables.is_kernel(work) { Some((work.time, ())) } else { None }
        }));
        Self { communication: IntervalMap::new(communication), compute }
    }

    /// Returns the communication of a sample's own nodes, in parts that do not overlap.
    pub fn communication_in(
        &self,
        sample: &StandInRow,
    ) -> impl Iterator<Item = (Interval, &'a WorkRow)> {
        let (entries, launch) = (self.communication.entries(), sample.nodes[0].1.launch);
        let first = entries.partition_point(|(time, _)| time.start < sample.time.start);
        let during = entries[first..].iter().take_while(|(time, _)| time.start < sample.time.end);
        during.copied().filter(move |(_, work)| work.launch == launch)
    }

    /// Calls `visit` with each part of `time` that is exposed, which means that no kernel computed.
    pub fn for_each_exposed(&self, time: Interval, mut visit: impl FnMut(Interval)) {
        self.compute.split(time, |part, kernel| {
            if kernel.is_none() {
                visit(part);
            }
        });
    }

    /// Returns for how much of `time` no kernel computed.
    pub fn exposed_time(&self, time: Interval) -> Nanos {
        let mut exposed = 0;
        self.for_each_exposed(time, |part| exposed += part.duration());
        exposed
    }
}
