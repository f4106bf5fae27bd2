//! NCCL's profiler plugin, in its versions 4 (NCCL 2.27) and 5, which later releases still load.
//!
//! It tells each communicator's size and rank, and each call's data type and algorithm. While
//! nothing is recorded it asks for no events, unless it must tell a process's ranks apart.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{c_char, c_void};
use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::{Mutex, MutexGuard};

use rustc_hash::FxHashMap;

use crate::os::library::c_bytes;
use crate::os::per_process::PerProcess;
use crate::os::{self, lock};
use crate::trace::activity::Name;
use crate::tracer::backend::collectives::{self, Request, communicators};
use crate::tracer::intake;

/// Kinds of events, which are also the bits of NCCL's mask. The first two come after the launch.
/// The others, new in version 5, come at the call.
const COLLECTIVE: u64 = 1 << 1;
const MESSAGE: u64 = 1 << 2;
const COLLECTIVE_CALL: u64 = 1 << 9;
const MESSAGE_CALL: u64 = 1 << 10;

const SUCCESS: i32 = 0;

/// `ncclProfiler_v4_t` and `ncclProfiler_v5_t`, which differ only in their functions' arguments.
#[repr(C)]
pub struct Plugin([*const c_void; 6]);

// SAFETY: it points only to code and to a constant.
unsafe impl Sync for Plugin {}

pub const VERSION_4: Plugin = plugin(init_4 as *const _, start_event::<false> as *const _);
pub const VERSION_5: Plugin = plugin(init_5 as *const _, start_event::<true> as *const _);

const fn plugin(init: *const c_void, start_event: *const c_void) -> Plugin {
    let (name, nothing) = (c"gpufetto".as_ptr().cast(), do_nothing as *const _);
    Plugin([name, init, start_event, nothing, nothing, finalize as *const _])
}

/// The start of `ncclProfilerEventDescr_v5_t`. In version 4, `kind` is one byte and then padding.
#[repr(C)]
struct Event {
    kind: u64,
    parent: *const c_void,
    rank: i32,
    /// A union, in which every string is at a whole word.
    words: [*const c_char; 10],
}

/// One rank of one communicator: what NCCL keeps as our context.
struct Member {
    id: u64,
    rank: u32,
}

#[derive(Default)]
struct Plugged {
    /// Each communicator's mask, which is its NCCL's, and how many of its ranks are ours to tell apart.
    communicators: FxHashMap<u64, (&'static AtomicI32, Ranks)>,
    has_shared_one: bool,
}

#[derive(Clone, Copy, Default)]
struct Ranks {
    in_process: u32,
    are_told_at_calls: bool,
}

thread_local! {
    /// Waits for the event that says which of the process's ranks it is for.
    static UNRANKED: ManuallyDrop<Cell<Option<Request>>> = const { ManuallyDrop::new(Cell::new(None)) };
}

fn plugged() -> MutexGuard<'static, Plugged> {
    static PLUGGED: PerProcess<Mutex<Plugged>> = PerProcess::empty();
    lock(PLUGGED.get_or_init(Mutex::default))
}

/// Hands on the request of the call that the thread is entering, and asks NCCL for that call's events.
pub(super) fn pass_on(request: Request) {
    let plugged = plugged();
    let mut is_rank_to_come = false;
    if let Some(&(mask, ranks)) = request.communicator.and_then(|id| plugged.communicators.get(&id))
    {
        let at_calls = if ranks.are_told_at_calls { COLLECTIVE_CALL | MESSAGE_CALL } else { 0 };
        let wanted = match intake::recording() {
            Some(_) if ranks.are_told_at_calls => at_calls | COLLECTIVE,
            Some(_) => COLLECTIVE | MESSAGE,
            None if plugged.has_shared_one => at_calls,
            None => 0,
        };
        // Set here and never by the worker, since only now is NCCL known to be loaded.
        if mask.load(Ordering::Relaxed) != wanted as i32 {
            mask.store(wanted as i32, Ordering::Relaxed);
        }
        is_rank_to_come = ranks.are_told_at_calls && ranks.in_process > 1;
    }
    drop(plugged);
    match is_rank_to_come {
        true => UNRANKED.with(|slot| slot.set(Some(request))),
        false => collectives::request(request),
    }
}

extern "C" fn init_4(
    context: &mut *mut Member,
    mask: &'static AtomicI32,
    _name: *const c_char,
    id: u64,
    _hosts: i32,
    size: u32,
    rank: u32,
) -> i32 {
    os::contain((), || *context = admit(Member { id, rank }, size, mask, false));
    SUCCESS
}

extern "C" fn init_5(
    context: &mut *mut Member,
    id: u64,
    mask: &'static AtomicI32,
    _name: *const c_char,
    _hosts: i32,
    size: u32,
    rank: u32,
) -> i32 {
    os::contain((), || *context = admit(Member { id, rank }, size, mask, true));
    SUCCESS
}

fn admit(
    member: Member,
    size: u32,
    mask: &'static AtomicI32,
    are_told_at_calls: bool,
) -> *mut Member {
    // NCCL closes its plugin with its last communicator.
    os::library::pin_ourselves();
    communicators::join(member.id, member.rank, size);
    let mut plugged = plugged();
    let ranks = Ranks { in_process: 0, are_told_at_calls };
    let (_, ranks) = plugged.communicators.entry(member.id).or_insert((mask, ranks));
    ranks.in_process += 1;
    plugged.has_shared_one |= ranks.in_process > 1;
    Box::into_raw(Box::new(member))
}

extern "C" fn finalize(context: Option<Box<Member>>) -> i32 {
    os::contain((), || {
        let Some(Member { id, rank }) = context.map(|member| *member) else { return };
        communicators::quit(id, rank);
        let mut plugged = plugged();
        if let Some((_, ranks)) = plugged.communicators.get_mut(&id) {
            ranks.in_process -= 1;
            if ranks.in_process == 0 {
                plugged.communicators.remove(&id);
            }
        }
    });
    SUCCESS
}

/// With a null handle, NCCL tells us nothing more of the event.
unsafe extern "C" fn start_event<const IS_5: bool>(
    member: *const Member,
    handle: &mut *const c_void,
    event: &Event,
) -> i32 {
    *handle = ptr::null();
    let kind = if IS_5 { event.kind } else { event.kind & 0xff };
    // The events of a proxy thread can come with another process's context.
    if ![COLLECTIVE, MESSAGE, COLLECTIVE_CALL, MESSAGE_CALL].contains(&kind) {
        return SUCCESS;
    }
    os::contain((), || {
        // SAFETY: the context is null or one that `admit` made.
        let Some(&Member { id, rank }) = (unsafe { member.as_ref() }) else { return };
        if kind == COLLECTIVE_CALL || kind == MESSAGE_CALL {
            let request =
                UNRANKED.with(|slot| slot.take()).filter(|it| it.communicator == Some(id));
            request
                .into_iter()
                .for_each(|it| collectives::request(Request { rank: Some(rank), ..it }));
        }
        if intake::recording().is_none() {
            return;
        }
        // SAFETY: for this kind of event, each of these words is null or a constant string.
        let text = |word: usize| lowercase(unsafe { c_bytes(event.words[word]) });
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

/// `ncclFloat32` becomes `float32`, and `RING` becomes `ring`.
fn lowercase(name: &[u8]) -> Option<Name> {
    let name = String::from_utf8_lossy(name.strip_prefix(b"nccl").unwrap_or(name));
    (!name.is_empty() && name != "Unknown").then(|| name.to_ascii_lowercase().into())
}

extern "C" fn do_nothing() -> i32 {
    SUCCESS
}
