//! Estimates what CUPTI adds to the calls that launch work. No record gives that time.

use super::graph_cost::{UNTRACED_GRAPH_LAUNCH, most_tracing_of_graph};
use super::suspect::Suspect;
use super::waste::{Blame, Waste};
use crate::analysis::tables::rows::{CallRow, ProcessRow, Tables};
use crate::trace::activity::{Interval, Nanos, Role};

/// CUPTI is blamed for no more of one launch than this. A longer call is slow for another reason,
/// such as a full queue.
const MAX_TRACING_OF_A_LAUNCH: Nanos = 3_000;

/// Returns CUPTI's part of `call`, if that call launches a CUDA graph.
pub fn of_graph_launch(tables: &Tables, call: &CallRow) -> Option<Interval> {
    if !is_cuda_call(tables, call, Role::LaunchGraph) {
        return None;
    }
    let first = call.work.get()?;
    let works = &tables.works[first..];
    let most = most_tracing_of_graph(match tables.replay_of(first as u32) {
        Some(replay) => tables.sample_of(replay).nodes.len(),
        None => works.iter().take_while(|work| work.launch == works[0].launch).count(),
    });
    let start = call.time.start.saturating_add(UNTRACED_GRAPH_LAUNCH);
    Some(call.time.intersection(Interval::new(start, start.saturating_add(most))))
}

/// Goes through one process's launches of single kernels in order of time.
pub struct TracedLaunches<'a> {
    tables: &'a Tables,
    /// These calls have not been reached yet.
    coming: &'a [CallRow],
    /// This is the blame for the tracing of the latest launch that has been counted.
    pub blame: Option<Blame>,
}

impl<'a> TracedLaunches<'a> {
    pub fn new(tables: &'a Tables, process: &'a ProcessRow) -> Self {
        Self { tables, coming: &process.calls, blame: None }
    }

    /// Moves on to `time`, and returns what CUPTI added to the launches of `thread` on the way.
    /// Tracing makes a launch about 50% longer, on fast and slow hosts alike, so a third of the
    /// call is CUPTI's.
    #[inline]
    pub fn advance(&mut self, time: Nanos, thread: Option<u32>) -> Nanos {
        let mut added = 0;
        while let [call, later @ ..] = self.coming
            && call.time.start < time
        {
            self.coming = later;
            if Some(call.thread) == thread
                && !call.is_nested
                && is_cuda_call(self.tables, call, Role::LaunchKernel)
            {
                added += (call.time.duration() / 3).min(MAX_TRACING_OF_A_LAUNCH);
                self.blame = Some(Blame::on_host(Waste::Tracer, Suspect::of_call(call).anywhere()));
            }
        }
        added
    }
}

#[inline]
fn is_cuda_call(tables: &Tables, call: &CallRow, role: Role) -> bool {
    let call_type = tables.call_type_of(call);
    call_type.role == role && call_type.name.starts_with("cu")
}
