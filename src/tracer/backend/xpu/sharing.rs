//! Who has PTI: we, another tool in the program such as `torch.profiler`, or nobody.
//!
//! PTI has one set of views, one clock and one pair of callbacks, and cannot say who set them. So
//! we stand between `libpti_view` and its core, where every tool's calls pass. The other tool
//! always wins: we step aside at its first call, and may return once it has switched its views off
//! and flushed.
//!
//! PTI is called under this module's lock. So our buffer callbacks must never take that.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::mem;
use std::sync::{Mutex, MutexGuard};

use super::intercept::{InterceptedFunction, Wrapper};
use super::locate::CORE;
use super::pti::{BufferCompleted, BufferRequested, Clock, Pti};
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

#[derive(Default)]
pub struct Sharing {
    holder: Holder,
    /// The other tool's clock, if it has set one.
    others_clock: Option<Clock>,
}

#[derive(Default)]
enum Holder {
    #[default]
    Nobody,
    /// With the kinds of view that each has on.
    We(Vec<u32>),
    Other(Vec<u32>),
}

pub fn get() -> MutexGuard<'static, Sharing> {
    static SHARING: PerProcess<Mutex<Sharing>> = PerProcess::empty();
    lock(SHARING.get_or_init(Mutex::default))
}

impl Sharing {
    pub fn is_ours(&self) -> bool {
        matches!(self.holder, Holder::We(_))
    }

    pub fn is_free(&self) -> bool {
        matches!(self.holder, Holder::Nobody)
    }

    /// Starts collecting. PTI must be free, and is free again after a failure.
    pub fn take(&mut self, pti: &Pti, required: &[u32], optional: &[u32]) -> Result<(), String> {
        let mut kinds = Vec::new();
        let mut switch_on = || {
            buffers::set_lending(true);
            handles::switch(true);
            fork::set_collecting(true);
            pti.set_callbacks(buffers::on_request, buffers::on_complete)?;
            pti.set_clock(clock::now_for_vendor)?;
            for &kind in required {
                pti.switch_kind(kind, true)?;
                kinds.push(kind);
            }
            kinds.extend(optional.iter().filter(|&&kind| pti.switch_kind(kind, true).is_ok()));
            Ok(())
        };
        let result = switch_on();
        self.holder = Holder::We(kinds);
        if result.is_err() {
            self.release(pti);
        }
        result
    }

    /// If PTI is ours, takes our last records and leaves it as we found it.
    pub fn release(&mut self, pti: &Pti) {
        let (Holder::We(kinds), Some(intake)) = (&self.holder, intake::current()) else { return };
        for &kind in kinds.iter().rev() {
            if let Err(why) = pti.switch_kind(kind, false) {
                intake.warn(format!("Level Zero tracing stays on: {why}"));
            }
        }
        // A start that failed has made no records.
        if !kinds.is_empty() && pti.flush().is_err() {
            intake.count(Count::VendorLossUnknown, 1);
        }
        // If this fails, so did setting ours.
        let _ = pti.set_clock(self.others_clock.unwrap_or(default_clock));
        fork::set_collecting(false);
        handles::switch(false);
        self.holder = Holder::Nobody;
    }

    /// Gives PTI to the other tool, and returns the kinds that it has on.
    fn step_aside(&mut self) -> Option<&mut Vec<u32>> {
        if !matches!(self.holder, Holder::Other(_)) {
            if let Some(pti) = PTI.get() {
                let _borrowed = Borrowed::this_thread();
                self.release(pti);
            }
            buffers::set_lending(false);
            self.holder = Holder::Other(Vec::new());
        }
        self.others_kinds()
    }

    fn others_kinds(&mut self) -> Option<&mut Vec<u32>> {
        match &mut self.holder {
            Holder::Other(kinds) => Some(kinds),
            Holder::Nobody | Holder::We(_) => None,
        }
    }
}

/// As PTI's own, which Kineto counts on.
extern "C" fn default_clock() -> u64 {
    clock::wall()
}

/// The functions of PTI's core that `libpti_view` gets from us.
pub fn wrappers() -> [Wrapper; 5] {
    [
        (&SET_CALLBACKS, set_callbacks as *mut c_void),
        (&SET_CLOCK, set_clock as *mut c_void),
        (&ENABLE, enable as *mut c_void),
        (&DISABLE, disable as *mut c_void),
        (&FLUSH, flush as *mut c_void),
    ]
}

/// Calls the function that a replacement stands in front of.
macro_rules! call_original {
    ($original:ident($($argument:expr => $type:ty),*)) => {{
        type Function = unsafe extern "C" fn($($type),*) -> u32;
        // SAFETY: a replacement is handed out only once its original is known, and has its
        // signature. The arguments are the tool's own, or our callbacks.
        unsafe { mem::transmute::<*mut c_void, Function>($original.original())($($argument),*) }
    }};
}

/// Runs `change` if the call is the other tool's.
fn for_the_other(change: impl FnOnce(&mut Sharing)) {
    if !thread::is_ours() {
        os::contain((), || change(&mut get()));
    }
}

extern "C" fn set_callbacks(
    mut request: Option<BufferRequested>,
    mut complete: Option<BufferCompleted>,
) -> u32 {
    if let (Some(others_request), Some(others_complete)) = (request, complete) {
        for_the_other(|sharing| {
            sharing.step_aside();
            buffers::set_others_callbacks(others_request, others_complete);
        });
        request = Some(buffers::on_request);
        complete = Some(buffers::on_complete);
    }
    call_original!(SET_CALLBACKS(
        request => Option<BufferRequested>,
        complete => Option<BufferCompleted>
    ))
}

extern "C" fn set_clock(clock: Option<Clock>) -> u32 {
    for_the_other(|sharing| {
        sharing.step_aside();
        sharing.others_clock = clock.or(sharing.others_clock);
    });
    call_original!(SET_CLOCK(clock => Option<Clock>))
}

extern "C" fn enable(kind: u32) -> u32 {
    for_the_other(|sharing| {
        if let Some(kinds) = sharing.step_aside().filter(|kinds| !kinds.contains(&kind)) {
            kinds.push(kind);
        }
    });
    let result = call_original!(ENABLE(kind => u32));
    if result != SUCCESS {
        for_the_other(|sharing| forget_others_kind(sharing, kind));
    }
    result
}

extern "C" fn disable(kind: u32) -> u32 {
    let mut is_on_for_us = false;
    for_the_other(|sharing| {
        is_on_for_us = sharing.is_ours();
        forget_others_kind(sharing, kind);
    });
    // The other tool has nothing on while PTI is ours.
    if is_on_for_us { SUCCESS } else { call_original!(DISABLE(kind => u32)) }
}

extern "C" fn flush() -> u32 {
    let result = call_original!(FLUSH());
    for_the_other(|sharing| {
        if sharing.others_kinds().is_some_and(|kinds| kinds.is_empty()) {
            sharing.holder = Holder::Nobody;
        }
    });
    result
}

fn forget_others_kind(sharing: &mut Sharing, kind: u32) {
    if let Some(kinds) = sharing.others_kinds() {
        kinds.retain(|&other| other != kind);
    }
}
