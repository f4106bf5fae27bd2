//! A `.pftrace` file that is valid after every bundle.

mod claim;
mod output;
mod pattern;
mod previous;

use std::io;
use std::path::Path;

use prost::Message;

pub use output::{Output, is_stdout};
pub use pattern::expand;
pub use previous::Previous;

use super::bundle::Destination;
use super::deflate::Deflater;
use crate::os::{self, clock};
use crate::trace::activity::{Count, Counts, Nanos, notes};
use crate::trace::proto::clock_snapshot::Clock;
use crate::trace::proto::collector::{Bundle, Summary};
use crate::trace::proto::trace_stats::BufferStats;
use crate::trace::proto::{
    BuiltinClock, ClockSnapshot, DebugAnnotation, SystemInfo, Trace, TracePacket, TraceStats,
    TrackDescriptor, TrackEvent, track_event,
};

/// Kept free under a size limit for the note on losses.
const TRAILER_ROOM: u64 = 512;

#[derive(Clone, Debug)]
pub struct FileOptions {
    pub compress: bool,
    pub max_bytes: Option<u64>,
    pub mode: u32,
}

impl Default for FileOptions {
    fn default() -> Self {
        Self { compress: true, max_bytes: None, mode: 0o600 }
    }
}

/// Where and when a trace was taken.
pub struct Origin {
    /// The same moment in the trace's clock and in nanoseconds since 1970.
    pub time: Nanos,
    pub wall_time: Nanos,
    pub host: Option<String>,
}

impl Origin {
    pub fn here_and_now() -> Self {
        Self { time: clock::now(), wall_time: clock::wall(), host: Some(os::process::host_name()) }
    }
}

/// Why a file takes no more. It never resumes: later bundles depend on the one refused.
#[derive(Debug)]
pub enum Stopped {
    AtSizeLimit,
    Failed(io::Error),
}

pub struct TraceFile {
    pub output: Output,
    options: FileOptions,
    deflater: Deflater,
    end: Position,
    before_last_bundle: Position,
    stopped: Option<Stopped>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Position {
    pub bytes: u64,
    pub records: u64,
}

impl TraceFile {
    /// For a program that records itself, and whose standard output is not ours to move.
    pub fn create(pattern: &Path, options: FileOptions) -> io::Result<Self> {
        let path = expand(pattern);
        if is_stdout(&path) {
            return Err(io::Error::other("it is standard output, which is the program's own"));
        }
        Ok(Self::new(Output::create(&path, options.mode)?, options))
    }

    pub fn new(output: Output, options: FileOptions) -> Self {
        Self {
            output,
            options,
            deflater: Deflater::default(),
            end: Position::default(),
            before_last_bundle: Position::default(),
            stopped: None,
        }
    }

    /// Writes the header, which ties the trace's clock to the wall clock.
    pub fn begin(&mut self, origin: Origin) -> io::Result<()> {
        let clocks =
            [(BuiltinClock::Boottime, origin.time), (BuiltinClock::Realtime, origin.wall_time)]
                .map(|(id, time)| Clock {
                    clock_id: Some(id as u32),
                    timestamp: Some(time),
                    ..Default::default()
                });
        let primary_trace_clock = Some(BuiltinClock::Boottime.into());
        let clock_snapshot = Some(ClockSnapshot { clocks: clocks.into(), primary_trace_clock });
        let system_info = origin.host.map(|host| SystemInfo { machine_name: Some(host) });
        let mut packet = vec![TracePacket { clock_snapshot, ..Default::default() }];
        packet.extend(
            system_info.is_some().then(|| TracePacket { system_info, ..Default::default() }),
        );
        self.write(&Trace { packet }.encode_to_vec())?;
        self.before_last_bundle = self.end;
        Ok(())
    }

    /// Whether the next bundle is worth compressing. A stopped file would only discard it.
    pub fn wants_compression(&self) -> bool {
        self.options.compress && self.stopped.is_none()
    }

    pub fn written(&self) -> Position {
        self.end
    }

    pub fn stopped(&self) -> Option<&Stopped> {
        self.stopped.as_ref()
    }

    /// Compresses `bundle` if the file is to be compressed, and writes it.
    pub fn append(&mut self, bundle: &mut Bundle) {
        if self.wants_compression() {
            self.deflater.pack(bundle);
        }
        self.append_as_is(bundle);
    }

    /// Writes all of `bundle` or, from the first failure on, nothing.
    pub fn append_as_is(&mut self, bundle: &Bundle) {
        if self.stopped.is_some() {
            return;
        }
        let before = self.end;
        let needed = self.end.bytes + bundle.packets.len() as u64 + TRAILER_ROOM;
        if self.options.max_bytes.is_some_and(|limit| needed > limit) {
            self.stopped = Some(Stopped::AtSizeLimit);
        } else if let Err(error) = self.write(&bundle.packets) {
            self.stopped = Some(Stopped::Failed(error));
        } else {
            self.before_last_bundle = before;
            self.end.records += bundle.records;
        }
    }

    /// Adds to `totals` what never reached the file, and notes all losses where its records end.
    pub fn finish(&mut self, totals: &mut Counts, drawn_until: Option<Nanos>) {
        let time = drawn_until.unwrap_or_else(clock::now);
        let sent = totals[Count::Written].max(self.end.records);
        let stage = match self.stopped {
            Some(Stopped::Failed(_)) => Some(Count::LostInFile),
            // What comes after a limit that the user set is not lost.
            Some(Stopped::AtSizeLimit) => None,
            // The file took all that came, so a process died with the rest on its way.
            None => Some(Count::LostInSink),
        };
        let reported = totals.clone();
        for last_try in [false, true] {
            totals[Count::Written] = self.end.records;
            if let Some(stage) = stage {
                totals[stage] = reported[stage].saturating_add(sent - self.end.records);
            }
            if totals.lost() == 0 || self.write(&loss_note(totals, time)).is_ok() || last_try {
                return;
            }
            // The disk is full: the note is worth more than the last bundle.
            if self.truncate(self.before_last_bundle.bytes).is_ok() {
                self.end = self.before_last_bundle;
            }
        }
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        let mut rest = bytes;
        while !rest.is_empty() {
            let fd = self.output.fd()?;
            match rustix::io::retry_on_intr(|| rustix::io::write(fd, rest)) {
                Ok(written) => rest = &rest[written..],
                Err(error) => {
                    // A pipe cannot take back half a packet, and has no reader left to mind.
                    let _ = self.truncate(self.end.bytes);
                    return Err(error.into());
                }
            }
        }
        self.end.bytes += bytes.len() as u64;
        Ok(())
    }

    fn truncate(&self, len: u64) -> io::Result<()> {
        rustix::fs::ftruncate(self.output.fd()?, len)?;
        rustix::fs::seek(self.output.fd()?, rustix::fs::SeekFrom::Start(len))?;
        Ok(())
    }
}

/// The statistic that makes the UI warn of data loss, and an instant that has it by stage.
fn loss_note(totals: &Counts, time: Nanos) -> Vec<u8> {
    let uuid = Some(os::random());
    let on_sequence = || TracePacket { trusted_packet_sequence_id: Some(1), ..Default::default() };
    let track = TrackDescriptor { uuid, name: Some("gpufetto".into()), ..Default::default() };
    let stages = totals.losses().map(|(stage, lost)| DebugAnnotation {
        name: Some(stage.name().into()),
        uint_value: Some(lost),
        ..Default::default()
    });
    let event = TrackEvent {
        r#type: Some(track_event::Type::Instant.into()),
        track_uuid: uuid,
        name: Some(notes::LOST_IN_ALL.into()),
        debug_annotations: stages.collect(),
        ..Default::default()
    };
    let buffer_stats = vec![BufferStats { trace_writer_packet_loss: Some(totals.lost()) }];
    let packet = vec![
        TracePacket { track_descriptor: Some(track), ..on_sequence() },
        TracePacket { timestamp: Some(time), track_event: Some(event), ..on_sequence() },
        TracePacket { trace_stats: Some(TraceStats { buffer_stats }), ..Default::default() },
    ];
    Trace { packet }.encode_to_vec()
}

/// A file that one recording has to itself.
impl Destination for TraceFile {
    type Outcome = io::Result<()>;

    fn deliver(&mut self, bundle: &mut Bundle) -> bool {
        self.append(bundle);
        if self.stopped.is_none() && self.output.is_staged() {
            self.stopped = self.output.publish().err().map(Stopped::Failed);
        }
        true
    }

    fn finish(mut self, summary: Option<Summary>) -> io::Result<()> {
        let summary = summary.unwrap_or_default();
        TraceFile::finish(&mut self, &mut summary.totals(), summary.drawn_until);
        let published = if self.output.is_staged() { Ok(()) } else { self.output.publish() };
        match self.stopped {
            Some(Stopped::Failed(error)) => Err(error),
            _ => published,
        }
    }
}

impl Summary {
    pub fn totals(&self) -> Counts {
        let mut totals = Counts::default();
        totals.0.iter_mut().zip(&self.counts).for_each(|(total, &count)| *total = count);
        totals
    }
}
