//! Receives the reports of PyTorch's allocator, on the program's threads.
//!
//! The allocator holds its lock for the GPU meanwhile. So the events of one GPU are in order, and
//! nothing here may take the GIL or call the allocator.
#![allow(unsafe_code)]

use std::mem::transmute;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use super::{MemoryRuntime, record_failure, retries};
use crate::os::{self, clock};
use crate::trace::activity::DeviceId;
use crate::trace::activity::memory::CacheTotals;
use crate::tracer::annotate::ProgramPlace;
use crate::tracer::annotate::native::OwnFrames;
use crate::tracer::intake::{self, Intake, JournalEntry};

/// The addresses of the two functions that ours take the place of. A forked child inherits the
/// slots, so it has to keep these too.
pub static USAGE: AtomicUsize = AtomicUsize::new(0);
pub static FAILURE: AtomicUsize = AtomicUsize::new(0);
/// Whether the allocator calls our functions.
pub static IS_FOLLOWED: AtomicBool = AtomicBool::new(false);

/// Mirrors `c10::Device`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Device {
    kind: i8,
    index: i8,
}

/// Stands in for `c10::reportMemoryUsageToProfiler`. `bytes` is negative for a free.
///
/// # Safety
/// [`USAGE`] holds the address of that function.
pub unsafe extern "C-unwind" fn report_usage<R: MemoryRuntime>(
    address: usize,
    bytes: i64,
    allocated: u64,
    reserved: u64,
    device: Device,
) {
    while_recording::<R>(device, |DeviceId { api, ordinal }, intake| {
        let (time, mut place) = (clock::now(), ProgramPlace::default());
        if bytes > 0 {
            retries::on_block(bytes.cast_unsigned(), time, intake);
            place = ProgramPlace::here(intake, Some(OwnFrames::InOwnModule));
        }
        let ProgramPlace { stack, node } = place;
        let (address, totals) = (address as u64, CacheTotals { allocated, reserved });
        intake.write_with(|| JournalEntry::CachedBlock {
            time,
            api,
            ordinal,
            address,
            bytes,
            totals,
            stack,
            node,
        });
    });
    type Original = unsafe extern "C-unwind" fn(usize, i64, u64, u64, Device);
    // SAFETY: the address is that of a function with these parameters.
    unsafe {
        let original = transmute::<usize, Original>(USAGE.load(Ordering::Relaxed));
        original(address, bytes, allocated, reserved, device);
    }
}

/// Stands in for `c10::reportOutOfMemoryToProfiler`, which is called before the exception is
/// thrown.
///
/// # Safety
/// [`FAILURE`] holds the address of that function.
pub unsafe extern "C-unwind" fn report_failure<R: MemoryRuntime>(
    bytes: i64,
    allocated: u64,
    reserved: u64,
    device: Device,
) {
    while_recording::<R>(device, |device, intake| {
        retries::give_up();
        let totals = CacheTotals { allocated, reserved };
        record_failure::<R>(device, u64::try_from(bytes).ok(), Some(totals), intake);
    });
    type Original = unsafe extern "C-unwind" fn(i64, u64, u64, Device);
    // SAFETY: the address is that of a function with these parameters.
    unsafe {
        let original = transmute::<usize, Original>(FAILURE.load(Ordering::Relaxed));
        original(bytes, allocated, reserved, device);
    }
}

#[inline(always)]
fn while_recording<R: MemoryRuntime>(
    device: Device,
    record: impl FnOnce(DeviceId, &'static Intake),
) {
    let Some(intake) = intake::recording() else { return };
    os::catch_panic((), || {
        if let Some(device) = u32::try_from(device.index).ok().and_then(R::device) {
            record(device, intake);
        }
    });
}
