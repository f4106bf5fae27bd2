//! Which kernel each collective became, whether it was launched or captured into a graph.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::graph_nodes::GraphNodes;
use super::recent::Recent;
use crate::trace::activity::{Call, Collective, CorrelationId, Role, ThreadId, Work, WorkKind};

/// Matches the collectives that a thread announces to the kernels that it launches next.
#[derive(Default)]
pub struct Collectives {
    /// The latest batch of each thread.
    batches: Recent<ThreadId, CollectiveBatch, 256>,
    /// The thread that announced the latest batch of all.
    latest_caller: Option<ThreadId>,
    /// The collectives of the launches that were emitted before their work had arrived.
    overdue: Recent<CorrelationId, Collective, 4096>,
    nodes: GraphNodes<Arc<CapturedCollective>>,
}

/// The collectives of one call into a library such as NCCL, in the order of their kernels.
#[derive(Clone)]
struct CollectiveBatch {
    collectives: Box<[Collective]>,
    /// Whether its thread is still inside the call.
    is_open: bool,
    launched: usize,
    /// The collective of the latest launch into a graph, whose node is still to come.
    captured: Option<Collective>,
}

/// The collective of a graph's node. The node shares it with its copies, which are what runs.
struct CapturedCollective {
    collective: Collective,
    replays: AtomicU64,
}

impl CollectiveBatch {
    /// Returns the collective of the next launch. A group that is too large for one kernel gets
    /// more kernels, and nothing says how it was divided, so those get only its operation and
    /// communicator.
    fn next(&mut self) -> Option<Collective> {
        self.launched += 1;
        self.collectives.get(self.launched - 1).cloned().or_else(|| {
            let Collective { operation, communicator, .. } = self.collectives.last()?.clone();
            Some(Collective { operation, communicator, ..Collective::default() })
        })
    }
}

impl Collectives {
    /// Returns a copy that can describe launches, but no work.
    pub fn for_preview(&self) -> Self {
        Self { batches: self.batches.clone(), latest_caller: self.latest_caller, ..Self::default() }
    }

    pub fn on_batch(&mut self, thread: ThreadId, collectives: &[Collective]) {
        if collectives.is_empty() {
            if let Some(batch) = self.batches.get_mut(&thread) {
                batch.is_open = false;
            }
            return;
        }
        let batch = CollectiveBatch {
            collectives: collectives.into(),
            is_open: true,
            launched: 0,
            captured: None,
        };
        self.batches.insert(thread, batch);
        self.latest_caller = Some(thread);
    }

    pub fn on_graph_node(&mut self, thread: ThreadId, node: u64, original: Option<u64>) {
        self.nodes.add(node, original, || {
            let collective = self.batches.get_mut(&thread)?.captured.take()?;
            Some(Arc::new(CapturedCollective { collective, replays: AtomicU64::new(0) }))
        });
    }

    /// Adds the collective to the kernel that `call` launched. If the kernel has not arrived, the
    /// call itself gets the collective, since in a job that hangs and is killed the kernel never
    /// arrives.
    #[inline]
    pub fn on_launch(&mut self, call: &mut Call, works: &mut [Work], is_captured: bool) {
        if call.role != Role::LaunchKernel || call.status != 0 {
            for work in works {
                self.on_replayed(work);
            }
            return;
        }
        let Some(batch) = self.batch_of(call.thread, works.first()) else { return };
        let Some(collective) = batch.next() else { return };
        match works.first_mut() {
            Some(work) => collective.describe(work),
            None if is_captured => batch.captured = Some(collective),
            None => {
                collective.add_to(&mut call.args);
                if let Some(id) = call.correlation {
                    self.overdue.insert(id, collective);
                }
            }
        }
    }

    #[inline]
    fn batch_of(
        &mut self,
        launcher: ThreadId,
        kernel: Option<&Work>,
    ) -> Option<&mut CollectiveBatch> {
        let latest = self.latest_caller?;
        if self.batches.get(&launcher).is_some() {
            return self.batches.get_mut(&launcher).filter(|batch| batch.is_open);
        }
        // A communicator that does not block launches on a thread of its own.
        let is_nccls = kernel?.name.starts_with("nccl");
        self.batches
            .get_mut(&latest)
            .filter(|batch| is_nccls && batch.launched < batch.collectives.len())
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
