//! Makes the events that PyTorch's allocator would report for a made-up job.

use crate::analysis::tables::builder::TableBuilder;
use crate::trace::activity::memory::{CacheTotals, Failure, MemoryChange, MemoryEvent};
use crate::trace::activity::{Activity, DeviceId, HostEvent, Nanos};
use crate::trace::correlate::{
    Correlator, OneRecording, RecordingId, emit_failure_without_holders,
};

pub const CAPACITY: u64 = 80 << 30;
const CONTEXT_BYTES: u64 = 500 << 20;

/// An allocator that reserves exactly as much as it has ever had allocated.
#[derive(Default)]
pub struct TestAllocator {
    totals: CacheTotals,
    pub events: Vec<MemoryEvent>,
    /// The failure of which the job dies at once.
    pub fatal_failure: Option<MemoryEvent>,
}

impl TestAllocator {
    /// Hands out a block, or takes one back if `bytes` is negative.
    pub fn change(&mut self, device: DeviceId, address: u64, bytes: i64) -> MemoryChange {
        let allocated = self.totals.allocated.saturating_add_signed(bytes);
        self.totals = CacheTotals { allocated, reserved: self.totals.reserved.max(allocated) };
        MemoryChange::Cached { device, address, bytes, totals: self.totals }
    }

    pub fn failure(&self, device: DeviceId, bytes: u64) -> MemoryChange {
        let free_bytes = Some(CAPACITY - CONTEXT_BYTES - self.totals.reserved);
        let failure = Failure { requested_bytes: Some(bytes), free_bytes };
        MemoryChange::Failed { device, failure, totals: Some(self.totals) }
    }

    /// Has the real ledger make the counters and the profiles.
    pub fn feed(&self, builder: &mut TableBuilder<'_>, recording: RecordingId) {
        let (mut correlator, out) = (Correlator::default(), &mut OneRecording(builder, recording));
        for event in &self.events {
            correlator.push(Activity::Host(HostEvent::Memory(event.clone())));
        }
        correlator.finish(Nanos::MAX, out);
        self.fatal_failure.iter().for_each(|failure| emit_failure_without_holders(failure, out));
    }
}
