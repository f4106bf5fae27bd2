//! Gives a made-up job the allocations of PyTorch's allocator. All sizes are in MiB.

use super::{THREAD, TestJob};
use crate::analysis::tables::builder::TableBuilder;
use crate::trace::activity::memory::{
    CacheTotals, Failure, MemoryChange, MemoryEvent, REQUESTED_BYTES, RETRY,
};
use crate::trace::activity::{Activity, Arg, HostEvent, Nanos, category};
use crate::trace::correlate::{
    Anchor, Correlator, Item, RecordingId, Recordings, Timeline, emit_failure_without_holders,
};

const MIB: u64 = 1 << 20;
pub const CAPACITY: u64 = 80 << 30;
const CONTEXT_BYTES: u64 = 500 * MIB;

/// An allocator that reserves exactly as much as it has ever had allocated.
#[derive(Default)]
pub struct TestAllocator {
    totals: CacheTotals,
    events: Vec<MemoryEvent>,
    /// The failure of which the job dies at once.
    fatal_failure: Option<MemoryEvent>,
}

pub struct Block {
    address: u64,
    bytes: i64,
}

impl TestJob {
    pub fn allocate(&mut self, mebibytes: u64) -> Block {
        let address = self.allocator.events.len() as u64 + 1;
        let bytes = (mebibytes * MIB).cast_signed();
        self.change_cache(address, bytes);
        Block { address, bytes }
    }

    pub fn free(&mut self, block: Block) {
        self.change_cache(block.address, -block.bytes);
    }

    /// Allocates a block after emptying the cache, which takes `micros`.
    pub fn allocate_after_retry(&mut self, mebibytes: u64, micros: u64) -> Block {
        let args = vec![Arg::new(REQUESTED_BYTES, mebibytes * MIB)].into();
        self.slice(RETRY, category::ALLOCATOR_RETRY, args, |job| job.call("cudaFree", micros));
        self.allocate(mebibytes)
    }

    pub fn fail_to_allocate(&mut self, mebibytes: u64) {
        let totals = self.allocator.totals;
        let failure = Failure {
            requested_bytes: Some(mebibytes * MIB),
            free_bytes: Some(CAPACITY - CONTEXT_BYTES - totals.reserved),
        };
        self.add_change(MemoryChange::Failed { device: self.gpu, failure, totals: Some(totals) });
    }

    /// Fails, and leaves only the failing thread's own copy of that.
    pub fn fail_and_abort(&mut self, mebibytes: u64) {
        self.fail_to_allocate(mebibytes);
        self.allocator.fatal_failure = self.allocator.events.pop();
    }

    fn change_cache(&mut self, address: u64, bytes: i64) {
        let CacheTotals { allocated, reserved } = self.allocator.totals;
        let allocated = allocated.saturating_add_signed(bytes);
        let totals = CacheTotals { allocated, reserved: reserved.max(allocated) };
        self.allocator.totals = totals;
        self.add_change(MemoryChange::Cached { device: self.gpu, address, bytes, totals });
    }

    fn add_change(&mut self, change: MemoryChange) {
        self.host(1);
        let (time, stack) = (self.host_time, self.stack.clone());
        self.allocator.events.push(MemoryEvent { time, thread: Some(THREAD), stack, change });
    }
}

impl TestAllocator {
    /// Has the real ledger make the counters and the profiles.
    pub(super) fn feed(&self, builder: &mut TableBuilder<'_>, recording: RecordingId) {
        struct OneRecording<'a>(&'a mut dyn Recordings, RecordingId);

        impl Timeline for OneRecording<'_> {
            fn emit(&mut self, item: Item<'_>) -> Option<Anchor> {
                self.0.emit(self.1, item)
            }
        }

        let (mut correlator, out) = (Correlator::default(), &mut OneRecording(builder, recording));
        for event in &self.events {
            correlator.push(Activity::Host(HostEvent::Memory(event.clone())));
        }
        correlator.finish(Nanos::MAX, out);
        self.fatal_failure.iter().for_each(|failure| emit_failure_without_holders(failure, out));
    }
}
