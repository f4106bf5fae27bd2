//! The calls that hold the host until GPU work has ended.

use rustc_hash::FxHashMap;

use crate::analysis::tables::rows::{CallRow, Tables};
use crate::analysis::timeline::idle;
use crate::analysis::timeline::view::{Lane, View};
use crate::trace::activity::{Direction, Interval, Nanos};

/// A copy to the host and a wait this close together are one read, as `.item()` makes.
const ONE_READ: Nanos = 100_000;

#[derive(Clone, Copy)]
pub struct Synchronization<'a> {
    pub call: &'a CallRow,
    /// With the copy that it is the wait for.
    pub time: Interval,
    /// Whether its thread launches kernels, which it could not do meanwhile.
    pub holds_launches: bool,
    /// From when it left the GPU with no kernel until the next kernel, or the next such call.
    pub idle_after: Nanos,
}

/// Those of the lane's process that are asked about, in order.
pub fn find<'a>(view: &View<'a>, lane: &Lane) -> Vec<Synchronization<'a>> {
    let (tables, Some(process)) = (view.tables, lane.process) else { return Vec::new() };
    let mut syncs: Vec<Synchronization<'a>> = Vec::new();
    // By thread: its latest call if that was a copy to the host, and that call's entry if it blocked.
    let mut reads = FxHashMap::<u32, (Interval, Option<usize>)>::default();
    let calls = tables.processes[process].calls.iter();
    for call in calls.filter(|call| !call.is_nested && view.has_call(process, call)) {
        let call_type = tables.call_type_of(call);
        let read = if reads.is_empty() { None } else { reads.remove(&call.thread) };
        let read = read.filter(|(copy, _)| {
            call_type.role.synchronizes() && call.time.start.saturating_sub(copy.end) < ONE_READ
        });
        let time = read.map_or(call.time, |(copy, _)| copy.union(call.time));
        let holds_launches = tables.threads[call.thread as usize].launches_kernels;
        let sync = Synchronization { call, time, holds_launches, idle_after: 0 };
        let (is_read, is_pageable) = copy_to_host(tables, call);
        let blocks = call_type.is_blocking || is_pageable;
        if is_read {
            reads.insert(call.thread, (call.time, blocks.then_some(syncs.len())));
        }
        match read {
            Some((_, Some(index))) => syncs[index] = sync,
            _ if blocks => syncs.push(sync),
            _ => {}
        }
    }
    syncs.sort_by_key(|sync| sync.time.start);
    add_idle_time(view, lane, &mut syncs);
    syncs
}

/// Whether `call` copies to the host, and whether to pageable memory, which always blocks.
fn copy_to_host(tables: &Tables, call: &CallRow) -> (bool, bool) {
    match tables.work_at(call.work).map(|work| tables.type_of(work)) {
        Some(copy) if copy.copies(Direction::DeviceToHost) => (true, copy.is_pageable()),
        _ => (false, false),
    }
}

fn add_idle_time(view: &View<'_>, lane: &Lane, syncs: &mut [Synchronization<'_>]) {
    let mut syncs = syncs.iter_mut().filter(|sync| sync.holds_launches).peekable();
    for gap in idle::gaps(view, lane, None) {
        if syncs.peek().is_none() {
            return;
        }
        while let Some(sync) = syncs.next_if(|sync| sync.time.end <= gap.time.end) {
            if sync.time.end >= gap.time.start {
                let next = syncs.peek().filter(|next| next.time.end <= gap.time.end);
                let until = next.map_or(gap.time.end, |next| next.time.start);
                sync.idle_after =
                    gap.time.intersection(Interval::new(sync.time.start, until)).duration();
            }
        }
    }
}
