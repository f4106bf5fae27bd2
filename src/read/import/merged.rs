//! Takes apart a file that someone has merged from several ranks, whose ids repeat.

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::document::{Class, Document, FileEvent};
use super::store::{Scalar, Text};
use crate::trace::activity::Role;

/// Each part gets a copy of the metadata, and a pass over the names of all rows.
const MAX_PARTS: usize = 4096;

/// One document for each rank.
pub fn split(document: Document) -> Vec<Document> {
    by_labels(&document).or_else(|| by_launches(&document)).unwrap_or_else(|| vec![document])
}

/// Returns whether the events so far show that the file merges several ranks.
pub fn is_merged(document: &Document) -> bool {
    document.tracks.iter().any(|&(pid, _)| labelled(document.strings.get(pid)).is_some())
        || by_launches(document).is_some()
}

/// SGLang's `[TP01] 100` as its label and the pid. Unlike that, `GPU 0` is all one name.
fn labelled(pid: &str) -> Option<(&str, &str)> {
    let bracketed = || pid.strip_prefix('[')?.split_once(']');
    let ranked = || {
        let (label, rest) = pid.rsplit_once([' ', ':', '_', '/'])?;
        let is_rank = label.get(..4)?.eq_ignore_ascii_case("rank") && rank_in(label).is_some();
        is_rank.then_some((label, rest))
    };
    bracketed().or_else(ranked).map(|(label, pid)| (label, pid.trim()))
}

/// A label with several numbers, as `TP00-DP01`, does not give the rank.
fn rank_in(label: &str) -> Option<u32> {
    let mut numbers = label.split(|c: char| !c.is_ascii_digit()).filter(|it| !it.is_empty());
    numbers.next().filter(|_| numbers.next().is_none())?.parse().ok()
}

fn by_labels(document: &Document) -> Option<Vec<Document>> {
    let label_of = |pid| labelled(document.strings.get(pid)).map(|(label, _)| label);
    let mut labels = Vec::from_iter(document.tracks.iter().filter_map(|it| label_of(it.0)));
    labels.sort();
    labels.dedup();
    if !(1..=MAX_PARTS).contains(&labels.len()) {
        return None;
    }
    let part_of = |pid| labels.binary_search(&label_of(pid)?).ok();
    let parts = Vec::from_iter(document.tracks.iter().map(|it| part_of(it.0).unwrap_or(0)));
    let owners = document.events.iter().map(|event| parts[event.track as usize]);
    let mut documents = divide(document, labels.len(), owners);
    for (part, label) in documents.iter_mut().zip(labels) {
        let rank = rank_in(label).map(|rank| format!(r#"{{"rank":{rank}}}"#));
        part.metadata.extend(rank.map(|info| ("distributedInfo".to_owned(), info)));
        let label = part.intern(label);
        for &(pid, _) in &part.tracks {
            part.process_labels.entry(pid).or_insert(label);
        }
    }
    documents.retain(|part| !part.events.is_empty());
    Some(documents)
}

/// The calls and the devices' events that have one correlation id, in the order of the file.
#[derive(Default)]
struct Sharers {
    calls: SmallVec<[u32; 2]>,
    caused: SmallVec<[u32; 2]>,
}

/// For a file in which several processes have calls with the same ids.
fn by_launches(document: &Document) -> Option<Vec<Document>> {
    let processes = processes(document);
    if !(2..=MAX_PARTS).contains(&processes.len()) {
        return None;
    }
    let at = |index: u32| &document.events[index as usize];
    let part_of = |event: &FileEvent| processes.get(&document.pid(event)).copied();
    let mut by_id = FxHashMap::<u64, Sharers>::default();
    for (index, event) in (0..).zip(&document.events) {
        let Some(id) = document.correlation(event) else { continue };
        let Sharers { calls, caused } = by_id.entry(id).or_default();
        match part_of(event) {
            None => caused.push(index),
            _ if event.class != Class::Call => {}
            // A runtime's call and the driver's call in it share an id.
            part if calls.iter().rev().any(|&call| part_of(at(call)) == part) => {}
            Some(_) => calls.push(index),
        }
    }
    by_id.values().find(|it| it.calls.len() > 1)?;

    let mut owners = Vec::from_iter(document.events.iter().map(part_of));
    for (caused, call) in by_id.values().flat_map(|sharers| pair(document, sharers)) {
        owners[caused as usize] = part_of(at(call));
    }
    let gpu_owners = gpu_owners(document, &processes, &by_id, &owners);
    // What has no id goes with the event before it on its row, or else in the file.
    let (mut on_row, mut in_file) = (FxHashMap::default(), 0);
    let owners = document.events.iter().zip(owners).map(|(event, own)| {
        let pid = document.pid(event);
        let own = gpu_owners.get(&pid).copied().or(own);
        on_row.extend(own.map(|own| (pid, own)));
        in_file = on_row.get(&pid).copied().unwrap_or(in_file);
        in_file
    });
    Some(divide(document, processes.len(), owners))
}

/// The `pid`s that have calls, numbered as they come. A device may have a few among the slices
/// that will turn out to be its work.
fn processes(document: &Document) -> FxHashMap<Text, usize> {
    let mut balances = vec![0_i64; document.tracks.len()];
    for event in document.events.iter().filter(|event| document.correlation(event).is_some()) {
        balances[event.track as usize] +=
            i64::from(event.class == Class::Call) - i64::from(event.class == Class::Slice);
    }
    let mut by_pid = FxHashMap::<Text, i64>::default();
    for (track, balance) in document.tracks.iter().zip(balances) {
        *by_pid.entry(track.0).or_default() += balance;
    }
    let pids = document.tracks.iter().map(|track| track.0);
    pids.filter(|pid| by_pid.remove(pid).is_some_and(|balance| balance > 0)).zip(0..).collect()
}

/// Ranks' files are joined in one order, so the nth call with an id goes with the nth work with it.
/// Failing that, work goes with the last call before it.
fn pair(document: &Document, sharers: &Sharers) -> Vec<(u32, u32)> {
    let at = |index: u32| &document.events[index as usize];
    let mut pairs = Vec::new();
    for is_work in [true, false] {
        let mut calls = sharers.calls.clone();
        let fits =
            |call: &mut u32| Role::of(document.strings.get(at(*call).name)).launches() == is_work;
        calls.retain(fits);
        let calls = if calls.is_empty() { &sharers.calls } else { &calls };
        let mut caused = sharers.caused.clone();
        caused.retain(|it| at(*it).class.is_work() == is_work);
        for (place, &event) in caused.iter().enumerate() {
            let is_before = |call: &&u32| at(**call).start <= at(event).start;
            let is_even = caused.len().checked_rem(calls.len()) == Some(0);
            let in_order = calls.get(place * calls.len() / caused.len());
            let latest = || calls.iter().filter(is_before).max_by_key(|&&call| at(call).start);
            let call = in_order.filter(|call| is_even && is_before(call)).or_else(latest);
            pairs.extend(call.or(in_order).map(|&call| (event, call)));
        }
    }
    pairs
}

/// Where each process has a GPU of its own, all of that GPU's events are its: the one that can
/// have launched most of them, and then the one that they were most often paired with.
fn gpu_owners(
    document: &Document,
    processes: &FxHashMap<Text, usize>,
    by_id: &FxHashMap<u64, Sharers>,
    paired: &[Option<usize>],
) -> FxHashMap<Text, usize> {
    let at = |index: u32| &document.events[index as usize];
    let mut votes = FxHashMap::<(Text, usize), (u64, u64)>::default();
    for Sharers { calls, caused } in by_id.values() {
        for (&event, &call) in caused.iter().flat_map(|it| calls.iter().map(move |call| (it, call)))
        {
            let part = processes[&document.pid(at(call))];
            let (possible, chosen) = votes.entry((document.pid(at(event)), part)).or_default();
            *possible += u64::from(at(call).start <= at(event).start);
            *chosen += u64::from(paired[event as usize] == Some(part));
        }
    }
    let gpus: FxHashSet<Text> = votes.keys().map(|&(gpu, _)| gpu).collect();
    let mut votes = Vec::from_iter(votes.into_iter().map(|(pair, votes)| (votes, pair)));
    votes.sort();
    let (mut owners, mut have_one) = (FxHashMap::default(), FxHashSet::default());
    if gpus.len() == processes.len() {
        for (_, (gpu, part)) in votes.into_iter().rev() {
            if !owners.contains_key(&gpu) && have_one.insert(part) {
                owners.insert(gpu, part);
            }
        }
    }
    owners
}

/// `owners` has the part of each event. Pids lose their labels.
fn divide(whole: &Document, count: usize, owners: impl Iterator<Item = usize>) -> Vec<Document> {
    let empty = |_| {
        let mut part = Document::default();
        (part.base_time, part.has_wall_clock) = (whole.base_time, whole.has_wall_clock);
        (part.api, part.is_cut_short) = (whole.api, whole.is_cut_short);
        part.metadata = whole.metadata.clone();
        // It is that of only one of them.
        part.metadata.retain(|(key, _)| key != "distributedInfo");
        part
    };
    let mut parts = Vec::from_iter((0..count).map(empty));
    let mut tracks = FxHashMap::default();
    for (event, owner) in whole.events.iter().zip(owners) {
        let part = &mut parts[owner];
        let track = *tracks
            .entry((owner, event.track))
            .or_insert_with(|| copy_track(whole, event.track, part));
        let mut copy = |text: Text| part.intern(whole.strings.get(text));
        let (name, category) = (copy(event.name), copy(event.category));
        let args = Vec::from_iter(whole.args(event).map(|(key, value)| match value {
            Scalar::Text(text) => (copy(key), Scalar::Text(copy(text))),
            value => (copy(key), value),
        }));
        let args = part.store_args(&args);
        part.events.push(FileEvent { name, category, track, args, ..*event });
    }
    parts
}

fn copy_track(whole: &Document, track: u32, part: &mut Document) -> u32 {
    let old @ (pid, tid) = whole.tracks[track as usize];
    let spelled = &**whole.strings.get(pid);
    let new_pid = part.intern(labelled(spelled).map_or(spelled, |(_, pid)| pid));
    let new = (new_pid, part.intern(whole.strings.get(tid)));
    let [process, label, thread] = [
        whole.process_names.get(&pid),
        whole.process_labels.get(&pid),
        whole.thread_names.get(&old),
    ]
    .map(|name| name.map(|&name| part.intern(whole.strings.get(name))));
    part.process_names.extend(process.map(|name| (new_pid, name)));
    part.process_labels.extend(label.map(|name| (new_pid, name)));
    part.thread_names.extend(thread.map(|name| (new, name)));
    part.track(new)
}
