//! Marks the work that comes after a stream memory operation, such as `cuStreamWaitValue32`.
//!
//! Such an operation can hold its stream for any length of time, and has no record on the GPU. So
//! without the mark, the wait would pass for launch latency.

use super::recent::Recent;
use crate::trace::activity::{AFTER_MEMORY_OPERATION, Arg, Collective, StreamId, Work, WorkKind};

/// The streams whose next work comes after a memory operation.
#[derive(Default)]
pub struct MemoryOperations(Recent<StreamId, (), 4096>);

impl MemoryOperations {
    pub fn on_operation(&mut self, stream: StreamId) {
        self.0.insert(stream, ());
    }

    /// `work` must be the next on its stream.
    #[inline]
    pub fn on_work(&mut self, work: &mut Work) {
        if !self.0.is_empty() && self.0.remove(&work.stream).is_some() {
            work.args.push(Arg::new(AFTER_MEMORY_OPERATION, 1_u32));
        }
        // A collective on the copy engines ends with such an operation. In a graph, no call shows it.
        if work.kind != WorkKind::Kernel
            && Collective::among(&work.args)
                .is_some_and(|it| it.part.is_some() && it.part == it.parts)
        {
            self.on_operation(work.stream);
        }
    }
}
