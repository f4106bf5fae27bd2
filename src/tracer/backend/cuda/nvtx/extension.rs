//! The functions of NVTX's payload extension.
#![allow(unsafe_code)]

use std::ffi::c_void;

use super::payload::{Data, Payloads};
use super::schema::{self, EnumAttributes, SchemaAttributes};
use super::{Message, end_with, mark_in, pop_with, push_in, start_in};
use crate::os;
use crate::tracer::intake::Domain;

const PAYLOAD_MODULE: u16 = 2;

/// The start of `nvtxExtModuleInfo_t`.
#[repr(C)]
pub struct Module {
    version: u16,
    size: u16,
    id: u16,
    compatibility: u16,
    segment_count: usize,
    segments: *const Segment,
}

/// `nvtxExtModuleSegment_t`.
#[repr(C)]
struct Segment {
    id: usize,
    slot_count: usize,
    slots: *mut *const c_void,
}

/// Fills one NVTX instance's slots for an extension. Those that stay empty do nothing.
///
/// # Safety
/// NVTX passed `module` to its injection library.
pub unsafe fn install(module: &Module) -> bool {
    let functions = [
        register_schema as *const c_void,
        register_enumeration as *const c_void,
        mark as *const c_void,
        push as *const c_void,
        pop as *const c_void,
        start as *const c_void,
        end as *const c_void,
    ];
    // Its layouts have been the same in all versions 1.x.
    let is_known = module.id == PAYLOAD_MODULE && module.compatibility >> 8 == 1;
    // SAFETY: the caller's promise, and each function has the signature that goes with its slot.
    unsafe {
        let segment = schema::items(module.segments, module.segment_count).first();
        let Some(segment) = segment.filter(|_| is_known) else { return false };
        for (slot, function) in functions.into_iter().enumerate().take(segment.slot_count) {
            segment.slots.add(slot).write(function);
        }
    }
    true
}

/// What stands in for the attributes of an event that has only payloads.
#[derive(Clone, Copy)]
#[repr(C)]
struct Bare(Domain, *const Data, usize);

impl Message for Bare {
    unsafe fn text<'a>(self) -> std::borrow::Cow<'a, [u8]> {
        // SAFETY: the caller's promise.
        unsafe { self.payloads(self.0) }.message().as_bytes().to_vec().into()
    }

    unsafe fn payloads<'a>(self, domain: Domain) -> Payloads<'a> {
        // SAFETY: the caller's promise.
        unsafe { Payloads::new(domain, self.1, self.2) }
    }
}

extern "C" fn register_schema(domain: Domain, attributes: Option<&SchemaAttributes>) -> u64 {
    // SAFETY: this is that call.
    os::contain(0, || attributes.map_or(0, |it| unsafe { schema::register(domain, it) }))
}

extern "C" fn register_enumeration(domain: Domain, attributes: Option<&EnumAttributes>) -> u64 {
    os::contain(0, || {
        // SAFETY: this is that call.
        attributes.map_or(0, |it| unsafe { schema::register_enumeration(domain, it) })
    })
}

extern "C" fn mark(domain: Domain, first: *const Data, count: usize) {
    mark_in(domain, Bare(domain, first, count));
}

extern "C" fn push(domain: Domain, first: *const Data, count: usize) -> i32 {
    push_in(domain, Bare(domain, first, count))
}

extern "C" fn pop(domain: Domain, first: *const Data, count: usize) -> i32 {
    // SAFETY: this is the call that they were passed to.
    pop_with(domain, unsafe { Payloads::new(domain, first, count) })
}

extern "C" fn start(domain: Domain, first: *const Data, count: usize) -> u64 {
    start_in(domain, Bare(domain, first, count))
}

extern "C" fn end(domain: Domain, number: u64, first: *const Data, count: usize) {
    // SAFETY: this is the call that they were passed to.
    end_with(domain, number, unsafe { Payloads::new(domain, first, count) });
}
