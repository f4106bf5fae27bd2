//! The JSON of Intel's unitrace, which is in Chrome's format.
//!
//! It calls a process `RANK 3 HOST<node>` and a GPU `RANK 3 DEVICE<node>[model] address`. It
//! numbers GPUs and their rows downwards from the largest id.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;

use crate::read::import::document::model::{
    Document, EventKind, GpuDescription, GroupIndex, MergedRank, TrackIndex, WorkDetails,
};
use crate::read::import::document::store::Store;
use crate::trace::activity::{Api, Direction, Role, WorkKind, function_stem};

/// The parts of the name of a process or a GPU.
struct GroupName {
    rank: Option<u32>,
    is_gpu: bool,
    host: String,
    model: String,
}

impl GroupName {
    fn parse(name: &str) -> Option<Self> {
        let (rank, name) = match name.strip_prefix("RANK ").and_then(|rest| rest.split_once(' ')) {
            Some((rank, name)) => (rank.parse().ok(), name),
            None => (None, name),
        };
        let (kind @ ("HOST" | "DEVICE"), rest) = name.split_once('<')? else { return None };
        let (host, rest) = rest.split_once('>')?;
        let in_brackets = rest.strip_prefix('[').and_then(|rest| rest.rsplit_once(']'));
        let (model, _) = in_brackets.unwrap_or_default();
        Some(Self { rank, is_gpu: kind == "DEVICE", host: host.into(), model: model.into() })
    }
}

/// Recognises unitrace's ranks, GPUs, calls and work. Another tool's document stays as it is.
pub fn interpret(document: &mut Document, store: &mut Store) {
    let mut names = FxHashMap::default();
    for (group, index) in document.groups.values_mut().zip(0..) {
        let Some(name) = group.name.and_then(|name| GroupName::parse(store.text(name))) else {
            continue;
        };
        group.has_gpu_events |= name.is_gpu;
        if let Some(rank) = name.rank {
            let label = store.intern(format!("rank {rank}"));
            group.merged_rank = Some(MergedRank { label, rank: Some(rank) });
        }
        names.insert(GroupIndex(index), name);
    }
    let Some(any) = names.values().next() else { return };
    let header = &mut document.header;
    header.api = Some(Api::LevelZero);
    if header.host.is_none() && names.values().all(|name| name.host == any.host) {
        header.host = Some(any.host.as_str().into());
        header.add_metadata(store, b"host_name", any.host.as_bytes());
    }
    let model = names.values().map(|name| name.model.clone()).max().unwrap_or_default();
    header.add_gpu(None, GpuDescription { name: model, ..GpuDescription::default() });

    let streams = number_streams(document, store, &names);
    let [work_category, host_category, call_category] =
        ["gpu_op", "cpu_op", "xpu_driver"].map(|category| store.intern(category));
    let mut kinds = FxHashMap::default();
    for index in 0..document.events.len() {
        let event = document.events[index];
        let name = store.text(event.name);
        if !event.is_slice() {
            continue;
        }
        if event.category == work_category
            && let Some(&stream) = streams.get(&event.track)
        {
            let kind = *kinds.entry(event.name).or_insert_with(|| work_kind(name));
            let mut details = WorkDetails::new(kind, document.track(event.track).gpu, stream);
            if kind != WorkKind::Kernel {
                details.bytes = size_in(name);
            }
            document.events[index].kind = document.add_work(details);
        } else if event.category == host_category && is_call(name) {
            document.events[index].kind = EventKind::Call(Role::of(name));
            document.events[index].category = call_category;
        }
    }
}

/// Gives each GPU's tracks the GPU's number, and returns the number of each as a stream. GPUs
/// count from 0 within their rank, and streams within their GPU.
fn number_streams(
    document: &mut Document,
    store: &Store,
    names: &FxHashMap<GroupIndex, GroupName>,
) -> FxHashMap<TrackIndex, u64> {
    let descending = |id| Reverse(store.text(id).parse::<u64>().ok());
    let mut rows = Vec::new();
    for (track, index) in document.tracks.values().zip(0..) {
        if let Some(name) = names.get(&track.group).filter(|name| name.is_gpu) {
            let gpu = (descending(document.group(track.group).pid), track.group);
            rows.push((name.rank, gpu, descending(track.tid), TrackIndex(index)));
        }
    }
    rows.sort();
    let mut streams = FxHashMap::default();
    for rows_of_rank in rows.chunk_by(|(a, ..), (b, ..)| a == b) {
        for (rows_of_gpu, gpu) in rows_of_rank.chunk_by(|(_, a, ..), (_, b, ..)| a == b).zip(0..) {
            for (&(.., track), stream) in rows_of_gpu.iter().zip(0..) {
                document.track_mut(track).gpu = gpu;
                streams.insert(track, stream);
            }
        }
    }
    streams
}

/// Returns whether this is the name of a function of Level Zero or OpenCL.
fn is_call(name: &str) -> bool {
    let rest = name.strip_prefix("ze").or(name.strip_prefix("cl"));
    rest.is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_uppercase()))
}

/// All work but kernels is named after its call, as in `zeCommandListAppendMemoryCopy(M2D)[4096]`.
fn work_kind(name: &str) -> WorkKind {
    let has = |words: &[&str]| words.iter().any(|word| function_stem(name).contains(word));
    if !is_call(name) {
        WorkKind::Kernel
    } else if has(&["Fill"]) {
        WorkKind::Fill
    } else if has(&["Copy", "Memcpy", "ReadBuffer", "WriteBuffer"]) {
        WorkKind::Copy(Direction::in_name(name))
    } else {
        WorkKind::Barrier
    }
}

/// Returns the size in brackets at the end of such a name.
fn size_in(name: &str) -> Option<u64> {
    name.strip_suffix(']')?.rsplit_once('[')?.1.parse().ok()
}
