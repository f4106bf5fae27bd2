//! Shares PTI with another tool in the program, such as `torch.profiler`.
//!
//! PTI has one set of views, one clock and one pair of callbacks, and cannot say who set them. So
//! we intercept the calls from `libpti_view` to its core library, which every tool's calls go
//! through. The other tool always has priority. We give PTI up at that tool's first call, and may
//! take it back once the tool has disabled its views and flushed.
//!
//! PTI is called while this module's lock is held, so our buffer callbacks must never take it.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::mem;
use std::sync::{Mutex, MutexGuard};

use super::intercept::{InterceptedFunction, Wrapper};
use super::locate::CORE;
use super::pti::{BufferCompleted, BufferRequested, Pti, TimestampCallback};
use super::{PTI, buffers, fork, handles};
use crate::os::per_process::PerProcess;
use crate::os::thread::{self, Borrowed};
use crate::os::{self, clock, lock};
use crate::trace::activity::Count;
use crate::tracer::intake;

const SUCCESS: u32 = 0;

static SET_CALLBACKS: InterceptedFunction = InterceptedFunction::new(c"ptiViewSetCallbacks", CORE);
static SET_CLOCK: InterceptedFunction =
    InterceptedFunction::new(c"ptiViewSetTimestampCallback", CORE);
static ENABLE: InterceptedFunction = InterceptedFunction::new(c"ptiViewEnable", CORE);
static DISABLE: InterceptedFunction = InterceptedFunction::new(c"ptiViewDisable", CORE);
static FLUSH: InterceptedFunction = InterceptedFunction::new(c"ptiFlushAllViews", CORE);

/// Records which tool is using PTI, and what has to be restored when we stop using it.
#[derive(Default)]
pub struct PtiSharing {
    owner: PtiOwner,
    /// The other tool's clock, if it has set one.
    other_tool_clock: Option<TimestampCallback>,
}

/// The tool that is using PTI, with the kinds of view that it has enabled.
#[derive(Default)]
enum PtiOwner {
    #[default]
    Nobody,
    Gpufetto(Vec<u32>),
    OtherTool(Vec<u32>),
}

pub fn lock_state() -> MutexGuard<'static, PtiSharing> {
    static SHARING: PerProcess<Mutex<PtiSharing>> = PerProcess::empty();
    lock(SHARING.get_or_init(Mutex::default))
}

impl PtiSharing {
    pub fn is_ours(&self) -> bool {
        matches!(self.owner, PtiOwner::Gpufetto(_))
    }

    pub fn is_free(&self) -> bool {
        matches!(self.owner, PtiOwner::Nobody)
    }

    /// Takes PTI, which must be free, and enables these kinds of view. If a required one cannot be
    /// enabled, PTI is released again.
    pub fn take(&mut self, pti: &Pti, required: &[u32], optional: &[u32]) -> Result<(), String> {
        let mut kinds = Vec::new();
        let mut switch_on = || {
            buffers::use_our_buffers(true);
            handles::set_enabled(true);
            fork::set_collecting(true);
            pti.set_callbacks(buffers::on_request, buffers::on_complete)?;
            pti.set_clock(clock::now_for_vendor)?;
            for &kind in required {
                pti.set_view_enabled(kind, true)?;
                kinds.push(kind);
            }
            for &kind in optional {
                if pti.set_view_enabled(kind, true).is_ok() {
                    kinds.push(kind);
                }
            }
            Ok(())
        };
        let result = switch_on();
        self.owner = PtiOwner::Gpufetto(kinds);
        if result.is_err() {
            self.release(pti);
        }
        result
    }

    /// If PTI is ours, takes our last records and leaves it as we found it.
    pub fn release(&mut self, pti: &Pti) {
        let (PtiOwner::Gpufetto(kinds), Some(intake)) = (&self.owner, intake::current()) else {
            return;
        };
        for &kind in kinds.iter().rev() {
            if let Err(why) = pti.set_view_enabled(kind, false) {
                intake.warn(format!("Level Zero tracing stays on: {why}"));
            }
        }
        // A start that failed has made no records.
        if !kinds.is_empty() && pti.flush().is_err() {
            intake.count(Count::VendorLossUnknown, 1);
        }
        // If this fails, then setting our own clock failed too, and there is nothing to restore.
        let _ = pti.set_clock(self.other_tool_clock.unwrap_or(default_clock));
        fork::set_collecting(false);
        handles::set_enabled(false);
        self.owner = PtiOwner::Nobody;
    }

    /// Gives PTI to the other tool, and returns the kinds of view that the tool has enabled.
    fn yield_to_other_tool(&mut self) -> Option<&mut Vec<u32>> {
        if !matches!(self.owner, PtiOwner::OtherTool(_)) {
            if let Some(pti) = PTI.get() {
                let _borrowed = Borrowed::this_thread();
                self.release(pti);
            }
            buffers::use_our_buffers(false);
            self.owner = PtiOwner::OtherTool(Vec::new());
        }
        self.other_tool_views()
    }

    fn other_tool_views(&mut self) -> Option<&mut Vec<u32>> {
        match &mut self.owner {
            PtiOwner::OtherTool(kinds) => Some(kinds),
            PtiOwner::Nobody | PtiOwner::Gpufetto(_) => None,
        }
    }
}

/// Returns the wall time, as PTI's default clock does. Kineto relies on that default.
extern "C" fn default_clock() -> u64 {
    clock::wall()
}

/// Returns the wrappers that `libpti_view` gets in place of the functions of PTI's core.
pub fn wrappers() -> [Wrapper; 5] {
    [
        (&SET_CALLBACKS, set_callbacks as *mut c_void),
        (&SET_CLOCK, set_clock as *mut c_void),
        (&ENABLE, enable as *mut c_void),
        (&DISABLE, disable as *mut c_void),
        (&FLUSH, flush as *mut c_void),
    ]
}

/// Calls the function of PTI's core that a wrapper replaces.
macro_rules! call_original {
    ($original:ident($($argument:expr => $type:ty),*)) => {{
        type Function = unsafe extern "C" fn($($type),*) -> u32;
        // SAFETY: a wrapper is handed out only once its original is known, and has its
        // signature. The arguments are the tool's own, or our callbacks.
        unsafe { mem::transmute::<*mut c_void, Function>($original.original())($($argument),*) }
    }};
}

/// Runs `change` unless the current call into PTI is one of our own.
fn if_called_by_other_tool(change: impl FnOnce(&mut PtiSharing)) {
    if !thread::is_ours() {
        os::catch_panic((), || change(&mut lock_state()));
    }
}

extern "C" fn set_callbacks(
    mut request: Option<BufferRequested>,
    mut complete: Option<BufferCompleted>,
) -> u32 {
    if let (Some(their_request), Some(their_complete)) = (request, complete) {
        if_called_by_other_tool(|sharing| {
            sharing.yield_to_other_tool();
            buffers::set_other_tool_callbacks(their_request, their_complete);
        });
        request = Some(buffers::on_request);
        complete = Some(buffers::on_complete);
    }
    call_original!(SET_CALLBACKS(
        request => Option<BufferRequested>,
        complete => Option<BufferCompleted>
    ))
}

extern "C" fn set_clock(clock: Option<TimestampCallback>) -> u32 {
    if_called_by_other_tool(|sharing| {
        sharing.yield_to_other_tool();
        sharing.other_tool_clock = clock.or(sharing.other_tool_clock);
    });
    call_original!(SET_CLOCK(clock => Option<TimestampCallback>))
}

extern "C" fn enable(kind: u32) -> u32 {
    if_called_by_other_tool(|sharing| {
        if let Some(kinds) = sharing.yield_to_other_tool()
            && !kinds.contains(&kind)
        {
            kinds.push(kind);
        }
    });
    let result = call_original!(ENABLE(kind => u32));
    if result != SUCCESS {
        if_called_by_other_tool(|sharing| forget_other_tool_view(sharing, kind));
    }
    result
}

extern "C" fn disable(kind: u32) -> u32 {
    let mut is_on_for_us = false;
    if_called_by_other_tool(|sharing| {
        is_on_for_us = sharing.is_ours();
        forget_other_tool_view(sharing, kind);
    });
    // While PTI is ours, the other tool has no view enabled, and must not disable one of ours.
    if is_on_for_us { SUCCESS } else { call_original!(DISABLE(kind => u32)) }
}

extern "C" fn flush() -> u32 {
    let result = call_original!(FLUSH());
    if_called_by_other_tool(|sharing| {
        if sharing.other_tool_views().is_some_and(|kinds| kinds.is_empty()) {
            sharing.owner = PtiOwner::Nobody;
        }
    });
    result
}

fn forget_other_tool_view(sharing: &mut PtiSharing, kind: u32) {
    if let Some(kinds) = sharing.other_tool_views() {
        kinds.retain(|&other| other != kind);
    }
}
