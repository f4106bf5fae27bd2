//! Puts our functions between PyTorch's allocator and PyTorch's profiler.
//!
//! The allocator reports each block to the profiler, whether or not that is running, by calling two
//! functions of another library. We point its import slots for them at our own functions, which
//! pass each call on. The mangled names spell out the parameters, so finding a slot also checks
//! them. Nothing else in PyTorch changes, and the slots are restored when no session needs them.
//!
//! The allocator's official hook, `attachAllocatorTraceTracker`, can never be detached, and costs
//! about 1% of a launch-bound step even if it does nothing.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::{MemoryRuntime, pytorch};
use crate::os::library::{self, Library};
use crate::os::memory::CppClass;
use crate::os::redirect::ImportSlot;
use crate::tracer::backend::cuda::memory::CudaMemory;
use crate::tracer::backend::rocm::memory::HipMemory;

const REPORT_USAGE: &CStr = c"_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE";
const REPORT_FAILURE: &CStr = c"_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE";
/// The pointer to the allocator in use has one of these names. Only older builds for AMD have the
/// second.
const CURRENT_ALLOCATOR: [&str; 2] = [
    "_ZN3c104cuda20CUDACachingAllocator9allocatorE",
    "_ZN3c103hip19HIPCachingAllocator9allocatorE",
];

/// The places in the loaded PyTorch through which we follow its allocator.
pub struct AllocatorHook {
    /// Each slot comes with our function for it, and the one that it had.
    slots: [(ImportSlot, usize, &'static AtomicUsize); 2],
    /// The address of the pointer to the allocator in use.
    current_allocator: usize,
    /// The allocator that was last found to be the caching one.
    checked_allocator: Option<usize>,
}

impl AllocatorHook {
    /// Returns `None` if no library with PyTorch's allocator is loaded. The error names a build
    /// that we cannot follow.
    pub fn find() -> Option<Result<Self, String>> {
        let hook = match Library::already_loaded("libc10_cuda.so") {
            Some(library) => Self::in_library::<CudaMemory>(&library),
            None => Self::in_library::<HipMemory>(&Library::already_loaded("libc10_hip.so")?),
        };
        Some(hook.ok_or_else(|| "this build of its allocator".to_owned()))
    }

    fn in_library<R: MemoryRuntime>(library: &Library) -> Option<Self> {
        let current_allocator = CURRENT_ALLOCATOR.iter().find_map(|name| library.address(name))?;
        let file_of = |address| library::file_of(std::ptr::without_provenance(address));
        let slot = |name: &CStr, ours: usize, original: &'static AtomicUsize| {
            // SAFETY: `already_loaded` has waited for the library to be bound, and has pinned it.
            let slot = unsafe { ImportSlot::find(current_allocator, name) }?;
            // Before its first call, a slot leads to a stub in its own library, which would bind it
            // anew. In a forked child it may be ours already.
            if file_of(slot.target()) == file_of(current_allocator) {
                original.store(library.address(name.to_str().ok()?)?, Ordering::SeqCst);
            } else if slot.target() != ours {
                original.store(slot.target(), Ordering::SeqCst);
            }
            Some((slot, ours, original))
        };
        let usage = pytorch::report_usage::<R> as *const () as usize;
        let failure = pytorch::report_failure::<R> as *const () as usize;
        let slots = [
            slot(REPORT_USAGE, usage, &pytorch::USAGE)?,
            slot(REPORT_FAILURE, failure, &pytorch::FAILURE)?,
        ];
        Some(Self { slots, current_allocator, checked_allocator: None })
    }

    /// Follows the allocator, unless the program uses another one than PyTorch's own. This is
    /// called again and again, since a program may change its allocator until it first uses it.
    pub fn switch_on(&mut self) -> Result<(), String> {
        self.check_allocator()
            .and_then(|()| self.set_slots(true))
            .inspect_err(|_| self.switch_off())
    }

    pub fn switch_off(&self) {
        // A slot that stays ours only passes calls on.
        let _ = self.set_slots(false);
    }

    fn set_slots(&self, is_on: bool) -> Result<(), String> {
        pytorch::IS_FOLLOWED.store(is_on, Ordering::Relaxed);
        for &(ref slot, ours, original) in &self.slots {
            if (slot.target() == ours) != is_on {
                let target = if is_on { ours } else { original.load(Ordering::SeqCst) };
                // SAFETY: both functions have the parameters that the slot's name spells out, and
                // neither our library nor PyTorch's is ever unloaded.
                unsafe { slot.set_target(target) }
                    .map_err(|error| format!("an allocator whose tables are locked ({error})"))?;
            }
        }
        Ok(())
    }

    fn check_allocator(&mut self) -> Result<(), String> {
        // SAFETY: the address is that of an atomic pointer in a library that is pinned.
        let allocator = unsafe {
            AtomicUsize::from_ptr(std::ptr::with_exposed_provenance_mut(self.current_allocator))
        };
        let allocator = allocator.load(Ordering::Relaxed);
        if self.checked_allocator == Some(allocator) {
            return Ok(());
        }
        let class = CppClass::checked(allocator).map_or(&[][..], CppClass::mangled_name);
        if !class.ends_with(b"NativeCachingAllocatorE") {
            return Err("`cudaMallocAsync` or a pluggable allocator".to_owned());
        }
        self.checked_allocator = Some(allocator);
        Ok(())
    }
}
