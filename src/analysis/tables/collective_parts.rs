//! Joins the kernels or copies of a collective that has several into one row.

use rustc_hash::FxHashMap;

use super::collectives::{CollectiveInterner, CollectiveNumber, InternedCollective};
use super::rows::{CollectiveRecord, CollectiveRow, Tables, WorkRow};
use crate::trace::activity::{DeviceId, Name, Timing, Work, WorkKind};

/// The collective of each rank whose further parts may still come. It is for one recording.
#[derive(Default)]
pub struct PartJoiner(FxHashMap<(DeviceId, Option<Name>), OpenCollective>);

struct OpenCollective {
    row: usize,
    number: CollectiveNumber,
    measured_parts: u32,
}

/// What some work that communicates does to the rows of collectives.
pub enum Joined {
    New(InternedCollective),
    /// The work is a later part of the collective in this row.
    Continues {
        row: usize,
        is_finished: bool,
    },
    /// The work is a later part of a collective whose start is not in the recording.
    Stray,
}

impl PartJoiner {
    /// Takes work in the order of its launches. `next_row` is the row that a new collective gets.
    pub fn add(
        &mut self,
        work: &Work,
        next_row: usize,
        interner: &mut CollectiveInterner,
    ) -> Joined {
        let (collective, part) = interner.intern_work(work);
        let Some(part) = part else { return Joined::New(collective) };
        let key = (work.device, collective.description.communicator.clone());
        let number = collective.number;
        let measured_parts = u32::from(work.timing == Timing::Measured);
        if part == 1 {
            self.0.insert(key, OpenCollective { row: next_row, number, measured_parts });
            return Joined::New(collective);
        }
        let Some(open) = self.0.get_mut(&key).filter(|open| open.number == number) else {
            return Joined::Stray;
        };
        open.measured_parts += measured_parts;
        let is_finished = Some(open.measured_parts) >= collective.description.parts;
        Joined::Continues { row: open.row, is_finished }
    }

    /// Adds work that communicates to its collective. `row` is about to be the last of the works.
    pub fn add_to_tables(
        &mut self,
        work: &Work,
        row: &WorkRow,
        process: usize,
        tables: &mut Tables,
        interner: &mut CollectiveInterner,
    ) {
        tables.has_communication = true;
        let rows = &mut tables.processes[process].collectives;
        match self.add(work, rows.len(), interner) {
            Joined::New(collective) => {
                let record = CollectiveRecord::Kernel(tables.works.len() as u32);
                rows.push(CollectiveRow { record, collective });
            }
            Joined::Continues { row: index, is_finished } => {
                let CollectiveRow { record, collective } = &mut rows[index];
                collective.is_finished = is_finished;
                collective.parts_end = collective.parts_end.max(row.time.end);
                if let CollectiveRecord::Kernel(first) = *record
                    && work.kind != WorkKind::Kernel
                {
                    let first = &tables.works[first as usize];
                    let key = (first.stream, first.time.start);
                    tables.copy_collective_ends.insert(key, collective.parts_end);
                }
            }
            Joined::Stray => {}
        }
    }
}
