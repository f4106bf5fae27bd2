//! Finds the streams and the threads on which a worker's steady steps ran. The others were used only
//! during start-up, or hardly at all.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rustc_hash::FxHashSet;

use crate::analysis::statistics::add_saturating;
use crate::analysis::tables::rows::{ProcessRow, Tables};
use crate::analysis::timeline::view::View;
use crate::analysis::timeline::worker::Worker;
use crate::trace::activity::{Interval, Nanos, ThreadId};

/// A stream counts as busy if it has this share of the busiest stream's time.
const MIN_SHARE_OF_BUSIEST: f64 = 0.02;
/// Another profiler's file has a slice for each call of Python's, and those nest about this deep.
const DEPTH_OF_PYTHON_CALLS: usize = 20;

/// The rows that are worth showing first.
#[derive(Debug)]
pub struct BusyRows {
    /// The busiest stream comes first.
    pub streams: Vec<BusyStream>,
    /// This has the thread that launched the most, and how deep the slices on its row nest.
    pub launching_thread: Option<(ThreadId, usize)>,
    pub sampled_thread: Option<ThreadId>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BusyStream {
    pub number: u64,
    /// Whether some of its work overlaps other work, and so lies in a further lane.
    pub has_lanes: bool,
    pub communicates: bool,
    busy: Nanos,
    last_end: Nanos,
}

impl BusyRows {
    pub fn of(view: &View<'_>, worker: &Worker<'_>) -> Self {
        let (tables, steady) = (view.tables, worker.steps.steady_span());
        let is_steady = |time: Interval| time.touches(steady);
        let (mut streams, mut launches) = (BTreeMap::new(), BTreeMap::<u32, u64>::new());
        for work in view.works_in_scope(worker.list).filter(|work| is_steady(work.time)) {
            let number = tables.stream_of(work).number;
            let stream =
                streams.entry(number).or_insert(BusyStream { number, ..Default::default() });
            stream.has_lanes |= work.time.start < stream.last_end;
            stream.communicates |= tables.type_of(work).is_communication;
            stream.last_end = stream.last_end.max(work.time.end);
            add_saturating(&mut stream.busy, work.time.duration());
            // Autograd's thread launches the most, but only on behalf of another.
            if let Some(launch) =
                tables.launch_of(work).filter(|it| !tables.thread_of(it).is_autograd)
            {
                *launches.entry(launch.thread).or_default() += 1;
            }
        }
        let mut streams = Vec::from_iter(streams.into_values());
        streams.sort_by_key(|stream| Reverse(stream.busy));
        let least = streams.first().map_or(0.0, |most| most.busy as f64 * MIN_SHARE_OF_BUSIEST);
        streams.retain(|stream| stream.busy as f64 >= least);

        let (process, mut sampled) = (&tables.processes[worker.process], BTreeMap::new());
        for sample in process.samples.iter().filter(|sample| is_steady(sample.time)) {
            add_saturating(sampled.entry(sample.thread).or_default(), sample.time.duration());
        }
        let (launcher, id_of) =
            (largest(&launches), |thread: u32| tables.threads[thread as usize].id);
        let sampled_launcher = launcher.filter(|thread| sampled.contains_key(thread));
        Self {
            streams,
            launching_thread: launcher.map(|it| (id_of(it), depth_of_row(tables, process, it))),
            sampled_thread: sampled_launcher.or(largest(&sampled)).map(id_of),
        }
    }
}

fn largest(sums: &BTreeMap<u32, u64>) -> Option<u32> {
    sums.iter().max_by_key(|&(_, sum)| sum).map(|(&thread, _)| thread)
}

/// Counts a thread's deepest ranges, the call inside them, and what may lie inside that call.
fn depth_of_row(tables: &Tables, process: &ProcessRow, thread: u32) -> usize {
    if !process.function_calls.is_empty() {
        return DEPTH_OF_PYTHON_CALLS;
    }
    let calls = process.calls.iter().filter(|call| call.thread == thread);
    let ranges = FxHashSet::from_iter(calls.map(|call| call.range)).into_iter();
    ranges.map(|range| tables.ranges.ancestry(range).count()).max().unwrap_or(0) + 2
}
