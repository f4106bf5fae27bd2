//! One pass over any Perfetto trace, for what our recordings in it hold.

use std::collections::{BTreeMap, BTreeSet};
use std::io::BufRead;

use rustc_hash::{FxHashMap, FxHashSet};

use super::merge::EndMarks;
use super::packets::read_packets;
use super::stream::ReadError;
use crate::activity::{
    Api, Counts, DeviceId, Direction, Interval, Name, NameCache, Nanos, StreamId, Work, WorkKind,
};
use crate::encode::{GPU_CLOCK, HOST_CLOCK};
use crate::pipeline::Tally;
use crate::proto::collector::Summary;
use crate::proto::interned_gpu_render_stage_specification::RenderStageCategory;
use crate::proto::trace_packet::SequenceFlags;
use crate::proto::track_event::Type;
use crate::proto::{FtraceEventBundle, GpuRenderStageEvent, TracePacket, TrackEvent};

#[derive(Default)]
pub struct Survey {
    pub packets: u64,
    /// From the first of our events to the last.
    pub extent: Option<Interval>,
    /// From the first work's start to the last one's end.
    pub work_span: Option<Interval>,
    pub works: u64,
    pub gpus: BTreeSet<u32>,
    /// The processes that we traced.
    pub pids: BTreeSet<i32>,
    /// The pid and the thread id behind the first launch.
    pub first_launcher: Option<(i32, i64)>,
    /// Whether the trace has the kernel's context switches.
    pub has_scheduling: bool,
    /// How often a CPU switched away from a thread that it had not been seen to switch to.
    pub scheduling_gaps: u64,
    pub end_marks: EndMarks,
    /// The rows of the `gpu` layout, each as its sequence and its iid.
    gpu_rows: FxHashSet<(u32, u64)>,
    tallies: BTreeMap<u32, Tally>,
    /// A tally knows a name by its address, which has to outlast fresh starts.
    names: NameCache,
    sequences: FxHashMap<u32, Sequence>,
    running_on_cpu: FxHashMap<u32, i32>,
}

/// What one of our sequences has defined since its last fresh start.
#[derive(Default)]
struct Sequence {
    host_time: Nanos,
    gpu_time: Nanos,
    default_track: u64,
    threads: FxHashMap<u64, (i32, i64)>,
    stages: FxHashMap<u64, (Name, WorkKind)>,
    names: FxHashMap<u64, Name>,
    work_categories: FxHashMap<u64, WorkKind>,
    gpu_arg: Option<u64>,
    /// Work of the `track-event` layout, whose END is the next on its sequence.
    begun: Option<Work>,
}

/// Without its direction, which no figure here depends on.
const COPY: WorkKind = WorkKind::Copy(Direction::Unknown);

impl Survey {
    /// After an error, the survey holds all that came before it.
    pub fn read(&mut self, input: &mut dyn BufRead) -> Result<(), ReadError> {
        read_packets(input, |packet, _| {
            self.packets += 1;
            self.end_marks.follow(&packet);
            match &packet.ftrace_events {
                Some(bundle) => self.follow_switches(bundle),
                None => self.follow(&packet),
            }
            Ok(())
        })
    }

    /// How many rows the `gpu` layout takes. There are none in `track-event`.
    pub fn gpu_row_count(&self) -> usize {
        self.gpu_rows.len()
    }

    /// The busy time and the top kernels of each recording.
    pub fn summaries(&mut self) -> Vec<Summary> {
        let summary = |tally: &mut Tally| tally.summary(0, &Counts::default());
        self.tallies.values_mut().map(summary).collect()
    }

    fn follow_switches(&mut self, bundle: &FtraceEventBundle) {
        for switch in bundle.event.iter().filter_map(|event| event.sched_switch) {
            let running = self.running_on_cpu.insert(bundle.cpu(), switch.next_pid());
            self.scheduling_gaps += u64::from(running.is_some_and(|pid| pid != switch.prev_pid()));
            self.has_scheduling = true;
        }
    }

    fn follow(&mut self, packet: &TracePacket) {
        let id = packet.trusted_packet_sequence_id();
        if packet.sequence_flags() & SequenceFlags::SeqIncrementalStateCleared as u32 != 0 {
            self.sequences.remove(&id);
            self.sequences.extend(Sequence::start(packet).map(|sequence| (id, sequence)));
            return;
        }
        if packet.previous_packet_dropped() != 0 {
            self.sequences.remove(&id);
        }
        let Some(sequence) = self.sequences.get_mut(&id) else { return };
        let time = sequence.time_of(packet);
        sequence.learn(packet, &mut self.names);
        if let Some(process) = packet.track_descriptor.as_ref().and_then(|it| it.process.as_ref()) {
            // From inside a container, Perfetto shows the pid that `traced` saw.
            self.pids.extend(process.pid.into_iter().chain(packet.trusted_pid));
        }

        let work = if let Some(event) = &packet.gpu_render_stage_event {
            self.gpu_rows.insert((id, event.hw_queue_iid()));
            sequence.render_stage(event, time)
        } else if let Some(event) = &packet.track_event {
            widen(&mut self.extent, Interval::new(time, time));
            self.first_launcher = self.first_launcher.or_else(|| sequence.launcher(event));
            sequence.track_event(event, time)
        } else {
            None
        };
        if let Some(work) = work {
            self.works += 1;
            self.gpus.insert(work.device.ordinal);
            widen(&mut self.extent, work.time);
            widen(&mut self.work_span, work.time);
            self.tallies.entry(id).or_default().add(&work);
        }
    }
}

impl Sequence {
    /// Only our sequences start with both of these clocks.
    fn start(packet: &TracePacket) -> Option<Self> {
        let clocks = &packet.clock_snapshot.as_ref()?.clocks;
        let time = |id| clocks.iter().find(|clock| clock.clock_id() == id)?.timestamp;
        Some(Self {
            host_time: time(HOST_CLOCK)?,
            gpu_time: time(GPU_CLOCK)?,
            default_track: packet.trace_packet_defaults?.track_event_defaults?.track_uuid(),
            ..Self::default()
        })
    }

    fn time_of(&mut self, packet: &TracePacket) -> Nanos {
        let clock = match packet.timestamp_clock_id {
            None | Some(HOST_CLOCK) => &mut self.host_time,
            Some(GPU_CLOCK) => &mut self.gpu_time,
            Some(_) => return packet.timestamp(),
        };
        *clock = clock.saturating_add(packet.timestamp());
        *clock
    }

    fn learn(&mut self, packet: &TracePacket, names: &mut NameCache) {
        if let Some(track) = &packet.track_descriptor
            && let Some(thread) = &track.thread
        {
            self.threads.insert(track.uuid(), (thread.pid(), thread.tid()));
        }
        let Some(interned) = &packet.interned_data else { return };
        for stage in &interned.gpu_specifications {
            let is_kernel = stage.category() == RenderStageCategory::Compute;
            let kind = if is_kernel { WorkKind::Kernel } else { COPY };
            self.stages.insert(stage.iid(), (names.get(stage.name().as_bytes()), kind));
        }
        for name in &interned.event_names {
            self.names.insert(name.iid(), names.get(name.name().as_bytes()));
        }
        for category in &interned.event_categories {
            let kinds = [WorkKind::Kernel, COPY, WorkKind::Fill, WorkKind::Barrier];
            let kind = kinds.into_iter().find(|kind| kind.name() == category.name());
            self.work_categories.extend(kind.map(|kind| (category.iid(), kind)));
        }
        let gpu_arg = interned.debug_annotation_names.iter().find(|name| name.name() == "gpu");
        self.gpu_arg = self.gpu_arg.or(gpu_arg.and_then(|name| name.iid));
    }

    fn render_stage(&self, event: &GpuRenderStageEvent, start: Nanos) -> Option<Work> {
        let (name, kind) = self.stages.get(&event.stage_iid())?;
        let time = Interval::new(start, start.saturating_add(event.duration()));
        Some(work(*kind, name, time, event.gpu_id().cast_unsigned()))
    }

    fn track_event(&mut self, event: &TrackEvent, time: Nanos) -> Option<Work> {
        if event.r#type() == Type::SliceEnd {
            let work = self.begun.take()?;
            return Some(Work {
                time: Interval::new(work.time.start, time.max(work.time.start)),
                ..work
            });
        }
        let kind = *self.work_categories.get(event.category_iids.first()?)?;
        let gpu = event.debug_annotations.iter().find(|arg| arg.name_iid == self.gpu_arg)?;
        let name = self.names.get(&event.name_iid?)?;
        self.begun = Some(work(kind, name, Interval::new(time, time), gpu.uint_value() as u32));
        None
    }

    fn launcher(&self, event: &TrackEvent) -> Option<(i32, i64)> {
        let ids = &event.gpu_correlation.as_ref()?.render_stage_submission_event_ids;
        let thread = self.threads.get(&event.track_uuid.unwrap_or(self.default_track))?;
        (!ids.is_empty()).then_some(*thread)
    }
}

fn work(kind: WorkKind, name: &Name, time: Interval, gpu: u32) -> Work {
    let api = Api::Custom;
    Work::new(kind, name.clone(), time, DeviceId { api, ordinal: gpu }, StreamId::new(api, 0))
}

fn widen(span: &mut Option<Interval>, time: Interval) {
    *span = Some(span.map_or(time, |span| span.union(time)));
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;
    use crate::proto::{FtraceEvent, SchedSwitchFtraceEvent, Trace};

    fn switches(cpu: u32, pids: &[(i32, i32)]) -> TracePacket {
        let event = pids.iter().map(|&(from, to)| FtraceEvent {
            sched_switch: Some(SchedSwitchFtraceEvent { prev_pid: Some(from), next_pid: Some(to) }),
        });
        let bundle = FtraceEventBundle { cpu: Some(cpu), event: event.collect() };
        TracePacket { ftrace_events: Some(bundle), ..TracePacket::default() }
    }

    #[test]
    fn a_gap_is_a_switch_from_a_thread_that_its_cpu_was_not_running() {
        let packet = vec![
            switches(0, &[(9, 1), (1, 2)]),
            switches(1, &[(8, 5)]),
            switches(0, &[(2, 3), (4, 1)]),
        ];
        let mut survey = Survey::default();
        survey.read(&mut &Trace { packet }.encode_to_vec()[..]).unwrap();
        assert_eq!((survey.has_scheduling, survey.scheduling_gaps), (true, 1));
    }
}
