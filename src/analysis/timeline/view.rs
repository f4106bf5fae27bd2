//! The tables as the user's scope sees them, with their work listed by GPU, worker and stream.
//!
//! Work that is out of scope still counts as keeping its GPU busy, so the lists have all work.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, ensure};

use super::shared_gpu::SharedGpu;
use crate::analysis::interval_map::IntervalMap;
use crate::analysis::scope::Scope;
use crate::analysis::tables::rows::{CallRow, ProcessRow, ReplayRow, StreamRow, Tables, WorkRow};
use crate::analysis::tables::weights::WeightedWork;
use crate::analysis::tables::windows::Windows;
use crate::trace::activity::{Interval, Nanos};

/// A process's calls are gone through once for each of its GPUs. No machine has nearly this many.
const MAX_GPUS_OF_A_PROCESS: usize = 256;
pub const ALL_TIME: Interval = Interval { start: 0, end: Nanos::MAX };

/// Tables and a scope together. A copy shares the lists, and so costs next to nothing.
#[derive(Clone)]
pub struct View<'a> {
    pub tables: &'a Tables,
    /// The time between `--from` and `--to`.
    pub time_in_scope: Interval,
    /// For each process, the times at which its calls are in scope.
    host_times_in_scope: Arc<Vec<IntervalMap<()>>>,
    pub gpus: Arc<[WorkList]>,
    /// Each of these has the work of one process on one GPU.
    pub workers: Arc<[WorkList]>,
    pub streams: Arc<[WorkList]>,
    /// For each process, the number of GPUs on which it has work.
    gpu_counts: Arc<[usize]>,
    /// The key is the number of a GPU that has several workers.
    shared_gpus: Arc<BTreeMap<u32, SharedGpu>>,
}

/// The work of one GPU, of one process on it, or of one stream of that process.
pub struct WorkList {
    pub gpu: u32,
    pub process: Option<usize>,
    pub stream: Option<u64>,
    /// These are indexes into the tables' work, in order of start.
    pub works: Vec<u32>,
    /// The times at which recording began again after a pause.
    resumptions: Arc<[Nanos]>,
}

impl WorkList {
    /// Returns the recorded window that holds `time`, together with the pause after it.
    pub fn window_at(&self, time: Nanos) -> Interval {
        self.window(self.resumptions.partition_point(|&resumed| resumed <= time))
    }

    /// Returns all the windows in order. They cover all time, and most traces have only one.
    pub fn windows(&self) -> impl Iterator<Item = Interval> {
        (0..=self.resumptions.len()).map(|index| self.window(index))
    }

    fn window(&self, index: usize) -> Interval {
        let start = index.checked_sub(1).map_or(0, |previous| self.resumptions[previous]);
        Interval::new(start, self.resumptions.get(index).copied().unwrap_or(Nanos::MAX))
    }
}

impl<'a> View<'a> {
    /// `first_event` is the time from which `--from` and `--to` count, if other tables may have it.
    pub fn new(tables: &'a Tables, scope: &Scope, first_event: Option<Nanos>) -> Result<Self> {
        let first_event = first_event.unwrap_or(tables.extent.unwrap_or_default().start);
        let start = scope.from.map_or(0, |from| first_event.saturating_add(from));
        let end = first_event.saturating_add(scope.to.unwrap_or(Nanos::MAX));

        let mut by_start = Vec::from_iter(0..tables.works.len() as u32);
        by_start.sort_by_key(|&index| tables.works[index as usize].time.start);
        let mut gpus = list_work(tables, &by_start, |_| (None, None));
        let mut workers = list_work(tables, &by_start, |stream| (Some(stream.process), None));
        let mut streams = list_work(tables, &by_start, |row| (Some(row.process), Some(row.number)));
        let gpu_counts = count_gpus(tables, &workers)?.into();
        let of_process = Vec::from_iter(tables.processes.iter().map(|row| resumptions(&[row])));
        for list in workers.iter_mut().chain(&mut streams) {
            if let Some(process) = list.process {
                list.resumptions = of_process[process].clone();
            }
        }
        let shared_gpus = note_pauses_and_sharing(tables, &mut gpus, &workers);
        Ok(Self {
            tables,
            time_in_scope: Interval::new(start, end),
            host_times_in_scope: Arc::new(
                tables.processes.iter().map(|row| host_times(row, scope)).collect(),
            ),
            gpus: gpus.into(),
            workers: workers.into(),
            streams: streams.into(),
            gpu_counts,
            shared_gpus: Arc::new(shared_gpus),
        })
    }

    /// Returns this view without the limits of `--from` and `--to`.
    pub fn at_all_times(&self) -> Self {
        Self { time_in_scope: ALL_TIME, ..self.clone() }
    }

    /// Leaves out of scope all that `process` called and launched before `start`.
    pub fn leave_out_before(&mut self, process: usize, start: Nanos) {
        let later = Interval::new(start, Nanos::MAX);
        let times = self.host_times_in_scope[process].entries().iter();
        let times = IntervalMap::new(times.map(|&(time, ())| (time.intersection(later), ())));
        Arc::make_mut(&mut self.host_times_in_scope)[process] = times;
    }

    pub fn has_several_gpus(&self, process: usize) -> bool {
        self.gpu_counts[process] > 1
    }

    /// Returns `None` for a GPU that only one process uses.
    pub fn shared_gpu(&self, gpu: u32) -> Option<&SharedGpu> {
        self.shared_gpus.get(&gpu)
    }

    /// Returns when the part of the scope that holds `work` began, or `None` if it is out of scope.
    #[inline]
    pub fn in_scope_since(&self, work: &WorkRow) -> Option<Nanos> {
        let process = self.tables.stream_of(work).process;
        self.scope_start(process, work.time, || self.tables.launch_time(work))
    }

    #[inline]
    pub fn is_in_scope(&self, work: &WorkRow) -> bool {
        self.in_scope_since(work).is_some()
    }

    #[inline]
    pub fn is_call_in_scope(&self, process: usize, call: &CallRow) -> bool {
        self.is_host_time_in_scope(process, call.time)
    }

    #[inline]
    pub fn is_host_time_in_scope(&self, process: usize, time: Interval) -> bool {
        self.scope_start(process, time, || time.start).is_some()
    }

    #[inline]
    fn scope_start(
        &self,
        process: usize,
        time: Interval,
        time_on_host: impl Fn() -> Nanos,
    ) -> Option<Nanos> {
        if time.end < self.time_in_scope.start || time.start > self.time_in_scope.end {
            return None;
        }
        let chosen = match self.host_times_in_scope[process].entries() {
            // This is the usual case, and it spares looking the launch up.
            [(ALL_TIME, ())] => ALL_TIME,
            chosen => {
                let time = time_on_host();
                let &(next, ()) =
                    chosen.get(chosen.partition_point(|(part, ())| part.end <= time))?;
                if next.start > time {
                    return None;
                }
                next
            }
        };
        Some(chosen.start.max(self.time_in_scope.start))
    }

    /// Returns all the work that is in scope, on any GPU.
    pub fn works(&self) -> impl Iterator<Item = &'a WorkRow> {
        self.tables.works.iter().filter(|work| self.is_in_scope(work))
    }

    /// Returns the same work, with the samples of graphs scaled up to their replays in scope.
    pub fn weighted_works(&self) -> impl Iterator<Item = WeightedWork<'a>> {
        let works = &self.tables.works;
        let indexes = 0..works.len() as u32;
        self.tables.weigh(indexes.filter(|&index| self.is_in_scope(&works[index as usize])))
    }

    /// Returns the indexes of a list's work that is in scope, in order of start.
    pub fn indexes_in_scope(&self, list: &WorkList) -> impl Iterator<Item = u32> + Clone {
        let indexes = list.works.iter().copied();
        indexes.filter(|&index| self.is_in_scope(&self.tables.works[index as usize]))
    }

    /// Returns a list's replays of sampled graphs that are in scope, each after its first work.
    pub fn replays_in_scope(&self, list: &WorkList) -> impl Iterator<Item = (u32, &'a ReplayRow)> {
        let indexes = if self.tables.replays.is_empty() { &[] } else { &list.works[..] };
        let replays = indexes.iter().filter_map(|&it| Some((it, self.tables.replay_of(it)?)));
        replays.filter(|(index, it)| it.first_work == *index && self.is_in_scope(&it.whole))
    }

    /// Returns all of a list's work in order of start, whether it is in scope or not.
    pub fn all_works<'b>(
        &self,
        list: &'b WorkList,
    ) -> impl Iterator<Item = &'a WorkRow> + use<'a, 'b> {
        self.rows(&list.works)
    }

    /// Returns a list's work that is in scope, in order of start.
    pub fn works_in_scope(&self, list: &WorkList) -> impl Iterator<Item = &'a WorkRow> {
        self.all_works(list).filter(|work| self.is_in_scope(work))
    }

    /// Returns all of a list's work that starts in `window`, whether it is in scope or not.
    pub fn works_in_window<'b>(
        &self,
        list: &'b WorkList,
        window: Interval,
    ) -> impl Iterator<Item = &'a WorkRow> + use<'a, 'b> {
        self.rows(self.indexes_in_window(list, window))
    }

    /// Returns the indexes of a list's work that is in scope, in the order of its launches.
    pub fn indexes_by_launch(&self, list: &WorkList) -> Vec<u32> {
        let mut indexes = Vec::with_capacity(list.works.len());
        // The tables have each window's work in that order, but may have the windows in any.
        for window in list.windows() {
            let first = indexes.len();
            indexes.extend(self.indexes_in_window(list, window));
            indexes[first..].sort();
        }
        indexes.retain(|&index| self.is_in_scope(&self.tables.works[index as usize]));
        indexes
    }

    fn indexes_in_window<'b>(&self, list: &'b WorkList, window: Interval) -> &'b [u32] {
        let started_before = |time: Nanos| {
            list.works.partition_point(|&index| self.tables.works[index as usize].time.start < time)
        };
        let end =
            if window.end == Nanos::MAX { list.works.len() } else { started_before(window.end) };
        &list.works[started_before(window.start)..end]
    }

    fn rows<'b>(&self, indexes: &'b [u32]) -> impl Iterator<Item = &'a WorkRow> + use<'a, 'b> {
        let works = &self.tables.works;
        indexes.iter().map(move |&index| &works[index as usize])
    }
}

fn count_gpus(tables: &Tables, workers: &[WorkList]) -> Result<Vec<usize>> {
    let mut counts = vec![0; tables.processes.len()];
    for process in workers.iter().filter_map(|list| list.process) {
        counts[process] += 1;
    }
    let most = counts.iter().copied().max().unwrap_or(0);
    ensure!(
        most <= MAX_GPUS_OF_A_PROCESS,
        "one of its processes uses {most} GPUs, and the limit is {MAX_GPUS_OF_A_PROCESS}"
    );
    Ok(counts)
}

/// Gives each GPU the pauses of its workers, and returns the GPUs that have several workers.
fn note_pauses_and_sharing(
    tables: &Tables,
    gpus: &mut [WorkList],
    workers: &[WorkList],
) -> BTreeMap<u32, SharedGpu> {
    let mut shared_gpus = BTreeMap::new();
    for (gpu, workers) in gpus.iter_mut().zip(workers.chunk_by(|one, other| one.gpu == other.gpu)) {
        let processes = workers.iter().filter_map(|list| Some(&tables.processes[list.process?]));
        gpu.resumptions = resumptions(&Vec::from_iter(processes));
        if workers.len() > 1 {
            let works = gpu.works.iter().map(|&index| &tables.works[index as usize]);
            let works = works.map(|work| (work.time, tables.stream_of(work).process));
            shared_gpus.insert(gpu.gpu, SharedGpu::new(works));
        }
    }
    shared_gpus
}

/// Returns the times at which a process's calls are in scope.
fn host_times(process: &ProcessRow, scope: &Scope) -> IntervalMap<()> {
    if !scope.includes_process(&process.identity) {
        IntervalMap::new([])
    } else if scope.range.is_some() {
        let chosen = process.ranges.iter().filter(|range| range.is_chosen_range);
        IntervalMap::new(chosen.map(|range| (range.time, ())))
    } else {
        IntervalMap::new([(ALL_TIME, ())])
    }
}

/// Returns the ends of the pauses in which none of `processes` was recorded. The time between one
/// process's end and another's start is no pause, since a recording of both would have covered it.
fn resumptions(processes: &[&ProcessRow]) -> Arc<[Nanos]> {
    let windows_of = |process: &&ProcessRow| process.windows.intervals().to_vec();
    let lifetime_of = |process| windows_of(process).into_iter().reduce(Interval::union);
    let recorded = Windows::new(processes.iter().flat_map(windows_of));
    let lifetimes = Windows::new(processes.iter().filter_map(lifetime_of));
    let is_pause =
        |pair: &&[Interval]| lifetimes.index_at(pair[0].end) == lifetimes.index_at(pair[1].start);
    recorded.intervals().windows(2).filter(is_pause).map(|pair| pair[1].start).collect()
}

/// Divides the work by its GPU and by what `process_and_stream` says of its stream, in that order.
fn list_work(
    tables: &Tables,
    by_start: &[u32],
    process_and_stream: impl Fn(&StreamRow) -> (Option<usize>, Option<u64>),
) -> Vec<WorkList> {
    let keys = Vec::from_iter(tables.streams.iter().map(|row| (row.gpu, process_and_stream(row))));
    let mut indexes = BTreeMap::from_iter(keys.iter().map(|&key| (key, 0)));
    let mut lists = Vec::new();
    for (&(gpu, (process, stream)), index) in &mut indexes {
        *index = lists.len();
        lists.push(WorkList {
            gpu,
            process,
            stream,
            works: Vec::new(),
            resumptions: Arc::default(),
        });
    }
    let list_of_stream = Vec::from_iter(keys.iter().map(|key| indexes[key]));
    for &index in by_start {
        lists[list_of_stream[tables.works[index as usize].stream as usize]].works.push(index);
    }
    lists
}
