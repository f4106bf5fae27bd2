//! Tells calls, work and waits by their categories, and streams by the names of their rows.

use std::num::NonZeroU64;

use rustc_hash::FxHashMap;

use super::work::{WorkCategory, WorkReader, trailing_number};
use crate::read::import::document::launches;
use crate::read::import::document::model::{Document, EventKind, GpuTrackKind};
use crate::read::import::document::store::Store;
use crate::trace::activity::{Api, Role, category};

const CORRELATION: &str = "correlation";

/// These args differ from one event to the next.
pub const VARYING_ARGS: [&str; 21] = [
    CORRELATION,
    "External id",
    "external id",
    "Ev Idx",
    "Record function id",
    "Sequence number",
    "Python id",
    "Python parent id",
    "bytes",
    "memory bandwidth (GB/s)",
    "Addr",
    "Bytes",
    "Total Allocated",
    "Total Reserved",
    "queued",
    "src",
    "dst",
    "Seq",
    "Comms Id",
    "wait_on_cuda_event_record_corr_id",
    "seq_num",
];

/// What a category says about a slice.
#[derive(Clone, Copy)]
enum CategoryMeaning {
    Work(WorkCategory),
    Call,
    Wait,
    /// The event is not work, but is drawn on a GPU, as the copy of an annotation is.
    OnGpu,
    None,
}

/// Gives the document's tracks their GPUs and rows, and its events their kinds and ids.
pub fn interpret(document: &mut Document, store: &mut Store) {
    interpret_tracks(document, store);
    let correlation = store.intern(CORRELATION);
    let (mut meanings, mut roles) = (FxHashMap::default(), FxHashMap::default());
    let mut work_reader = WorkReader::default();
    for index in 0..document.events.len() {
        let mut event = document.events[index];
        let id = store.own_args(event.args).get(correlation).and_then(|id| store.number(id));
        event.correlation = id.and_then(NonZeroU64::new);
        let meaning = || meaning_of(store.text(event.category));
        let is_on_gpu = match *meanings.entry(event.category).or_insert_with(meaning) {
            CategoryMeaning::Work(category) if event.is_slice() => {
                event.kind = work_reader.read(document, store, &event, category);
                true
            }
            CategoryMeaning::Wait if event.is_slice() => {
                event.kind = EventKind::Wait;
                true
            }
            CategoryMeaning::Call if event.is_slice() => {
                let role = || Role::of(store.text(event.name));
                event.kind = EventKind::Call(*roles.entry(event.name).or_insert_with(role));
                false
            }
            meaning => matches!(meaning, CategoryMeaning::OnGpu),
        };
        if is_on_gpu {
            document.group_mut(document.group_of(&event)).has_gpu_events = true;
        }
        document.events[index] = event;
    }
}

fn meaning_of(category: &str) -> CategoryMeaning {
    match category {
        "kernel" | "Kernel" => CategoryMeaning::Work(WorkCategory::Kernel),
        "gpu_memcpy" | "Memcpy" | "memcpy" => CategoryMeaning::Work(WorkCategory::Copy),
        "gpu_memset" | "Memset" | "memset" => CategoryMeaning::Work(WorkCategory::Fill),
        _ if category::is_call(category.as_bytes()) => CategoryMeaning::Call,
        "cuda_sync" => CategoryMeaning::Wait,
        _ if category.starts_with("gpu_") => CategoryMeaning::OnGpu,
        _ => CategoryMeaning::None,
    }
}

/// A GPU's pid ends in its number, and a stream's tid in the stream's.
fn interpret_tracks(document: &mut Document, store: &mut Store) {
    let gpus = document.groups.values().map(|group| trailing_number(store.text(group.pid)));
    let gpus = Vec::from_iter(gpus);
    for track in document.tracks.values_mut() {
        let tid = store.text(track.tid).clone();
        track.gpu = gpus[track.group.0 as usize].unwrap_or(0) as u32;
        track.gpu_row = match track.name {
            // A row with a name of its own is no stream's, whatever its number.
            Some(name) if !store.text(name).starts_with("stream ") => GpuTrackKind::Named(name),
            _ => trailing_number(&tid).map_or(GpuTrackKind::WholeGpu, GpuTrackKind::BesideStream),
        };
        // A thread is called "thread 12 (python)".
        if let Some(name) = track.name.map(|name| store.text(name).clone())
            && let Some(rest) = name.strip_prefix(&format!("thread {tid} ("))
            && let Some(inner) = rest.strip_suffix(')')
        {
            track.name_without_tid = Some(store.intern(inner));
        }
    }
}

/// Moves each GPU's track to the GPU that its events name. That can differ from the pid's number,
/// which a tool that merges files may have changed.
pub fn correct_gpus_of_tracks(document: &mut Document, store: &Store) {
    for index in 0..document.events.len() {
        let event = &document.events[index];
        if !event.is_work()
            && document.group(document.group_of(event)).has_gpu_events
            && let Some(device) = store.number_arg(event.args, "device")
        {
            document.track_mut(event.track).gpu = device as u32;
        }
    }
}

/// Returns the document's API if it is known, and else that of the first call whose runtime we
/// know. HIP is told by the name alone, because Kineto files its calls as CUDA's.
pub fn api(document: &Document, store: &Store) -> Option<Api> {
    if document.header.api.is_some() {
        return document.header.api;
    }
    document.events.iter().filter(|event| event.is_call()).find_map(|call| {
        let by_name = launches::api_of_function(store.text(call.name));
        match store.text(call.category).split('_').next() {
            _ if by_name == Some(Api::Hip) => by_name,
            Some("xpu") => Some(Api::LevelZero),
            Some("privateuse1" | "mtia") => Some(Api::Custom),
            _ => by_name,
        }
    })
}
