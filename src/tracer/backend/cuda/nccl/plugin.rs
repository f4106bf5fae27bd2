//! NCCL's profiler plugin, in its versions 4 (NCCL 2.27) and 5, which later releases still load.
//!
//! Through it we learn each communicator's size and rank, and each call's data type and algorithm.
//! While nothing is recorded it asks for no events, unless it needs them to tell several ranks in
//! one process apart.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_void};
use std::ptr;
use std::sync::atomic::{AtomicI32, Ordering};

use super::release;
use crate::os;
use crate::os::library::c_bytes;
use crate::trace::activity::{CollectiveRequest, LocalRank, Name, Operation};
use crate::tracer::backend::collectives;
use crate::tracer::backend::collectives::communicators::{self, PluginEvents};
use crate::tracer::backend::cuda::driver::Driver;
use crate::tracer::intake;

/// These kinds of events are also the bits of NCCL's mask. The first three kinds come after the
/// launch. The other two are new in version 5, and come at the call.
const PLAN: u64 = 1 << 0;
const COLLECTIVE: u64 = 1 << 1;
const MESSAGE: u64 = 1 << 2;
const COLLECTIVE_CALL: u64 = 1 << 9;
const MESSAGE_CALL: u64 = 1 << 10;

const SUCCESS: i32 = 0;

/// The layout of `ncclProfiler_v4_t` and `ncclProfiler_v5_t`, which differ only in their functions'
/// arguments.
#[repr(C)]
pub struct Plugin([*const c_void; 6]);

// SAFETY: a plugin points only to functions and to a constant string, and is never changed.
unsafe impl Sync for Plugin {}

pub const VERSION_4: Plugin = plugin(init_4 as *const _, start_event::<false> as *const _);
pub const VERSION_5: Plugin = plugin(init_5 as *const _, start_event::<true> as *const _);

const fn plugin(init: *const c_void, start_event: *const c_void) -> Plugin {
    let (name, nothing) = (c"gpufetto".as_ptr().cast(), do_nothing as *const _);
    Plugin([name, init, start_event, nothing, nothing, finalize as *const _])
}

/// The start of `ncclProfilerEventDescr_v5_t`. In version 4, `kind` is one byte and then padding.
#[repr(C)]
struct EventDescriptor {
    kind: u64,
    parent: *const c_void,
    rank: i32,
    /// This is a union, in which every string pointer is aligned to a word.
    words: [*const c_char; 10],
}

/// One rank of one communicator. NCCL keeps it as the plugin's context, and passes it with each
/// event.
struct RankContext {
    id: u64,
    rank: u32,
}

/// Asks NCCL for the events of the call that the thread is entering, and notes the call's request.
/// If several local ranks could have made the call, one of those events says which.
pub(super) fn on_request(request: CollectiveRequest) {
    let table = communicators::table();
    if let Some(communicator) = request.communicator.and_then(|id| table.get(id))
        && let Some(PluginEvents { mask, has_call_events }) = communicator.plugin_events
    {
        let call_events = if has_call_events { COLLECTIVE_CALL | MESSAGE_CALL } else { 0 };
        let wanted = match intake::recording() {
            Some(_) if has_call_events => call_events | COLLECTIVE,
            Some(_) => COLLECTIVE | MESSAGE,
            None if table.has_had_several_local_ranks => call_events,
            None => 0,
        };
        // The mask is set here and never by the worker, since only now is NCCL known to be loaded.
        if mask.load(Ordering::Relaxed) != wanted as i32 {
            mask.store(wanted as i32, Ordering::Relaxed);
        }
    }
    collectives::request_with_table(request, table);
}

extern "C" fn init_4(
    context: &mut *mut RankContext,
    mask: &'static AtomicI32,
    _name: *const c_char,
    id: u64,
    _hosts: i32,
    size: u32,
    rank: u32,
) -> i32 {
    let events = PluginEvents { mask, has_call_events: false };
    os::catch_panic((), || *context = register_rank(RankContext { id, rank }, size, events));
    SUCCESS
}

extern "C" fn init_5(
    context: &mut *mut RankContext,
    id: u64,
    mask: &'static AtomicI32,
    _name: *const c_char,
    _hosts: i32,
    size: u32,
    rank: u32,
) -> i32 {
    let events = PluginEvents { mask, has_call_events: true };
    os::catch_panic((), || *context = register_rank(RankContext { id, rank }, size, events));
    SUCCESS
}

/// Adds a rank to its communicator, and returns the context that NCCL is to keep for it.
fn register_rank(rank_context: RankContext, size: u32, events: PluginEvents) -> *mut RankContext {
    // NCCL unloads its plugin when its last communicator is destroyed, and we must stay loaded.
    os::library::pin_ourselves();
    release::note_plugin();
    // NCCL has made the rank's GPU current on this thread.
    let device = Driver::loaded().and_then(Driver::current_device);
    let rank = LocalRank { rank: rank_context.rank, device };
    let mut table = communicators::table();
    if let Some(communicator) = table.join(rank_context.id, rank, size) {
        communicator.plugin_events.get_or_insert(events);
        table.has_had_several_local_ranks |= communicator.has_several_local_ranks();
    }
    Box::into_raw(Box::new(rank_context))
}

/// Frees the context of a rank whose communicator NCCL is destroying.
extern "C" fn finalize(context: Option<Box<RankContext>>) -> i32 {
    os::catch_panic((), || {
        if let Some(rank_context) = context {
            communicators::leave(rank_context.id, rank_context.rank);
        }
    });
    SUCCESS
}

/// Takes the rank, the data type and the algorithm from an event. It returns a null handle where it
/// can, so that NCCL tells us nothing more of that event.
///
/// # Safety
/// For the four kinds of events that we ask for, `rank_context` is null or a live context from
/// [`register_rank`], and `event` is filled in as NCCL's header describes.
unsafe extern "C" fn start_event<const IS_5: bool>(
    rank_context: *const RankContext,
    handle: &mut *const c_void,
    event: &EventDescriptor,
) -> i32 {
    *handle = ptr::null();
    let kind = if IS_5 { event.kind } else { event.kind & 0xff };
    // NCCL 2.27 reports the tasks of a plan only if the plan has a handle. Nothing reads through it.
    if !IS_5 && kind == PLAN {
        *handle = ptr::dangling();
    }
    // Other kinds are not read, since a proxy thread's events can come with another process's
    // context.
    if ![COLLECTIVE, MESSAGE, COLLECTIVE_CALL, MESSAGE_CALL].contains(&kind) {
        return SUCCESS;
    }
    os::catch_panic((), || {
        // SAFETY: the context is null or one that `register_rank` made.
        let Some(&RankContext { id, rank }) = (unsafe { rank_context.as_ref() }) else { return };
        if kind == COLLECTIVE_CALL || kind == MESSAGE_CALL {
            collectives::claim_current(id, rank);
        }
        if intake::recording().is_none() {
            return;
        }
        // SAFETY: for this kind of event, each of these words is null or a constant string.
        let text = |word: usize| lowercase(unsafe { c_bytes(event.words[word]) });
        if !IS_5 {
            // The words of the function, the count and the data type differ between the two kinds.
            let [function, count, data_type] =
                if kind == COLLECTIVE { [1, 4, 6] } else { [0, 3, 2] };
            let operation = text(function).map(|name| Operation::in_name(&name));
            let size = text(data_type).and_then(|name| size_in_name(&name)).unwrap_or(1);
            let bytes = (event.words[count].addr() as u64).saturating_mul(size);
            let peer = if kind == MESSAGE { Some(event.words[4].addr() as u32) } else { None };
            collectives::claim_launched(id, rank, |request| {
                (Some(request.operation), request.bytes) == (operation, bytes)
                    && (peer.is_none() || request.other_rank == peer)
            });
        }
        collectives::describe(id, rank, |details| match kind {
            COLLECTIVE => {
                details.data_type = details.data_type.take().or_else(|| text(6));
                (details.algorithm, details.protocol) = (text(8), text(9));
            }
            _ => details.data_type = text(2),
        });
    });
    SUCCESS
}

/// Turns one of NCCL's names into ours: `ncclFloat32` becomes `float32`, and `RING` becomes `ring`.
fn lowercase(name: &[u8]) -> Option<Name> {
    let name = String::from_utf8_lossy(name.strip_prefix(b"nccl").unwrap_or(name));
    if name.is_empty() || name == "Unknown" {
        return None;
    }
    Some(name.to_ascii_lowercase().into())
}

/// Returns the size in bytes of a data type such as `float32` or `float8e4m3`. The one type that NCCL
/// has no name for, `uint8`, has one byte.
fn size_in_name(data_type: &str) -> Option<u64> {
    let bits = data_type.split(|c: char| !c.is_ascii_digit()).find(|digits| !digits.is_empty())?;
    Some(bits.parse::<u64>().ok()? / 8)
}

extern "C" fn do_nothing() -> i32 {
    SUCCESS
}
