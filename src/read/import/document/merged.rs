//! Takes apart a file that someone has merged from several ranks, whose ids repeat.
//!
//! The ranks are told by labels in their pids or, failing that, by several processes having calls
//! with the same correlation ids.

use std::collections::BTreeMap;
use std::num::NonZeroU64;

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::model::{
    Document, DocumentHeader, EventKind, FileEvent, FileTrack, FlowEnd, GroupIndex, MergedRank,
    TrackIndex,
};
use super::store::Store;
use crate::read::import::interface::ReadError;
use crate::read::import::limits;

/// Every rank gets a copy of the file's metadata, unless the copies would take more than this.
const MAX_COPIED_METADATA_BYTES: usize = 16 << 20;
/// Comparing each GPU event with every call that has its id is quadratic in the number of ranks.
/// Past either of these limits, an event is compared only with the call that it was paired with.
const MAX_COMPARED_PAIRS: usize = 16 << 20;
const MAX_COMPARED_PROCESSES: usize = 1024;

/// The index of one of the documents into which a merged one is divided.
type Part = usize;

/// Moves the label of a rank out of each pid that has one, as SGLang's `[TP01] 100` does.
pub fn read_rank_labels(document: &mut Document, store: &mut Store) {
    for group in document.groups.values_mut() {
        let spelled = store.text(group.pid).clone();
        if let Some((label, pid)) = split_label(&spelled) {
            group.pid = store.intern(pid);
            group.merged_rank =
                Some(MergedRank { label: store.intern(label), rank: rank_in(label) });
        }
    }
}

/// Splits `[TP01] 100` or `rank1_100` into the label and the pid. `GPU 0` has no label.
fn split_label(pid: &str) -> Option<(&str, &str)> {
    if let Some((label, pid)) = pid.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
        return Some((label, pid.trim()));
    }
    let (label, pid) = pid.rsplit_once([' ', ':', '_', '/'])?;
    let is_rank = label.get(..4)?.eq_ignore_ascii_case("rank") && rank_in(label).is_some();
    if is_rank { Some((label, pid.trim())) } else { None }
}

/// Returns the only number in a label. One with several, such as `TP00-DP01`, gives no rank.
fn rank_in(label: &str) -> Option<u32> {
    let mut numbers = label.split(|c: char| !c.is_ascii_digit()).filter(|part| !part.is_empty());
    match (numbers.next(), numbers.next()) {
        (Some(number), None) => number.parse().ok(),
        _ => None,
    }
}

/// Returns whether the events show that the document merges several ranks.
pub fn is_merged(document: &Document) -> bool {
    document.groups.values().any(|group| group.merged_rank.is_some())
        || SharedIds::find(document).is_some()
}

/// Returns one document for each rank.
pub fn split(document: Document, store: &Store) -> Result<Vec<Document>, ReadError> {
    let rank_of = |track: &FileTrack| document.group(track.group).merged_rank;
    let ranks = document.tracks.values().filter_map(rank_of);
    let by_label = BTreeMap::from_iter(ranks.map(|rank| (store.text(rank.label), rank)));
    if !by_label.is_empty() {
        limits::RANKS.check(by_label.len())?;
        return Ok(split_by_labels(&document, &Vec::from_iter(by_label.into_values())));
    }
    let Some(shared_ids) = SharedIds::find(&document) else { return Ok(vec![document]) };
    limits::RANKS.check(shared_ids.processes.len())?;
    Ok(shared_ids.split())
}

/// Events whose pid has no label go to the first rank.
fn split_by_labels(document: &Document, ranks: &[MergedRank]) -> Vec<Document> {
    let parts_by_label = FxHashMap::from_iter(ranks.iter().map(|rank| rank.label).zip(0..));
    let mut parts = divide(document, ranks.len(), |track, _| {
        let group = document.group(document.track(track).group);
        group.merged_rank.map_or(0, |rank| parts_by_label[&rank.label])
    });
    for (part, rank) in parts.iter_mut().zip(ranks) {
        part.header.rank = rank.rank;
        for group in part.groups.values_mut() {
            group.label.get_or_insert(rank.label);
        }
    }
    parts.retain(|part| !part.is_empty());
    parts
}

/// The correlation ids of a document in which several processes have calls with the same ones.
struct SharedIds<'a> {
    document: &'a Document,
    processes: FxHashMap<GroupIndex, Part>,
    by_id: FxHashMap<NonZeroU64, EventsWithId>,
}

/// The indexes of the events that have one correlation id, in the order of the file.
#[derive(Default)]
struct EventsWithId {
    /// This has the first call of each process.
    calls: SmallVec<[u32; 2]>,
    on_gpus: SmallVec<[u32; 2]>,
}

impl<'a> SharedIds<'a> {
    fn find(document: &'a Document) -> Option<Self> {
        let processes = calling_processes(document);
        if processes.len() < 2 {
            return None;
        }
        let mut by_id = FxHashMap::<_, EventsWithId>::default();
        let mut seen = FxHashSet::default();
        for (event, index) in document.events.iter().zip(0..) {
            let Some(id) = event.correlation else { continue };
            let events = by_id.entry(id).or_default();
            match processes.get(&document.group_of(event)) {
                None => events.on_gpus.push(index),
                // A runtime's call and the driver's call inside it share an id.
                Some(&part) if event.is_call() && seen.insert((id, part)) => {
                    events.calls.push(index)
                }
                Some(_) => {}
            }
        }
        let is_shared = by_id.values().any(|events| events.calls.len() > 1);
        if is_shared { Some(Self { document, processes, by_id }) } else { None }
    }

    fn part_of_call(&self, call: u32) -> Part {
        self.processes[&self.document.group_of(self.document.event(call))]
    }

    fn split(&self) -> Vec<Document> {
        let mut launches = FxHashMap::default();
        for events in self.by_id.values() {
            self.pair_with_calls(events, &mut launches);
        }
        let gpu_owners = self.gpu_owners(&launches);
        // An event with no owner of its own goes with the one before it in its group, or else with
        // the one before it in the file.
        let (mut last_in_group, mut last) = (FxHashMap::default(), 0);
        divide(self.document, self.processes.len(), |track, event| {
            let group = self.document.track(track).group;
            let owner = self.processes.get(&group).or(gpu_owners.get(&group)).copied();
            let launcher = || Some(self.part_of_call(*launches.get(&event?)?));
            if let Some(owner) = owner.or_else(launcher) {
                last_in_group.insert(group, owner);
            }
            last = last_in_group.get(&group).copied().unwrap_or(last);
            last
        })
    }

    /// Finds the call that caused each GPU event with one id, and adds the pair to `launches`.
    ///
    /// The ranks' files were joined in one order, so the nth call with an id goes with the nth
    /// work that has it. If the counts or the times rule that out, work goes with the last call
    /// before it. Work is paired with launches, and other events with other calls.
    fn pair_with_calls(&self, events: &EventsWithId, launches: &mut FxHashMap<u32, u32>) {
        let event = |index: u32| self.document.event(index);
        let is_launch = |call| matches!(event(call).kind, EventKind::Call(role) if role.launches());
        for is_work in [true, false] {
            let mut calls = events.calls.clone();
            calls.retain(|call| is_launch(*call) == is_work);
            if calls.is_empty() {
                calls = events.calls.clone();
            }
            if calls.is_empty() {
                return;
            }
            let mut by_start = calls.clone();
            by_start.sort_by_key(|&call| event(call).start);
            let mut caused = events.on_gpus.clone();
            caused.retain(|index| event(*index).is_work() == is_work);
            let divides_evenly = caused.len().is_multiple_of(calls.len());
            for (position, &index) in caused.iter().enumerate() {
                let is_before = |&call: &u32| event(call).start <= event(index).start;
                let mut call = calls[position * calls.len() / caused.len()];
                if !(divides_evenly && is_before(&call))
                    && let Some(&latest) = by_start[..by_start.partition_point(is_before)].last()
                {
                    call = latest;
                }
                launches.insert(index, call);
            }
        }
    }

    /// If there are as many GPUs as processes, gives each GPU whole to one process. That is the
    /// process that can have launched most of its events, and among equals the one that they were
    /// most often paired with.
    fn gpu_owners(&self, launches: &FxHashMap<u32, u32>) -> FxHashMap<GroupIndex, Part> {
        let event = |index: u32| self.document.event(index);
        let gpu_of = |index: u32| self.document.group_of(event(index));
        let mut owners = FxHashMap::default();
        let gpus = FxHashSet::from_iter(launches.keys().map(|&index| gpu_of(index)));
        if gpus.len() != self.processes.len() {
            return owners;
        }
        let pairs = self.by_id.values().map(|events| events.calls.len() * events.on_gpus.len());
        let compares_all =
            gpus.len() <= MAX_COMPARED_PROCESSES && pairs.sum::<usize>() <= MAX_COMPARED_PAIRS;
        let mut votes = FxHashMap::<(GroupIndex, Part), (u64, u64)>::default();
        for events in self.by_id.values() {
            for &index in &events.on_gpus {
                let Some(paired) = launches.get(&index) else { continue };
                let calls = if compares_all { &events.calls } else { std::slice::from_ref(paired) };
                for call in calls {
                    let key = (gpu_of(index), self.part_of_call(*call));
                    let (possible, chosen) = votes.entry(key).or_default();
                    *possible += u64::from(event(*call).start <= event(index).start);
                    *chosen += u64::from(call == paired);
                }
            }
        }
        let mut votes = Vec::from_iter(votes.into_iter().map(|(pair, votes)| (votes, pair)));
        votes.sort();
        let mut parts_with_gpu = FxHashSet::default();
        for (_, (gpu, part)) in votes.into_iter().rev() {
            if !owners.contains_key(&gpu) && parts_with_gpu.insert(part) {
                owners.insert(gpu, part);
            }
        }
        owners
    }
}

/// Numbers the groups that have more calls than slices with a correlation id. The slices count
/// because a device may have a few calls among the slices that will turn out to be its work.
fn calling_processes(document: &Document) -> FxHashMap<GroupIndex, Part> {
    let mut balances = vec![0_i64; document.groups.len()];
    for event in document.events.iter().filter(|event| event.correlation.is_some()) {
        balances[document.group_of(event).0 as usize] +=
            i64::from(event.is_call()) - i64::from(event.is_slice());
    }
    let groups = (0..).map(GroupIndex).zip(balances).filter(|&(_, balance)| balance > 0);
    groups.map(|(group, _)| group).zip(0..).collect()
}

/// Copies the events and the ends of arrows into `count` documents, in the order of the file.
/// `part_of` is given the track of each, and its index if it is an event.
fn divide(
    whole: &Document,
    count: usize,
    mut part_of: impl FnMut(TrackIndex, Option<u32>) -> Part,
) -> Vec<Document> {
    let mut parts = empty_parts(&whole.header, count);
    let mut tracks = FxHashMap::default();
    let mut place = |parts: &mut [Document], track, event| {
        let part = part_of(track, event);
        let copy = || copy_track(whole, track, &mut parts[part]);
        (part, *tracks.entry((part, track)).or_insert_with(copy))
    };
    let mut ends = whole.flow_ends.iter().peekable();
    for index in 0..=whole.events.len() as u32 {
        while let Some(end) = ends.next_if(|end| end.events_before <= index) {
            let (part, track) = place(&mut parts, end.track, None);
            let part = &mut parts[part];
            part.flow_ends.push(FlowEnd { track, events_before: part.events.len() as u32, ..*end });
        }
        let Some(event) = whole.events.get(index as usize) else { break };
        let (part, track) = place(&mut parts, event.track, Some(index));
        let part = &mut parts[part];
        let kind = copy_kind(whole, event.kind, part);
        part.events.push(FileEvent { kind, track, ..*event });
    }
    parts
}

fn empty_parts(header: &DocumentHeader, count: usize) -> Vec<Document> {
    let mut header = DocumentHeader { rank: None, rank_metadata: None, ..header.clone() };
    let mut parts = Vec::new();
    parts.resize_with(count, Document::default);
    let bytes_of_one = header.metadata_bytes + header.metadata.len() * size_of::<[String; 2]>();
    for part in &mut parts {
        part.header = header.clone();
        if bytes_of_one * count > MAX_COPIED_METADATA_BYTES {
            header.metadata.clear();
        }
    }
    parts
}

fn copy_kind(whole: &Document, kind: EventKind, part: &mut Document) -> EventKind {
    let EventKind::Work(work) = kind else { return kind };
    let mut details = *whole.work(work);
    if let Some(collective) = &mut details.collective {
        *collective = part.add_collective(whole.collective(*collective).clone());
    }
    part.add_work(details)
}

/// Pids that differ only in their labels become one group in the part.
fn copy_track(whole: &Document, track: TrackIndex, part: &mut Document) -> TrackIndex {
    let original = whole.track(track);
    let original_group = whole.group(original.group);
    let index = part.add_track(original_group.pid, original.tid);
    let copy = part.track_mut(index);
    if original.name.is_some() || copy.name.is_none() {
        *copy = FileTrack { group: copy.group, ..*original };
    }
    let group = copy.group;
    let group = part.group_mut(group);
    group.name = original_group.name.or(group.name);
    group.label = original_group.label.or(group.label);
    group.has_gpu_events |= original_group.has_gpu_events;
    index
}
