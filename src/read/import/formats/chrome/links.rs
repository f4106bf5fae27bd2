//! Recognises launches and GPU work by what links them, whatever the accelerator calls them.
//!
//! A link is a correlation id or an arrow. A pid that links only lead to is a device.

use std::num::NonZeroU64;

use rustc_hash::{FxHashMap, FxHashSet};

use super::flows::{self, BoundEnd};
use crate::read::import::document::launches;
use crate::read::import::document::model::{Document, EventKind, FileEvent};
use crate::read::import::document::store::{Scalar, Store, TextId};
use crate::read::import::formats::kineto;
use crate::read::import::formats::kineto::work::WorkReader;
use crate::trace::activity::{Api, Role, category};

/// The index of a host's event, and that of an event which it may have launched.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct LaunchLink {
    source: u32,
    target: u32,
}

/// Turns linked slices into calls and work, and puts all other arrows on their slices. With all
/// calls known, it also settles the document's API.
pub fn follow(document: &mut Document, store: &mut Store) {
    let mut arrows = flows::take_arrows(document);
    let by_id = links_by_correlation(document);
    let mut links = by_id.clone();
    for ends in &arrows {
        links.extend(
            ends[1..].iter().filter_map(|end| link_by_arrow(document, store, &ends[0], end)),
        );
    }
    recognise_work(document, store, &links);
    let has_arrow_links = links.len() > by_id.len();
    for link in by_id {
        if is_launch(document, link) {
            make_call(document, store, link.source);
        }
    }
    let mut ids = if has_arrow_links { UsedIds::of(document) } else { UsedIds::default() };
    for ends in &mut arrows {
        replace_by_correlation(document, store, ends, &mut ids);
    }
    document.header.api = kineto::events::api(document, store);
    if arrows.iter().any(|ends| !ends.is_empty()) {
        // A launch must have its role by now, or it would be taken for a call that does nothing.
        launches::assign_roles(document);
    }
    for ends in arrows {
        turn_plain_calls_into_slices(document, &ends);
        flows::attach(document, &ends);
    }
}

/// Links the events that share a correlation id with a plain slice. Calls and work that were
/// known by their categories need no link.
fn links_by_correlation(document: &Document) -> Vec<LaunchLink> {
    let slices = document.events.iter().filter(|event| event.is_slice());
    let ids = slices.filter_map(|slice| slice.correlation);
    let mut by_id = FxHashMap::from_iter(ids.map(|id| (id, Vec::new())));
    if by_id.is_empty() {
        return Vec::new();
    }
    for (event, index) in document.events.iter().zip(0..) {
        if (event.is_slice() || event.is_call() || event.is_work())
            && let Some(sharers) = event.correlation.and_then(|id| by_id.get_mut(&id))
        {
            sharers.push(index);
        }
    }
    let mut links = Vec::new();
    for mut sharers in by_id.into_values() {
        // The source is a call if there is one, and else the earliest slice.
        sharers.sort_by_key(|&index| {
            let event = document.event(index);
            (!event.is_call(), event.is_work(), event.start)
        });
        let source = sharers[0];
        let host = document.group_of(document.event(source));
        for target in sharers {
            let event = document.event(target);
            if !event.is_call() && document.group_of(event) != host {
                links.push(LaunchLink { source, target });
            }
        }
    }
    links.sort();
    links
}

/// Returns the link that an arrow makes, if it may lead from a launch to work. Processes have
/// arrows between them too, so a plain slice needs a further sign that it is on a device.
fn link_by_arrow(
    document: &Document,
    store: &Store,
    start: &BoundEnd,
    end: &BoundEnd,
) -> Option<LaunchLink> {
    let link = LaunchLink { source: start.innermost?, target: end.innermost? };
    let (source, target) = (document.event(link.source), document.event(link.target));
    let may_be_on_device = document.group_of(source) != document.group_of(target)
        && (flows::is_launch_category(store.text(start.end.category))
            || kineto::work::names_a_stream(store, target));
    let may_launch = source.is_call() || source.is_slice();
    let may_be_work = target.is_work() || target.is_slice() && may_be_on_device;
    if start.end.is_start && may_launch && may_be_work { Some(link) } else { None }
}

/// Makes work of each slice on a device that a link leads to. The other slices of that category
/// on that device become work too, since they may have been launched before the trace began.
fn recognise_work(document: &mut Document, store: &Store, links: &[LaunchLink]) {
    // Slices with no category are alike only if they share a track.
    let sort_of = |document: &Document, event: &FileEvent| {
        let track = if event.category == TextId::EMPTY { Some(event.track) } else { None };
        (document.group_of(event), event.category, track)
    };
    let sources = links.iter().map(|link| document.event(link.source));
    let hosts = FxHashSet::from_iter(sources.map(|source| document.group_of(source)));
    let (mut roles, mut work_sorts) = (FxHashMap::default(), FxHashSet::default());
    for link in links {
        let (name, target) = (document.event(link.source).name, document.event(link.target));
        let role = *roles.entry(name).or_insert_with(|| Role::of(store.text(name)));
        // A call that only records or waits does not lead to work.
        let may_launch = role == Role::Other || role.launches();
        if may_launch && target.is_slice() && !hosts.contains(&document.group_of(target)) {
            work_sorts.insert(sort_of(document, target));
        }
    }
    let devices = FxHashSet::from_iter(work_sorts.iter().map(|&(group, ..)| group));
    if devices.is_empty() {
        return;
    }
    document.header.api = kineto::events::api(document, store).or(Some(Api::Custom));
    for &device in &devices {
        document.group_mut(device).has_gpu_events = true;
    }
    let mut work_reader = WorkReader::default();
    for index in 0..document.events.len() {
        let event = document.events[index];
        if event.is_slice() && work_sorts.contains(&sort_of(document, &event)) {
            document.events[index].kind = work_reader.read_linked(document, store, &event);
        } else if event.is_call() && devices.contains(&document.group_of(&event)) {
            // MTIA files the device's side of a synchronize among the calls.
            document.events[index].kind = EventKind::Slice;
        }
    }
}

fn is_launch(document: &Document, link: LaunchLink) -> bool {
    document.event(link.target).is_work() && !document.event(link.source).is_work()
}

/// Our own traces tell a call from a slice by its category, so any other category moves to an arg.
fn make_call(document: &mut Document, store: &mut Store, index: u32) {
    let event = &mut document.events[index as usize];
    if event.is_call() {
        return;
    }
    event.kind = EventKind::Call(Role::of(store.text(event.name)));
    if !category::is_call(store.text(event.category).as_bytes()) {
        if event.category != TextId::EMPTY {
            event.args =
                store.with_arg(event.args, "source_category", Scalar::Text(event.category));
        }
        event.category = store.intern("runtime");
    }
}

/// The correlation ids that a document uses.
#[derive(Default)]
struct UsedIds {
    of_calls: FxHashSet<NonZeroU64>,
    highest: u64,
}

impl UsedIds {
    fn of(document: &Document) -> Self {
        let mut ids = Self::default();
        for event in &document.events {
            let Some(id) = event.correlation else { continue };
            ids.highest = ids.highest.max(id.get());
            if event.is_call() {
                ids.of_calls.insert(id);
            }
        }
        ids
    }

    fn next_unused(&mut self) -> NonZeroU64 {
        let id = NonZeroU64::new(self.highest.wrapping_add(1)).unwrap_or(NonZeroU64::MIN);
        self.highest = id.get();
        id
    }
}

/// Gives work that only this arrow links to its launch the launch's correlation id, and removes
/// from `ends` those that the ids now stand for.
fn replace_by_correlation(
    document: &mut Document,
    store: &mut Store,
    ends: &mut Vec<BoundEnd>,
    ids: &mut UsedIds,
) {
    let start = ends[0];
    let is_launch_arrow = flows::is_launch_category(store.text(start.end.category));
    ends.retain(|end| {
        let link = link_by_arrow(document, store, &start, end);
        let Some(link) = link.filter(|&link| is_launch(document, link)) else { return true };
        let source_id = document.event(link.source).correlation;
        let target_id = document.event(link.target).correlation;
        if target_id.is_some_and(|id| ids.of_calls.contains(&id)) {
            // The work has a launch already, so the arrow stays only if it says something else.
            return source_id != target_id && !is_launch_arrow;
        }
        let id = source_id.unwrap_or_else(|| ids.next_unused());
        for index in [link.source, link.target] {
            document.events[index as usize].correlation = Some(id);
        }
        ids.of_calls.insert(id);
        make_call(document, store, link.source);
        false
    });
    // An end that leads nowhere is kept only if it is all that the file has at that place.
    if ends.len() == 1 && (start.innermost.is_some() || is_launch_arrow) {
        ends.clear();
    }
}

/// Turns the calls with no known role under these ends into slices, since only slices can carry a
/// file's own arrows.
fn turn_plain_calls_into_slices(document: &mut Document, ends: &[BoundEnd]) {
    for end in ends {
        if let (None, Some(index)) = (end.starting_slice, end.innermost)
            && document.event(index).kind == EventKind::Call(Role::Other)
        {
            document.events[index as usize].kind = EventKind::Slice;
        }
    }
}
