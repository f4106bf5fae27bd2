//! Points CUPTI at an empty table of callbacks until it has a table of its own.
//!
//! CUPTI does not export the variable that holds the table's address, so we find it through the
//! function that reads it. That function ends in the same instructions in the x86-64 builds of
//! CUPTI 12.9, 13.0 and 13.5, and they show the layout that we rely on:
//!
//! ```c
//! struct { int is_subscribed; uint32_t *table_of_domain[]; } state;
//! return state.table_of_domain[domain][callback] != 0;
//! ```
#![allow(unsafe_code)]

use std::ops::{Range, RangeInclusive};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::{ptr, slice};

use crate::os::loaded_object::{LoadedObject, for_each_object};

/// This is `lea state(%rip), %rax`. The distance to `state` follows it, in four bytes.
const LOAD_STATE: [u8; 3] = [0x48, 0x8d, 0x05];
const READ_ENTRY: [u8; 19] = [
    0x89, 0xf6, // mov %esi, %esi
    0x48, 0x8b, 0x44, 0xf8, 0x08, // mov 8(%rax,%rdi,8), %rax
    0x48, 0x8d, 0x04, 0xb0, // lea (%rax,%rsi,4), %rax
    0x8b, 0x00, // mov (%rax), %eax
    0x85, 0xc0, // test %eax, %eax
    0x0f, 0x95, 0xc0, // setne %al
    0xc3, // ret
];

/// Every CUPTI has these domains. The pointer of domain 0 is left alone, since CUPTI frees it.
const DOMAINS: RangeInclusive<usize> = 1..=5;

/// No callback is enabled in this table. The largest domain has fewer than a thousand callbacks.
static EMPTY_TABLE: [AtomicU32; 4096] = [const { AtomicU32::new(0) }; 4096];

/// Returns false if this build of CUPTI is not recognised.
pub fn install(code_in_cupti: usize) -> bool {
    let mut pointers = None;
    for_each_object(|object| {
        if object.contains(code_in_cupti) {
            pointers = find_table_pointers(object);
        }
    });
    let Some(pointers) = pointers else { return false };
    for address in pointers.step_by(size_of::<usize>()) {
        // SAFETY: this is an aligned word in CUPTI's writable data, and we never unload CUPTI.
        let pointer = unsafe { AtomicUsize::from_ptr(ptr::with_exposed_provenance_mut(address)) };
        // A pointer that is not null is from a subscription, and has to stay as it is.
        let _ =
            pointer.compare_exchange(0, EMPTY_TABLE.as_ptr().expose_provenance(), SeqCst, SeqCst);
    }
    true
}

/// Returns where CUPTI keeps the pointers to the tables of [`DOMAINS`].
fn find_table_pointers(cupti: &LoadedObject<'_>) -> Option<Range<usize>> {
    let segments_with = |wanted: u32| {
        let segments = cupti.segments(libc::PT_LOAD);
        segments.filter(move |(_, flags)| flags & wanted == wanted).map(|(range, _)| range)
    };
    let state = segments_with(libc::PF_R | libc::PF_X).find_map(|segment| {
        let start = ptr::with_exposed_provenance(segment.start);
        // SAFETY: the segment is loaded and readable, and nothing changes its code.
        find_state(unsafe { slice::from_raw_parts(start, segment.len()) })
    })?;
    let pointer_of = |domain: usize| state + size_of::<usize>() * (1 + domain);
    let pointers = pointer_of(*DOMAINS.start())..pointer_of(DOMAINS.end() + 1);
    let is_writable = segments_with(libc::PF_W)
        .any(|segment| segment.start <= pointers.start && pointers.end <= segment.end);
    if is_writable && state.is_multiple_of(align_of::<usize>()) { Some(pointers) } else { None }
}

/// Returns the address of CUPTI's `state`, if `code` has the function that reads it.
fn find_state(code: &[u8]) -> Option<usize> {
    let (before, after) = code.split_at(memchr::memmem::find(code, &READ_ENTRY)?);
    let (before, distance) = before.split_last_chunk()?;
    if !before.ends_with(&LOAD_STATE) {
        return None;
    }
    after.as_ptr().addr().checked_add_signed(i32::from_le_bytes(*distance) as isize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_distance_to_the_state_counts_from_the_next_instruction() {
        let code = [&[0x90][..], &LOAD_STATE, &0x1234_i32.to_le_bytes(), &READ_ENTRY].concat();
        assert_eq!(find_state(&code), Some(code.as_ptr().addr() + 8 + 0x1234));
    }

    #[test]
    fn code_that_gets_its_state_another_way_is_not_recognised() {
        assert_eq!(find_state(&[&[0x90; 7][..], &READ_ENTRY].concat()), None);
        assert_eq!(find_state(&READ_ENTRY), None);
    }
}
