//! What the page draws of the memory of one process on one GPU.

use crate::analysis::memory::usage::MemoryInScope;
use crate::analysis::tables::call_tree::CallTree;
use crate::analysis::time_span::TimeSpan;
use crate::analysis::timeline::worker::WorkerId;
use crate::analysis::totals::flames::{FlameBox, memory_flame_graph};
use crate::trace::activity::memory::MemoryCounter;
use crate::trace::activity::{Interval, Nanos};

const COLUMNS: usize = 400;

/// Memory over time, in columns of equal length, and the flame graph of its peak.
#[derive(Debug)]
pub struct MemoryPicture {
    pub worker: WorkerId,
    pub span: TimeSpan,
    /// These have the lowest and the highest value in each column.
    pub allocated: Vec<[u64; 2]>,
    /// This is empty unless PyTorch's allocator was followed.
    pub reserved: Vec<[u64; 2]>,
    pub flame_graph: Vec<FlameBox>,
}

impl MemoryPicture {
    pub fn of(memory: &MemoryInScope<'_>, worker: WorkerId, tree: &CallTree) -> Self {
        let points = Vec::from_iter(memory.points());
        let times = points.iter().map(|&(time, _)| Interval::new(time, time));
        let span = times.reduce(Interval::union).unwrap_or_default();
        let reserved = memory.rows.and_then(|it| it.counters.get(&MemoryCounter::PyTorchReserved));
        let peak = memory.highest_profile();
        Self {
            worker,
            span: TimeSpan::new(span),
            allocated: columns(&points, span),
            reserved: reserved.map(|series| columns(&series.0, span)).unwrap_or_default(),
            flame_graph: peak.map(|it| memory_flame_graph(&it.holders, tree)).unwrap_or_default(),
        }
    }
}

fn columns(series: &[(Nanos, u64)], span: Interval) -> Vec<[u64; 2]> {
    let mut points = series.iter().peekable();
    let mut held = None;
    while let Some(&(_, bytes)) = points.next_if(|point| point.0 <= span.start) {
        held = Some(bytes);
    }
    let column = |number: usize| {
        let end =
            span.start + (u128::from(span.duration()) * number as u128 / COLUMNS as u128) as u64;
        let mut extremes = [held.unwrap_or(0); 2];
        while let Some(&(_, bytes)) = points.next_if(|point| point.0 <= end) {
            (held, extremes) = (Some(bytes), [extremes[0].min(bytes), extremes[1].max(bytes)]);
        }
        extremes
    };
    (1..=COLUMNS).map(column).collect()
}
