//! Readings in the `gpu` layout: one `GpuCounterEvent` each.

use prost::Message;

use super::file::File;
use super::recording::Recording;
use super::wire::Decoded;
use crate::trace::activity::{CounterSample, GpuCounter, Nanos};
use crate::trace::correlate::Item;
use crate::trace::proto::{GpuCounterEvent, InternedGpuCounterDescriptor};

/// The GPU's number and the counter. None for a counter of a later release.
pub fn described(entry: &[u8]) -> Decoded<Option<(u32, GpuCounter)>> {
    let entry = InternedGpuCounterDescriptor::decode(entry)?;
    let spec = entry.counter_descriptor.as_ref().and_then(|descriptor| descriptor.specs.first());
    let counter = spec.and_then(|spec| GpuCounter::titled(spec.name()));
    Ok(counter.map(|counter| (entry.gpu_id().cast_unsigned(), counter)))
}

impl Recording {
    pub fn gpu_counter(&mut self, event: &[u8], time: Nanos, file: &mut File<'_>) -> Decoded {
        let event = GpuCounterEvent::decode(event)?;
        let described = *self.sequence.gauges.get(event.counter_descriptor_iid())?;
        if let (Some((gpu, counter)), Some(sample)) = (described, event.counters.first()) {
            let (device, value) = (self.subject.device(gpu), sample.double_value());
            let recording = self.hand_over_facts(file);
            file.out.emit(
                recording,
                Item::CounterSample(CounterSample { time, device, counter, value }),
            );
        }
        Ok(())
    }
}
