//! Writes a `.pftrace` file in such a way that it is a valid trace after every bundle.

mod locked_file;
mod output;
mod pattern;
mod previous;

use std::io;
use std::path::Path;

use prost::Message;

pub use output::{OutputFile, is_stdout};
pub use pattern::expand;
pub use previous::PreviousTrace;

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

/// Under a size limit, this many bytes are kept free for the note on losses that ends the file.
const TRAILER_ROOM: u64 = 512;

/// How a trace file is written.
#[derive(Clone, Debug)]
pub struct FileOptions {
    pub compress: bool,
    /// The size at which the file stops accepting bundles.
    pub max_bytes: Option<u64>,
    /// The file's permissions.
    pub mode: u32,
}

impl Default for FileOptions {
    fn default() -> Self {
        Self { compress: true, max_bytes: None, mode: 0o600 }
    }
}

/// Where and when a trace was taken.
pub struct TraceOrigin {
    /// A moment in the trace's clock.
    pub time: Nanos,
    /// The same moment, in nanoseconds since 1970.
    pub wall_time: Nanos,
    pub host: Option<String>,
}

impl TraceOrigin {
    /// This is the origin of a trace whose own clock is the wall clock, as that of a converted one is.
    pub const WALL_CLOCK: Self = Self { time: 0, wall_time: 0, host: None };

    pub fn here_and_now() -> Self {
        Self { time: clock::now(), wall_time: clock::wall(), host: Some(os::process::host_name()) }
    }

    /// Returns the packets with which a trace begins.
    pub fn header(self) -> Vec<u8> {
        let clocks =
            [(BuiltinClock::Boottime, self.time), (BuiltinClock::Realtime, self.wall_time)].map(
                |(id, time)| Clock {
                    clock_id: Some(id as u32),
                    timestamp: Some(time),
                    ..Default::default()
                },
            );
        let primary_trace_clock = Some(BuiltinClock::Boottime.into());
        let clock_snapshot = Some(ClockSnapshot { clocks: clocks.into(), primary_trace_clock });
        let mut packet = vec![TracePacket { clock_snapshot, ..Default::default() }];
        if let Some(host) = self.host {
            let system_info = Some(SystemInfo { machine_name: Some(host) });
            packet.push(TracePacket { system_info, ..Default::default() });
        }
        Trace { packet }.encode_to_vec()
    }
}

/// Why a file accepts no more bundles. It never resumes, because later bundles depend on data in
/// the one that was refused.
#[derive(Debug)]
pub enum StopCause {
    AtSizeLimit,
    Failed(io::Error),
}

/// A trace file that is being written. It compresses bundles, and keeps to the size limit.
pub struct TraceFile {
    pub output: OutputFile,
    options: FileOptions,
    deflater: Deflater,
    end: FilePosition,
    /// Where to cut the file if the disk has no room left for the note on losses.
    before_last_bundle: FilePosition,
    stopped: Option<StopCause>,
    /// Under a size limit, this many bytes are kept free for the names of native addresses.
    room_for_names: u64,
}

/// A place in the file, as the numbers of bytes and of activity records before it.
#[derive(Clone, Copy, Debug, Default)]
pub struct FilePosition {
    pub bytes: u64,
    pub records: u64,
}

impl TraceFile {
    /// Creates the file of a program that records itself. Standard output is refused, because it
    /// belongs to the program, and we cannot send the program's own output elsewhere.
    pub fn create(pattern: &Path, options: FileOptions) -> io::Result<Self> {
        let path = expand(pattern);
        if is_stdout(&path) {
            return Err(io::Error::other("it is standard output, which is the program's own"));
        }
        Ok(Self::new(OutputFile::create(&path, options.mode)?, options))
    }

    pub fn new(output: OutputFile, options: FileOptions) -> Self {
        Self {
            output,
            options,
            deflater: Deflater::default(),
            end: FilePosition::default(),
            before_last_bundle: FilePosition::default(),
            stopped: None,
            room_for_names: 0,
        }
    }

    /// Writes the header, which ties the trace's clock to the wall clock.
    pub fn begin(&mut self, origin: TraceOrigin) -> io::Result<()> {
        self.write(&origin.header())?;
        self.before_last_bundle = self.end;
        Ok(())
    }

    /// Returns whether the next bundle is worth compressing. A stopped file would only discard it.
    pub fn wants_compression(&self) -> bool {
        self.options.compress && self.stopped.is_none()
    }

    pub fn written(&self) -> FilePosition {
        self.end
    }

    pub fn stopped(&self) -> Option<&StopCause> {
        self.stopped.as_ref()
    }

    /// Fails if a write has failed.
    pub fn check(&self) -> io::Result<()> {
        match &self.stopped {
            Some(StopCause::Failed(error)) => Err(io::Error::new(error.kind(), error.to_string())),
            Some(StopCause::AtSizeLimit) | None => Ok(()),
        }
    }

    /// Compresses `bundle` if the file is to be compressed, and writes it.
    pub fn append(&mut self, bundle: &mut Bundle) {
        if self.wants_compression() {
            self.deflater.pack(bundle);
        }
        self.append_as_is(bundle);
    }

    /// Writes all of `bundle` without compressing it. After the first failure it writes nothing.
    pub fn append_as_is(&mut self, bundle: &Bundle) {
        if self.stopped.is_some() {
            return;
        }
        let before = self.end;
        let needed =
            self.end.bytes + bundle.packets.len() as u64 + self.room_for_names + TRAILER_ROOM;
        if self.options.max_bytes.is_some_and(|limit| needed > limit) {
            self.stopped = Some(StopCause::AtSizeLimit);
        } else if let Err(error) = self.write(&bundle.packets) {
            self.stopped = Some(StopCause::Failed(error));
        } else {
            self.before_last_bundle = before;
            self.end.records += bundle.records;
        }
    }

    /// Keeps `bytes` free for [`Self::append_names`], or a quarter of the size limit if that is
    /// less.
    pub fn keep_room_for_names(&mut self, bytes: u64) {
        self.room_for_names = bytes.min(self.options.max_bytes.unwrap_or(0) / 4);
    }

    /// Writes the packets that name native addresses, even if the file takes no more records. They
    /// are left out if there is no room for them, since the trace is valid without them.
    pub fn append_names(&mut self, packets: Vec<u8>) {
        if packets.is_empty() || matches!(self.stopped, Some(StopCause::Failed(_))) {
            return;
        }
        let mut bundle = Bundle { packets, ..Bundle::default() };
        if self.options.compress {
            self.deflater.pack(&mut bundle);
        }
        let needed = self.end.bytes + bundle.packets.len() as u64 + TRAILER_ROOM;
        if self.options.max_bytes.is_some_and(|limit| needed > limit) {
            os::warn("the trace lacks the names in its native stacks: --max-size leaves no room");
        } else if let Err(error) = self.write(&bundle.packets) {
            os::warn(&format!("the trace lacks the names in its native stacks: {error}"));
        }
    }

    /// Adds the records that never reached the file to the losses in `totals`. If anything was
    /// lost, it ends the file with a note at the time `records_end`, where the records end.
    pub fn finish(&mut self, totals: &mut Counts, records_end: Option<Nanos>) {
        let time = records_end.unwrap_or_else(clock::now);
        let sent = totals[Count::Written].max(self.end.records);
        let stage = match self.stopped {
            Some(StopCause::Failed(_)) => Some(Count::LostInFile),
            // Records beyond a limit that the user set do not count as lost.
            Some(StopCause::AtSizeLimit) => None,
            // The file accepted all that arrived, so the rest was in a process that died.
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
            // The disk is full. The note is worth more than the last bundle, so it takes its place.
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
                    // This removes the partial packet. It fails on a pipe, whose reader has gone
                    // anyway.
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

/// Encodes the statistic that makes Perfetto's UI warn of data loss, and an instant event that
/// lists the losses by stage.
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

/// This is how a program that records itself writes its file. The first bundle publishes it.
impl Destination for TraceFile {
    type Outcome = io::Result<()>;

    fn deliver(&mut self, bundle: &mut Bundle) -> bool {
        self.append(bundle);
        if self.stopped.is_none() && self.output.is_staged() {
            self.stopped = self.output.publish().err().map(StopCause::Failed);
        }
        true
    }

    fn finish(mut self, summary: Option<Summary>) -> io::Result<()> {
        let summary = summary.unwrap_or_default();
        TraceFile::finish(&mut self, &mut summary.totals(), summary.records_end);
        let published = if self.output.is_staged() { Ok(()) } else { self.output.publish() };
        match self.stopped {
            Some(StopCause::Failed(error)) => Err(error),
            _ => published,
        }
    }
}

impl Summary {
    /// Returns the counts by kind. Kinds that only a later release knows are ignored.
    pub fn totals(&self) -> Counts {
        let mut totals = Counts::default();
        totals.0.iter_mut().zip(&self.counts).for_each(|(total, &count)| *total = count);
        totals
    }
}
