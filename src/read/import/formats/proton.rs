//! The trace of Triton's profiler, Proton, which is in Chrome's format.
//!
//! Each kernel has a `call_stack` of `ROOT`, the scopes that were open, and the kernel's own name.
//! Older releases write only kernels, with no pid and with one JSON object for each stream. Newer
//! ones write one object, in which the rows of the host and of the GPU have the same pid.

use rustc_hash::FxHashMap;

use crate::read::import::document::model::{
    Document, EventKind, FileEvent, GpuTrackKind, TrackIndex, WorkDetails,
};
use crate::read::import::document::store::{Scalar, Store, TextId};
use crate::trace::activity::{Api, WorkKind, operator};

const CALL_STACK: &str = "call_stack";
const ROOT: &str = "ROOT";

/// These args are kept for each event, where the analysis looks for them.
pub const VARYING_ARGS: [&str; 2] = [operator::PROTON_SCOPES, "scope_id"];

/// Returns whether `document` is the first stream of an older release's file.
pub fn has_an_object_for_each_stream(document: &Document, store: &Store) -> bool {
    document.groups.keys().all(|&pid| pid == TextId::EMPTY) && is_from_proton(document, store)
}

/// Gives Proton's kernels their streams and scopes. Another tool's document stays as it is.
pub fn interpret(document: &mut Document, store: &mut Store) {
    if !is_from_proton(document, store) {
        return;
    }
    // The file does not say whose GPU it is.
    document.header.api = Some(Api::Custom);
    document.header.has_wall_clock = document.header.base_time != 0;
    // An arrow leads from the start of a scope, which may be long before the kernel's launch. If it
    // were taken for the launch, a late host would look like a kernel that is held back.
    document.flow_ends.clear();

    let kernels = separate_gpu_from_host(document, store);
    let mut scopes_of_stacks = FxHashMap::default();
    for event in document.events.iter_mut().filter(|event| event.is_work()) {
        event.kind = kernels.get(&event.track).copied().unwrap_or(event.kind);
        let Some(Scalar::Text(stack)) = store.arg(event.args, CALL_STACK) else { continue };
        let scopes = scopes_of_stacks.entry(stack).or_insert_with(|| {
            let scopes = scopes_in(store.text(stack)).filter(|scopes| !scopes.is_empty())?;
            Some(store.intern(scopes.join(operator::SCOPE_SEPARATOR)))
        });
        if let Some(scopes) = *scopes {
            event.args = store.with_arg(event.args, operator::PROTON_SCOPES, Scalar::Text(scopes));
        }
    }
}

fn is_from_proton(document: &Document, store: &Store) -> bool {
    let Some(kernel) = store.find(CALL_STACK).and(store.find("kernel")) else { return false };
    let stack_of = |event: &FileEvent| store.text_arg(event.args, CALL_STACK);
    let first_kernel = document.events.iter().find(|event| event.category == kernel);
    first_kernel.and_then(stack_of).is_some_and(|stack| scopes_in(stack).is_some())
}

/// Returns the names between the root of a call stack and its kernel.
fn scopes_in(call_stack: &str) -> Option<Vec<String>> {
    let names: Vec<String> = serde_json::from_str(call_stack).ok()?;
    match &names[..] {
        [root, scopes @ .., _] if root == ROOT => Some(scopes.to_vec()),
        _ => None,
    }
}

/// Moves the rows of streams and graphs to a GPU of their own, and returns the kind of a kernel on
/// each stream's row. A row with no name is the stream that has its tid as a number.
fn separate_gpu_from_host(
    document: &mut Document,
    store: &mut Store,
) -> FxHashMap<TrackIndex, EventKind> {
    for group in document.groups.values_mut() {
        group.has_gpu_events = false;
    }
    let gpu = document.add_group(store.intern("GPU 0"));
    document.group_mut(gpu).has_gpu_events = true;
    let mut kernels = FxHashMap::default();
    for index in (0..document.tracks.len() as u32).map(TrackIndex) {
        let track = document.track_mut(index);
        let number = match track.name.map(|name| &**store.text(name)) {
            Some(name) => name.strip_prefix("GPU Stream ").or(name.strip_prefix("Graph: Stream ")),
            None => Some(&**store.text(track.tid)),
        };
        let Some(stream) = number.and_then(|number| number.parse().ok()) else { continue };
        (track.group, track.gpu, track.gpu_row) = (gpu, 0, GpuTrackKind::BesideStream(stream));
        kernels.insert(index, document.add_work(WorkDetails::new(WorkKind::Kernel, 0, stream)));
    }
    kernels
}
