//! Waits for the GPUs by recording an event behind all the work of each primary context. The
//! program runs on meanwhile. Such an event invalidates any capture that is open, and the driver
//! does not tell of captures, so this is done only in a program that has never made a graph.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use rustix::fs::{MemfdFlags, memfd_create};

use super::GpuState;
use crate::os;
use crate::os::library::{Library, function_table};
use crate::tracer::backend::cuda::cupti::Handle;
use crate::tracer::backend::cuda::driver::{Driver, out_parameter};

function_table! {
    /// The driver has all of these functions from CUDA 12.5 on.
    Functions {
        create_graph = "cuGraphCreate"(*mut Handle, u32) -> u32;
        print_graph = "cuGraphDebugDotPrint"(Handle, *const c_char, u32) -> u32;
        destroy_graph = "cuGraphDestroy"(Handle) -> u32;
        retain_context = "cuDevicePrimaryCtxRetain"(*mut Handle, i32) -> u32;
        release_context = "cuDevicePrimaryCtxRelease_v2"(i32) -> u32;
        push_context = "cuCtxPushCurrent_v2"(Handle) -> u32;
        pop_context = "cuCtxPopCurrent_v2"(*mut Handle) -> u32;
        create_event = "cuEventCreate"(*mut Handle, u32) -> u32;
        record_event = "cuCtxRecordEvent"(Handle, Handle) -> u32;
        query_event = "cuEventQuery"(Handle) -> u32;
        destroy_event = "cuEventDestroy_v2"(Handle) -> u32;
    }
}

/// Waits up to `timeout` for the work that the primary contexts have now.
pub fn await_idle(library: &Library, timeout: Duration) -> GpuState {
    let (Ok(api), Some(driver)) = (Functions::from_library(library), Driver::known()) else {
        return GpuState::Unknown;
    };
    if has_made_graphs(&api) != Some(false) {
        return GpuState::Unknown;
    }
    // A capture may have begun since the check above.
    driver.beside_captures(|| await_events(&api, driver, timeout))
}

fn await_events(api: &Functions, driver: &Driver, timeout: Duration) -> GpuState {
    // Retaining a context that is not active would create it.
    let events =
        Vec::from_iter(driver.devices_in_use().filter_map(|device| ContextEvent::new(api, device)));
    // Making the events took a while, in which the program may have begun its first capture.
    if has_made_graphs(api) != Some(false) {
        return GpuState::Unknown;
    }
    events.iter().for_each(ContextEvent::record);
    let is_idle = os::poll_until(timeout, || !events.iter().any(ContextEvent::is_pending));
    if is_idle { GpuState::Idle } else { GpuState::Busy }
}

/// Returns whether the program has ever made a graph, or `None` if that cannot be told. The driver
/// numbers a process's graphs from 1, and a capture makes a graph as it begins. So the number of a
/// new graph of ours tells how many came before it.
fn has_made_graphs(api: &Functions) -> Option<bool> {
    static OWN_GRAPHS: AtomicU32 = AtomicU32::new(0);
    // SAFETY: the pointer is valid for the call.
    let graph = out_parameter(|graph| unsafe { (api.create_graph)(graph, 0) })?;
    let ours = OWN_GRAPHS.fetch_add(1, Ordering::Relaxed) + 1;
    // SAFETY: the graph was created above, and is destroyed only below.
    let dot = unsafe { to_dot(api, graph) };
    // SAFETY: the graph is ours, and is not used again.
    unsafe { (api.destroy_graph)(graph) };
    Some(!dot.ok()?.contains(&format!("\"graph_{ours}\"")))
}

/// Returns the graph in the DOT language, where its label has its number. `cuptiGetGraphId` would
/// give that number too, but it attaches CUPTI.
///
/// # Safety
/// `graph` is live.
unsafe fn to_dot(api: &Functions, graph: Handle) -> io::Result<String> {
    let file = File::from(memfd_create("gpufetto", MemfdFlags::CLOEXEC)?);
    let path = CString::new(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
    // SAFETY: the graph is live, and the path is valid for the call.
    unsafe { (api.print_graph)(graph, path.as_ptr(), 0) };
    io::read_to_string(file)
}

/// A CUDA event in a device's primary context. It keeps that context alive.
struct ContextEvent<'a> {
    api: &'a Functions,
    device: i32,
    context: Handle,
    handle: Option<Handle>,
}

impl<'a> ContextEvent<'a> {
    /// Creates an event on `device`. Returns `None` if the program has no primary context there.
    fn new(api: &'a Functions, device: i32) -> Option<Self> {
        const WITHOUT_TIMING: u32 = 2;
        // SAFETY: the pointers are valid for the calls, and the context has been retained.
        unsafe {
            let context = out_parameter(|context| (api.retain_context)(context, device))?;
            let mut event = Self { api, device, context, handle: None };
            if (api.push_context)(context) == 0 {
                event.handle = out_parameter(|handle| (api.create_event)(handle, WITHOUT_TIMING));
                out_parameter(|context| (api.pop_context)(context));
            }
            Some(event)
        }
    }

    /// Places the event behind all the work that its context has now.
    fn record(&self) {
        if let Some(handle) = self.handle {
            // SAFETY: the event is ours, and the context has been retained.
            unsafe { (self.api.record_event)(self.context, handle) };
        }
    }

    fn is_pending(&self) -> bool {
        const NOT_READY: u32 = 600;
        // SAFETY: we created the event, and destroy it only when `self` is dropped.
        self.handle.is_some_and(|handle| unsafe { (self.api.query_event)(handle) } == NOT_READY)
    }
}

impl Drop for ContextEvent<'_> {
    fn drop(&mut self) {
        // SAFETY: we created the event and retained the context, and each is given up only here.
        unsafe {
            if let Some(handle) = self.handle {
                (self.api.destroy_event)(handle);
            }
            (self.api.release_context)(self.device);
        }
    }
}
