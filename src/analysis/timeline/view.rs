//! The part of a trace that the user asks about, and its work sorted into lanes.
//!
//! Work that is left out still counts as keeping its GPU busy.

use std::collections::BTreeMap;

use crate::analysis::interval_map::Cover;
use crate::analysis::tables::rows::{CallRow, Tables, WorkRow};
use crate::trace::activity::{Interval, KernelPatterns, Nanos, Process};

#[derive(Clone, Debug, Default)]
pub struct Scope {
    /// Both count from the first event.
    pub from: Option<Nanos>,
    pub to: Option<Nanos>,
    /// When that was, if it may be in another file.
    pub origin: Option<Nanos>,
    /// Only what was launched or called while a range of this name was open.
    pub range: Option<String>,
    /// Only these processes, if either list has any.
    pub ranks: Vec<u32>,
    pub pids: Vec<u32>,
    /// The name of the range that is one step.
    pub step: Option<String>,
    /// More kernels that communicate.
    pub communication: KernelPatterns,
}

pub struct View<'a> {
    pub tables: &'a Tables,
    pub window: Interval,
    /// For each process, the times on the host that are asked about.
    chosen: Vec<Cover<()>>,
    pub gpus: Vec<Lane>,
    /// One process's share of one GPU, which is what has steps.
    pub workers: Vec<Lane>,
    pub streams: Vec<Lane>,
}

pub struct Lane {
    pub gpu: u32,
    pub process: Option<usize>,
    pub stream: Option<u64>,
    /// In order of start.
    pub works: Vec<u32>,
}

impl<'a> View<'a> {
    pub fn new(tables: &'a Tables, scope: &Scope) -> Self {
        let origin = scope.origin.unwrap_or(tables.extent.unwrap_or_default().start);
        let start = scope.from.map_or(0, |from| origin.saturating_add(from));
        let chosen = tables.processes.iter().map(|process| match scope.range {
            _ if !scope.has_process(&process.identity) => Cover::new([]),
            Some(_) => Cover::new(
                process.ranges.iter().filter(|it| it.is_chosen_range).map(|it| (it.time, ())),
            ),
            None => Cover::new([(Interval::new(0, Nanos::MAX), ())]),
        });
        let mut by_start = Vec::from_iter(0..tables.works.len() as u32);
        by_start.sort_by_key(|&index| tables.works[index as usize].time.start);
        Self {
            tables,
            window: Interval::new(start, origin.saturating_add(scope.to.unwrap_or(Nanos::MAX))),
            chosen: chosen.collect(),
            gpus: lanes(tables, &by_start, |_, _| (None, None)),
            workers: lanes(tables, &by_start, |process, _| (Some(process), None)),
            streams: lanes(tables, &by_start, |process, stream| (Some(process), Some(stream))),
        }
    }

    /// From when the question covers `work`. None if it is left out.
    #[inline]
    pub fn covers_since(&self, work: &WorkRow) -> Option<Nanos> {
        let process = self.tables.stream_of(work).process;
        self.since(process, work.time, || self.tables.launch_time(work))
    }

    #[inline]
    pub fn has(&self, work: &WorkRow) -> bool {
        self.covers_since(work).is_some()
    }

    #[inline]
    pub fn has_call(&self, process: usize, call: &CallRow) -> bool {
        self.since(process, call.time, || call.time.start).is_some()
    }

    #[inline]
    fn since(&self, process: usize, time: Interval, on_host: impl Fn() -> Nanos) -> Option<Nanos> {
        if time.end < self.window.start || time.start > self.window.end {
            return None;
        }
        let chosen = match self.chosen[process].stretches() {
            [(all @ Interval { start: 0, end: Nanos::MAX }, ())] => all,
            stretches => {
                let time = on_host();
                let (next, ()) = stretches.get(stretches.partition_point(|it| it.0.end <= time))?;
                (next.start <= time).then_some(next)?
            }
        };
        Some(chosen.start.max(self.window.start))
    }

    /// The work that is asked about, in the order of its launches.
    pub fn works(&self) -> impl Iterator<Item = &'a WorkRow> {
        self.tables.works.iter().filter(|work| self.has(work))
    }

    /// All of a lane's work, asked about or not.
    pub fn all_in<'b>(&self, lane: &'b Lane) -> impl Iterator<Item = &'a WorkRow> + use<'a, 'b> {
        let works = &self.tables.works;
        lane.works.iter().map(move |&index| &works[index as usize])
    }

    pub fn works_in(&self, lane: &Lane) -> impl Iterator<Item = &'a WorkRow> {
        self.all_in(lane).filter(|work| self.has(work))
    }
}

impl Scope {
    fn has_process(&self, process: &Process) -> bool {
        (self.ranks.is_empty() && self.pids.is_empty())
            || self.pids.contains(&process.pid)
            || process.rank.is_some_and(|rank| self.ranks.contains(&rank))
    }
}

fn lanes(
    tables: &Tables,
    by_start: &[u32],
    identify: impl Fn(usize, u64) -> (Option<usize>, Option<u64>),
) -> Vec<Lane> {
    let keys =
        Vec::from_iter(tables.streams.iter().map(|it| (it.gpu, identify(it.process, it.number))));
    let mut indexes = BTreeMap::from_iter(keys.iter().map(|&key| (key, 0)));
    let mut lanes = Vec::new();
    for (&(gpu, (process, stream)), index) in &mut indexes {
        *index = lanes.len();
        lanes.push(Lane { gpu, process, stream, works: Vec::new() });
    }
    let lane_of_stream = Vec::from_iter(keys.iter().map(|key| indexes[key]));
    for &index in by_start {
        lanes[lane_of_stream[tables.works[index as usize].stream as usize]].works.push(index);
    }
    lanes
}
