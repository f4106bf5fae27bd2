//! Writes everything that is a `TrackEvent`: the host's side in both layouts, and GPU work in the
//! `track-event` layout.

use super::ids::TraceIds;
use super::intern::{Interner, StringTable};
use super::lanes::Nesting;
use super::sequence::Stamp;
use super::tracks::Track;
use super::wire::FieldWriter;
use super::{Encoder, Layout, args};
use crate::trace::activity::{
    Args, Call, Interval, Nanos, Place, Slice, Stack, ThreadId, Work, category,
};
use crate::trace::correlate::{Anchor, CallLinks, FIRST_OF_SEVERAL, RangeTrack, WorkId, WorkLinks};
use crate::trace::proto::field::{
    gpu_correlation, legacy_event, trace_packet, track_event as event,
};
use crate::trace::proto::track_event::Type;

/// The arrow from the work that a call blocked on ends at a child of the call with this name.
const RESUMED: &str = "resumed";
const LATE_WORK: &str = "launched work";

/// What a slice or an instant shows.
#[derive(Clone, Copy)]
pub struct Label<'a> {
    pub name: &'a str,
    pub category: Option<&'a str>,
    pub args: &'a Args,
    /// The stack, and the GPU time that is its weight.
    pub stack: Option<(&'a Stack, Nanos)>,
}

impl<'a> Label<'a> {
    pub fn new(name: &'a str, category: Option<&'a str>, args: &'a Args) -> Self {
        Self { name, category, args, stack: None }
    }
}

impl<S> Encoder<S> {
    pub(super) fn call(&mut self, call: &Call, links: &CallLinks) {
        let track = self.place(&Track::thread(call.thread), call.time, Nesting::Allowed);
        let stack = call.stack.as_ref().map(|stack| (stack, links.gpu_time));
        let label = Label { stack, ..Label::new(&call.name, call.category.as_deref(), &call.args) };
        let (ids, layout) = (self.ids, self.layout);
        self.begin(Stamp::Host(call.time.start), track, label, |fields, interner| {
            args::of_call(call, links, &mut args::annotations(fields, interner));
            arrows_to_work(fields, layout, ids, 0, links.launched);
        });
        if let (Layout::TrackEvent, Some(source)) = (layout, links.awaited) {
            self.arrow_to_call(source, track, call.time);
        }
        self.event(Stamp::Host(call.time.end), track, Type::SliceEnd, |fields, _| {
            // The arrow goes on the END, because Perfetto remembers only one waiter for work that
            // has yet to start.
            if let (Layout::Gpu, Some(source)) = (layout, links.awaited) {
                arrow_from_render_stage(fields, source);
            }
        });
    }

    /// Adds arrows and a weight to a launch that is already written. A written slice cannot be
    /// changed, so a child with no duration carries them.
    #[cold]
    pub(super) fn late_work(
        &mut self,
        thread: ThreadId,
        time: Nanos,
        last: Option<WorkId>,
        stack: Option<(&Stack, Nanos)>,
    ) {
        let (track, args) = (self.first_lane(&Track::thread(thread), time), Args::default());
        let label = Label { stack, ..Label::new(LATE_WORK, Some(category::LATE_WORK), &args) };
        let (ids, layout) = (self.ids, self.layout);
        self.begin(Stamp::Host(time), track, label, |fields, _| {
            arrows_to_work(fields, layout, ids, FIRST_OF_SEVERAL + 1, last);
        });
        self.event(Stamp::Host(time), track, Type::SliceEnd, |_, _| {});
    }

    #[cold]
    pub(super) fn resumed(&mut self, thread: ThreadId, time: Nanos, source: Anchor) {
        let (track, args) = (self.first_lane(&Track::thread(thread), time), Args::default());
        let (label, layout) = (Label::new(RESUMED, Some(category::LATE_WAIT), &args), self.layout);
        self.begin(Stamp::Host(time), track, label, |_, _| {});
        if layout == Layout::TrackEvent {
            self.arrow(source, track, time);
        }
        self.event(Stamp::Host(time), track, Type::SliceEnd, |fields, _| {
            if layout == Layout::Gpu {
                arrow_from_render_stage(fields, source);
            }
        });
    }

    /// Writes work in the `track-event` layout. Returns the track that the work went on.
    pub(super) fn work_on_stream(&mut self, work: &Work, links: &WorkLinks<'_>, id: u64) -> u64 {
        let track = self.place(&Track::Stream(work.device, work.stream), work.time, Nesting::Never);
        self.work_starts.so_far = self.work_starts.so_far.max(work.time.start.saturating_add(1));
        // An arrow that ends here is ignored if its launch is not in the trace.
        let arrow = if links.with_launch { event::FLOW_IDS } else { event::TERMINATING_FLOW_IDS };
        self.sequence.packet(Stamp::Gpu(work.time.start), |packet, interner| {
            let from_line = (work, links.source_line);
            let shape = self.shapes.get_or_encode(from_line, interner, |fields, interner| {
                // All that follows the source line depends on the kernel alone, and so compresses as
                // one match.
                args::of_shape(from_line, &self.facts, &mut args::annotations(fields, interner));
                fields.varint(event::TYPE, Type::SliceBegin as u64);
                let title = args::title(work, &mut self.short_names);
                name(fields, interner, &title, Some(work.kind.name()));
            });
            packet.nested(trace_packet::TRACK_EVENT, |fields| {
                fields.encoded(shape);
                fields.varint(event::TRACK_UUID, track);
                args::of_work(work, links, &mut args::annotations(fields, interner));
                fields.fixed64(arrow, id);
            });
        });
        for &source in links.awaited {
            self.arrow(source, track, work.time.start);
        }
        self.event(Stamp::Gpu(work.time.end), track, Type::SliceEnd, |_, _| {});
        track
    }

    pub(super) fn slice(&mut self, slice: &Slice) {
        let label = Label::new(&slice.name, slice.category.as_deref(), &slice.args);
        self.labelled_slice(&slice.place, slice.time, label, &slice.flows);
    }

    pub(super) fn labelled_slice(
        &mut self,
        place: &Place,
        time: Interval,
        label: Label<'_>,
        flows: &[u64],
    ) {
        let nesting = match place {
            Place::Thread(_) | Place::Samples(_) | Place::Device(..) | Place::Stream(..) => {
                Nesting::Allowed
            }
            _ => Nesting::Never,
        };
        let track = self.place(&Track::Place(place.clone()), time, nesting);
        let ids = self.ids;
        self.begin(Stamp::Host(time.start), track, label, |fields, _| {
            flows.iter().for_each(|&flow| fields.fixed64(event::FLOW_IDS, ids.of_flow(flow)));
        });
        self.event(Stamp::Absolute(time.end), track, Type::SliceEnd, |_, _| {});
    }

    pub(super) fn mark(&mut self, place: &Place, time: Nanos, label: Label<'_>) {
        let track = self.first_lane(&Track::Place(place.clone()), time);
        self.labelled(Stamp::Host(time), track, Type::Instant, label, |_, _| {});
    }

    pub(super) fn begin_range(&mut self, row: &RangeTrack, time: Nanos, label: Label<'_>) {
        let (stamp, track) = self.place_on_row(row, time);
        self.begin(stamp, track, label, |_, _| {});
    }

    /// Ends the innermost range of `row`. Perfetto adds `args` to those of the range's beginning.
    pub(super) fn end_range(&mut self, row: &RangeTrack, time: Nanos, args: &Args) {
        let (stamp, track) = self.place_on_row(row, time);
        self.event(stamp, track, Type::SliceEnd, |fields, interner| {
            args::listed(&args.own, &mut args::annotations(fields, interner));
        });
    }

    fn place_on_row(&mut self, row: &RangeTrack, time: Nanos) -> (Stamp, u64) {
        let track = Track::ranges(row);
        let time = self.tracks.range_time(&track, time);
        let stamp = if row.over.is_some() { Stamp::Gpu(time) } else { Stamp::Host(time) };
        (stamp, self.first_lane(&track, time))
    }

    pub(super) fn counter(&mut self, track: &Track, time: Nanos, value: f64) {
        let track = self.first_lane(track, time);
        self.event(Stamp::Host(time), track, Type::Counter, |fields, _| {
            fields.fixed64(event::DOUBLE_COUNTER_VALUE, value.to_bits());
        });
    }

    /// Writes the arrow to a call from the work that it blocked on. Perfetto points these arrows
    /// from the earlier slice to the later. So if the call began first, the arrow goes to a child
    /// at the moment that the call returned.
    fn arrow_to_call(&mut self, source: Anchor, track: u64, call: Interval) {
        if source.time.start <= call.start {
            return self.arrow(source, track, call.start);
        }
        let args = Args::default();
        let label = Label::new(RESUMED, None, &args);
        self.begin(Stamp::Host(call.end), track, label, |_, _| {});
        self.arrow(source, track, call.end);
        self.event(Stamp::Host(call.end), track, Type::SliceEnd, |_, _| {});
    }

    /// Writes an arrow to the slice that has just begun at `time`. The source is already written
    /// and cannot be given another flow id, but a flow event binds to it by time.
    fn arrow(&mut self, source: Anchor, track: u64, time: Nanos) {
        // A flow event without its slice is an error, and a ring may drop the earlier segments.
        let may_be_dropped = source.time.start < self.work_starts.before_segment;
        if source.time.duration() == 0 || source.time.start > time || may_be_dropped {
            return;
        }
        let id = self.ids.next_arrow();
        for (phase, track, time) in [(b's', source.track, source.time.start), (b'f', track, time)] {
            self.sequence.packet(Stamp::Absolute(time), |packet, _| {
                packet.nested(trace_packet::TRACK_EVENT, |fields| {
                    fields.varint(event::TRACK_UUID, track);
                    fields.nested(event::LEGACY_EVENT, |fields| {
                        fields.varint(legacy_event::PHASE, phase.into());
                        fields.varint(legacy_event::BIND_TO_ENCLOSING, 1);
                        fields.varint(legacy_event::UNSCOPED_ID, id);
                    });
                });
            });
        }
    }

    #[inline]
    fn place(&mut self, track: &Track, time: Interval, nesting: Nesting) -> u64 {
        self.tracks.place(track, time, nesting, &self.facts, &mut self.sequence)
    }

    pub(super) fn first_lane(&mut self, track: &Track, time: Nanos) -> u64 {
        self.tracks.described(track, 0, time, &self.facts, &mut self.sequence)
    }

    #[inline]
    fn begin(&mut self, stamp: Stamp, track: u64, label: Label<'_>, more: impl Body) {
        self.labelled(stamp, track, Type::SliceBegin, label, more);
    }

    #[inline]
    fn labelled(
        &mut self,
        stamp: Stamp,
        track: u64,
        kind: Type,
        label: Label<'_>,
        more: impl Body,
    ) {
        if label.stack.is_some() {
            self.callstacks.declare_fields(&mut self.sequence);
        }
        let default_track = self.default_track;
        self.sequence.packet(stamp, |packet, interner| {
            packet.nested(trace_packet::TRACK_EVENT, |fields| {
                header(fields, kind, track, default_track);
                name(fields, interner, label.name, label.category);
                if let Some(shared) = &label.args.shared {
                    let encode = |fields: &mut FieldWriter<'_>, interner: &mut Interner| {
                        args::listed(shared, &mut args::annotations(fields, interner));
                    };
                    fields.encoded(self.shared_args.get_or_encode(shared, interner, encode));
                }
                args::listed(&label.args.own, &mut args::annotations(fields, interner));
                if let Some((stack, gpu_time)) = label.stack {
                    self.callstacks.write(stack, gpu_time, fields, interner);
                }
                more(fields, interner);
            });
        });
    }

    #[inline]
    fn event(&mut self, stamp: Stamp, track: u64, kind: Type, body: impl Body) {
        let default_track = self.default_track;
        self.sequence.packet(stamp, |packet, interner| {
            packet.nested(trace_packet::TRACK_EVENT, |fields| {
                header(fields, kind, track, default_track);
                body(fields, interner);
            });
        });
    }
}

/// Writes further fields of a `TrackEvent`.
trait Body: FnOnce(&mut FieldWriter<'_>, &mut Interner) {}
impl<F: FnOnce(&mut FieldWriter<'_>, &mut Interner)> Body for F {}

/// Starts an arrow to each of a launch's works, from the index `first` to `last`.
#[inline]
fn arrows_to_work(
    fields: &mut FieldWriter<'_>,
    layout: Layout,
    ids: TraceIds,
    first: u32,
    last: Option<WorkId>,
) {
    let Some(last) = last else { return };
    let works = (first..=last.index).map(|index| ids.of_work(WorkId { index, ..last }));
    match layout {
        Layout::Gpu => fields.nested_unless_empty(event::GPU_CORRELATION, |fields| {
            let field = gpu_correlation::RENDER_STAGE_SUBMISSION_EVENT_IDS;
            works.for_each(|id| fields.varint(field, id));
        }),
        Layout::TrackEvent => works.for_each(|id| fields.fixed64(event::FLOW_IDS, id)),
    }
}

#[inline]
fn arrow_from_render_stage(fields: &mut FieldWriter<'_>, source: Anchor) {
    fields.nested(event::GPU_CORRELATION, |fields| {
        fields.varint(gpu_correlation::RENDER_STAGE_WAIT_EVENT_IDS, source.id);
    });
}

#[inline]
fn header(fields: &mut FieldWriter<'_>, kind: Type, track: u64, default_track: u64) {
    fields.varint(event::TYPE, kind as u64);
    if track != default_track {
        fields.varint(event::TRACK_UUID, track);
    }
}

#[inline]
fn name(fields: &mut FieldWriter<'_>, interner: &mut Interner, name: &str, category: Option<&str>) {
    if let Some(category) = category {
        fields.varint(event::CATEGORY_IIDS, interner.iid(StringTable::Category, category));
    }
    fields.varint(event::NAME_IID, interner.iid(StringTable::EventName, name));
}
