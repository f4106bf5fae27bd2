//! Reads the samples of GPU counters in the `gpu` layout, where each is one `GpuCounterEvent`.

use super::file::FileDecoder;
use super::limits::decode_descriptor;
use super::recording::RecordingDecoder;
use super::wire::Decoded;
use crate::trace::activity::{CounterSample, Nanos};
use crate::trace::correlate::Item;
use crate::trace::proto::GpuCounterEvent;

impl RecordingDecoder {
    pub fn gpu_counter(
        &mut self,
        event: &[u8],
        time: Nanos,
        file: &mut FileDecoder<'_>,
    ) -> Decoded {
        let event: GpuCounterEvent = decode_descriptor(event)?;
        let described = *self.sequence.gpu_counters.get(event.counter_descriptor_iid())?;
        if let (Some((gpu, counter)), Some(sample)) = (described, event.counters.first()) {
            let (device, value) = (self.facts.device(gpu), sample.double_value());
            self.facts.charge(&mut file.budget)?;
            let recording = self.hand_over_facts(file);
            file.out.emit(
                recording,
                Item::CounterSample(CounterSample { time, device, counter, value }),
            );
        }
        Ok(())
    }
}
