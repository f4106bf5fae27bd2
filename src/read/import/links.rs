//! Recognises launches and GPU work by what links them, whatever the accelerator calls them.
//!
//! A link is a correlation id or an arrow. A `pid` that links only lead to is a device.

use rustc_hash::{FxHashMap, FxHashSet};

use super::document::{Class, Document};
use super::flows::{self, Bound};
use super::store::{Scalar, Text};
use crate::trace::activity::{Api, Role, category};

/// From a host's event to one that it may have launched, as indexes.
type Link = (u32, u32);

pub fn follow(document: &mut Document) {
    let arrows = flows::arrows(document);
    let by_id = by_correlation(document);
    let by_arrow = Vec::from_iter(
        arrows
            .iter()
            .flat_map(|ends| ends[1..].iter().filter_map(|end| by_arrow(document, ends[0], *end))),
    );
    recognise_work(document, &[&by_id[..], &by_arrow].concat());
    for (source, target) in by_id {
        if is_launch(document, (source, target)) {
            make_launch(document, (source, target));
        }
    }
    let mut ids = if by_arrow.is_empty() { Ids::default() } else { Ids::of(document) };
    let others = arrows.into_iter().map(|ends| draw_launches(document, ends, &mut ids));
    for ends in Vec::from_iter(others) {
        free_idle_calls(document, &ends);
        flows::keep(document, &ends);
    }
}

/// Only those with an end whose category says nothing.
fn by_correlation(document: &Document) -> Vec<Link> {
    let events = &document.events;
    let with_id = || (0..).zip(events).filter_map(|it| Some((document.correlation(it.1)?, it)));
    let mut groups: FxHashMap<u64, Vec<u32>> =
        with_id().filter(|(_, it)| it.1.class == Class::Slice).map(|it| (it.0, vec![])).collect();
    if groups.is_empty() {
        return Vec::new();
    }
    for (id, (index, event)) in with_id() {
        if matches!(event.class, Class::Slice | Class::Call) || event.class.is_work() {
            groups.get_mut(&id).into_iter().for_each(|group| group.push(index));
        }
    }
    let mut links = Vec::new();
    for mut group in groups.into_values() {
        let at = |index: u32| &events[index as usize];
        group
            .sort_by_key(|&it| (at(it).class != Class::Call, at(it).class.is_work(), at(it).start));
        let is_target = |index: &&u32| {
            at(**index).class != Class::Call
                && document.pid(at(**index)) != document.pid(at(group[0]))
        };
        links.extend(group.iter().filter(is_target).map(|&target| (group[0], target)));
    }
    links.sort();
    links
}

/// Processes have arrows between them too, so this takes a further sign of a device.
fn by_arrow(document: &Document, start: Bound, end: Bound) -> Option<Link> {
    let link = start.innermost.zip(end.innermost)?;
    let [start, source, target] =
        [start.end, link.0, link.1].map(|index| &document.events[index as usize]);
    let may_be_on_device = document.pid(source) != document.pid(target)
        && (flows::is_of_launches(document.strings.get(start.category).as_bytes())
            || document.arg(target, "stream").is_some());
    let may_launch = matches!(source.class, Class::Call | Class::Slice);
    let may_be_work = target.class.is_work() || target.class == Class::Slice && may_be_on_device;
    (start.class == Class::FlowStart && may_launch && may_be_work).then_some(link)
}

/// What a link leads to on a device is work, and so is its like whose launch came before the trace.
fn recognise_work(document: &mut Document, links: &[Link]) {
    let at = |index: u32| &document.events[index as usize];
    let hosts: FxHashSet<Text> = links.iter().map(|link| document.pid(at(link.0))).collect();
    let kind_of = |document: &Document, index: usize| {
        let event = &document.events[index];
        let track = (event.category == Text::EMPTY).then_some(event.track);
        (document.pid(event), event.category, track)
    };
    // What a call that only records or waits leads to is no work.
    let may_launch = |link: &&Link| {
        let role = Role::of(document.strings.get(at(link.0).name));
        at(link.1).class == Class::Slice && (role == Role::Other || role.launches())
    };
    let targets = links.iter().filter(may_launch).map(|link| link.1);
    let kinds = targets.map(|index| kind_of(document, index as usize));
    let kinds: FxHashSet<_> = kinds.filter(|kind| !hosts.contains(&kind.0)).collect();
    let devices: FxHashSet<Text> = kinds.iter().map(|kind| kind.0).collect();
    if devices.is_empty() {
        return;
    }
    document.api = document.api.or(super::plan::api_by_calls(document)).or(Some(Api::Custom));
    for index in 0..document.events.len() {
        let kind = kind_of(document, index);
        match document.events[index].class {
            Class::Slice if kinds.contains(&kind) => make_work(document, index),
            // MTIA files the device's side of a synchronize among the calls.
            Class::Call if devices.contains(&kind.0) => document.events[index].class = Class::Slice,
            _ => {}
        }
    }
}

fn make_work(document: &mut Document, index: usize) {
    let event = document.events[index];
    let name = document.strings.get(event.name).to_lowercase();
    let class = match name.get(..6) {
        Some("memcpy") => Class::Copy,
        Some("memset") => Class::Fill,
        _ if document.text(&event, "direction").is_some() => Class::Copy,
        _ => Class::Kernel,
    };
    document.events[index].class = class;
    if let Some(size) = document.number(&event, "size").filter(|_| class != Class::Kernel) {
        document.set_args(index, &[("bytes", Scalar::Uint(size))]);
    }
}

fn is_launch(document: &Document, (source, target): Link) -> bool {
    let [source, target] = [source, target].map(|index| document.events[index as usize].class);
    target.is_work() && !source.is_work()
}

fn make_launch(document: &mut Document, (source, target): Link) {
    let event = document.events[source as usize];
    // Our traces tell a call from a slice by its category.
    if !category::is_call(document.strings.get(event.category).as_bytes()) {
        if event.category != Text::EMPTY {
            let given = Scalar::Text(event.category);
            document.set_args(source as usize, &[("source_category", given)]);
        }
        document.events[source as usize].category = document.intern("runtime");
    }
    document.events[source as usize].class = Class::Call;
    if Role::of(document.strings.get(event.name)) == Role::Other {
        let is_kernel = document.events[target as usize].class == Class::Kernel;
        let role = if is_kernel { Role::LaunchKernel } else { Role::Transfer };
        document.roles.entry(event.name).or_insert(role);
    }
}

/// The correlation ids of a document.
#[derive(Default)]
struct Ids {
    of_calls: FxHashSet<u64>,
    highest: u64,
}

impl Ids {
    fn of(document: &Document) -> Self {
        let mut ids = Self::default();
        for event in &document.events {
            let Some(id) = document.correlation(event) else { continue };
            ids.highest = ids.highest.max(id);
            ids.of_calls.extend((event.class == Class::Call).then_some(id));
        }
        ids
    }
}

/// Gives work that only an arrow links to its launch the launch's id. Returns what is left of
/// the arrow.
fn draw_launches(document: &mut Document, mut ends: Vec<Bound>, ids: &mut Ids) -> Vec<Bound> {
    let start = ends[0];
    let category = document.events[start.end as usize].category;
    let is_of_launches = flows::is_of_launches(document.strings.get(category).as_bytes());
    ends.retain(|&end| {
        let link = by_arrow(document, start, end).filter(|&link| is_launch(document, link));
        let Some(link @ (source, target)) = link else { return true };
        let [own, given] =
            [source, target].map(|index| document.correlation(&document.events[index as usize]));
        if given.is_some_and(|id| ids.of_calls.contains(&id)) {
            return own != given && !is_of_launches;
        }
        let id = own.unwrap_or_else(|| {
            ids.highest = ids.highest.wrapping_add(1);
            ids.highest
        });
        for index in [source, target] {
            document.set_args(index as usize, &[("correlation", Scalar::Uint(id))]);
        }
        ids.of_calls.insert(id);
        make_launch(document, link);
        false
    });
    // An end that leads nowhere is kept only where it is all that the file has at that place.
    if ends.len() == 1 && (start.innermost.is_some() || is_of_launches) {
        ends.clear();
    }
    ends
}

/// A call that does nothing that we know of is as good as a slice, which can carry an arrow.
fn free_idle_calls(document: &mut Document, ends: &[Bound]) {
    for index in ends.iter().filter(|end| end.starting.is_none()).filter_map(|end| end.innermost) {
        let event = document.events[index as usize];
        if event.class == Class::Call
            && !document.roles.contains_key(&event.name)
            && Role::of(document.strings.get(event.name)) == Role::Other
        {
            document.events[index as usize].class = Class::Slice;
        }
    }
}
