//! A file's own arrows, whose ends are events that only give a track and a time.

use std::cmp::Reverse;
use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::document::{Class, Document, FileEvent};
use super::json;
use super::store::Text;

/// What the ends of one arrow have in common.
pub fn id(category: &[u8], id: &[u8]) -> u64 {
    FxBuildHasher.hash_one((category, id)) >> 4
}

/// Whether arrows of this category lead from a launch.
pub fn is_of_launches(category: &[u8]) -> bool {
    category == b"ac2g" || category.starts_with(b"async") || category.starts_with(b"Flow_H2D")
}

/// Kineto has two of these for each kernel, which mostly repeat its correlation id. So they are
/// held apart and small until it is known which few say more.
#[derive(Default)]
pub struct LaunchFlows(Vec<End>);

struct End {
    id: u64,
    time: i64,
    track: u32,
    class: Class,
}

impl LaunchFlows {
    /// Returns false for an end of another kind of arrow.
    #[inline]
    pub fn hold(&mut self, end: &FileEvent, category: &[u8], id: &[u8]) -> bool {
        let is_kinetos =
            matches!(category, b"ac2g" | b"async_gpu" | b"async_cpu_to_gpu" | b"async");
        // A file that went through a data frame spells its ids as floats.
        let id = json::integer(id.strip_suffix(b".0").unwrap_or(id)).filter(|_| is_kinetos);
        let &FileEvent { start: time, track, class, .. } = end;
        self.0.extend(id.map(|id| End { id: id as u64, time, track, class }));
        id.is_some()
    }

    /// Adds those to the events that no correlation id stands for.
    pub fn release(self, document: &mut Document) {
        let mut ends = self.0;
        let ids_of = |is_wanted: fn(Class) -> bool| {
            let events = document.events.iter().filter(|event| is_wanted(event.class));
            let mut ids = Vec::from_iter(events.filter_map(|event| document.correlation(event)));
            ids.sort();
            ids
        };
        let calls = ids_of(|class| class == Class::Call);
        let caused = ids_of(|class| class.is_work() || class == Class::Wait);
        ends.retain(|end| [&caused, &calls].iter().any(|ids| ids.binary_search(&end.id).is_err()));

        // Kineto gives an end to every call, whether or not it launched anything.
        let starts = ends.iter().filter(|end| end.class == Class::FlowStart);
        let started: FxHashSet<_> = starts.map(|end| end.id).collect();
        ends.retain(|end| started.contains(&end.id));

        let name = document.intern("ac2g");
        let args = document.store_args(&[]);
        document.events.extend(ends.into_iter().map(|end| FileEvent {
            start: end.time,
            duration: id(b"ac2g", &end.id.to_le_bytes()),
            name,
            category: name,
            track: end.track,
            args,
            class: end.class,
        }));
    }
}

/// One end of an arrow, and what it lies on. All are indexes of events.
#[derive(Clone, Copy)]
pub struct Bound {
    pub end: u32,
    pub innermost: Option<u32>,
    /// A plain slice that starts at that very time. Where times are coarse, a call in it may too.
    pub starting: Option<u32>,
}

/// The ends of each arrow, with its start first.
pub fn arrows(document: &Document) -> Vec<Vec<Bound>> {
    let events = &document.events;
    let at = |index: u32| &events[index as usize];
    let tracks: FxHashSet<_> =
        events.iter().filter(|event| event.class.is_flow()).map(|event| event.track).collect();
    let is_involved = |event: &FileEvent| {
        tracks.contains(&event.track) && !matches!(event.class, Class::Instant | Class::Counter)
    };
    let mut involved = Vec::from_iter((0..events.len() as u32).filter(|&it| is_involved(at(it))));
    involved.sort_by_key(|&index| {
        let event = at(index);
        (event.track, event.start, event.class.is_flow(), Reverse(event.duration))
    });
    let (mut open, mut arrows) = (Vec::new(), FxHashMap::<u64, Vec<Bound>>::default());
    for index in involved {
        let event = at(index);
        let is_over = |slice: &FileEvent| slice.track != event.track || slice.end() < event.start;
        while open.pop_if(|slice| is_over(at(*slice))).is_some() {}
        if !event.class.is_flow() {
            open.push(index);
            continue;
        }
        let mut starting = open.iter().rev().copied().take_while(|&it| at(it).start == event.start);
        let starting = starting.find(|&it| at(it).class == Class::Slice);
        let bound = Bound { end: index, innermost: open.last().copied(), starting };
        arrows.entry(event.duration).or_default().push(bound);
    }
    let mut arrows = Vec::from_iter(arrows.into_values());
    for ends in &mut arrows {
        ends.sort_by_key(|bound| (at(bound.end).class != Class::FlowStart, bound.end));
    }
    arrows.sort_by_key(|ends| ends[0].end);
    arrows
}

/// Puts an arrow on its slices. Calls and work carry only our own arrows, so there an end
/// becomes a slice with their name and no length.
pub fn keep(document: &mut Document, ends: &[Bound]) {
    for bound in ends {
        let end = document.events[bound.end as usize];
        let under = bound.starting.or(bound.innermost);
        let slice = match under.map(|index| (index, document.events[index as usize])) {
            Some((index, under)) if under.class == Class::Slice => index,
            under => {
                let name = under.map(|it| it.1.name).filter(|&name| name != Text::EMPTY);
                let name = name.unwrap_or(end.name);
                document.events[bound.end as usize] =
                    FileEvent { name, duration: 0, class: Class::Slice, ..end };
                bound.end
            }
        };
        document.flows.entry(slice).or_default().push(end.duration);
    }
}
