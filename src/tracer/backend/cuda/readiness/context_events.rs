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

use super::Answer;
use crate::os;
use crate::os::library::{Library, function_table};
use crate::tracer::backend::cuda::cupti::Handle;
use crate::tracer::backend::cuda::driver::{Driver, output};

function_table! {
    /// Since CUDA 12.5.
    Functions {
        create_graph = "cuGraphCreate"(*mut Handle, u32) -> u32;
        print_graph = "cuGraphDebugDotPrint"(Handle, *const c_char, u32) -> u32;
        destroy_graph = "cuGraphDestroy"(Handle) -> u32;
        exchange_capture_mode = "cuThreadExchangeStreamCaptureMode"(*mut u32) -> u32;
        context_state = "cuDevicePrimaryCtxGetState"(i32, *mut u32, *mut i32) -> u32;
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

pub fn await_idle(driver: &Library, patience: Duration) -> Answer {
    const RELAXED: u32 = 2;
    let Ok(api) = Functions::from_library(driver) else { return Answer::Unknown };
    if has_made_graphs(&api) != Some(false) {
        return Answer::Unknown;
    }
    // In any other mode, asking about an event would invalidate a capture that has begun since.
    let mut mode = RELAXED;
    // SAFETY: the pointer is valid for the call.
    unsafe { (api.exchange_capture_mode)(&mut mode) };
    let answer = await_events(&api, patience);
    // SAFETY: as above.
    unsafe { (api.exchange_capture_mode)(&mut mode) };
    answer
}

fn await_events(api: &Functions, patience: Duration) -> Answer {
    let devices = Driver::known().map(Driver::devices).unwrap_or_default();
    let events = Vec::from_iter(devices.into_iter().filter_map(|it| Event::new(api, it)));
    // Making the events took a while, in which the program may have begun its first capture.
    if has_made_graphs(api) != Some(false) {
        return Answer::Unknown;
    }
    events.iter().for_each(Event::record);
    let is_idle = os::within(patience, || !events.iter().any(Event::is_pending));
    if is_idle { Answer::Idle } else { Answer::Busy }
}

/// The driver numbers a process's graphs from 1, and a capture makes one as it begins. So the
/// number of a new graph tells how many came before it.
fn has_made_graphs(api: &Functions) -> Option<bool> {
    static OWN_GRAPHS: AtomicU32 = AtomicU32::new(0);
    // SAFETY: the pointer is valid for the call.
    let graph = output(|graph| unsafe { (api.create_graph)(graph, 0) })?;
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

/// An event in a device's primary context, which it keeps alive.
struct Event<'a> {
    api: &'a Functions,
    device: i32,
    context: Handle,
    handle: Option<Handle>,
}

impl<'a> Event<'a> {
    /// Returns None if the program has no primary context on `device`.
    fn new(api: &'a Functions, device: i32) -> Option<Self> {
        const WITHOUT_TIMING: u32 = 2;
        // SAFETY: the pointers are valid for the calls, and the context has been retained.
        unsafe {
            // Retaining a context that is not active would create it.
            output(|is_active| (api.context_state)(device, &mut 0, is_active))
                .filter(|&is_active| is_active != 0)?;
            let context = output(|context| (api.retain_context)(context, device))?;
            let mut event = Self { api, device, context, handle: None };
            if (api.push_context)(context) == 0 {
                event.handle = output(|handle| (api.create_event)(handle, WITHOUT_TIMING));
                output(|context| (api.pop_context)(context));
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
        // SAFETY: the event is ours.
        self.handle.is_some_and(|handle| unsafe { (self.api.query_event)(handle) } == NOT_READY)
    }
}

impl Drop for Event<'_> {
    fn drop(&mut self) {
        // SAFETY: the event is ours, and so is one reference to the context.
        unsafe {
            if let Some(handle) = self.handle {
                (self.api.destroy_event)(handle);
            }
            (self.api.release_context)(self.device);
        }
    }
}
