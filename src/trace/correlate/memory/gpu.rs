//! The totals of one process on one GPU, and the choice of the moments that get a profile.

use std::cmp::Reverse;

use super::counter::ThinnedCounter;
use super::holders::Holders;
use crate::trace::activity::memory::{
    CacheTotals, Holder, MemoryCounter, MemoryProfile, Moment, Origin, is_pytorchs_allocator,
};
use crate::trace::activity::{CounterSample, DeviceId, GpuCounter, MILLISECOND, Nanos, ThreadId};
use crate::trace::correlate::item::{Item, Timeline};

/// A stretch lasts until it has this many events for each holder. That keeps the profiles to a
/// fraction of a byte for each event, however many holders there are.
const EVENTS_FOR_EACH_HOLDER: usize = 32;
const SHORTEST_STRETCH: Nanos = 10 * MILLISECOND;
/// A short recording needs several profiles too, to show what grows. So a stretch also ends once it
/// has this many events, and more than a quarter as many as all before it.
const FIRST_STRETCH_EVENTS: usize = 8;
/// This bounds how much a killed job's trace lacks.
const LONGEST_STRETCH: Nanos = 500 * MILLISECOND;
/// A profile lists this many holders. The smaller ones are left with the bytes that have no stack.
const MAX_LISTED: usize = 1024;
/// The GPU's counter and our records are not read at the same instant, so the median of this many
/// differences between them is taken.
const COMPARISONS: usize = 5;

/// All that is known of one process's memory on one GPU.
pub struct GpuLedger {
    device: DeviceId,
    pub holders: Holders,
    pub is_uncertain: bool,
    totals: Totals,
    allocated: ThinnedCounter,
    stretch: Option<Stretch>,
    /// How many events the earlier stretches had.
    earlier_events: usize,
    /// The time of the latest event, unless there has been none.
    latest: Option<Nanos>,
    has_joined_mid_run: bool,
    /// At most this much of PyTorch's cache was taken from the driver before the recording.
    earlier_reserved: u64,
    /// Whether the GPU's counters say that only one process uses it.
    is_alone: bool,
    /// How far the memory in use on the whole GPU was above `totals.held`, in a few samples.
    excesses: Vec<i64>,
}

#[derive(Clone, Copy, Default)]
struct Totals {
    /// The bytes that were taken from the driver since the recording began, less those given back.
    held: i64,
    cache: Option<CacheTotals>,
    /// What is left of the blocks that PyTorch had handed out before its first event.
    earlier_in_cache: u64,
}

/// The events since the last profile of a high.
struct Stretch {
    start: Nanos,
    events: usize,
    /// The first moment at which the stretch was at its highest. The holders have a mark there.
    high: Snapshot,
}

/// The totals at one moment, and the thread whose event led to them.
#[derive(Clone, Copy)]
struct Snapshot {
    time: Nanos,
    thread: Option<ThreadId>,
    totals: Totals,
}

impl GpuLedger {
    pub fn new(device: DeviceId, has_joined_mid_run: bool, is_uncertain: bool) -> Self {
        Self {
            device,
            holders: Holders::default(),
            is_uncertain,
            totals: Totals::default(),
            allocated: ThinnedCounter::default(),
            stretch: None,
            earlier_events: 0,
            latest: None,
            has_joined_mid_run,
            earlier_reserved: 0,
            is_alone: false,
            excesses: Vec::new(),
        }
    }

    pub fn on_counter_sample(&mut self, sample: CounterSample) {
        match sample.counter {
            GpuCounter::Processes => self.is_alone = sample.value == 1.0,
            // What was there before the recording is settled once, so that it cannot seem to grow.
            GpuCounter::MemoryUsed if self.has_earlier() && self.excesses.len() == COMPARISONS => {}
            GpuCounter::MemoryUsed => {
                if self.excesses.len() == COMPARISONS {
                    self.excesses.remove(0);
                }
                self.excesses.push((sample.value as i64).saturating_sub(self.totals.held));
            }
            _ => {}
        }
    }

    /// Returns the new total.
    pub fn change_held(&mut self, by: i64) -> i64 {
        self.totals.held = self.totals.held.saturating_add(by);
        self.totals.held
    }

    /// Takes PyTorch's totals after a change of `bytes`. They show any event that was missed.
    #[inline]
    pub fn change_cache(
        &mut self,
        bytes: i64,
        totals: CacheTotals,
        time: Nanos,
        out: &mut impl Timeline,
    ) {
        let allocated_before = totals.allocated.saturating_add_signed(bytes.saturating_neg());
        let known = self.totals.cache.replace(totals);
        match known {
            Some(known) => self.is_uncertain |= known.allocated != allocated_before,
            None => {
                self.totals.earlier_in_cache = allocated_before;
                self.earlier_reserved = if self.has_joined_mid_run { totals.reserved } else { 0 };
            }
        }
        if known.is_none_or(|known| known.reserved != totals.reserved) {
            writer(self.device, MemoryCounter::PyTorchReserved, out)((time, totals.reserved));
        }
        let write = writer(self.device, MemoryCounter::PyTorchAllocated, out);
        self.allocated.push((time, totals.allocated), write);
    }

    /// Follows the return of a segment of PyTorch's cache to the driver, which the allocator does not
    /// report. If the record comes late, the totals of a later event already have the change.
    pub fn free_segment(&mut self, bytes: u64, time: Nanos, out: &mut impl Timeline) {
        if let Some(cache) = &mut self.totals.cache
            && self.latest <= Some(time)
        {
            cache.reserved -= bytes.min(cache.unused());
            writer(self.device, MemoryCounter::PyTorchReserved, out)((time, cache.reserved));
        }
    }

    /// Follows the free of a block of PyTorch's that was never seen to be allocated.
    pub fn free_earlier(&mut self, bytes: u64) {
        self.totals.earlier_in_cache = self.totals.earlier_in_cache.saturating_sub(bytes);
    }

    /// Adds an event that has been applied to the stretch.
    #[inline]
    pub fn note_event(&mut self, time: Nanos, thread: Option<ThreadId>, out: &mut impl Timeline) {
        // A high outside the capture range must not hide those inside.
        if !out.is_admitting() {
            return self.end_stretch(out);
        }
        self.latest = self.latest.max(Some(time));
        let high = Snapshot { time, thread, totals: self.totals };
        let stretch = self.stretch.get_or_insert(Stretch { start: time, events: 0, high });
        if stretch.events == 0 || high.totals.height() > stretch.high.totals.height() {
            stretch.high = high;
            self.holders.mark();
        }
        stretch.events += 1;
    }

    /// Emits what an event at `now` could no longer be part of.
    #[inline]
    pub fn emit_due(&mut self, now: Nanos, out: &mut impl Timeline) {
        self.allocated.close_if_due(now, writer(self.device, MemoryCounter::PyTorchAllocated, out));
        let Some(Stretch { start, events, .. }) = self.stretch else { return };
        let has_enough_events = events >= EVENTS_FOR_EACH_HOLDER * self.holders.len();
        let length = if has_enough_events { SHORTEST_STRETCH } else { LONGEST_STRETCH };
        let is_large_share = events >= FIRST_STRETCH_EVENTS + self.earlier_events / 4;
        if is_large_share || now.saturating_sub(start) > length {
            self.end_stretch(out);
        }
    }

    pub fn emit_present(
        &self,
        moment: Moment,
        time: Nanos,
        thread: Option<ThreadId>,
        out: &mut impl Timeline,
    ) {
        let present = Snapshot { time, thread, totals: self.totals };
        out.emit(Item::MemoryProfile(&self.profile(moment, present, self.holders.at_present())));
    }

    pub fn finish(&mut self, out: &mut impl Timeline) {
        self.emit_due(Nanos::MAX, out);
        if let Some(time) = self.latest.take() {
            self.emit_present(Moment::End, time, None, out);
        }
    }

    #[cold]
    fn end_stretch(&mut self, out: &mut impl Timeline) {
        let Some(Stretch { high, events, .. }) = self.stretch.take() else { return };
        self.earlier_events += events;
        out.emit(Item::MemoryProfile(&self.profile(Moment::High, high, self.holders.at_mark())));
        self.holders.forget_empty();
    }

    /// Returns whether all the memory in use that no record explains is the process's own, from
    /// before the recording.
    fn has_earlier(&self) -> bool {
        self.has_joined_mid_run && self.is_alone
    }

    /// Completes `holders` with the bytes that the totals have beyond theirs.
    fn profile(&self, moment: Moment, at: Snapshot, mut holders: Vec<Holder>) -> MemoryProfile {
        let Totals { held, cache, earlier_in_cache } = at.totals;
        if cache.is_some() {
            holders.retain(|holder| !may_be_segments(&holder.origin));
        }
        holders.sort_by_key(|holder| Reverse(holder.bytes));
        holders.truncate(MAX_LISTED);
        let listed = |in_cache| {
            let alike = holders.iter().filter(|holder| holder.origin.is_pytorch() == in_cache);
            alike.fold(0, |sum, holder| holder.bytes.saturating_add(sum))
        };
        let CacheTotals { allocated, reserved } = cache.unwrap_or_default();
        let unlisted_in_cache = allocated.saturating_sub(listed(true));
        let earlier_in_cache = earlier_in_cache.min(unlisted_in_cache);
        let unlisted = held.saturating_sub_unsigned(listed(false).saturating_add(reserved));
        // The records of PyTorch's latest segments may be still to come.
        let least =
            cache.map_or(i64::MIN, |_| 0_i64.saturating_sub_unsigned(self.earlier_reserved));
        let unlisted = unlisted.max(least);
        // Beside PyTorch, the two totals may be a segment apart, so the difference proves nothing.
        let unknown = if cache.is_some() { 0 } else { unlisted.max(0) };
        let mut rest_bytes = self.excess().map(|excess| excess.saturating_add(unlisted - unknown));
        let earlier = rest_bytes.take_if(|_| self.has_earlier()).unwrap_or(0);
        let remainders = [
            (Origin::EarlierPyTorch, earlier_in_cache),
            (Origin::PyTorch, unlisted_in_cache - earlier_in_cache),
            (Origin::Driver(None), unknown.cast_unsigned()),
            (Origin::EarlierDriver, earlier.max(0).cast_unsigned()),
        ];
        for (origin, bytes) in remainders.into_iter().filter(|&(_, bytes)| bytes > 0) {
            holders.push(Holder { origin, stack: None, bytes, blocks: 0 });
        }
        holders.sort_by_key(|holder| Reverse(holder.bytes));
        MemoryProfile {
            time: at.time,
            device: self.device,
            thread: at.thread,
            moment,
            cache,
            holders,
            rest_bytes: rest_bytes.map(|bytes| bytes.max(0).cast_unsigned()),
            is_uncertain: self.is_uncertain,
            lacks_holders: false,
        }
    }

    fn excess(&self) -> Option<i64> {
        let mut excesses = self.excesses.clone();
        excesses.sort_unstable();
        excesses.get(excesses.len() / 2).copied()
    }
}

impl Totals {
    /// Orders moments as [`MemoryProfile::height`] orders their profiles.
    #[inline]
    fn height(self) -> (Option<u64>, i64) {
        match self.cache {
            Some(cache) => (Some(cache.allocated), 0),
            None => (None, self.held),
        }
    }
}

/// Returns whether blocks may be the segments of PyTorch's cache, whose contents are counted
/// already.
fn may_be_segments(origin: &Origin) -> bool {
    matches!(origin, Origin::Driver(library) if library.as_deref().is_none_or(is_pytorchs_allocator))
}

fn writer(
    device: DeviceId,
    counter: MemoryCounter,
    out: &mut impl Timeline,
) -> impl FnMut((Nanos, u64)) {
    move |(time, bytes)| {
        out.emit(Item::Memory { time, device, counter, bytes: bytes.cast_signed() });
    }
}
