//! NVTX, served by us rather than through CUPTI: a range then costs a few loads
//! while idle, and works before CUDA starts and after CUPTI is finalized.
#![allow(unsafe_code)]

pub mod extension;
mod payload;
mod schema;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ffi::{c_char, c_void};
use std::sync::Mutex;
use std::{ptr, slice};

pub use payload::{Payloads, Structured};

use super::cupti::Handle;
use super::decode::stream_id;
use super::{CUPTI, nccl};
use crate::os::library::c_bytes;
use crate::os::per_process::PerProcess;
use crate::os::{self, lock};
use crate::trace::activity::{Fact, Name, ThreadId, name_from_bytes};
use crate::tracer::backend::ranges;
use crate::tracer::intake::{self, Domain, Payload};

pub type GetExportTable = unsafe extern "C" fn(u32) -> *const CallbackExports;

const CALLBACK_EXPORTS: u32 = 1;
/// What push and pop return without a tool. Returning it too changes nothing for the program.
const NO_DEPTH_TRACKING: i32 = -2;
/// Handles are never freed, so a program that registers without end gets one for all the rest.
const MAX_HANDLES: usize = 1 << 16;

/// `NvtxExportTableCallbacks`.
#[repr(C)]
pub struct CallbackExports {
    size: usize,
    get_table: unsafe extern "C" fn(u32, *mut *const *mut *const c_void, *mut u32) -> i32,
}

/// `nvtxEventAttributes_t`.
#[repr(C)]
struct Attributes {
    version: u16,
    size: u16,
    category: u32,
    color: [u32; 2],
    payload_type: u32,
    payload_count: u32,
    payload: u64,
    message_type: i32,
    message: *const c_void,
}

/// The ways in which NVTX passes text.
trait Message: Copy {
    /// # Safety
    /// `self` is null, or valid for `'a`.
    unsafe fn text<'a>(self) -> Cow<'a, [u8]>;

    /// # Safety
    /// As for `text`.
    unsafe fn number(self) -> Option<f64> {
        None
    }

    /// # Safety
    /// As for `text`.
    unsafe fn payloads<'a>(self, _: Domain) -> Payloads<'a> {
        Payloads::default()
    }
}

type Narrow = *const c_char;
type Wide = *const u32;
type Extended = *const Attributes;

impl Message for Narrow {
    unsafe fn text<'a>(self) -> Cow<'a, [u8]> {
        // SAFETY: the caller's promise.
        unsafe { c_bytes(self) }.into()
    }
}

impl Message for Wide {
    unsafe fn text<'a>(self) -> Cow<'a, [u8]> {
        if self.is_null() {
            return Cow::default();
        }
        // SAFETY: the caller's promise; a wide string ends in a zero.
        let units = unsafe { slice::from_raw_parts(self, libc::wcslen(self.cast())) };
        let chars =
            units.iter().map(|&unit| char::from_u32(unit).unwrap_or(char::REPLACEMENT_CHARACTER));
        String::from_iter(chars).into_bytes().into()
    }
}

impl Message for Extended {
    unsafe fn text<'a>(self) -> Cow<'a, [u8]> {
        // SAFETY: the caller's promise, and the type says what the message is.
        unsafe {
            match whole(self).map(|attributes| (attributes.message_type, attributes.message)) {
                Some((1, message)) => (message as Narrow).text(),
                Some((2, message)) => (message as Wide).text(),
                Some((3, handle)) => {
                    handle.cast::<Name>().as_ref().map_or(&[][..], |name| name.as_bytes()).into()
                }
                _ => Cow::default(),
            }
        }
    }

    unsafe fn number(self) -> Option<f64> {
        // SAFETY: the caller's promise.
        let Attributes { payload_type, payload, .. } = *unsafe { whole(self) }?;
        Some(match payload_type {
            1 => payload as f64,
            2 => payload.cast_signed() as f64,
            3 => f64::from_bits(payload),
            4 => (payload as u32).into(),
            5 => (payload as i32).into(),
            6 => f32::from_bits(payload as u32).into(),
            _ => return None,
        })
    }

    unsafe fn payloads<'a>(self, domain: Domain) -> Payloads<'a> {
        const EXTENDED: u32 = 0xdfbd_0009;
        // SAFETY: the caller's promise, and the type says what the payload is.
        unsafe {
            let Some(it) = whole(self).filter(|it| it.payload_type == EXTENDED) else {
                return Payloads::default();
            };
            let first = ptr::with_exposed_provenance(it.payload as usize);
            Payloads::new(domain, first, it.payload_count as usize)
        }
    }
}

/// # Safety
/// `attributes` is null, or valid for the size that it states.
unsafe fn whole<'a>(attributes: Extended) -> Option<&'a Attributes> {
    // SAFETY: the caller's promise.
    unsafe {
        let size = (!attributes.is_null()).then(|| (&raw const (*attributes).size).read())?;
        (usize::from(size) >= size_of::<Attributes>()).then(|| &*attributes)
    }
}

/// Fills one NVTX instance's function tables. Every library that uses NVTX has its own.
///
/// # Safety
/// `get_exports` is the function that NVTX passed to its injection library.
pub unsafe fn install(get_exports: GetExportTable) -> bool {
    macro_rules! table {
        ($($id:literal => $function:expr),*) => { &[$(($id, $function as *const c_void)),*][..] };
    }
    let core = table! {
        1 => mark::<Extended>, 2 => mark::<Narrow>, 3 => mark::<Wide>,
        4 => start::<Extended>, 5 => start::<Narrow>, 6 => start::<Wide>, 7 => end,
        8 => push::<Extended>, 9 => push::<Narrow>, 10 => push::<Wide>, 11 => pop,
        14 => name_thread::<Narrow>, 15 => name_thread::<Wide>
    };
    let domains = table! {
        1 => mark_in::<Extended>, 2 => start_in::<Extended>, 3 => end_in,
        4 => push_in::<Extended>, 5 => pop_in,
        10 => register_string::<Narrow>, 11 => register_string::<Wide>,
        12 => handle_for::<Narrow>, 13 => handle_for::<Wide>
    };
    let driver = table! { 5 => name_stream::<Narrow>, 6 => name_stream::<Wide> };
    let runtime = table! { 3 => name_stream::<Narrow>, 4 => name_stream::<Wide> };

    // SAFETY: the caller's promise. A table is `len` pointers to NVTX's function
    // pointers, and each function above has the signature that goes with its id.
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

/// Reads `message` only if something is being recorded.
#[inline]
fn record(domain: Domain, message: impl Message, write: impl FnOnce(&[u8], Payload)) {
    if intake::recording().is_some() {
        // SAFETY: the program passed `message` to the NVTX call that we are in.
        os::contain((), || unsafe {
            let fields = || message.payloads(domain).fields();
            write(&message.text(), message.number().map_or_else(fields, Payload::Number));
        });
    }
}

fn name_of(message: impl Message) -> Name {
    // SAFETY: the program passed `message` to the NVTX call that we are in.
    name_from_bytes(&unsafe { message.text() })
}

extern "C" fn mark_in<M: Message>(domain: Domain, message: M) {
    record(domain, message, |name, payload| ranges::mark(name, domain, payload));
}

extern "C" fn push_in<M: Message>(domain: Domain, message: M) -> i32 {
    record(domain, message, |name, payload| ranges::push(name, domain, payload));
    if nccl::owns(domain) {
        // SAFETY: the program passed `message` to the NVTX call that we are in.
        os::contain((), || unsafe { nccl::on_push(&message.text(), message.payloads(domain)) });
    }
    NO_DEPTH_TRACKING
}

extern "C" fn pop_in(domain: Domain) -> i32 {
    pop_with(domain, Payloads::default())
}

#[inline]
fn pop_with(domain: Domain, payloads: Payloads<'_>) -> i32 {
    os::contain((), || {
        if nccl::owns(domain) {
            nccl::on_pop(payloads);
        }
        if intake::recording().is_some() {
            ranges::pop(domain, payloads.fields());
        }
    });
    NO_DEPTH_TRACKING
}

extern "C" fn start_in<M: Message>(domain: Domain, message: M) -> u64 {
    let number = ranges::next_number();
    record(domain, message, |name, payload| ranges::start(number, name, domain, payload));
    number
}

extern "C" fn end_in(domain: Domain, number: u64) {
    end_with(domain, number, Payloads::default());
}

fn end_with(domain: Domain, number: u64, payloads: Payloads<'_>) {
    if intake::recording().is_some() {
        os::contain((), || ranges::end(number, domain, payloads.fields()));
    }
}

extern "C" fn mark<M: Message>(message: M) {
    mark_in(None, message);
}

extern "C" fn push<M: Message>(message: M) -> i32 {
    push_in(None, message)
}

extern "C" fn pop() -> i32 {
    pop_in(None)
}

extern "C" fn start<M: Message>(message: M) -> u64 {
    start_in(None, message)
}

extern "C" fn end(number: u64) {
    end_in(None, number);
}

/// The handle of a domain or a registered string is the address of its name.
extern "C" fn handle_for<M: Message>(message: M) -> Domain {
    static HANDLES: PerProcess<Mutex<BTreeMap<Name, &'static Name>>> = PerProcess::empty();
    os::contain(None, || {
        let name = name_of(message);
        let mut handles = lock(HANDLES.get_or_init(Mutex::default));
        let has_room = handles.len() < MAX_HANDLES || handles.contains_key(&name);
        let name = if has_room { name } else { "(too many names)".into() };
        Some(*handles.entry(name.clone()).or_insert_with(|| Box::leak(Box::new(name))))
    })
}

extern "C" fn register_string<M: Message>(_: Domain, message: M) -> Domain {
    handle_for(message)
}

extern "C" fn name_thread<M: Message>(thread: u32, message: M) {
    label(|| Some(Fact::ThreadLabel(ThreadId(thread), name_of(message))));
}

extern "C" fn name_stream<M: Message>(stream: Handle, message: M) {
    label(|| {
        // Only CUPTI knows the number that its records have, and asking it while idle would attach it.
        let cupti = intake::recording().and(CUPTI.get())?;
        // SAFETY: the program is naming the stream, so it has it.
        let number = unsafe { cupti.stream_id(ptr::null_mut(), stream, false) }?;
        Some(Fact::StreamLabel(stream_id(number), name_of(message)))
    });
}

/// Labels are kept while idle too, for sessions to come.
fn label(fact: impl FnOnce() -> Option<Fact>) {
    os::contain((), || {
        if let Some(intake) = intake::current()
            && let Some(fact) = fact()
        {
            intake.state(fact);
        }
    });
}
