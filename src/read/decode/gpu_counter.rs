//! Readings in the `gpu` layout: one `GpuCounterEvent` each.

use prost::Message;

use super::file::File;
use super::recording::Recording;
use super::wire::Decoded;
use crate::trace::activity::{Gauge, Nanos, Reading};
use crate::trace::correlate::Item;
use crate::trace::proto::{GpuCounterEvent, InternedGpuCounterDescriptor};

/// The GPU's number and the gauge. None for a gauge of a later release.
pub fn described(entry: &[u8]) -> Decoded<Option<(u32, Gauge)>> {
    let entry = InternedGpuCounterDescriptor::decode(entry)?;
    let spec = entry.counter_descriptor.as_ref().and_then(|descriptor| descriptor.specs.first());
    let gauge = spec.and_then(|spec| Gauge::titled(spec.name()));
    Ok(gauge.map(|gauge| (entry.gpu_id().cast_unsigned(), gauge)))
}

impl Recording {
    pub fn gpu_counter(&mut self, event: &[u8], time: Nanos, file: &mut File<'_>) -> Decoded {
        let event = GpuCounterEvent::decode(event)?;
        let described = *self.sequence.gauges.get(event.counter_descriptor_iid())?;
        if let (Some((gpu, gauge)), Some(counter)) = (described, event.counters.first()) {
            let (device, value) = (self.subject.device(gpu), counter.double_value());
            let recording = self.hand_over_facts(file);
            file.out.draw(recording, Item::Reading(Reading { time, device, gauge, value }));
        }
        Ok(())
    }
}
