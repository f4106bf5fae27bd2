//! Copies one of our own files into a merged trace.
//!
//! Its records were correlated and encoded when it was recorded, so the packets
//! stay as they are, save what is only unique on one machine: clocks, pids and GPUs.

use prost::Message;
use rustc_hash::FxHashMap;

use super::numbers::Numbers;
use super::stream::ReadError;
use crate::activity::{Count, Counts};
use crate::os;
use crate::pipeline::END_MARK;
use crate::proto::gpu_info::Gpu;
use crate::proto::trace_packet::SequenceFlags;
use crate::proto::{
    BuiltinClock, GpuInfo, InternedData, Trace, TracePacket, TrackDescriptor, TrackEvent,
};
use crate::sink::Sink;

const FOREIGN: &str = "it has packets that gpufetto did not write, as a trace made with --system has; \
                       only files from `gpufetto record` without --system can be merged";

pub struct Merger<'a, S> {
    sink: &'a mut S,
    numbers: &'a mut Numbers,
    /// From the file's clock to the wall clock.
    shift: Option<u64>,
    host: Option<String>,
    /// Changes every id, in case the same recording is given twice.
    salt: u64,
    sequence_ids: FxHashMap<u32, u32>,
    pub reader: EndMarks,
}

/// Follows each sequence's interned names, to find the counts that end a recording.
#[derive(Default)]
pub struct EndMarks {
    /// One for each recording that ended.
    pub counts: Vec<Counts>,
    sequences: FxHashMap<u32, Names>,
}

#[derive(Default)]
struct Names {
    end_mark: Option<u64>,
    annotations: FxHashMap<u64, String>,
    compute_args: FxHashMap<u64, String>,
}

impl EndMarks {
    pub fn follow(&mut self, packet: &TracePacket) {
        let names = self.sequences.entry(packet.trusted_packet_sequence_id()).or_default();
        if packet.sequence_flags() & SequenceFlags::SeqIncrementalStateCleared as u32 != 0 {
            *names = Names::default();
        }
        if let Some(interned) = &packet.interned_data {
            let end_mark = interned.event_names.iter().find(|name| name.name() == END_MARK);
            names.end_mark = end_mark.and_then(|name| name.iid).or(names.end_mark);
            names.annotations.extend(
                interned.debug_annotation_names.iter().map(|name| (name.iid(), name.name().into())),
            );
            names.compute_args.extend(
                interned.compute_arg_names.iter().map(|name| (name.iid(), name.name().into())),
            );
        }
        let Some(event) = packet
            .track_event
            .as_ref()
            .filter(|event| event.name_iid.is_some() && event.name_iid == names.end_mark)
        else {
            return;
        };
        let mut counts = Counts::default();
        for annotation in &event.debug_annotations {
            let name = names.annotations.get(&annotation.name_iid());
            if let Some(&count) =
                Count::ALL.iter().find(|count| name.is_some_and(|name| name == count.name()))
            {
                counts[count] = annotation.uint_value();
            }
        }
        self.counts.push(counts);
    }
}

impl<'a, S: Sink> Merger<'a, S> {
    pub fn new(sink: &'a mut S, numbers: &'a mut Numbers) -> Self {
        let salt = if numbers.next_input() == 0 { 0 } else { os::random() >> 16 };
        Self {
            sink,
            numbers,
            shift: None,
            host: None,
            salt,
            sequence_ids: FxHashMap::default(),
            reader: EndMarks::default(),
        }
    }

    pub fn copy(&mut self, mut packet: TracePacket, is_foreign: bool) -> Result<(), ReadError> {
        if is_foreign || packet.trusted_pid.is_some() {
            return Err(ReadError::Unsupported(FOREIGN.to_owned()));
        }
        let Some(sequence) = packet.trusted_packet_sequence_id else {
            self.read_header(&packet);
            return Ok(());
        };
        let shift = self.shift.ok_or_else(|| ReadError::Unsupported(FOREIGN.to_owned()))?;
        self.reader.follow(&packet);
        // Incremental timestamps follow their snapshot. The file's own last note has no clock.
        if packet.timestamp_clock_id() == BuiltinClock::Boottime as u32 || sequence == 1 {
            packet.timestamp = packet.timestamp.map(|time| time.wrapping_add(shift));
        }
        for clock in packet.clock_snapshot.iter_mut().flat_map(|snapshot| &mut snapshot.clocks) {
            clock.timestamp = Some(clock.timestamp().wrapping_add(shift));
        }
        self.renumber(&mut packet, sequence);
        if sequence != 1 {
            // Perfetto 52 refuses the clocks of a sequence whose id has the top bit set.
            let fresh = || (os::random() % (1 << 30)) as u32 | 1 << 30;
            packet.trusted_packet_sequence_id =
                Some(*self.sequence_ids.entry(sequence).or_insert_with(fresh));
        }
        // A sink for files waits for room, and refuses only when its file has failed, which it reports.
        let _ = self.sink.write(&Trace { packet: vec![packet] }.encode_to_vec(), 0);
        Ok(())
    }

    fn read_header(&mut self, packet: &TracePacket) {
        if let Some(snapshot) = &packet.clock_snapshot {
            let time = |id: BuiltinClock| {
                snapshot.clocks.iter().find(|clock| clock.clock_id() == id as u32)?.timestamp
            };
            self.shift = time(BuiltinClock::Realtime)
                .zip(time(BuiltinClock::Boottime))
                .map(|(wall, own)| wall.wrapping_sub(own));
        }
        if let Some(info) = &packet.system_info {
            self.host = info.machine_name.clone();
        }
    }

    fn renumber(&mut self, packet: &mut TracePacket, sequence: u32) {
        let salt = self.salt;
        let defaults = packet
            .trace_packet_defaults
            .as_mut()
            .and_then(|defaults| defaults.track_event_defaults.as_mut());
        defaults
            .into_iter()
            .flat_map(|defaults| &mut defaults.track_uuid)
            .for_each(|uuid| *uuid ^= salt);
        packet.gpu_info = packet.gpu_info.take().map(|info| self.gpu_info(info));
        packet.track_descriptor.iter_mut().for_each(|track| self.track(track));
        packet.interned_data.iter_mut().for_each(|interned| self.interned(interned, sequence));
        packet.track_event.iter_mut().for_each(|event| self.track_event(event, sequence));
        if let Some(event) = &mut packet.gpu_render_stage_event {
            event.gpu_id =
                event.gpu_id.map(|gpu| self.numbers.gpu(gpu.cast_unsigned(), None).cast_signed());
            event
                .hw_queue_iid
                .iter_mut()
                .chain(&mut event.stage_iid)
                .for_each(|iid| *iid ^= salt >> 32);
            event.context = event.context.map(|context| self.context(context));
            event.event_id.iter_mut().chain(&mut event.event_wait_ids).for_each(|id| *id ^= salt);
        }
    }

    fn gpu_info(&mut self, info: GpuInfo) -> GpuInfo {
        let mut gpus = Vec::new();
        for (own, mut gpu) in (0..).zip(info.gpus).filter(|(_, gpu)| gpu.vendor.is_some()) {
            let index = self.numbers.gpu(own, gpu.uuid.as_deref()) as usize;
            gpu.name = gpu.name.map(|name| self.with_host(&name));
            gpus.resize(gpus.len().max(index + 1), Gpu::default());
            gpus[index] = gpu;
        }
        GpuInfo { gpus }
    }

    fn track(&mut self, track: &mut TrackDescriptor) {
        // The root track is 0 in every trace.
        let uuids = track.uuid.iter_mut().chain(&mut track.parent_uuid);
        uuids.filter(|uuid| **uuid != 0).for_each(|uuid| *uuid ^= self.salt);
        if let Some(process) = &mut track.process {
            let pid = self.task(process.pid().into());
            process
                .process_labels
                .extend((pid != process.pid()).then(|| format!("pid {}", process.pid())));
            process.process_labels.extend(self.host.as_ref().map(|host| format!("host {host}")));
            process.pid = Some(pid);
        }
        if let Some(thread) = &mut track.thread {
            (thread.pid, thread.tid) =
                (Some(self.task(thread.pid().into())), Some(self.task(thread.tid()).into()));
        }
    }

    fn interned(&mut self, interned: &mut InternedData, sequence: u32) {
        // Two rows of one name stay apart only if their iids differ.
        for specification in &mut interned.gpu_specifications {
            specification.iid = Some(specification.iid() ^ self.salt >> 32);
        }
        for context in &mut interned.graphics_contexts {
            (context.iid, context.pid) =
                (Some(self.context(context.iid())), Some(self.task(context.pid().into())));
        }
        for arg in interned.compute_kernels.iter_mut().flat_map(|kernel| &mut kernel.args) {
            self.arg(sequence, |names| names.compute_args.get(&arg.name_iid?), &mut arg.uint_value);
        }
    }

    fn track_event(&mut self, event: &mut TrackEvent, sequence: u32) {
        let correlated = event.gpu_correlation.iter_mut().flat_map(|ids| {
            ids.render_stage_submission_event_ids
                .iter_mut()
                .chain(&mut ids.render_stage_wait_event_ids)
        });
        let flows = event.flow_ids.iter_mut().chain(&mut event.terminating_flow_ids);
        let arrow = event.legacy_event.iter_mut().flat_map(|legacy| &mut legacy.unscoped_id);
        correlated
            .chain(flows)
            .chain(arrow)
            .chain(&mut event.track_uuid)
            .for_each(|id| *id ^= self.salt);
        // Only GPU work names its process and its GPU, and it has a kind to tell it by.
        let names = self.reader.sequences.get(&sequence);
        let first = event
            .debug_annotations
            .first()
            .and_then(|first| names?.annotations.get(&first.name_iid?));
        if first.is_some_and(|name| name == "kind") {
            for arg in &mut event.debug_annotations {
                self.arg(
                    sequence,
                    |names| names.annotations.get(&arg.name_iid?),
                    &mut arg.uint_value,
                );
            }
        }
    }

    fn arg(
        &mut self,
        sequence: u32,
        name: impl FnOnce(&Names) -> Option<&String>,
        value: &mut Option<u64>,
    ) {
        match (self.reader.sequences.get(&sequence).and_then(name).map(String::as_str), *value) {
            (Some("gpu"), Some(gpu)) => *value = Some(self.numbers.gpu(gpu as u32, None).into()),
            (Some("process_id"), Some(pid)) => {
                *value = Some(self.numbers.task(&pid.to_string()).into())
            }
            _ => {}
        }
    }

    /// A context's iid is its pid, then two bits for its API.
    fn context(&mut self, iid: u64) -> u64 {
        u64::from(self.task((iid >> 2).cast_signed()).cast_unsigned()) << 2 | iid & 3
    }

    fn task(&mut self, number: i64) -> i32 {
        self.numbers.task(&number.to_string()).cast_signed()
    }

    fn with_host(&self, name: &str) -> String {
        self.host.as_ref().map_or_else(|| name.to_owned(), |host| format!("{name} on {host}"))
    }
}
