//! Finds synchronizations: the calls that hold the host until some GPU work has ended.

use rustc_hash::FxHashMap;

use super::idle;
use super::view::{View, WorkList};
use crate::analysis::tables::rows::CallRow;
use crate::trace::activity::{Direction, Interval, Nanos};

/// A copy to the host and a wait that are this close together are one read, as `.item()` makes.
const MAX_GAP_IN_A_READ: Nanos = 100_000;

/// One time that a thread waited for the GPU.
#[derive(Clone, Copy)]
pub struct Synchronization<'a> {
    pub call: &'a CallRow,
    /// If the call waits for a copy to the host, this includes the call that made the copy.
    pub time: Interval,
    /// This is true if the thread is one that launches kernels, which it could not do meanwhile.
    pub holds_launches: bool,
    /// How long the GPU then ran no kernel, up to the next kernel or the next synchronization.
    pub idle_after: Nanos,
}

/// A thread's latest call, if that call copied to the host.
struct CopyToHost {
    time: Interval,
    /// If the call blocked, this is its index among the synchronizations.
    sync: Option<usize>,
}

/// Returns the synchronizations of `process` that are in scope, in order of start.
pub fn find<'a>(view: &View<'a>, list: &WorkList, process: usize) -> Vec<Synchronization<'a>> {
    let tables = view.tables;
    let mut syncs: Vec<Synchronization<'a>> = Vec::new();
    let mut copies_by_thread = FxHashMap::<u32, CopyToHost>::default();
    let calls = tables.processes[process].calls.iter();
    for call in calls.filter(|call| !call.is_nested && view.is_call_in_scope(process, call)) {
        let call_type = tables.call_type_of(call);
        let holds_launches = tables.thread_of(call).launches_kernels;
        let mut sync = Synchronization { call, time: call.time, holds_launches, idle_after: 0 };
        let mut replaced_sync = None;
        if !copies_by_thread.is_empty()
            && let Some(copy) = copies_by_thread.remove(&call.thread)
            && call_type.role.synchronizes()
            && call.time.start.saturating_sub(copy.time.end) < MAX_GAP_IN_A_READ
        {
            sync.time = copy.time.union(call.time);
            replaced_sync = copy.sync;
        }

        let mut blocks = call_type.is_blocking;
        if let Some(work_type) = tables.work_at(call.work).map(|work| tables.type_of(work))
            && work_type.copies(Direction::DeviceToHost)
        {
            // A copy to pageable memory blocks, whichever function made it.
            blocks |= work_type.is_pageable();
            let sync = if blocks { Some(syncs.len()) } else { None };
            copies_by_thread.insert(call.thread, CopyToHost { time: call.time, sync });
        }
        if let Some(index) = replaced_sync {
            syncs[index] = sync;
        } else if blocks {
            syncs.push(sync);
        }
    }
    syncs.sort_by_key(|sync| sync.time.start);
    add_idle_time(view, list, &mut syncs);
    syncs
}

/// Gives each synchronization that ended within a gap its part of that gap.
fn add_idle_time(view: &View<'_>, list: &WorkList, syncs: &mut [Synchronization<'_>]) {
    let mut syncs = syncs.iter_mut().filter(|sync| sync.holds_launches).peekable();
    for gap in idle::gaps_between_kernels(view, list) {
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
