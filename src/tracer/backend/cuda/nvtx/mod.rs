//! Implements NVTX's functions. Serving them ourselves, and not through CUPTI, lets a range cost
//! only a few loads while nothing records. It also works before CUDA starts and after CUPTI is
//! finalized.
//!
//! These functions run on the program's threads. A plain range or mark only writes to the thread's
//! journal. The other calls take a lock for a short time, and can wait for it:
//!
//! - Naming a thread or a stream locks the intake's queue, which the worker and the vendor's
//!   threads lock too.
//! - Creating a domain or registering a string locks the table of handles.
//! - A structured payload locks the table of schemas. NCCL's ranges also lock the table of
//!   communicators, and take both locks even while nothing records.
#![allow(unsafe_code)]

pub mod extension;
mod message;
mod payload;
mod schema;

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr;
use std::sync::Mutex;

pub use payload::{Payloads, StructuredPayload};

use self::message::{AttributesPointer, NarrowString, NvtxMessage, WideString};
use super::cupti::Handle;
use super::decode::stream_id;
use super::{CUPTI, nccl};
use crate::os::per_process::PerProcess;
use crate::os::{self, lock};
use crate::trace::activity::{Fact, Name, ThreadId, name_from_bytes};
use crate::tracer::backend::ranges;
use crate::tracer::intake::{self, Domain, Payload};

pub type GetExportTable = unsafe extern "C" fn(u32) -> *const CallbackExports;

const CALLBACK_EXPORTS: u32 = 1;
/// Push and pop return this value when no tool is loaded. We return it too, so that nothing changes
/// for the program.
const NO_DEPTH_TRACKING: i32 = -2;
/// Handles are never freed, so their number is limited. Beyond the limit, all new names share one
/// handle.
const MAX_HANDLES: usize = 1 << 16;

/// `NvtxExportTableCallbacks`.
#[repr(C)]
pub struct CallbackExports {
    size: usize,
    get_table: unsafe extern "C" fn(u32, *mut *const *mut *const c_void, *mut u32) -> i32,
}

/// Puts our functions in the tables of one copy of NVTX. Every library that uses NVTX has its own
/// copy.
///
/// # Safety
/// `get_exports` is the function that NVTX passed to its injection library.
pub unsafe fn install(get_exports: GetExportTable) -> bool {
    macro_rules! table {
        ($($id:literal => $function:expr),*) => { &[$(($id, $function as *const c_void)),*][..] };
    }
    let core = table! {
        1 => mark::<AttributesPointer>, 2 => mark::<NarrowString>, 3 => mark::<WideString>,
        4 => start::<AttributesPointer>, 5 => start::<NarrowString>, 6 => start::<WideString>,
        7 => end,
        8 => push::<AttributesPointer>, 9 => push::<NarrowString>, 10 => push::<WideString>,
        11 => pop,
        14 => name_thread::<NarrowString>, 15 => name_thread::<WideString>
    };
    let domains = table! {
        1 => mark_in::<AttributesPointer>, 2 => start_in::<AttributesPointer>, 3 => end_in,
        4 => push_in::<AttributesPointer>, 5 => pop_in,
        10 => register_string::<NarrowString>, 11 => register_string::<WideString>,
        12 => handle_for::<NarrowString>, 13 => handle_for::<WideString>
    };
    let driver = table! { 5 => name_stream::<NarrowString>, 6 => name_stream::<WideString> };
    let runtime = table! { 3 => name_stream::<NarrowString>, 4 => name_stream::<WideString> };

    // SAFETY: `get_exports` is NVTX's own function. Each table that it leads to has `len` pointers
    // to NVTX's function pointers, and each function above has the signature that goes with its id.
    unsafe {
        let Some(exports) = get_exports(CALLBACK_EXPORTS).as_ref() else { return false };
        for (module, functions) in [(1, core), (2, driver), (4, runtime), (5, domains)] {
            let (mut table, mut len) = (ptr::null(), 0);
            if (exports.get_table)(module, &mut table, &mut len) == 0 || table.is_null() {
                continue;
            }
            for &(id, function) in functions.iter().filter(|&&(id, _)| id < len) {
                if let Some(slot) = table.add(id as usize).read().as_mut() {
                    *slot = function;
                }
            }
        }
    }
    true
}

/// Reads the text and the payload of `message`, and passes them to `write`. It does neither unless
/// a recording is under way.
///
/// # Safety
/// `message` is [valid](NvtxMessage#validity) until this returns.
#[inline]
unsafe fn record(domain: Domain, message: impl NvtxMessage, write: impl FnOnce(&[u8], Payload)) {
    if intake::recording().is_some() {
        // SAFETY: `message` is valid until this function returns.
        os::catch_panic((), || unsafe {
            let fields = || message.payloads(domain).fields();
            write(&message.text(), message.number().map_or_else(fields, Payload::Number));
        });
    }
}

/// Returns a copy of the text of `message`.
///
/// # Safety
/// `message` is [valid](NvtxMessage#validity) until this returns.
unsafe fn name_of(message: impl NvtxMessage) -> Name {
    // SAFETY: `message` is valid until this function returns.
    name_from_bytes(&unsafe { message.text() })
}

/// Implements `nvtxDomainMarkEx`.
///
/// # Safety
/// `message` is [valid](NvtxMessage#validity) until this returns.
unsafe extern "C" fn mark_in<M: NvtxMessage>(domain: Domain, message: M) {
    // SAFETY: `message` is valid until this function returns.
    unsafe { record(domain, message, |name, payload| ranges::mark(name, domain, payload)) };
}

/// Implements `nvtxDomainRangePushEx`.
///
/// # Safety
/// `message` is [valid](NvtxMessage#validity) until this returns.
unsafe extern "C" fn push_in<M: NvtxMessage>(domain: Domain, message: M) -> i32 {
    // SAFETY: `message` is valid until this function returns.
    unsafe {
        record(domain, message, |name, payload| ranges::push(name, domain, payload));
        if nccl::owns(domain) {
            os::catch_panic((), || nccl::on_push(&message.text(), message.payloads(domain)));
        }
    }
    NO_DEPTH_TRACKING
}

/// Implements `nvtxDomainRangePop`.
extern "C" fn pop_in(domain: Domain) -> i32 {
    pop_with(domain, Payloads::default())
}

#[inline]
fn pop_with(domain: Domain, payloads: Payloads<'_>) -> i32 {
    os::catch_panic((), || {
        if nccl::owns(domain) {
            nccl::on_pop(payloads);
        }
        if intake::recording().is_some() {
            ranges::pop(domain, payloads.fields());
        }
    });
    NO_DEPTH_TRACKING
}

/// Implements `nvtxDomainRangeStartEx`.
///
/// # Safety
/// `message` is [valid](NvtxMessage#validity) until this returns.
unsafe extern "C" fn start_in<M: NvtxMessage>(domain: Domain, message: M) -> u64 {
    let number = ranges::next_number();
    // SAFETY: `message` is valid until this function returns.
    unsafe {
        record(domain, message, |name, payload| ranges::start(number, name, domain, payload))
    };
    number
}

/// Implements `nvtxDomainRangeEnd`.
extern "C" fn end_in(domain: Domain, number: u64) {
    end_with(domain, number, Payloads::default());
}

fn end_with(domain: Domain, number: u64, payloads: Payloads<'_>) {
    if intake::recording().is_some() {
        os::catch_panic((), || ranges::end(number, domain, payloads.fields()));
    }
}

/// Implements `nvtxMark`.
///
/// # Safety
/// `message` is [valid](NvtxMessage#validity) until this returns.
unsafe extern "C" fn mark<M: NvtxMessage>(message: M) {
    // SAFETY: `message` is valid until this function returns.
    unsafe { mark_in(None, message) };
}

/// Implements `nvtxRangePush`.
///
/// # Safety
/// `message` is [valid](NvtxMessage#validity) until this returns.
unsafe extern "C" fn push<M: NvtxMessage>(message: M) -> i32 {
    // SAFETY: `message` is valid until this function returns.
    unsafe { push_in(None, message) }
}

/// Implements `nvtxRangePop`.
extern "C" fn pop() -> i32 {
    pop_in(None)
}

/// Implements `nvtxRangeStart`.
///
/// # Safety
/// `message` is [valid](NvtxMessage#validity) until this returns.
unsafe extern "C" fn start<M: NvtxMessage>(message: M) -> u64 {
    // SAFETY: `message` is valid until this function returns.
    unsafe { start_in(None, message) }
}

/// Implements `nvtxRangeEnd`.
extern "C" fn end(number: u64) {
    end_in(None, number);
}

/// Implements `nvtxDomainCreate`. The handle of a domain, or of a registered string, is the address
/// of its name.
///
/// # Safety
/// `message` is [valid](NvtxMessage#validity) until this returns.
unsafe extern "C" fn handle_for<M: NvtxMessage>(message: M) -> Domain {
    static HANDLES: PerProcess<Mutex<BTreeMap<Name, &'static Name>>> = PerProcess::empty();
    os::catch_panic(None, || {
        // SAFETY: `message` is valid until this function returns.
        let name = unsafe { name_of(message) };
        let mut handles = lock(HANDLES.get_or_init(Mutex::default));
        let has_room = handles.len() < MAX_HANDLES || handles.contains_key(&name);
        let name = if has_room { name } else { "(too many names)".into() };
        Some(*handles.entry(name.clone()).or_insert_with(|| Box::leak(Box::new(name))))
    })
}

/// Implements `nvtxDomainRegisterString`.
///
/// # Safety
/// `message` is [valid](NvtxMessage#validity) until this returns.
unsafe extern "C" fn register_string<M: NvtxMessage>(_: Domain, message: M) -> Domain {
    // SAFETY: `message` is valid until this function returns.
    unsafe { handle_for(message) }
}

/// Implements `nvtxNameOsThread`.
///
/// # Safety
/// `message` is [valid](NvtxMessage#validity) until this returns.
unsafe extern "C" fn name_thread<M: NvtxMessage>(thread: u32, message: M) {
    // SAFETY: `message` is valid until this function returns.
    label(|| Some(Fact::ThreadLabel(ThreadId(thread), unsafe { name_of(message) })));
}

/// Implements `nvtxNameCuStream` and `nvtxNameCudaStream`.
///
/// # Safety
/// `stream` is live and `message` is [valid](NvtxMessage#validity) until this returns.
unsafe extern "C" fn name_stream<M: NvtxMessage>(stream: Handle, message: M) {
    label(|| {
        // Only CUPTI knows the number that the stream has in its records. Asking it outside a
        // recording would attach it.
        let cupti = intake::recording().and(CUPTI.get())?;
        // SAFETY: `stream` is live and `message` is valid until this function returns.
        unsafe {
            let number = cupti.stream_id(ptr::null_mut(), stream, false)?;
            Some(Fact::StreamLabel(stream_id(number), name_of(message)))
        }
    });
}

/// Submits the name of a thread or a stream. A name is kept even while nothing records, for later
/// sessions.
fn label(fact: impl FnOnce() -> Option<Fact>) {
    os::catch_panic((), || {
        if let Some(intake) = intake::current()
            && let Some(fact) = fact()
        {
            intake.submit_fact(fact);
        }
    });
}
