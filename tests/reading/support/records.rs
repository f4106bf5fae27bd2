//! The records in one of our traces, as our own decoder reads them.

use std::collections::{BTreeSet, HashMap};

use gpufetto::command_line::model::{Nanos, Process};
use gpufetto::test_support::readers::{Catalog, Plan, ReadOptions, Reader};
use gpufetto::test_support::records::{Args, CorrelationId, DeviceId, HostSample, Value};
use gpufetto::test_support::stages::{Anchor, Item, RecordingId, Recordings};

#[derive(Default)]
pub struct Records {
    /// Kernels, copies and fills are listed in the order of their launches.
    pub work: Vec<Work>,
    /// These are the calls, ranges, marks and other slices of the host.
    pub slices: Vec<Slice>,
    /// Each is the name of some work, and of the work or the call that waited for it.
    pub waits: Vec<(String, String)>,
    pub samples: Vec<HostSample>,
    processes: Vec<Process>,
    call_starts: HashMap<(RecordingId, CorrelationId), Nanos>,
}

pub struct Work {
    pub slice: Slice,
    pub pid: u32,
    pub gpu: DeviceId,
    pub stream: u64,
    /// The start of the call that has an arrow to this work.
    pub launch: Option<Nanos>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Slice {
    pub name: String,
    pub start: Nanos,
    pub end: Nanos,
    pub args: HashMap<String, Value>,
}

impl Records {
    pub fn read(trace: &[u8]) -> Self {
        let mut records = Self::default();
        read_into(trace, &mut records);
        records
    }

    pub fn work_names(&self) -> Vec<&str> {
        self.work.iter().map(|work| &*work.slice.name).collect()
    }

    pub fn count_slices(&self, name: &str) -> usize {
        self.slices.iter().filter(|slice| slice.name == name).count()
    }

    /// Counts the GPUs, the processes, and the work that has its launch.
    pub fn gpus_processes_and_launches(&self) -> [usize; 3] {
        let gpus = BTreeSet::from_iter(self.work.iter().map(|work| work.gpu));
        let pids = BTreeSet::from_iter(self.work.iter().map(|work| work.pid));
        [gpus.len(), pids.len(), self.work.iter().filter_map(|work| work.launch).count()]
    }

    /// Returns each work's name and pid, and its launch in microseconds of the original file.
    pub fn launches(&self) -> Vec<(&str, u32, u64)> {
        let mut launches = Vec::from_iter(self.work.iter().map(|work| {
            let since_base_time = work.launch.expect("it has a launch") % 1_000_000_000_000;
            (&*work.slice.name, work.pid, since_base_time / 1000)
        }));
        launches.sort();
        launches
    }

    fn note_waits(&mut self, awaited: &[Anchor], waiter: &str) {
        for anchor in awaited {
            let source = self.work[anchor.id as usize].slice.name.clone();
            self.waits.push((source, waiter.to_owned()));
        }
    }
}

/// Reads a file of any format.
pub(super) fn read_into(file: &[u8], recordings: &mut impl Recordings) {
    let plan = Plan::new(Catalog::in_memory(&[file]));
    let progress = indicatif::ProgressBar::hidden();
    Reader::new(ReadOptions::default(), &progress).read_plan(&plan, recordings).unwrap();
}

fn by_name(args: &Args) -> HashMap<String, Value> {
    let all = args.shared.as_deref().unwrap_or_default().iter().chain(&args.own);
    all.map(|arg| (arg.name.to_string(), arg.value.clone())).collect()
}

impl Recordings for Records {
    fn open(&mut self, process: Process) -> RecordingId {
        self.processes.push(process);
        RecordingId(self.processes.len() - 1)
    }

    fn emit(&mut self, recording: RecordingId, item: Item<'_>) -> Option<Anchor> {
        let time = item.time();
        let slice = |name: &str, args: &Args| Slice {
            name: name.to_owned(),
            start: time.start,
            end: time.end,
            args: by_name(args),
        };
        let anchor = Anchor { id: self.work.len() as u64, track: 0, time };
        match item {
            Item::Work(work, links) => {
                let call = self.call_starts.get(&(recording, links.id.correlation));
                self.work.push(Work {
                    slice: slice(&work.name, &work.args),
                    pid: self.processes[recording.0].pid,
                    gpu: work.device,
                    stream: work.stream.number,
                    launch: if links.with_launch { call.copied() } else { None },
                });
                self.note_waits(links.awaited, &work.name);
            }
            Item::Call(call, links) => {
                if let Some(work) = links.launched {
                    self.call_starts.insert((recording, work.correlation), time.start);
                }
                self.slices.push(slice(&call.name, &call.args));
                self.note_waits(links.awaited.as_slice(), &call.name);
            }
            Item::Slice(other) => self.slices.push(slice(&other.name, &other.args)),
            Item::HostSample(sample) => self.samples.push(sample.clone()),
            Item::Mark { name, args, .. }
            | Item::RangeBegin { name, args, .. }
            | Item::RangeEnd { name, args, .. } => self.slices.push(slice(name, args)),
            _ => {}
        }
        Some(anchor)
    }
}
