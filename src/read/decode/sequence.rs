//! What one of our packet sequences has defined since its last fresh start.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::legacy_titles;
use super::limits::{MemoryBudget, cost, decode_descriptor, name_cut_to};
use super::modules::InternedModules;
use super::packet::Packet;
use super::wire::{Damage, Decoded, FieldReader, WireField, each, pick};
use crate::trace::activity::{
    Callsite, CodeAddress, Frame, GpuCounter, MAX_FRAMES, Name, Nanos, Stack, Symbols,
};
use crate::trace::encode::limits::{MAX_NAME_BYTES, MAX_TEXT_BYTES};
use crate::trace::encode::{GPU_CLOCK, HOST_CLOCK};
use crate::trace::proto::field::{
    callstack, event_name, frame, interned_data, interned_gpu_render_stage_specification,
    trace_packet,
};
use crate::trace::proto::{
    ClockSnapshot, GpufettoRow, InternedGpuCounterDescriptor, TracePacketDefaults,
};

/// Interned values of one kind, by their iids.
pub struct InternTable<V = Name>(FxHashMap<u64, V>);

impl<V> Default for InternTable<V> {
    fn default() -> Self {
        Self(FxHashMap::default())
    }
}

impl<V> InternTable<V> {
    #[inline]
    pub fn get(&self, iid: u64) -> Decoded<&V> {
        self.0.get(&iid).ok_or(Damage("it refers to something that no earlier packet defined"))
    }
}

/// The incremental state of a sequence: its two clocks, and its tables of interned data.
#[derive(Default)]
pub struct SequenceState {
    pub host_time: Nanos,
    gpu_time: Nanos,
    pub default_track: u64,
    pub categories: InternTable,
    pub event_names: InternTable,
    pub annotation_names: InternTable,
    pub compute_arg_names: InternTable,
    pub texts: InternTable,
    /// The names of the `gpu` layout's slices and rows.
    pub specifications: InternTable,
    /// What each row among those stands for, unless the trace is too old to say.
    row_kinds: FxHashMap<u64, GpufettoRow>,
    /// Each `InternedComputeKernel`, still encoded.
    pub kernels: InternTable<Box<[u8]>>,
    /// The GPU's number and the counter, or `None` for a counter that a later release added.
    pub gpu_counters: InternTable<Option<(u32, GpuCounter)>>,
    function_names: InternTable,
    source_paths: InternTable,
    modules: InternedModules,
    frames: InternTable<(Frame, Option<CodeAddress>)>,
    pub callstacks: InternTable<Stack>,
    /// Stacks that start alike share their outer frames. The key is the address of the caller,
    /// which the value keeps alive, and the iid of the frame.
    callsites: FxHashMap<(usize, u64), Stack>,
    /// How much of the memory budget has been charged for all of this.
    charged: usize,
}

impl SequenceState {
    /// Reads the packet of a fresh start. Returns `None` for another program's sequence, since only
    /// ours start with both the host's clock and the GPU's.
    pub fn start(packet: &Packet<'_>) -> Decoded<Option<Self>> {
        let (trace_packet::CLOCK_SNAPSHOT, snapshot) = packet.payload else { return Ok(None) };
        let clocks = decode_descriptor::<ClockSnapshot>(snapshot)?.clocks;
        let time = |id| {
            clocks.iter().find(|clock| clock.clock_id() == id && clock.is_incremental())?.timestamp
        };
        let (Some(host_time), Some(gpu_time)) = (time(HOST_CLOCK), time(GPU_CLOCK)) else {
            return Ok(None);
        };
        let defaults =
            decode_descriptor::<TracePacketDefaults>(packet.defaults)?.track_event_defaults;
        let default_track = defaults.unwrap_or_default().track_uuid();
        Ok(Some(Self { host_time, gpu_time, default_track, ..Self::default() }))
    }

    /// Returns the time of `packet`, and advances the clock that it is stamped with.
    #[inline]
    pub fn time_of(&mut self, packet: &Packet<'_>) -> Nanos {
        let timestamp = packet.timestamp.unwrap_or(0);
        let clock = match packet.clock {
            None | Some(HOST_CLOCK) => &mut self.host_time,
            Some(GPU_CLOCK) => &mut self.gpu_time,
            Some(_) => return timestamp,
        };
        *clock = clock.saturating_add(timestamp);
        *clock
    }

    /// Charges `budget` for something that is freed at the next fresh start.
    pub fn charge(&mut self, bytes: usize, budget: &mut MemoryBudget) -> Decoded {
        self.charged += bytes;
        budget.charge(bytes)
    }

    pub fn charged(&self) -> usize {
        self.charged
    }

    /// Returns what the row with this iid stands for, in the `gpu` layout.
    pub fn row_kind(&self, iid: u64) -> Decoded<GpufettoRow> {
        match self.row_kinds.get(&iid) {
            Some(&kind) => Ok(kind),
            None => Ok(legacy_titles::row_kind(self.specifications.get(iid)?)),
        }
    }

    /// Adds the entries of an `InternedData` to the tables, and its native addresses to `symbols`.
    #[inline]
    pub fn intern(
        &mut self,
        interned: &[u8],
        symbols: &mut Symbols,
        budget: &mut MemoryBudget,
    ) -> Decoded {
        let mut unread = FieldReader(interned);
        while let Some(entry) = unread.field()? {
            self.intern_entry(entry, symbols, budget)?;
        }
        Ok(())
    }

    fn intern_entry(
        &mut self,
        entry: WireField<'_>,
        symbols: &mut Symbols,
        budget: &mut MemoryBudget,
    ) -> Decoded {
        // Every kind of entry has its iid in the same field, and its name if it has one.
        let [iid, name] = pick(entry.bytes, [event_name::IID, event_name::NAME])?;
        let iid = iid.value;
        let mut max_bytes = MAX_NAME_BYTES;
        let table = match entry.number {
            interned_data::EVENT_CATEGORIES => &mut self.categories,
            interned_data::EVENT_NAMES => &mut self.event_names,
            interned_data::DEBUG_ANNOTATION_NAMES => &mut self.annotation_names,
            interned_data::COMPUTE_ARG_NAMES => &mut self.compute_arg_names,
            interned_data::FUNCTION_NAMES => &mut self.function_names,
            interned_data::SOURCE_PATHS => &mut self.source_paths,
            interned_data::DEBUG_ANNOTATION_STRING_VALUES => {
                max_bytes = MAX_TEXT_BYTES;
                &mut self.texts
            }
            interned_data::GPU_SPECIFICATIONS => {
                let number = interned_gpu_render_stage_specification::GPUFETTO_ROW;
                let [row] = pick(entry.bytes, [number])?;
                if row.is_present() {
                    let kind = GpufettoRow::try_from(row.value as i32).unwrap_or_default();
                    self.row_kinds.insert(iid, kind);
                }
                &mut self.specifications
            }
            interned_data::FRAMES => {
                let (mut frame, address) =
                    (self.frame(entry.bytes)?, self.modules.address_of(entry.bytes)?);
                if let Some(address) = &address {
                    frame.file = address.module.path.clone();
                    if symbols.add(address) {
                        budget.charge(cost::of_address_in(&address.module))?;
                    }
                }
                self.frames.0.insert(iid, (frame, address));
                return self.charge(cost::TABLE_ENTRY, budget);
            }
            interned_data::CALLSTACKS => {
                let stack = self.callstack(entry.bytes, budget)?;
                self.callstacks.0.insert(iid, stack);
                return self.charge(cost::TABLE_ENTRY, budget);
            }
            interned_data::COMPUTE_KERNELS => {
                self.kernels.0.insert(iid, entry.bytes.into());
                return self.charge(cost::TABLE_ENTRY + entry.bytes.len(), budget);
            }
            interned_data::GPU_COUNTER_DESCRIPTORS => {
                self.gpu_counters.0.insert(iid, gpu_counter(entry.bytes)?);
                return self.charge(cost::TABLE_ENTRY, budget);
            }
            _ => {
                let size = self.modules.intern(entry)?;
                return self.charge(size, budget);
            }
        };
        let name = name_cut_to(name.bytes, max_bytes);
        let size = cost::TABLE_ENTRY + name.len();
        table.0.insert(iid, name);
        self.charge(size, budget)
    }

    fn frame(&self, entry: &[u8]) -> Decoded<Frame> {
        let [function, file, line] =
            pick(entry, [frame::FUNCTION_NAME_ID, frame::SOURCE_PATH_IID, frame::LINE_NUMBER])?;
        Ok(Frame {
            file: if file.is_present() {
                self.source_paths.get(file.value)?.clone()
            } else {
                Name::default()
            },
            function: self.function_names.get(function.value)?.clone(),
            line: line.value as u32,
        })
    }

    fn callstack(&mut self, entry: &[u8], budget: &mut MemoryBudget) -> Decoded<Stack> {
        let mut stack: Option<Stack> = None;
        let known_before = self.callsites.len();
        each(entry, callstack::FRAME_IDS, |iid| {
            let (frame, address) = self.frames.get(iid.value)?;
            if stack.as_ref().is_some_and(|stack| stack.depth >= MAX_FRAMES) {
                return Ok(());
            }
            let caller = stack.as_ref().map_or(0, |caller| Arc::as_ptr(caller).addr());
            let callsite = match self.callsites.entry((caller, iid.value)) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => {
                    new.insert(Callsite::at_address(stack.take(), frame.clone(), address.clone()))
                }
            };
            stack = Some(callsite.clone());
            Ok(())
        })?;
        self.charge((self.callsites.len() - known_before) * cost::TABLE_ENTRY, budget)?;
        stack.ok_or(Damage("a call stack has no frames"))
    }
}

/// Returns the GPU's number and the counter that an `InternedGpuCounterDescriptor` describes, or
/// `None` for a counter that a later release added.
fn gpu_counter(entry: &[u8]) -> Decoded<Option<(u32, GpuCounter)>> {
    let entry: InternedGpuCounterDescriptor = decode_descriptor(entry)?;
    let spec = entry.counter_descriptor.as_ref().and_then(|descriptor| descriptor.specs.first());
    let counter = spec.and_then(|spec| match &spec.gpufetto_counter {
        Some(key) => GpuCounter::with_key(key),
        None => legacy_titles::gpu_counter(spec.name()),
    });
    Ok(counter.map(|counter| (entry.gpu_id().cast_unsigned(), counter)))
}
