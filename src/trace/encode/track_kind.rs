//! Says on each track's descriptor what the track holds, in a field of our own that Perfetto skips.
//! The decoder reads this field, so a title is free to change and may come from a converted file.

use super::facts::ProcessFacts;
use super::tracks::Track;
use super::wire::FieldWriter;
use crate::trace::activity::memory::MemoryCounter;
use crate::trace::activity::{DeviceId, Place, StreamId, ThreadId};
use crate::trace::proto::field::gpufetto_track::{
    COUNTER, DOMAIN, GPU, HOST, IS_LAUNCHER, IS_SINCE_START, KIND, RANK, STREAM, THREAD_NAME, TID,
};
use crate::trace::proto::gpufetto_track::Kind;

/// Writes the fields of the `GpufettoTrack` for one lane of `track`.
pub fn write(fields: &mut FieldWriter<'_>, track: &Track, lane: u32, facts: &ProcessFacts) {
    let mut writer = KindWriter { fields, facts };
    match *track {
        Track::Root | Track::MoreStreams(_) | Track::Counters | Track::GpuCounters(_) => {
            writer.plain(Kind::Group);
        }
        Track::Process => writer.process(),
        Track::Place(Place::Thread(thread)) if lane == 0 => {
            writer.of_thread(Kind::Thread, thread);
            writer.flag(IS_LAUNCHER, facts.launches(thread));
            if facts.process.rank.is_some() {
                writer.fields.text(THREAD_NAME, facts.thread_name(thread).unwrap_or_default());
            }
        }
        Track::Place(Place::Thread(thread)) => writer.of_thread(Kind::ThreadLane, thread),
        Track::Place(Place::Samples(thread)) => writer.of_thread(Kind::ThreadSamples, thread),
        Track::Place(Place::Process(_)) => writer.plain(Kind::ProcessSlices),
        Track::Place(Place::Device(device, _)) => writer.of_gpu(Kind::GpuSlices, device),
        Track::Place(Place::Stream(device, stream, _)) => {
            writer.of_stream(Kind::StreamSlices, device, stream);
        }
        Track::Place(Place::Notes) => writer.plain(Kind::Notes),
        Track::Place(Place::SharedNotes) => writer.plain(Kind::SharedNotes),
        Track::Place(Place::Overhead(_)) => writer.plain(Kind::Overhead),
        Track::Device(device) => writer.of_gpu(Kind::Gpu, device),
        Track::Stream(device, stream) => writer.of_stream(Kind::StreamWork, device, stream),
        Track::Ranges(ref row) => {
            match row.over {
                None => writer.of_thread(Kind::ThreadRanges, row.thread),
                Some((device, stream)) => writer.of_stream(Kind::StreamRanges, device, stream),
            }
            if let Some(domain) = &row.domain {
                writer.fields.text(DOMAIN, domain);
            }
        }
        Track::Counter(_) => writer.plain(Kind::Counter),
        Track::GpuCounter(device, counter) => {
            writer.of_gpu(Kind::GpuCounter, device);
            writer.fields.text(COUNTER, counter.key());
        }
        Track::Memory(device, MemoryCounter::PyTorchAllocated) => {
            writer.of_gpu(Kind::PytorchAllocated, device);
        }
        Track::Memory(device, MemoryCounter::PyTorchReserved) => {
            writer.of_gpu(Kind::PytorchReserved, device);
        }
        Track::Memory(device, MemoryCounter::Held) => {
            writer.of_gpu(Kind::GpuMemory, device);
            writer.flag(IS_SINCE_START, facts.joined_mid_run(device.api));
        }
    }
}

/// Writes a kind together with the fields that say whose track it is.
struct KindWriter<'a, 'buffer> {
    fields: &'a mut FieldWriter<'buffer>,
    facts: &'a ProcessFacts,
}

impl KindWriter<'_, '_> {
    fn plain(&mut self, kind: Kind) {
        self.fields.varint(KIND, kind as u64);
    }

    fn process(&mut self) {
        self.plain(Kind::Process);
        if let Some(rank) = self.facts.process.rank {
            self.fields.varint(RANK, rank.into());
        }
        if let Some(host) = &self.facts.process.host {
            self.fields.text(HOST, host);
        }
    }

    fn of_thread(&mut self, kind: Kind, thread: ThreadId) {
        self.plain(kind);
        self.fields.varint(TID, thread.0.into());
    }

    fn of_gpu(&mut self, kind: Kind, device: DeviceId) {
        self.plain(kind);
        self.fields.varint(GPU, self.facts.gpu_index(device).into());
    }

    fn of_stream(&mut self, kind: Kind, device: DeviceId, stream: StreamId) {
        self.of_gpu(kind, device);
        self.fields.varint(STREAM, stream.number);
    }

    fn flag(&mut self, field: u32, is_set: bool) {
        if is_set {
            self.fields.varint(field, 1);
        }
    }
}
