//! Reads everything that is written as a `TrackEvent`.
//!
//! The encoder writes a call, a slice or a piece of work in one go: its BEGIN, the arrows to it,
//! and its END. Only ranges stay open while other things are written.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use super::args::{annotations, into_call};
use super::file::FileDecoder;
use super::limits::{MAX_ARROWS, TOO_MANY_ARROWS, cost};
use super::open_slice::{HostSlice, OpenSlice};
use super::packet::Packet;
use super::recording::RecordingDecoder;
use super::shape::DecodedWork;
use super::tracks::TrackContent;
use super::wire::{Damage, Decoded, FieldReader, each, pick};
use crate::trace::activity::{
    Args, Call, CounterSample, HostSample, Interval, Name, Nanos, Place, Role, SampleStatus, Slice,
    Stack, ThreadId, category,
};
use crate::trace::correlate::{Anchor, CallLinks, Item, MAX_HOLD};
use crate::trace::proto::field::{gpu_correlation, legacy_event, track_event as event};
use crate::trace::proto::track_event::Type;

const MAX_INLINE_SHAPES: usize = 16 << 10;
/// Perfetto nests slices this deep, and the encoder stays within that.
const USUAL_RANGE_DEPTH: usize = 512;
const MISPLACED: Damage = Damage("it is on a track that cannot hold it");

/// The fields of one `TrackEvent`. Its args and the messages inside it are still encoded.
#[derive(Default)]
struct EventFields<'a> {
    kind: u64,
    track: u64,
    name: u64,
    category: Option<u64>,
    /// `head` is the fields before the track's uuid, where work has its shape, and `tail` is those
    /// after it.
    head: &'a [u8],
    tail: &'a [u8],
    has_args: bool,
    last_flow: Option<u64>,
    counter: f64,
    callstack: Option<u64>,
    gpu_time: Nanos,
    gpu_correlation: &'a [u8],
    legacy: &'a [u8],
}

impl<'a> EventFields<'a> {
    #[inline]
    fn parse(bytes: &'a [u8], default_track: u64) -> Decoded<Self> {
        let mut fields = Self { track: default_track, ..Self::default() };
        let mut unread = FieldReader(bytes);
        let mut read = 0;
        while let Some(field) = unread.field()? {
            match field.number {
                event::TYPE => fields.kind = field.value,
                event::TRACK_UUID => {
                    (fields.track, fields.head, fields.tail) =
                        (field.value, &bytes[..read], unread.0);
                }
                event::NAME_IID => fields.name = field.value,
                event::CATEGORY_IIDS => fields.category = Some(field.value),
                event::DEBUG_ANNOTATIONS => fields.has_args = true,
                event::FLOW_IDS | event::TERMINATING_FLOW_IDS => {
                    fields.last_flow = Some(field.value)
                }
                event::DOUBLE_COUNTER_VALUE => fields.counter = f64::from_bits(field.value),
                event::CALLSTACK_IID => fields.callstack = Some(field.value),
                event::CALLSTACK_WEIGHT => fields.gpu_time = f64::from_bits(field.value) as Nanos,
                event::GPU_CORRELATION => fields.gpu_correlation = field.bytes,
                event::LEGACY_EVENT => fields.legacy = field.bytes,
                _ => {}
            }
            read = bytes.len() - unread.0.len();
        }
        Ok(fields)
    }
}

impl RecordingDecoder {
    #[inline]
    pub fn track_event(
        &mut self,
        bytes: &[u8],
        stamp: Nanos,
        packet: &Packet<'_>,
        file: &mut FileDecoder<'_>,
    ) -> Decoded {
        let fields = EventFields::parse(bytes, self.sequence.default_track)?;
        let time = file.time(stamp);
        match Type::try_from(fields.kind as i32) {
            Ok(Type::SliceBegin) => self.begin(bytes, &fields, time, file),
            Ok(Type::SliceEnd) => {
                if self.begun.is_none() && fields.has_args {
                    annotations(bytes, &self.sequence, &mut self.args)?;
                }
                // The clock tells a call from a slice. A call's END advances the host's clock if it
                // can, and a slice's END never does.
                let is_slice = packet.clock.is_some() && stamp >= self.sequence.host_time;
                self.end(&fields, time, is_slice, file)
            }
            Ok(Type::Instant) => self.mark(bytes, &fields, time, file),
            Ok(Type::Counter) => self.counter(&fields, time, file),
            _ => {
                if pick(fields.legacy, [legacy_event::PHASE])?[0].value == u64::from(b's') {
                    self.wait_for(key_of(fields.track, time));
                }
                Ok(())
            }
        }
    }

    #[inline]
    fn begin(
        &mut self,
        bytes: &[u8],
        fields: &EventFields<'_>,
        time: Nanos,
        file: &mut FileDecoder<'_>,
    ) -> Decoded {
        if let Some(OpenSlice::OnHost(call)) = &mut self.begun {
            call.has_open_child = true;
            return Ok(());
        }
        let place = match &self.tracks.get(fields.track)?.content {
            TrackContent::Work => return self.begin_work(fields, time, file),
            TrackContent::Slices(place) => place.clone(),
            TrackContent::Unknown => return Ok(()),
            TrackContent::Tracks
            | TrackContent::Counter(_)
            | TrackContent::GpuCounter(..)
            | TrackContent::Memory(..) => {
                return Err(MISPLACED);
            }
        };
        let (name, category) = self.label(bytes, fields)?;
        if matches!(category.as_deref(), Some(category::RANGE | category::GPU_RANGE))
            && self.tracks.get(fields.track)?.ranges.is_some()
        {
            return self.begin_range(fields.track, time, name, file);
        }

        let ids = self.launches.begin_slice();
        let (message, number) = match fields.last_flow {
            Some(_) => (bytes, event::FLOW_IDS),
            None => (fields.gpu_correlation, gpu_correlation::RENDER_STAGE_SUBMISSION_EVENT_IDS),
        };
        each(message, number, |id| {
            if ids.len() == MAX_ARROWS {
                return Err(TOO_MANY_ARROWS);
            }
            ids.push(id.value);
            Ok(())
        })?;
        self.begun = Some(OpenSlice::OnHost(HostSlice {
            place,
            start: time,
            name_iid: fields.name,
            name,
            category,
            stack: self.stack_with_iid(fields.callstack)?,
            gpu_time: fields.gpu_time,
            has_flows: fields.last_flow.is_some(),
            has_open_child: false,
        }));
        Ok(())
    }

    /// Returns an event's name and category, and puts its args in `self.args`.
    #[inline]
    fn label(&mut self, bytes: &[u8], fields: &EventFields<'_>) -> Decoded<(Name, Option<Name>)> {
        self.args.clear();
        if fields.has_args {
            annotations(bytes, &self.sequence, &mut self.args)?;
        }
        let category = fields.category.map(|iid| self.sequence.categories.get(iid)).transpose()?;
        Ok((self.sequence.event_names.get(fields.name)?.clone(), category.cloned()))
    }

    #[inline]
    pub fn stack_with_iid(&self, iid: Option<u64>) -> Decoded<Option<Stack>> {
        iid.map(|iid| self.sequence.callstacks.get(iid).cloned()).transpose()
    }

    #[inline]
    fn take_args(&mut self) -> Args {
        Args { shared: None, own: self.args.drain(..).collect() }
    }

    fn begin_work(
        &mut self,
        fields: &EventFields<'_>,
        start: Nanos,
        file: &mut FileDecoder<'_>,
    ) -> Decoded {
        self.note_work_on_tracks();
        let shapes = &mut self.caches.inline_shapes;
        if !shapes.contains_key(fields.head) {
            if shapes.len() == MAX_INLINE_SHAPES {
                shapes.clear();
            }
            let mut args = Vec::new();
            annotations(fields.head, &self.sequence, &mut args)?;
            let name = self.sequence.event_names.get(fields.name)?.clone();
            let size = cost::TABLE_ENTRY + fields.head.len() + args.len() * cost::ARG;
            self.sequence.charge(size, &mut file.budget)?;
            shapes.insert(fields.head.into(), DecodedWork::of_shape(name, args, &mut self.facts));
            self.facts.charge(&mut file.budget)?;
        }
        annotations(fields.tail, &self.sequence, &mut self.args)?;
        let mut decoded = shapes[fields.head].instance(&mut self.args);
        decoded.work.time.start = start;
        let (id, key) = (fields.last_flow.unwrap_or(0), key_of(fields.track, start));
        self.begun = Some(OpenSlice::Work { decoded, id, key });
        Ok(())
    }

    fn begin_range(
        &mut self,
        uuid: u64,
        time: Nanos,
        name: Name,
        file: &mut FileDecoder<'_>,
    ) -> Decoded {
        let (recording, args) = (self.hand_over_facts(file), &self.take_args());
        let known = self.tracks.get(uuid)?;
        let track = known.ranges.as_ref().ok_or(MISPLACED)?;
        let anchor = file.out.emit(recording, Item::RangeBegin { track, time, name: &name, args });
        known.open.push(anchor.and(Some(name)));
        if known.open.len() > USUAL_RANGE_DEPTH {
            file.budget.charge(cost::EXCESS_ENTRY)?;
        }
        Ok(())
    }

    #[inline]
    fn end(
        &mut self,
        fields: &EventFields<'_>,
        end: Nanos,
        is_slice: bool,
        file: &mut FileDecoder<'_>,
    ) -> Decoded {
        match self.begun.take() {
            None => return self.end_range(fields.track, end, file),
            Some(OpenSlice::Work { mut decoded, id, key }) => {
                decoded.work.time.end = end.max(decoded.work.time.start);
                self.emit_work(&decoded, id, key, file)?;
            }
            Some(OpenSlice::OnHost(begun)) if begun.has_open_child => {
                self.begun = Some(OpenSlice::OnHost(HostSlice { has_open_child: false, ..begun }));
            }
            Some(OpenSlice::OnHost(begun)) => {
                let time = Interval::new(begun.start, end.max(begun.start));
                let category = begun.category.as_deref();
                let may_be_call = category.is_none_or(|name| category::is_call(name.as_bytes()));
                match begun.place {
                    Place::Thread(thread) if may_be_call && !is_slice => {
                        let awaited = self.awaited_by_call(fields)?;
                        self.emit_call(begun, thread, time, awaited, file);
                    }
                    Place::Thread(thread) if category == Some(category::LATE_WORK) => {
                        self.emit_late_work(&begun, thread, file);
                    }
                    Place::Thread(thread) if category == Some(category::LATE_WAIT) => {
                        if let Some(awaited) = self.awaited_by_call(fields)? {
                            let recording = self.hand_over_facts(file);
                            file.out.emit(recording, Item::Resumed { thread, time: end, awaited });
                        }
                    }
                    Place::Samples(thread) if category == Some(category::HOST_SAMPLE) => {
                        self.emit_host_sample(begun, thread, time, file);
                    }
                    _ => self.emit_slice(begun, time, file),
                }
            }
        }
        Ok(())
    }

    /// Returns the work that the call with this END blocked on.
    #[inline]
    fn awaited_by_call(&mut self, end: &EventFields<'_>) -> Decoded<Option<Anchor>> {
        let [source] = pick(end.gpu_correlation, [gpu_correlation::RENDER_STAGE_WAIT_EVENT_IDS])?;
        if source.is_present() {
            self.wait_for(source.value);
        }
        Ok(self.awaited.pop())
    }

    fn end_range(&mut self, uuid: u64, time: Nanos, file: &mut FileDecoder<'_>) -> Decoded {
        let (recording, args) = (self.hand_over_facts(file), &self.take_args());
        let known = self.tracks.get(uuid)?;
        // A ring buffer may have overwritten the beginning.
        if let (Some(Some(name)), Some(track)) = (known.open.pop(), &known.ranges) {
            file.out.emit(recording, Item::RangeEnd { track, time, name: &name, args });
        }
        Ok(())
    }

    #[inline]
    fn emit_call(
        &mut self,
        begun: HostSlice,
        thread: ThreadId,
        time: Interval,
        awaited: Option<Anchor>,
        file: &mut FileDecoder<'_>,
    ) {
        let HostSlice { name, name_iid, category, stack, gpu_time, has_flows, .. } = begun;
        // While work is late, its arrows reach back from a time that the calls have left behind.
        let lag = if self.launches.awaits_work() { MAX_HOLD } else { 0 };
        let launched = self.launches.on_call();
        let mut role = *self.caches.roles.entry(name_iid).or_insert_with(|| Role::of(&name));
        // A program's own accelerator names its launches as it likes.
        if launched.is_some() && role == Role::Other {
            role = Role::LaunchKernel;
        }
        if has_flows {
            self.note_work_on_tracks();
        }
        let mut call = Call { category, stack, ..Call::new(name, role, thread, time) };
        let mut links = CallLinks { launched, awaited, gpu_time, ..CallLinks::default() };
        into_call(&mut self.args, &mut call, &mut links);
        call.args = self.take_args();
        let recording = self.hand_over_facts(file);
        file.out.emit(recording, Item::Call(&call, links));
        self.anchors.forget_before(time.start.saturating_sub(lag));
    }

    fn emit_late_work(&mut self, begun: &HostSlice, thread: ThreadId, file: &mut FileDecoder<'_>) {
        let HostSlice { start: time, ref stack, gpu_time, .. } = *begun;
        let (last, stack) = (self.launches.on_late_work(), stack.as_ref());
        let recording = self.hand_over_facts(file);
        file.out.emit(recording, Item::LateWork { thread, time, last, stack, gpu_time });
    }

    fn emit_host_sample(
        &mut self,
        begun: HostSlice,
        thread: ThreadId,
        time: Interval,
        file: &mut FileDecoder<'_>,
    ) {
        let mut status = SampleStatus::from_args(&self.args);
        self.args.clear();
        if let Some(holder) = &mut status.gil_holder {
            holder.0 = file.numbers.numbered_task(holder.0);
        }
        let sample = HostSample { thread, time, stack: begun.stack, status };
        let recording = self.hand_over_facts(file);
        file.out.emit(recording, Item::HostSample(&sample));
    }

    fn emit_slice(&mut self, begun: HostSlice, time: Interval, file: &mut FileDecoder<'_>) {
        let HostSlice { place, name, category, .. } = begun;
        let flows = self.launches.take_flows();
        let slice = Slice { place, time, name, category, args: self.take_args(), flows };
        let recording = self.hand_over_facts(file);
        file.out.emit(recording, Item::Slice(&slice));
    }

    fn mark(
        &mut self,
        bytes: &[u8],
        fields: &EventFields<'_>,
        time: Nanos,
        file: &mut FileDecoder<'_>,
    ) -> Decoded {
        if let TrackContent::Unknown = self.tracks.get(fields.track)?.content {
            return Ok(());
        }
        let (name, category) = self.label(bytes, fields)?;
        let (category, args) = (category.as_deref(), &self.take_args());
        // The profile or the snapshot that follows has the same stack.
        if matches!(category, Some(category::ALLOCATION_SITE | category::SNAPSHOT)) {
            return Ok(());
        }
        let (recording, stack) =
            (self.hand_over_facts(file), self.stack_with_iid(fields.callstack)?);
        let TrackContent::Slices(place) = &self.tracks.get(fields.track)?.content else {
            return Err(MISPLACED);
        };
        let mark = match (place, &stack) {
            (&Place::Thread(thread), Some(stack)) => {
                Item::GraphPart { thread, time, name: &name, stack, gpu_time: fields.gpu_time }
            }
            _ => Item::Mark { place, time, name: &name, category, args },
        };
        if mark.is_note() {
            file.budget.charge(cost::NOTE)?;
            file.contents.read_note(&name, &args.own, &mut self.unended);
        }
        file.out.emit(recording, mark);
        Ok(())
    }

    fn counter(
        &mut self,
        fields: &EventFields<'_>,
        time: Nanos,
        file: &mut FileDecoder<'_>,
    ) -> Decoded {
        if matches!(self.tracks.get(fields.track)?.content, TrackContent::GpuCounter(..)) {
            self.note_work_on_tracks();
        }
        let (recording, value) = (self.hand_over_facts(file), fields.counter);
        let item = match self.tracks.get(fields.track)?.content {
            TrackContent::Counter(ref name) => Item::Counter { time, name, value },
            TrackContent::GpuCounter(device, counter) => {
                Item::CounterSample(CounterSample { time, device, counter, value })
            }
            TrackContent::Memory(device, counter) => {
                Item::Memory { time, device, counter, bytes: value as i64 }
            }
            TrackContent::Unknown => return Ok(()),
            TrackContent::Tracks | TrackContent::Slices(_) | TrackContent::Work => {
                return Err(MISPLACED);
            }
        };
        file.out.emit(recording, item);
        Ok(())
    }
}

/// Returns the key of work in the `track-event` layout, where an arrow names its source by track
/// and start.
fn key_of(track: u64, start: Nanos) -> u64 {
    FxBuildHasher.hash_one((track, start))
}
