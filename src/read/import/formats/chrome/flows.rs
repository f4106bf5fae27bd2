//! A file's own arrows. Each end gives only a track and a time, and belongs to the event there.

use std::cmp::Reverse;
use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use crate::read::import::document::model::{Document, EventKind, FileEvent, FlowEnd, TrackIndex};
use crate::read::import::document::store::{ArgsId, Store, TextId};
use crate::read::import::json::numbers;

/// Returns the id that all ends with this category and this `id` member have in common.
pub fn arrow_id(category: &[u8], id: &[u8]) -> u64 {
    FxBuildHasher.hash_one((category, id)) >> 4
}

/// Returns whether arrows of this category lead from a launch to its work.
pub fn is_launch_category(category: &str) -> bool {
    category == "ac2g" || category.starts_with("async") || category.starts_with("Flow_H2D")
}

/// The ends of the arrows whose id is a correlation id.
///
/// There are two for each kernel, and nearly all only repeat what the correlation id says. So they
/// are held apart, in little memory, until it is known which few of them say more.
#[derive(Default)]
pub struct LaunchFlows(Vec<LaunchFlowEnd>);

struct LaunchFlowEnd {
    id: u64,
    time: i64,
    track: TrackIndex,
    is_start: bool,
}

impl LaunchFlows {
    /// Keeps an end and returns true, unless it belongs to another kind of arrow.
    #[inline]
    pub fn hold(
        &mut self,
        category: &[u8],
        id: &[u8],
        is_start: bool,
        time: i64,
        track: TrackIndex,
    ) -> bool {
        if !matches!(category, b"ac2g" | b"async_gpu" | b"async_cpu_to_gpu" | b"async") {
            return false;
        }
        let Some(id) = numbers::integer(numbers::without_decimal_zero(id)) else { return false };
        self.0.push(LaunchFlowEnd { id: id as u64, time, track, is_start });
        true
    }

    /// Adds the arrows to the document, except those whose id already links a call to its effect.
    pub fn release(self, document: &mut Document, store: &mut Store) {
        /// What is known to have one id.
        #[derive(Default)]
        struct Holders {
            call: bool,
            effect: bool,
        }
        // Every call has an end, whether or not it launched anything, but only a launch has a
        // start.
        let starts = self.0.iter().filter(|end| end.is_start);
        let mut started = FxHashMap::default();
        started.reserve(starts.clone().count());
        started.extend(starts.map(|end| (end.id, Holders::default())));
        if started.is_empty() {
            return;
        }
        for event in &document.events {
            if let Some(holders) = event.correlation.and_then(|id| started.get_mut(&id.get())) {
                holders.call |= event.is_call();
                holders.effect |= event.is_work() || event.kind == EventKind::Wait;
            }
        }
        let unlinked = started.into_iter().filter(|(_, holders)| !(holders.call && holders.effect));
        let unlinked = FxHashSet::from_iter(unlinked.map(|(id, _)| id));

        let name = store.intern("ac2g");
        for end in self.0.into_iter().filter(|end| unlinked.contains(&end.id)) {
            document.flow_ends.push(FlowEnd {
                id: arrow_id(b"ac2g", &end.id.to_le_bytes()),
                is_start: end.is_start,
                time: end.time,
                name,
                category: name,
                track: end.track,
                args: ArgsId::default(),
                events_before: document.events.len() as u32,
            });
        }
    }
}

/// One end of an arrow, with the indexes of the events that it lies on.
#[derive(Clone, Copy)]
pub struct BoundEnd {
    pub end: FlowEnd,
    pub innermost: Option<u32>,
    /// This is a plain slice that starts exactly at the end's time. It is preferred, because where
    /// times are coarse, a call inside the slice may seem to start at that time too.
    pub starting_slice: Option<u32>,
}

/// Takes the ends of arrows out of the document. Returns each arrow's ends, with its start first.
pub fn take_arrows(document: &mut Document) -> Vec<Vec<BoundEnd>> {
    let mut ends = Vec::from_iter(std::mem::take(&mut document.flow_ends).into_iter().enumerate());
    if ends.is_empty() {
        return Vec::new();
    }
    ends.sort_by_key(|(_, end)| (end.track, end.time));
    let event = |index: u32| document.event(index);
    let tracks = FxHashSet::from_iter(ends.iter().map(|(_, end)| end.track));
    let mut candidates = Vec::from_iter(0..document.events.len() as u32);
    candidates.retain(|&index| {
        let FileEvent { track, kind, .. } = event(index);
        tracks.contains(track) && !matches!(kind, EventKind::Instant | EventKind::Counter)
    });
    candidates.sort_by_key(|&index| {
        let &FileEvent { track, start, duration, .. } = event(index);
        (track, start, Reverse(duration))
    });

    // Each open event is kept with the innermost plain slice that starts when it does.
    let mut open = Vec::<(u32, Option<u32>)>::new();
    let advance = |open: &mut Vec<(u32, Option<u32>)>, track, time| {
        let is_over = |event: &FileEvent| event.track != track || event.end() < time;
        while open.pop_if(|(index, _)| is_over(event(*index))).is_some() {}
        open.last().filter(|(index, _)| event(*index).start == time).and_then(|(_, slice)| *slice)
    };
    let mut candidates = candidates.into_iter().peekable();
    let mut by_id = FxHashMap::<u64, Vec<(usize, BoundEnd)>>::default();
    for (position, end) in ends {
        let has_begun =
            |&index: &u32| (event(index).track, event(index).start) <= (end.track, end.time);
        while let Some(index) = candidates.next_if(has_begun) {
            let outer_slice = advance(&mut open, event(index).track, event(index).start);
            open.push((index, if event(index).is_slice() { Some(index) } else { outer_slice }));
        }
        let starting_slice = advance(&mut open, end.track, end.time);
        let innermost = open.last().map(|&(index, _)| index);
        by_id
            .entry(end.id)
            .or_default()
            .push((position, BoundEnd { end, innermost, starting_slice }));
    }

    let mut arrows = Vec::from_iter(by_id.into_values());
    for ends in &mut arrows {
        ends.sort_by_key(|&(position, bound)| (!bound.end.is_start, position));
    }
    arrows.sort_by_key(|ends| ends[0].0);
    arrows.into_iter().map(|ends| ends.into_iter().map(|(_, bound)| bound).collect()).collect()
}

/// Puts an arrow on its slices. Calls and work carry only gpufetto's own arrows, so an end that
/// lies on one of those, or on nothing, gets a new slice with no length.
pub fn attach(document: &mut Document, ends: &[BoundEnd]) {
    for &BoundEnd { end, innermost, starting_slice } in ends {
        let slice = match starting_slice.or(innermost) {
            Some(index) if document.event(index).is_slice() => index,
            under => {
                let name = under.map(|index| document.event(index).name);
                let name = name.filter(|&name| name != TextId::EMPTY).unwrap_or(end.name);
                let slice = FileEvent::slice(name, end.track, end.time, 0);
                document.events.push(FileEvent { category: end.category, args: end.args, ..slice });
                document.events.len() as u32 - 1
            }
        };
        document.flows.entry(slice).or_default().push(end.id);
    }
}
