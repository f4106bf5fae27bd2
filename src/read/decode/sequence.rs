//! What one of our packet sequences has defined since its last fresh start.

use prost::Message;
use rustc_hash::FxHashMap;

use super::gpu_counter;
use super::packet::Packet;
use super::wire::{Damage, Decoded, Unread, each, pick};
use crate::trace::activity::{Callsites, Frame, GpuCounter, Name, Nanos, Stack};
use crate::trace::encode::{GPU_CLOCK, HOST_CLOCK};
use crate::trace::proto::field::{callstack, event_name, frame, interned_data, trace_packet};
use crate::trace::proto::{ClockSnapshot, TracePacketDefaults};

pub struct Table<V = Name>(FxHashMap<u64, V>);

impl<V> Default for Table<V> {
    fn default() -> Self {
        Self(FxHashMap::default())
    }
}

impl<V> Table<V> {
    #[inline]
    pub fn get(&self, iid: u64) -> Decoded<&V> {
        self.0.get(&iid).ok_or(Damage("it refers to something that no earlier packet defined"))
    }
}

#[derive(Default)]
pub struct Sequence {
    pub host_time: Nanos,
    gpu_time: Nanos,
    pub default_track: u64,
    pub categories: Table,
    pub event_names: Table,
    pub annotation_names: Table,
    pub compute_arg_names: Table,
    pub texts: Table,
    /// The names of the `gpu` layout's slices and rows.
    pub specifications: Table,
    /// Each `InternedComputeKernel`, still encoded.
    pub kernels: Table<Box<[u8]>>,
    pub gauges: Table<Option<(u32, GpuCounter)>>,
    function_names: Table,
    source_paths: Table,
    frames: Table<Frame>,
    pub callstacks: Table<Stack>,
    callsites: Callsites,
}

impl Sequence {
    /// None for another program's sequence: only ours start with both of these clocks.
    pub fn start(packet: &Packet<'_>) -> Decoded<Option<Self>> {
        let (trace_packet::CLOCK_SNAPSHOT, snapshot) = packet.payload else { return Ok(None) };
        let clocks = ClockSnapshot::decode(snapshot)?.clocks;
        let time = |id| {
            clocks.iter().find(|clock| clock.clock_id() == id && clock.is_incremental())?.timestamp
        };
        let (Some(host_time), Some(gpu_time)) = (time(HOST_CLOCK), time(GPU_CLOCK)) else {
            return Ok(None);
        };
        let defaults = TracePacketDefaults::decode(packet.defaults)?.track_event_defaults;
        let default_track = defaults.unwrap_or_default().track_uuid();
        Ok(Some(Self { host_time, gpu_time, default_track, ..Self::default() }))
    }

    /// Advances the clock that `packet` is stamped with.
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

    #[inline]
    pub fn intern(&mut self, interned: &[u8]) -> Decoded {
        let mut unread = Unread(interned);
        while let Some(entry) = unread.field()? {
            // Every kind of entry has its iid in the same field, and so its name.
            let [iid, name] = pick(entry.bytes, [event_name::IID, event_name::NAME])?;
            let table = match entry.number {
                interned_data::EVENT_CATEGORIES => &mut self.categories,
                interned_data::EVENT_NAMES => &mut self.event_names,
                interned_data::DEBUG_ANNOTATION_NAMES => &mut self.annotation_names,
                interned_data::COMPUTE_ARG_NAMES => &mut self.compute_arg_names,
                interned_data::DEBUG_ANNOTATION_STRING_VALUES => &mut self.texts,
                interned_data::GPU_SPECIFICATIONS => &mut self.specifications,
                interned_data::FUNCTION_NAMES => &mut self.function_names,
                interned_data::SOURCE_PATHS => &mut self.source_paths,
                interned_data::FRAMES => {
                    self.frames.0.insert(iid.value, self.frame(entry.bytes)?);
                    continue;
                }
                interned_data::CALLSTACKS => {
                    let stack = self.callstack(entry.bytes)?;
                    self.callstacks.0.insert(iid.value, stack);
                    continue;
                }
                interned_data::COMPUTE_KERNELS => {
                    self.kernels.0.insert(iid.value, entry.bytes.into());
                    continue;
                }
                interned_data::GPU_COUNTER_DESCRIPTORS => {
                    self.gauges.0.insert(iid.value, gpu_counter::described(entry.bytes)?);
                    continue;
                }
                _ => continue,
            };
            table.0.insert(iid.value, String::from_utf8_lossy(name.bytes).into());
        }
        Ok(())
    }

    fn frame(&self, entry: &[u8]) -> Decoded<Frame> {
        let [function, file, line] =
            pick(entry, [frame::FUNCTION_NAME_ID, frame::SOURCE_PATH_IID, frame::LINE_NUMBER])?;
        let file = file.is_present().then(|| self.source_paths.get(file.value)).transpose()?;
        Ok(Frame {
            file: file.cloned().unwrap_or_default(),
            function: self.function_names.get(function.value)?.clone(),
            line: line.value as u32,
        })
    }

    fn callstack(&mut self, entry: &[u8]) -> Decoded<Stack> {
        let mut stack = None;
        each(entry, callstack::FRAME_IDS, |iid| {
            stack = Some(self.callsites.inside(stack.as_ref(), self.frames.get(iid.value)?));
            Ok(())
        })?;
        stack.ok_or(Damage("a call stack has no frames"))
    }
}
