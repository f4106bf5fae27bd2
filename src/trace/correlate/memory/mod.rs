//! Follows each allocation and free, and sums them up as counters and as profiles.
//!
//! A training step makes more of these events than it has kernels, so they are not written. The
//! counters keep the highest and the lowest value of every few events. A profile says who held the
//! memory at the highest moment of a longer stretch, so the peak of the recording is always one of
//! the profiles.

mod counter;
mod failure;
mod gpu;
mod holders;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::item::{Item, Timeline};
use super::recent::Recent;
use crate::trace::activity::memory::{
    MemoryChange, MemoryCounter, MemoryEvent, Moment, Origin, is_pytorchs_allocator,
};
use crate::trace::activity::{Api, CorrelationId, CounterSample, DeviceId, Name, Nanos, Stack};
pub use failure::emit_failure_without_holders;
use failure::mark_failure;
use gpu::GpuLedger;
use holders::HolderKey;

/// This many live blocks are followed at each of the two levels, which takes at most 50 MiB. The
/// bytes of any further ones count in the totals, but have no stack.
pub const MAX_BLOCKS: usize = 256 << 10;

/// The live blocks of one process, and who holds them.
#[derive(Default)]
pub struct MemoryLedger {
    gpus: BTreeMap<DeviceId, GpuLedger>,
    /// These two are keyed by the block's address, which is unique among the process's GPUs.
    driver_blocks: FxHashMap<u64, Block>,
    cached_blocks: FxHashMap<u64, Block>,
    /// The stack and the library of each recent call that took memory or gave it back.
    requests: Recent<CorrelationId, (Option<Stack>, Option<Name>), 4096>,
    joined_mid_run: Vec<Api>,
    is_uncertain: bool,
    /// Whether the only output is the counter of all that is held from the driver.
    omits_profiles: bool,
}

struct Block {
    device: DeviceId,
    bytes: u64,
    /// This is `None` if nothing is known of who allocated the block.
    holder: Option<HolderKey>,
}

impl MemoryLedger {
    pub fn omit_profiles(&mut self) {
        self.omits_profiles = true;
    }

    pub fn note_joined_mid_run(&mut self, api: Api) {
        if !self.joined_mid_run.contains(&api) {
            self.joined_mid_run.push(api);
        }
    }

    /// Marks all later profiles as uncertain.
    pub fn note_loss(&mut self) {
        self.is_uncertain = true;
        self.gpus.values_mut().for_each(|gpu| gpu.is_uncertain = true);
    }

    pub fn on_counter_sample(&mut self, sample: CounterSample) {
        self.gpu(sample.device).on_counter_sample(sample);
    }

    /// Follows `event`, whose full stack is `stack`.
    pub fn follow(&mut self, event: &MemoryEvent, stack: Option<Stack>, out: &mut impl Timeline) {
        let MemoryEvent { time, thread, .. } = *event;
        let device = match event.change {
            MemoryChange::Requested { call, ref library } => {
                return self.requests.insert(call, (stack, library.clone()));
            }
            MemoryChange::Allocated { device, .. }
            | MemoryChange::Freed { block: Some((device, _)), .. }
            | MemoryChange::Cached { device, .. }
            | MemoryChange::Failed { device, .. } => device,
            MemoryChange::Freed { address, block: None, .. } => {
                let Some(block) = self.driver_blocks.get(&address) else { return };
                block.device
            }
        };
        self.gpu(device).emit_due(time, out);
        match event.change {
            MemoryChange::Allocated { address, bytes, call, .. } => {
                self.allocate_from_driver(device, address, bytes, call);
                self.change_held(device, bytes.cast_signed(), time, out);
            }
            MemoryChange::Freed { address, block, call } => {
                let known = self.driver_blocks.remove(&address).map(|block| self.release(&block));
                let bytes = block.map(|(_, bytes)| bytes).or(known).unwrap_or(0);
                self.change_held(device, bytes.cast_signed().saturating_neg(), time, out);
                if !self.omits_profiles && call.is_some_and(|call| self.is_by_pytorch(call)) {
                    self.gpu(device).free_segment(bytes, time, out);
                }
            }
            _ if self.omits_profiles => {}
            MemoryChange::Cached { address, bytes, totals, .. } => {
                self.gpu(device).change_cache(bytes, totals, time, out);
                match u64::try_from(bytes) {
                    Ok(bytes) => self.allocate_from_cache(device, address, bytes, stack),
                    Err(_) => self.free_to_cache(device, address, bytes.unsigned_abs()),
                }
            }
            MemoryChange::Failed { failure, totals, .. } => {
                if let Some(totals) = totals {
                    self.gpu(device).change_cache(0, totals, time, out);
                }
                mark_failure(event, failure, stack.as_ref(), out);
                self.gpu(device).emit_present(Moment::Failure(failure, stack), time, thread, out);
            }
            MemoryChange::Requested { .. } => {}
        }
        if !self.omits_profiles {
            self.gpu(device).note_event(time, thread, out);
        }
    }

    /// Emits what no event at `now` or later could change.
    pub fn advance(&mut self, now: Nanos, out: &mut impl Timeline) {
        self.gpus.values_mut().for_each(|gpu| gpu.emit_due(now, out));
    }

    pub fn finish(&mut self, out: &mut impl Timeline) {
        self.gpus.values_mut().for_each(|gpu| gpu.finish(out));
    }

    #[inline]
    fn gpu(&mut self, device: DeviceId) -> &mut GpuLedger {
        self.gpus.entry(device).or_insert_with(|| {
            GpuLedger::new(device, self.joined_mid_run.contains(&device.api), self.is_uncertain)
        })
    }

    fn is_by_pytorch(&self, call: CorrelationId) -> bool {
        let library = self.requests.get(&call).and_then(|(_, library)| library.as_deref());
        library.is_some_and(is_pytorchs_allocator)
    }

    fn change_held(&mut self, device: DeviceId, by: i64, time: Nanos, out: &mut impl Timeline) {
        let bytes = self.gpu(device).change_held(by);
        out.emit(Item::Memory { time, device, counter: MemoryCounter::Held, bytes });
    }

    fn allocate_from_driver(
        &mut self,
        device: DeviceId,
        address: u64,
        bytes: u64,
        call: Option<CorrelationId>,
    ) {
        let is_full = self.driver_blocks.len() == MAX_BLOCKS;
        self.gpu(device).is_uncertain |= is_full;
        if address == 0 || is_full {
            return;
        }
        let request = call.and_then(|call| self.requests.get(&call).cloned());
        let holder = request.filter(|_| !self.omits_profiles).and_then(|(stack, library)| {
            self.gpu(device).holders.add(Origin::Driver(library), stack, bytes)
        });
        if let Some(stale) = self.driver_blocks.insert(address, Block { device, bytes, holder }) {
            self.release_stale(&stale);
        }
    }

    fn allocate_from_cache(
        &mut self,
        device: DeviceId,
        address: u64,
        bytes: u64,
        stack: Option<Stack>,
    ) {
        if self.cached_blocks.len() == MAX_BLOCKS {
            self.gpu(device).is_uncertain = true;
            return;
        }
        let holder = self.gpu(device).holders.add(Origin::PyTorch, stack, bytes);
        if let Some(stale) = self.cached_blocks.insert(address, Block { device, bytes, holder }) {
            self.release_stale(&stale);
        }
    }

    fn free_to_cache(&mut self, device: DeviceId, address: u64, bytes: u64) {
        match self.cached_blocks.remove(&address) {
            Some(block) => _ = self.release(&block),
            None => self.gpu(device).free_earlier(bytes),
        }
    }

    /// Takes `block` from its holder, and returns its size.
    fn release(&mut self, block: &Block) -> u64 {
        if let Some(holder) = block.holder {
            self.gpu(block.device).holders.remove(holder, block.bytes);
        }
        block.bytes
    }

    /// Releases a block whose address was given out again, so that its free must have been missed.
    #[cold]
    fn release_stale(&mut self, block: &Block) {
        self.release(block);
        self.gpu(block.device).is_uncertain = true;
    }
}
