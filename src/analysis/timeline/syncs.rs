//! Finds synchronizations: the calls that hold the host until some GPU work has ended.

use rustc_hash::FxHashMap;

use super::idle;
use super::view::{View, WorkList};
use crate::analysis::tables::call_tree::StackId;
use crate::analysis::tables::framework::Framework;
use crate::analysis::tables::rows::{CallRow, Tables, WorkRow};
use crate::trace::activity::{Direction, Interval, Nanos};

/// A copy and a wait that are this close together are one transfer, as `.item()` and `.to()` make.
const MAX_GAP_IN_A_TRANSFER: Nanos = 100_000;
/// A call that only queues a copy returns sooner than this.
const MIN_BLOCKING_COPY: Nanos = 250_000;

/// One time that a thread waited for the GPU.
#[derive(Clone, Copy)]
pub struct Synchronization<'a> {
    pub call: &'a CallRow,
    /// If the call waits for a copy, this includes the call that made the copy.
    pub time: Interval,
    pub purpose: SyncPurpose,
    /// The call waited for this copy into or out of the GPU.
    pub copy: Option<&'a WorkRow>,
    /// This is the stack of the thread that waited.
    pub stack: StackId,
    /// This is true if the thread is one that launches kernels, which it could not do meanwhile.
    pub holds_launches: bool,
    /// This is the GPU that it waited for, if its process has several.
    pub gpu: Option<u32>,
    /// How long the worker's GPU then ran no kernel, up to the next kernel or the next
    /// synchronization.
    pub idle_after: Nanos,
}

/// What a thread waited for. Each has a cure of its own.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum SyncPurpose {
    /// The program asked to wait.
    Wait,
    Read,
    /// XLA has another thread make the copy, and its caller waits without any call. So the stack is
    /// that of the caller's last call.
    ReadByHelper,
    Upload,
}

/// Returns the synchronizations of `process` that are in scope, in order of start. They do not yet
/// have their GPUs and their idle time.
pub fn find<'a>(view: &View<'a>, process: usize) -> Vec<Synchronization<'a>> {
    let tables = view.tables;
    let mut syncs: Vec<Synchronization<'a>> = Vec::new();
    // If a thread's latest call made a copy, this has that call, with its index if it blocked.
    let mut copies_by_thread = FxHashMap::<u32, (Synchronization<'a>, Option<usize>)>::default();
    // This has the stack of a launching thread's last call, and since when it may have been waiting.
    let mut silence: Option<(StackId, Nanos)> = None;
    let calls = tables.processes[process].calls.iter();
    for call in calls.filter(|call| !call.is_nested && view.is_call_in_scope(process, call)) {
        let (mut sync, mut blocks) = Synchronization::of_call(tables, call);
        if sync.holds_launches {
            silence = Some((call.stack, call.time.end));
        } else if let Some((stack, since)) = &mut silence
            && tables.framework == Framework::Jax
            && sync.purpose == SyncPurpose::Read
            && sync.copy.is_some_and(|copy| !copy.is_large())
        {
            sync.time.start = sync.time.start.min(*since);
            (sync.purpose, sync.stack) = (SyncPurpose::ReadByHelper, *stack);
            (sync.holds_launches, blocks, *since) = (true, true, call.time.end);
        }

        let mut index = None;
        if !copies_by_thread.is_empty()
            && let Some((earlier, its_index)) = copies_by_thread.remove(&call.thread)
            && tables.call_type_of(call).role.synchronizes()
            && call.time.start.saturating_sub(earlier.time.end) < MAX_GAP_IN_A_TRANSFER
        {
            let (time, purpose, copy) =
                (earlier.time.union(call.time), earlier.purpose, earlier.copy);
            (sync, index) = (Synchronization { time, purpose, copy, ..sync }, its_index);
        } else if sync.copy.is_some() {
            copies_by_thread
                .insert(call.thread, (sync, if blocks { Some(syncs.len()) } else { None }));
        }
        match index {
            Some(index) => syncs[index] = sync,
            None if blocks => syncs.push(sync),
            None => {}
        }
    }
    syncs.sort_by_key(|sync| sync.time.start);
    syncs
}

impl<'a> Synchronization<'a> {
    /// Describes any call as if it were a synchronization, and returns whether it blocked.
    #[inline]
    fn of_call(tables: &'a Tables, call: &'a CallRow) -> (Self, bool) {
        let copy = tables.work_at(call.work).filter(|work| tables.type_of(work).is_transfer());
        let (mut purpose, mut blocks) = (SyncPurpose::Wait, tables.call_type_of(call).is_blocking);
        if let Some(copy) = copy {
            let is_read = tables.type_of(copy).copies(Direction::DeviceToHost);
            purpose = if is_read { SyncPurpose::Read } else { SyncPurpose::Upload };
            // A copy that stays on the GPUs does not hold the host, even if its call is synchronous.
            let stays_on_gpus = [Direction::DeviceToDevice, Direction::PeerToPeer];
            blocks &= !stays_on_gpus.into_iter().any(|way| tables.type_of(copy).copies(way));
            // A copy to pageable memory blocks, whichever function made it. A large one from there
            // does too, and so does any copy that begins while its call is still waiting.
            blocks |= tables.type_of(copy).is_pageable() && (is_read || copy.is_large());
            blocks |= copy.time.start < call.time.end && call.time.duration() >= MIN_BLOCKING_COPY;
        }
        let (time, stack, holds_launches) =
            (call.time, call.stack, tables.thread_of(call).launches_kernels);
        (
            Self { call, time, purpose, copy, stack, holds_launches, gpu: None, idle_after: 0 },
            blocks,
        )
    }

    pub fn waited_for(&self, gpu: u32) -> bool {
        self.gpu.is_none_or(|awaited| awaited == gpu)
    }

    /// Returns the time in which the host's lead was lost. A large copy is charged with its own
    /// time, so the wait for that is left out.
    pub fn time_losing_lead(&self) -> Interval {
        let copy_start = self.copy.filter(|copy| copy.is_large()).map(|copy| copy.time.start);
        self.time.intersection(Interval::new(0, copy_start.unwrap_or(Nanos::MAX)))
    }
}

/// Gives each synchronization that ended within a gap its part of that gap.
pub fn add_idle_time(view: &View<'_>, list: &WorkList, syncs: &mut [Synchronization<'_>]) {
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
