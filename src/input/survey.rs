//! One quick pass over any Perfetto trace, for what our recordings in it hold.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use rustc_hash::FxHashMap;

use crate::activity::{Counts, DeviceId, Fact, Interval, Numbers, Process};
use crate::correlate::{Anchor, Item, RecordingId, Recordings};
use crate::decode::{self, Contents, DecodeError, Placement};
use crate::pipeline::Tally;
use crate::proto::collector::Summary;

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
    /// The pid and the figures of each recording.
    recordings: Vec<(u32, Tally)>,
    machine_indexes: FxHashMap<(RecordingId, DeviceId), u32>,
}

impl Survey {
    pub fn of_file(path: &Path) -> Result<Self, DecodeError> {
        Self::of(&mut File::open(path)?, Placement::AsRecorded)
    }

    pub fn of(input: &mut (dyn Read + Send), placement: Placement) -> Result<Self, DecodeError> {
        let mut survey = Self::default();
        survey.contents = decode::decode(input, placement, &mut Numbers::default(), &mut survey)?;
        Ok(survey)
    }

    /// The busy time and the top kernels of each recording.
    pub fn summaries(&mut self) -> Vec<Summary> {
        self.recordings.iter_mut().map(|(_, tally)| tally.summary(0, &Counts::default())).collect()
    }
}

impl Recordings for Survey {
    fn open(&mut self, process: Process) -> RecordingId {
        self.recordings.push((process.pid, Tally::default()));
        RecordingId(self.recordings.len() - 1)
    }

    fn learn(&mut self, recording: RecordingId, fact: &Fact) {
        if let Fact::Device(device) = fact {
            self.machine_indexes.insert((recording, device.id), device.machine_index);
        }
    }

    fn draw(&mut self, recording: RecordingId, item: Item<'_>) -> Option<Anchor> {
        let (pid, tally) = &mut self.recordings[recording.0];
        item.time().widen(&mut self.bounds);
        match item {
            _ if item.is_note() => return None,
            Item::Work(work, _) => {
                self.works += 1;
                self.gpus.extend(self.machine_indexes.get(&(recording, work.device)));
                work.time.widen(&mut self.work_span);
                tally.add(work);
            }
            Item::Call(call, links) if links.launched.is_some() => {
                self.first_launcher.get_or_insert((*pid, call.thread.0));
            }
            _ => {}
        }
        item.time().widen(&mut self.extent);
        Some(Anchor { time: item.time(), ..Anchor::default() })
    }
}
