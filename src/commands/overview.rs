//! Sums a Perfetto trace up in one quick pass, for the summary of `record --system`.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::Path;

use crate::read::decode::{self, Contents, DecodeError, Placement};
use crate::trace::activity::{Counts, Numbers, Process, notes};
use crate::trace::correlate::{Anchor, Item, RecordingId, Recordings};
use crate::trace::pipeline::WorkTotals;
use crate::trace::proto::collector::Summary;

/// What our recordings in a trace hold.
#[derive(Default)]
pub struct TraceOverview {
    pub contents: Contents,
    pub works: u64,
    recordings: Vec<RecordingOverview>,
}

#[derive(Default)]
struct RecordingOverview {
    process: Process,
    tally: WorkTotals,
    has_activity: bool,
    notes: BTreeSet<String>,
}

impl TraceOverview {
    pub fn of_file(path: &Path) -> Result<Self, DecodeError> {
        let (mut file, mut overview) = (File::open(path)?, Self::default());
        overview.contents = decode::decode(
            &mut file,
            Placement::AsRecorded,
            &mut Numbers::default(),
            &mut overview,
        )?;
        Ok(overview)
    }

    /// Returns the busy time and the top kernels of each recording.
    pub fn summaries(&mut self) -> Vec<Summary> {
        let summary = |recording: &mut RecordingOverview| Summary {
            counters_missing: recording
                .note_starting_with(notes::COUNTERS_MISSING)
                .map(str::to_owned),
            ..recording.tally.summary(0, &Counts::default())
        };
        self.recordings.iter_mut().map(summary).collect()
    }

    /// Returns the active processes that lack the mark of one `record --system`.
    pub fn processes_not_started_by(&self, mark: &str) -> impl Iterator<Item = &Process> {
        let note = format!("{}{mark}", notes::STARTED_BY);
        let active = self.recordings.iter().filter(|recording| recording.has_activity);
        let others = active.filter(move |recording| recording.note_starting_with(&note).is_none());
        others.map(|recording| &recording.process)
    }
}

impl RecordingOverview {
    fn note_starting_with(&self, start: &str) -> Option<&str> {
        self.notes.iter().map(String::as_str).find(|note| note.starts_with(start))
    }
}

impl Recordings for TraceOverview {
    fn open(&mut self, process: Process) -> RecordingId {
        self.recordings.push(RecordingOverview { process, ..RecordingOverview::default() });
        RecordingId(self.recordings.len() - 1)
    }

    fn emit(&mut self, id: RecordingId, item: Item<'_>) -> Option<Anchor> {
        let recording = &mut self.recordings[id.0];
        recording.has_activity |= item.is_program_activity();
        if let Item::Mark { name, .. } = item
            && item.is_note()
        {
            recording.notes.insert(name.to_owned());
        }
        if let Item::Work(work, _) = item {
            self.works += 1;
            recording.tally.add(work);
        }
        Some(Anchor { time: item.time(), ..Anchor::default() })
    }
}
