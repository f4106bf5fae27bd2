//! Reads the text and the payload that a program passes to an NVTX function.
#![allow(unsafe_code)]

use std::borrow::Cow;
use std::ffi::{c_char, c_void};
use std::{ptr, slice};

use super::payload::Payloads;
use crate::os::library::c_bytes;
use crate::trace::activity::Name;
use crate::tracer::intake::Domain;

/// `nvtxEventAttributes_t`.
#[repr(C)]
pub struct EventAttributes {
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

/// An argument that names a range, a mark or an object. NVTX has several forms of it.
///
/// # Validity
///
/// A message is valid if it is null, or if it points to what NVTX's header requires: a terminated
/// string, or attributes of the size that they state. The strings and payloads that it refers to
/// must be live and match their stated types, and its handles must be ones that we returned.
pub trait NvtxMessage: Copy {
    /// Returns the text, which is empty if there is none.
    ///
    /// # Safety
    /// `self` is [valid](NvtxMessage#validity) for `'a`.
    unsafe fn text<'a>(self) -> Cow<'a, [u8]>;

    /// Returns the payload, if it is a single number.
    ///
    /// # Safety
    /// `self` is [valid](NvtxMessage#validity) until this returns.
    unsafe fn number(self) -> Option<f64> {
        None
    }

    /// Returns the structured payloads, if there are any.
    ///
    /// # Safety
    /// `self` is [valid](NvtxMessage#validity) for `'a`.
    unsafe fn payloads<'a>(self, _: Domain) -> Payloads<'a> {
        Payloads::default()
    }
}

/// The argument of the NVTX functions whose names end in `A`.
pub type NarrowString = *const c_char;
/// The argument of the NVTX functions whose names end in `W`.
pub type WideString = *const u32;
/// The argument of the NVTX functions whose names end in `Ex`.
pub type AttributesPointer = *const EventAttributes;

impl NvtxMessage for NarrowString {
    unsafe fn text<'a>(self) -> Cow<'a, [u8]> {
        // SAFETY: a valid narrow message is null, or a terminated string that lives for `'a`.
        unsafe { c_bytes(self) }.into()
    }
}

impl NvtxMessage for WideString {
    unsafe fn text<'a>(self) -> Cow<'a, [u8]> {
        if self.is_null() {
            return Cow::default();
        }
        // SAFETY: a valid wide message that is not null is a string that ends in a zero.
        let units = unsafe { slice::from_raw_parts(self, libc::wcslen(self.cast())) };
        let chars =
            units.iter().map(|&unit| char::from_u32(unit).unwrap_or(char::REPLACEMENT_CHARACTER));
        String::from_iter(chars).into_bytes().into()
    }
}

impl NvtxMessage for AttributesPointer {
    unsafe fn text<'a>(self) -> Cow<'a, [u8]> {
        // SAFETY: the attributes are valid for `'a`, and `message_type` says what `message` points
        // to.
        unsafe {
            match complete_attributes(self)
                .map(|attributes| (attributes.message_type, attributes.message))
            {
                Some((1, message)) => (message as NarrowString).text(),
                Some((2, message)) => (message as WideString).text(),
                Some((3, handle)) => {
                    handle.cast::<Name>().as_ref().map_or(&[][..], |name| name.as_bytes()).into()
                }
                _ => Cow::default(),
            }
        }
    }

    unsafe fn number(self) -> Option<f64> {
        // SAFETY: a valid message of this form is null, or points to attributes of their stated
        // size.
        let EventAttributes { payload_type, payload, .. } = *unsafe { complete_attributes(self) }?;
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
        // SAFETY: the attributes are valid for `'a`. With this type, `payload` is the address of
        // `payload_count` payloads.
        unsafe {
            match complete_attributes(self) {
                Some(attributes) if attributes.payload_type == EXTENDED => {
                    let first = ptr::with_exposed_provenance(attributes.payload as usize);
                    Payloads::new(domain, first, attributes.payload_count as usize)
                }
                _ => Payloads::default(),
            }
        }
    }
}

/// Returns a reference to the attributes, unless they are null or too short to have all our fields.
///
/// # Safety
/// `attributes` is null, or valid for the size that it states.
unsafe fn complete_attributes<'a>(attributes: AttributesPointer) -> Option<&'a EventAttributes> {
    if attributes.is_null() {
        return None;
    }
    // SAFETY: every version of the struct has `size`, and the reference is made only if that size
    // covers all our fields.
    unsafe {
        let size = (&raw const (*attributes).size).read();
        if usize::from(size) >= size_of::<EventAttributes>() { Some(&*attributes) } else { None }
    }
}
