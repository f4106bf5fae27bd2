//! Which kernels or copies each collective became, whether it was launched or captured into a graph.
//!
//! [`library_calls`] gathers the launches of each call into NCCL or RCCL, [`owners`] divides them
//! among communicators and ranks, and [`labels`] says what each one is.

mod labels;
mod launch;
mod library_calls;
mod merge;
mod owners;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::graph_nodes::GraphNodes;
use super::recent::Recent;
use crate::trace::activity::{Call, Collective, CorrelationId, ThreadId, Work};
use library_calls::LibraryCalls;

/// Gives the args of collectives to the work that carries them out.
#[derive(Default)]
pub struct Collectives {
    pub calls: LibraryCalls,
    /// The collective of each thread's latest launch into a graph, whose node is still to come.
    captured: Recent<ThreadId, Collective, 256>,
    /// The collectives of the launches that were emitted before their work had arrived.
    overdue: Recent<CorrelationId, Collective, 4096>,
    nodes: GraphNodes<Arc<CapturedCollective>>,
}

/// The collective of a graph's node. The node shares it with its copies, which are what runs.
struct CapturedCollective {
    collective: Collective,
    replays: AtomicU64,
}

impl Collectives {
    pub fn on_graph_node(&mut self, thread: ThreadId, node: u64, original: Option<u64>) {
        self.nodes.add(node, original, || {
            let collective = self.captured.remove(&thread)?;
            Some(Arc::new(CapturedCollective { collective, replays: AtomicU64::new(0) }))
        });
    }

    /// Adds the collective to the work that `call` launched. If that has not arrived, the call itself
    /// gets the collective, since in a job that hangs and is killed the work never arrives.
    #[inline]
    pub fn on_launch(&mut self, call: &mut Call, works: &mut [Work], is_captured: bool) {
        match self.calls.label_of(call) {
            None => works.iter_mut().for_each(|work| self.on_replayed(work)),
            Some(label) if !works.is_empty() => label.describe(works),
            Some(label) if is_captured => {
                self.captured.insert(call.thread, label.collective.clone())
            }
            Some(label) => {
                label.collective.add_to(&mut call.args);
                if let Some(id) = call.correlation {
                    self.overdue.insert(id, label.collective.clone());
                }
            }
        }
    }

    /// Adds the collective to a launch that is emitted ahead of the replay.
    pub fn on_previewed_launch(&mut self, call: &mut Call) {
        if let Some(label) = self.calls.label_of(call) {
            label.collective.add_to(&mut call.args);
        }
    }

    pub fn on_work_without_launch(&mut self, work: &mut Work) {
        let Some(collective) = work.correlation.and_then(|id| self.overdue.get_mut(&id)) else {
            return self.on_replayed(work);
        };
        collective.describe(work);
        // A batch of copies has more work to come, which must not start the collective again.
        collective.part = collective.part.map(|part| part + 1);
    }

    #[inline]
    fn on_replayed(&mut self, work: &mut Work) {
        if let Some(captured) = self.nodes.of(work) {
            let replay = Some(captured.replays.fetch_add(1, Ordering::Relaxed));
            Collective { replay, ..captured.collective.clone() }.describe(work);
        }
    }
}
