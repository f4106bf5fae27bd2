//! Works out which GPU each synchronization waited for, in a process that has several.

use rustc_hash::FxHashMap;

use super::syncs::Synchronization;
use super::view::{View, WorkList};

/// Gives each of a process's `syncs` one of the GPUs in `lists`, which has the busiest first.
///
/// Our own traces say which work a call waited for. Without that, it is the last work that ended
/// during the call. A call in which none ended counts for the GPU that its thread used last.
pub fn assign(
    view: &View<'_>,
    process: usize,
    lists: &[&WorkList],
    syncs: &mut [Synchronization<'_>],
) {
    let (tables, process) = (view.tables, &view.tables.processes[process]);
    let works = lists.iter().flat_map(|list| view.all_works(list));
    let mut ends = Vec::from_iter(works.map(|work| (work.time.end, tables.stream_of(work).gpu)));
    ends.sort_unstable();
    let (mut calls, mut last_used) = (process.calls.iter().peekable(), FxHashMap::default());
    for sync in syncs {
        let (thread, time) = (sync.call.thread, sync.call.time);
        while let Some(call) = calls.next_if(|call| call.time.start < time.start) {
            if let Some(work) = tables.work_at(call.work) {
                last_used.insert(call.thread, tables.stream_of(work).gpu);
            }
        }
        let awaited_stream = process.awaited_streams.get(&(thread, time.end));
        let last_end = ends[..ends.partition_point(|&(end, _)| end <= time.end)].last();
        let best_evidence_first = [
            awaited_stream.map(|&stream| tables.streams[stream as usize].gpu),
            sync.copy.map(|copy| tables.stream_of(copy).gpu),
            last_end.and_then(|&(end, gpu)| if end > time.start { Some(gpu) } else { None }),
            last_used.get(&thread).copied(),
        ];
        let mut candidates = best_evidence_first.into_iter().flatten();
        let gpu = candidates.find(|&gpu| lists.iter().any(|list| list.gpu == gpu));
        sync.gpu = Some(gpu.unwrap_or(lists[0].gpu));
    }
}
