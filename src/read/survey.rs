//! One quick pass over any Perfetto trace, for what our recordings in it hold.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use rustc_hash::FxHashMap;

use crate::read::decode::{self, Contents, DecodeError, Placement};
use crate::trace::activity::{Counts, DeviceId, Fact, Interval, Numbers, Process, notes};
use crate::trace::correlate::{Anchor, Item, RecordingId, Recordings};
use crate::trace::pipeline::Tally;
use crate::trace::proto::collector::Summary;

#[derive(Default)]
pub struct Survey {
    pub contents: Contents,
    /// From the first record to the last, and the same with our notes.
    pub extent: Option<Interval>,
    pub bounds: Option<Interval>,
    /// From the first work's start to the last one's end.
    pub work_span: Option<Interval>,
    pub works: u64,
    pub gpus: BTreeSet<u32>,
    /// The pid and the thread id behind the first launch.
    pub first_launcher: Option<(u32, u32)>,
    recordings: Vec<Surveyed>,
    machine_indexes: FxHashMap<(RecordingId, DeviceId), u32>,
}

#[derive(Default)]
struct Surveyed {
    process: Process,
    tally: Tally,
    has_records: bool,
    notes: BTreeSet<String>,
}

impl Survey {
    pub fn of_file(path: &Path) -> Result<Self, DecodeError> {
        Self::of(&mut File::open(path)?, Placement::AsRecorded)
    }

    /// Of how a file begins. None unless it is a Perfetto trace.
    pub fn of_head(path: &Path) -> Option<Self> {
        const HEAD_BYTES: u64 = 64 << 10;
        let packets = super::open_trace(path).ok()??;
        Self::of(&mut packets.take(HEAD_BYTES), Placement::AsRecorded).ok()
    }

    pub fn of(input: &mut (dyn Read + Send), placement: Placement) -> Result<Self, DecodeError> {
        let mut survey = Self::default();
        survey.contents = decode::decode(input, placement, &mut Numbers::default(), &mut survey)?;
        Ok(survey)
    }

    /// The busy time and the top kernels of each recording.
    pub fn summaries(&mut self) -> Vec<Summary> {
        let summary = |it: &mut Surveyed| Summary {
            counters_missing: it.note(notes::COUNTERS_MISSING).map(str::to_owned),
            ..it.tally.summary(0, &Counts::default())
        };
        self.recordings.iter_mut().map(summary).collect()
    }

    /// `mark` is that of a `record --system`.
    pub fn processes_not_started_by(&self, mark: &str) -> impl Iterator<Item = &Process> {
        let note = format!("{}{mark}", notes::STARTED_BY);
        let is_other = move |it: &&Surveyed| it.has_records && it.note(&note).is_none();
        self.recordings.iter().filter(is_other).map(|recording| &recording.process)
    }
}

impl Surveyed {
    fn note(&self, start: &str) -> Option<&str> {
        self.notes.iter().map(String::as_str).find(|note| note.starts_with(start))
    }
}

impl Recordings for Survey {
    fn open(&mut self, process: Process) -> RecordingId {
        self.recordings.push(Surveyed { process, ..Surveyed::default() });
        RecordingId(self.recordings.len() - 1)
    }

    fn learn(&mut self, recording: RecordingId, fact: &Fact) {
        if let Fact::Device(device) = fact {
            self.machine_indexes.insert((recording, device.id), device.machine_index);
        }
    }

    fn emit(&mut self, recording: RecordingId, item: Item<'_>) -> Option<Anchor> {
        let Surveyed { process, tally, has_records, notes } = &mut self.recordings[recording.0];
        item.time().widen(&mut self.bounds);
        match item {
            Item::Mark { name, .. } if item.is_note() => {
                notes.insert(name.to_owned());
                return None;
            }
            // They go on for as long as the recording does, whatever the program is doing.
            Item::CounterSample(_) => return None,
            Item::Work(work, _) => {
                self.works += 1;
                self.gpus.extend(self.machine_indexes.get(&(recording, work.device)));
                work.time.widen(&mut self.work_span);
                tally.add(work);
            }
            Item::Call(call, links) if links.launched.is_some() => {
                self.first_launcher.get_or_insert((process.pid, call.thread.0));
            }
            _ => {}
        }
        *has_records = true;
        item.time().widen(&mut self.extent);
        Some(Anchor { time: item.time(), ..Anchor::default() })
    }
}
