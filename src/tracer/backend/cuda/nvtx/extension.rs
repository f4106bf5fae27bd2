//! Implements the functions of NVTX's payload extension, with which a program attaches structured
//! data to its ranges and marks.
#![allow(unsafe_code)]

use std::ffi::c_void;

use super::message::NvtxMessage;
use super::payload::{PayloadData, Payloads};
use super::schema::{self, EnumAttributes, SchemaAttributes};
use super::{end_with, mark_in, pop_with, push_in, start_in};
use crate::os;
use crate::tracer::intake::Domain;

const PAYLOAD_MODULE: u16 = 2;

/// The start of `nvtxExtModuleInfo_t`.
#[repr(C)]
pub struct ExtensionModule {
    version: u16,
    size: u16,
    id: u16,
    compatibility: u16,
    segment_count: usize,
    segments: *const ModuleSegment,
}

/// `nvtxExtModuleSegment_t`.
#[repr(C)]
struct ModuleSegment {
    id: usize,
    slot_count: usize,
    slots: *mut *const c_void,
}

/// Puts our functions in the slots that one copy of NVTX has for an extension. Returns false, and
/// leaves the slots empty, for any extension but the payload one. A call through an empty slot does
/// nothing.
///
/// # Safety
/// NVTX passed `module` to its injection library.
pub unsafe fn install(module: &ExtensionModule) -> bool {
    let functions = [
        register_schema as *const c_void,
        register_enumeration as *const c_void,
        mark as *const c_void,
        push as *const c_void,
        pop as *const c_void,
        start as *const c_void,
        end as *const c_void,
    ];
    // The payload extension's layouts have been the same in all versions 1.x.
    let is_known = module.id == PAYLOAD_MODULE && module.compatibility >> 8 == 1;
    if !is_known {
        return false;
    }
    // SAFETY: NVTX's module has `segment_count` segments, each with `slot_count` writable slots.
    // Each function above has the signature that goes with its slot.
    unsafe {
        let segment = schema::items(module.segments, module.segment_count).first();
        let Some(segment) = segment else { return false };
        for (slot, function) in functions.into_iter().enumerate().take(segment.slot_count) {
            segment.slots.add(slot).write(function);
        }
    }
    true
}

/// The message of a range or a mark that has payloads and no attributes. It is valid while its
/// fields meet the contract of [`Payloads::new`].
#[derive(Clone, Copy)]
#[repr(C)]
struct PayloadsOnly {
    domain: Domain,
    first: *const PayloadData,
    count: usize,
}

impl NvtxMessage for PayloadsOnly {
    unsafe fn text<'a>(self) -> std::borrow::Cow<'a, [u8]> {
        // SAFETY: the message is valid for `'a`.
        unsafe { self.payloads(self.domain) }.message().as_bytes().to_vec().into()
    }

    unsafe fn payloads<'a>(self, domain: Domain) -> Payloads<'a> {
        // SAFETY: in a valid message, `first` and `count` describe payloads that live for `'a`.
        unsafe { Payloads::new(domain, self.first, self.count) }
    }
}

/// Implements `nvtxPayloadSchemaRegister`.
///
/// # Safety
/// Each pointer that `attributes` marks as present is valid, as NVTX's header describes it.
unsafe extern "C" fn register_schema(domain: Domain, attributes: Option<&SchemaAttributes>) -> u64 {
    let Some(attributes) = attributes else { return 0 };
    // SAFETY: the pointers that `attributes` marks as present are valid.
    os::catch_panic(0, || unsafe { schema::register(domain, attributes) })
}

/// Implements `nvtxPayloadEnumRegister`.
///
/// # Safety
/// Each pointer that `attributes` marks as present is valid, as NVTX's header describes it.
unsafe extern "C" fn register_enumeration(
    domain: Domain,
    attributes: Option<&EnumAttributes>,
) -> u64 {
    let Some(attributes) = attributes else { return 0 };
    // SAFETY: the pointers that `attributes` marks as present are valid.
    os::catch_panic(0, || unsafe { schema::register_enumeration(domain, attributes) })
}

/// Implements `nvtxMarkPayload`.
///
/// # Safety
/// `first` and `count` meet the contract of [`Payloads::new`] until this returns.
unsafe extern "C" fn mark(domain: Domain, first: *const PayloadData, count: usize) {
    // SAFETY: the payloads are valid until this function returns.
    unsafe { mark_in(domain, PayloadsOnly { domain, first, count }) };
}

/// Implements `nvtxRangePushPayload`.
///
/// # Safety
/// `first` and `count` meet the contract of [`Payloads::new`] until this returns.
unsafe extern "C" fn push(domain: Domain, first: *const PayloadData, count: usize) -> i32 {
    // SAFETY: the payloads are valid until this function returns.
    unsafe { push_in(domain, PayloadsOnly { domain, first, count }) }
}

/// Implements `nvtxRangePopPayload`.
///
/// # Safety
/// `first` and `count` meet the contract of [`Payloads::new`] until this returns.
unsafe extern "C" fn pop(domain: Domain, first: *const PayloadData, count: usize) -> i32 {
    // SAFETY: the payloads are valid until this function returns.
    pop_with(domain, unsafe { Payloads::new(domain, first, count) })
}

/// Implements `nvtxRangeStartPayload`.
///
/// # Safety
/// `first` and `count` meet the contract of [`Payloads::new`] until this returns.
unsafe extern "C" fn start(domain: Domain, first: *const PayloadData, count: usize) -> u64 {
    // SAFETY: the payloads are valid until this function returns.
    unsafe { start_in(domain, PayloadsOnly { domain, first, count }) }
}

/// Implements `nvtxRangeEndPayload`.
///
/// # Safety
/// `first` and `count` meet the contract of [`Payloads::new`] until this returns.
unsafe extern "C" fn end(domain: Domain, number: u64, first: *const PayloadData, count: usize) {
    // SAFETY: the payloads are valid until this function returns.
    end_with(domain, number, unsafe { Payloads::new(domain, first, count) });
}
