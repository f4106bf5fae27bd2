//! Writes the samples of GPU counters in the `gpu` layout, where each is one `GpuCounterEvent`.

use prost::Message;
use rustc_hash::FxHashSet;

use super::sequence::{Sequence, Stamp};
use crate::trace::activity::{CounterSample, GpuCounter, Unit};
use crate::trace::proto::field::{
    gpu_counter, gpu_counter_event as event, interned_data, trace_packet,
};
use crate::trace::proto::gpu_counter_descriptor::gpu_counter_spec::ValueDirection;
use crate::trace::proto::gpu_counter_descriptor::{GpuCounterSpec, MeasureUnit};
use crate::trace::proto::{GpuCounterDescriptor, InternedGpuCounterDescriptor};

/// Perfetto makes a track for every counter in a descriptor, even if it gets no value.
/// So each descriptor has just this one.
const COUNTER_ID: u32 = 1;

/// The descriptors that were interned since the last fresh start.
#[derive(Default)]
pub struct DescribedCounters(FxHashSet<u64>);

impl DescribedCounters {
    pub fn clear(&mut self) {
        self.0.clear();
    }

    pub fn write(&mut self, sample: CounterSample, gpu: u32, sequence: &mut Sequence) {
        let iid = (u64::from(gpu) << 8 | sample.counter as u64) + 1;
        sequence.packet(Stamp::Absolute(sample.time), |packet, interner| {
            if self.0.insert(iid) {
                let entry = InternedGpuCounterDescriptor {
                    iid: Some(iid),
                    counter_descriptor: Some(GpuCounterDescriptor {
                        specs: vec![spec(sample.counter)],
                    }),
                    gpu_id: Some(gpu.cast_signed()),
                };
                let table = interned_data::GPU_COUNTER_DESCRIPTORS;
                interner.define(table, |fields| fields.encoded(&entry.encode_to_vec()));
            }
            packet.nested(trace_packet::GPU_COUNTER_EVENT, |fields| {
                fields.varint(event::COUNTER_DESCRIPTOR_IID, iid);
                fields.nested(event::COUNTERS, |counter| {
                    counter.varint(gpu_counter::COUNTER_ID, COUNTER_ID.into());
                    counter.fixed64(gpu_counter::DOUBLE_VALUE, sample.value.to_bits());
                });
            });
        });
    }
}

fn spec(counter: GpuCounter) -> GpuCounterSpec {
    let (numerator, denominator) = match counter.unit() {
        Unit::Watts => (MeasureUnit::Watt, None),
        Unit::Hertz => (MeasureUnit::Hertz, None),
        Unit::Celsius => (MeasureUnit::Celsius, None),
        Unit::Bytes => (MeasureUnit::Byte, None),
        Unit::BytesPerSecond => (MeasureUnit::Byte, Some(MeasureUnit::Second)),
        Unit::Percent => (MeasureUnit::Percent, None),
        Unit::Count => (MeasureUnit::None, None),
    };
    GpuCounterSpec {
        counter_id: Some(COUNTER_ID),
        name: Some(counter.title().to_owned()),
        gpufetto_counter: Some(counter.key().to_owned()),
        numerator_units: vec![numerator.into()],
        denominator_units: denominator.into_iter().map(Into::into).collect(),
        value_direction: Some(ValueDirection::ForwardsLooking.into()),
    }
}
