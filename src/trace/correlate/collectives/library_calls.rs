//! Gathers the launches that each call into NCCL or RCCL made.
//!
//! What one launch is depends on all the others of its call, so they are gathered ahead of the
//! replay, from the events and the work that the correlator still holds.

use std::collections::VecDeque;
use std::mem;

use rustc_hash::FxHashMap;

use super::labels::{Label, Labels};
use super::launch::{ArrivedWork, Launch, Outcome};
use super::owners::live;
use crate::trace::activity::{
    Call, CollectiveBatch, CorrelationId, HostEvent, MILLISECOND, Nanos, Role, ThreadId,
};
use crate::trace::correlate::Horizon;
use crate::trace::correlate::backlog::WorkBacklog;

/// These limits bound our memory if the ends of calls are lost, or if threads come and go.
const MAX_LAUNCHES_IN_CALL: usize = 16 << 10;
const MAX_THREADS: usize = 512;
/// Nothing marks the end of a helper's launches, so it is taken to be done after this long.
const HELPER_GRACE: Nanos = 20 * MILLISECOND;

/// The calls whose launches the replay has yet to pass.
#[derive(Default)]
pub struct LibraryCalls {
    /// Batches arrive in any order, and wait here until all the earlier ones have arrived.
    arrived: Vec<(Nanos, ThreadId, CollectiveBatch)>,
    /// How many events have been lost in all, and whether any were since the latest survey.
    lost_events: u64,
    has_new_loss: bool,
    /// Each thread's calls are in order of time.
    by_thread: FxHashMap<ThreadId, VecDeque<LibraryCall>>,
    by_launch: FxHashMap<CorrelationId, CallKey>,
    /// For a communicator that does not block, NCCL starts a helper thread to make each call's
    /// launches.
    by_helper: FxHashMap<ThreadId, CallKey>,
}

/// The start and the thread of a call.
type CallKey = (Nanos, ThreadId);

struct LibraryCall {
    start: Nanos,
    /// This is `Nanos::MAX` until the call returns.
    end: Nanos,
    batch: CollectiveBatch,
    launches: Vec<Launch>,
    has_helper: bool,
    /// Whether the launches come in the vendor's records, which are as late as their work. Those
    /// are the ones that do not say whether they were captured.
    has_late_launches: bool,
    /// Whether all that the labels depend on had arrived at the latest survey.
    is_complete: bool,
    /// The labels are made when they are first needed, and dropped if their evidence changes.
    labels: Option<Labels>,
}

impl LibraryCalls {
    /// Takes a `Collectives` event.
    pub fn on_batch(&mut self, thread: ThreadId, time: Nanos, batch: CollectiveBatch) {
        self.arrived.push((time, thread, batch));
    }

    pub fn note_lost_events(&mut self, total: u64) {
        self.has_new_loss |= mem::replace(&mut self.lost_events, total) < total;
    }

    /// Begins and ends calls by the batches from before `until`, in order of time.
    fn follow_batches(&mut self, until: Nanos) {
        let mut due = Vec::from_iter(self.arrived.extract_if(.., |&mut (time, ..)| time < until));
        due.sort_by_key(|(time, _, batch)| {
            (*time, !batch.requests.is_empty(), batch.is_correction)
        });
        for (time, thread, batch) in due {
            self.follow_batch(thread, time, batch);
        }
        // A call whose end was lost would take all of its thread's later kernels for its own.
        if mem::take(&mut self.has_new_loss) {
            let latest = self.by_thread.values_mut().filter_map(VecDeque::back_mut);
            latest.for_each(|call| call.end = call.end.min(until));
        }
    }

    fn follow_batch(&mut self, thread: ThreadId, time: Nanos, batch: CollectiveBatch) {
        let calls = self.by_thread.entry(thread).or_default();
        if let Some(latest) = calls.back_mut() {
            if latest.start == time && batch.is_correction {
                (latest.batch, latest.labels) = (batch, None);
                return;
            }
            latest.end = latest.end.min(time);
        }
        if !batch.requests.is_empty() {
            calls.push_back(LibraryCall {
                start: time,
                end: Nanos::MAX,
                batch,
                launches: Vec::new(),
                has_helper: false,
                has_late_launches: false,
                is_complete: false,
                labels: None,
            });
        }
    }

    /// Takes note of the launches among `held`, which is in order of time, and of their work. Those
    /// from `until` on are left for later, since the batches before them may not all have arrived.
    pub fn survey<'a>(
        &mut self,
        held: impl Iterator<Item = &'a HostEvent>,
        until: Nanos,
        backlog: &WorkBacklog,
        horizon: Horizon,
    ) {
        self.follow_batches(until);
        if self.by_thread.values().all(VecDeque::is_empty) {
            return;
        }
        let mut of_other_threads = Vec::new();
        let launches = held.filter_map(|event| match event {
            HostEvent::Call(call) if is_relevant(call) && call.time.start < until => Some(call),
            _ => None,
        });
        for call in launches {
            match self.by_thread.get(&call.thread) {
                None => of_other_threads.push(call),
                Some(calls) => {
                    if let Some(around) = latest_begun(calls, call.time.start)
                        && call.time.start < around.end
                    {
                        self.add_launch((around.start, call.thread), call);
                    }
                }
            }
        }
        for call in &of_other_threads {
            self.recognize_helper(call, backlog);
        }
        for call in of_other_threads {
            if let Some(&key) = self.by_helper.get(&call.thread)
                && key.0 <= call.time.start
            {
                self.add_launch(key, call);
            }
        }
        self.by_thread.values_mut().flatten().for_each(|call| call.update(backlog, horizon));
    }

    /// Returns whether `call` is a launch whose label may still change.
    #[inline]
    pub fn is_undecided(&self, call: &Call) -> bool {
        let owner = || {
            let &(start, thread) = self.by_launch.get(&call.correlation?)?;
            latest_begun(self.by_thread.get(&thread)?, start)
        };
        !self.by_launch.is_empty() && owner().is_some_and(|owner| !owner.is_complete)
    }

    #[inline]
    pub fn label_of(&mut self, call: &Call) -> Option<&Label> {
        let correlation = call.correlation.filter(|_| !self.by_launch.is_empty())?;
        let key = *self.by_launch.get(&correlation).filter(|_| is_relevant(call))?;
        let LibraryCall { batch, launches, labels, .. } = self.get_mut(key)?;
        let has_all_launches = launches.len() < MAX_LAUNCHES_IN_CALL;
        labels
            .get_or_insert_with(|| Labels::new(batch, launches, has_all_launches))
            .get(correlation)
    }

    /// Forgets the calls that lie wholly before `time`, which the replay has reached. A call with
    /// no launches lasts until the thread's next, since a helper may still make them.
    pub fn forget_before(&mut self, time: Nanos) {
        for calls in self.by_thread.values_mut() {
            while let Some(call) = calls.front()
                && call.end < time
                && let Some(last) = (call.launches.last().map(|launch| launch.time.start))
                    .or_else(|| Some(calls.get(1)?.start))
                && last < time
            {
                calls.pop_front();
            }
        }
        if self.by_thread.len() > MAX_THREADS {
            let last_start = |calls: &VecDeque<LibraryCall>| calls.back().map(|call| call.start);
            let mut starts = Vec::from_iter(self.by_thread.values().map(last_start));
            starts.sort_unstable();
            let oldest_kept = starts[starts.len() - MAX_THREADS / 2];
            self.by_thread.retain(|_, calls| last_start(calls) > oldest_kept);
        }
        let is_kept = |&(start, thread): &CallKey| {
            let first = self.by_thread.get(&thread).and_then(VecDeque::front);
            first.is_some_and(|first| first.start <= start)
        };
        self.by_launch.retain(|_, key| is_kept(key));
        self.by_helper.retain(|_, key| is_kept(key));
    }

    fn get_mut(&mut self, (start, thread): CallKey) -> Option<&mut LibraryCall> {
        let calls = self.by_thread.get_mut(&thread)?;
        let index = calls.binary_search_by_key(&start, |call| call.start).ok()?;
        calls.get_mut(index)
    }

    /// Adds a launch unless it is known. A runtime's call and the driver's call in it are one launch.
    fn add_launch(&mut self, key: CallKey, call: &Call) {
        let is_new = |id: &CorrelationId| !self.by_launch.contains_key(id);
        let Some(correlation) = call.correlation.filter(is_new) else { return };
        let has_room = |owner: &&mut LibraryCall| owner.launches.len() < MAX_LAUNCHES_IN_CALL;
        let Some(owner) = self.get_mut(key).filter(has_room) else { return };
        let outcome = match call.is_captured {
            _ if call.role == Role::StreamMemoryOperation => Outcome::NoWork,
            Some(true) => Outcome::Captured,
            _ => Outcome::Awaited,
        };
        let (role, time) = (call.role, call.time);
        let place = owner.launches.partition_point(|launch| launch.time.start <= time.start);
        owner.launches.insert(place, Launch { correlation, role, time, outcome });
        owner.has_late_launches |= call.is_captured.is_none();
        owner.labels = None;
        self.by_launch.insert(correlation, key);
    }

    /// Takes the thread of `call` for the helper of the latest call before it, if that call has
    /// launched nothing, and `call` is what NCCL would launch for it.
    fn recognize_helper(&mut self, call: &Call, backlog: &WorkBacklog) {
        let Some(correlation) = call.correlation else { return };
        let is_wait = call.role == Role::StreamMemoryOperation;
        let is_nccls = || backlog.works_of(correlation).any(|work| work.name.starts_with("nccl"));
        if self.by_launch.contains_key(&correlation) || !(is_wait || is_nccls()) {
            return;
        }
        let latest = self.by_thread.iter().filter_map(|(&thread, calls)| {
            Some((latest_begun(calls, call.time.start)?.start, thread))
        });
        let Some(key) = latest.max() else { return };
        let Some(owner) = self.get_mut(key) else { return };
        let fits = live(&owner.batch.requests)
            .any(|request| !request.is_solitary() && (!is_wait || request.may_use_copy_engines()));
        if fits && owner.launches.is_empty() && !owner.has_helper {
            owner.has_helper = true;
            self.by_helper.insert(call.thread, key);
        }
    }
}

impl LibraryCall {
    fn update(&mut self, backlog: &WorkBacklog, horizon: Horizon) {
        for launch in &mut self.launches {
            let is_delivered = horizon.delivered.is_some_and(|until| launch.time.end < until);
            let outcome = match ArrivedWork::of(backlog.works_of(launch.correlation)) {
                Some(work) => Outcome::Arrived(work),
                None if launch.outcome == Outcome::Awaited && is_delivered => Outcome::NoWork,
                None => launch.outcome,
            };
            if outcome != launch.outcome {
                (launch.outcome, self.labels) = (outcome, None);
            }
        }
        let last_launch = self.launches.last().filter(|_| self.has_helper);
        let end = last_launch.map_or(0, |last| last.time.end + HELPER_GRACE).max(self.end);
        // A copy may need no work, so it is awaited only if the source will say so.
        let is_awaited = |launch: &Launch| {
            launch.outcome == Outcome::Awaited && (!launch.is_copy() || horizon.delivered.is_some())
        };
        // The replay waits for a launch's own work in any case.
        let lacks_work = self.launches.len() > 1 && self.launches.iter().any(is_awaited);
        let delivered = horizon.delivered.filter(|_| self.has_late_launches);
        self.is_complete = end < delivered.unwrap_or(Nanos::MAX).min(horizon.now) && !lacks_work;
    }
}

#[inline]
fn is_relevant(call: &Call) -> bool {
    matches!(call.role, Role::LaunchKernel | Role::Transfer | Role::StreamMemoryOperation)
        && call.status == 0
}

fn latest_begun(calls: &VecDeque<LibraryCall>, time: Nanos) -> Option<&LibraryCall> {
    calls.get(calls.partition_point(|call| call.start <= time).checked_sub(1)?)
}
