//! A quick pass over a file for its collectives alone, which keeps nothing else in memory.

use rustc_hash::FxHashMap;

use crate::analysis::ranks::matching::Member;
use crate::analysis::tables::collectives::Notebook;
use crate::analysis::timeline::worker::WorkerId;
use crate::trace::activity::{Collective, Interval, Process};
use crate::trace::correlate::{Anchor, Item, RecordingId, Recordings};

#[derive(Default)]
pub struct Census {
    pub processes: Vec<Process>,
    pub members: Vec<Member>,
    /// From the first record to the last.
    pub extent: Option<Interval>,
    indexes: FxHashMap<(RecordingId, u32), usize>,
    notebook: Notebook,
}

impl Recordings for Census {
    fn open(&mut self, process: Process) -> RecordingId {
        self.processes.push(process);
        RecordingId(self.processes.len() - 1)
    }

    fn emit(&mut self, recording: RecordingId, item: Item<'_>) -> Option<Anchor> {
        match item {
            Item::CounterSample(_) => return None,
            _ if item.is_note() => return None,
            Item::Work(work, _) if Collective::is_among(&work.args) => {
                let gpu = work.device.ordinal;
                let index = *self.indexes.entry((recording, gpu)).or_insert_with(|| {
                    let mut member = Member::default();
                    member.id = WorkerId::new(&self.processes[recording.0], gpu);
                    self.members.push(member);
                    self.members.len() - 1
                });
                self.members[index].visit(self.notebook.note(work), work.time);
            }
            _ => {}
        }
        item.time().widen(&mut self.extent);
        None
    }
}
