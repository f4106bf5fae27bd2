//! Which kernel each collective became, whether it was launched or captured into a graph.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::graph_nodes::GraphNodes;
use super::recent::Recent;
use crate::trace::activity::{Call, Collective, CorrelationId, Role, ThreadId, Work, WorkKind};

#[derive(Default)]
pub struct Collectives {
    /// Each thread's latest, and whose is the latest of all.
    batches: Recent<ThreadId, Batch, 256>,
    latest_caller: Option<ThreadId>,
    /// Of the launches that were drawn before their work had arrived.
    overdue: Recent<CorrelationId, Collective, 4096>,
    nodes: GraphNodes<Arc<Captured>>,
}

#[derive(Clone)]
struct Batch {
    collectives: Box<[Collective]>,
    /// Whether its thread is still inside the call.
    is_open: bool,
    launched: usize,
    /// That of the latest launch into a graph, whose node is still to come.
    captured: Option<Collective>,
}

/// Shared by a node and its copies, which are what runs.
struct Captured {
    collective: Collective,
    replays: AtomicU64,
}

impl Batch {
    /// A group that is too large for one kernel gets more, and nothing says how it was divided.
    fn next(&mut self) -> Option<Collective> {
        self.launched += 1;
        self.collectives.get(self.launched - 1).cloned().or_else(|| {
            let Collective { operation, communicator, .. } = self.collectives.last()?.clone();
            Some(Collective { operation, communicator, ..Collective::default() })
        })
    }
}

impl Collectives {
    /// A copy that can describe launches, but no work.
    pub fn for_preview(&self) -> Self {
        Self { batches: self.batches.clone(), latest_caller: self.latest_caller, ..Self::default() }
    }

    pub fn on_batch(&mut self, thread: ThreadId, collectives: &[Collective]) {
        if collectives.is_empty() {
            return self.batches.get_mut(&thread).into_iter().for_each(|it| it.is_open = false);
        }
        let batch =
            Batch { collectives: collectives.into(), is_open: true, launched: 0, captured: None };
        self.batches.insert(thread, batch);
        self.latest_caller = Some(thread);
    }

    pub fn on_graph_node(&mut self, thread: ThreadId, node: u64, original: Option<u64>) {
        self.nodes.add(node, original, || {
            let collective = self.batches.get_mut(&thread)?.captured.take()?;
            Some(Arc::new(Captured { collective, replays: AtomicU64::new(0) }))
        });
    }

    /// Describes what `call` launched. If that has not arrived, the call itself says what it was:
    /// in a job that hangs and is killed, it never does.
    #[inline]
    pub fn on_launch(&mut self, call: &mut Call, works: &mut [Work], is_captured: bool) {
        if call.role != Role::LaunchKernel || call.status != 0 {
            return works.iter_mut().for_each(|work| self.on_replayed(work));
        }
        let Some(batch) = self.batch_of(call.thread, works.first()) else { return };
        let Some(collective) = batch.next() else { return };
        match works.first_mut() {
            Some(work) => collective.describe(work),
            None if is_captured => batch.captured = Some(collective),
            None => {
                collective.add_to(&mut call.args);
                call.correlation.inspect(|&id| self.overdue.insert(id, collective));
            }
        }
    }

    #[inline]
    fn batch_of(&mut self, launcher: ThreadId, kernel: Option<&Work>) -> Option<&mut Batch> {
        let latest = self.latest_caller?;
        if self.batches.get(&launcher).is_some() {
            return self.batches.get_mut(&launcher).filter(|batch| batch.is_open);
        }
        // A communicator that does not block launches on a thread of its own.
        let is_nccls = kernel?.name.starts_with("nccl");
        self.batches.get_mut(&latest).filter(|it| is_nccls && it.launched < it.collectives.len())
    }

    pub fn on_work_without_launch(&mut self, work: &mut Work) {
        match work.correlation.and_then(|id| self.overdue.remove(&id)) {
            Some(collective) => collective.describe(work),
            None => self.on_replayed(work),
        }
    }

    #[inline]
    fn on_replayed(&mut self, work: &mut Work) {
        if work.kind == WorkKind::Kernel
            && let Some(captured) = self.nodes.of(work)
        {
            let replay = Some(captured.replays.fetch_add(1, Ordering::Relaxed));
            Collective { replay, ..captured.collective.clone() }.describe(work);
        }
    }
}
