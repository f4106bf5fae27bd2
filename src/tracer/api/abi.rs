//! The table of C functions through which the Rust and C APIs reach the tracer.
//!
//! A process can hold two copies of gpufetto: one that the program links, and one
//! that `gpufetto record` injects. Only one may trace, so every call goes through
//! the injected copy's table if there is one. The copies may be different
//! releases: this layout never changes, and a new one would get a new symbol.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::path::Path;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::{env, slice};

use super::handlers;
use crate::os;
use crate::os::library::Library;
use crate::os::log::log;
use crate::tracer::session::environment;

const MAX_ERROR_LEN: usize = 1024;

/// A borrowed slice with a layout that is the same in every release.
#[repr(C)]
pub struct AbiSlice<'a, T = u8> {
    start: *const T,
    len: usize,
    lifetime: PhantomData<&'a [T]>,
}

impl<T> Clone for AbiSlice<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for AbiSlice<'_, T> {}

impl<'a, T> AbiSlice<'a, T> {
    pub const EMPTY: Self = Self::new(&[]);

    pub const fn new(items: &'a [T]) -> Self {
        Self { start: items.as_ptr(), len: items.len(), lifetime: PhantomData }
    }

    pub fn get(self) -> &'a [T] {
        // SAFETY: a span can only be made by `new`, from a slice that lives for `'a`.
        unsafe { slice::from_raw_parts(self.start, self.len) }
    }
}

/// The value of an [`EventField`].
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "tracing"), allow(dead_code))]
pub enum EventFieldValue<'a> {
    Bool(bool),
    Int(i64),
    Uint(u64),
    Float(f64),
    Text(AbiSlice<'a>),
}

/// A named value, which the trace shows as an arg of its event.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct EventField<'a> {
    pub name: AbiSlice<'a>,
    pub value: EventFieldValue<'a>,
}

/// The kinds of work that a program can report for an accelerator of its own.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub enum AcceleratorWorkKind {
    Kernel,
    Copy,
    Fill,
}

/// Something that the program reports. An event has no answer, and never waits for the worker.
#[repr(C)]
pub enum ProgramEvent<'a> {
    /// A range begins on this thread.
    Push {
        name: AbiSlice<'a>,
        fields: AbiSlice<'a, EventField<'a>>,
    },
    /// This thread's innermost range ends.
    Pop,
    Mark {
        name: AbiSlice<'a>,
        fields: AbiSlice<'a, EventField<'a>>,
    },
    Counter {
        name: AbiSlice<'a>,
        value: f64,
    },
    Trigger {
        name: AbiSlice<'a>,
    },
    /// This thread made a call to an accelerator, which lasted from `start` until now.
    Launch {
        name: AbiSlice<'a>,
        start: u64,
        id: u64,
    },
    /// An accelerator has finished some work. `launch` and `bytes` are 0 if the work has none.
    Work {
        kind: AcceleratorWorkKind,
        name: AbiSlice<'a>,
        device: u32,
        stream: u32,
        time: [u64; 2],
        launch: u64,
        bytes: u64,
        fields: AbiSlice<'a, EventField<'a>>,
    },
}

/// Something that the program asks for. The answer is a number or an error.
#[repr(C)]
pub enum ApiRequest<'a> {
    /// Starts a recording. The answer is its handle.
    Record {
        path: AbiSlice<'a>,
        settings: AbiSlice<'a>,
    },
    Finish {
        handle: u64,
    },
    Register {
        settings: AbiSlice<'a>,
    },
    /// Adds an accelerator. The answer is its number.
    AddDevice {
        name: AbiSlice<'a>,
        vendor: AbiSlice<'a>,
    },
    /// The answer is an id that no launch has had.
    NextLaunch,
}

/// The answer to an [`ApiRequest`]. It holds its error text inline, because the two copies of
/// gpufetto may not share an allocator.
#[repr(C)]
pub struct ApiResponse {
    value: u64,
    /// This is 0 if the request succeeded.
    error_len: usize,
    error: [u8; MAX_ERROR_LEN],
}

/// The entry points of one copy of gpufetto.
#[repr(C)]
pub struct ApiTable {
    pub is_recording: extern "C" fn() -> bool,
    pub event: extern "C" fn(&ProgramEvent<'_>),
    request: extern "C" fn(&ApiRequest<'_>, &mut ApiResponse),
}

impl ApiTable {
    pub fn request(&self, request: &ApiRequest<'_>) -> Result<u64, String> {
        let mut answer = ApiResponse { value: 0, error_len: 0, error: [0; MAX_ERROR_LEN] };
        (self.request)(request, &mut answer);
        match answer.error_len {
            0 => Ok(answer.value),
            len => Err(String::from_utf8_lossy(&answer.error[..len]).into_owned()),
        }
    }
}

static OWN_TABLE: ApiTable = ApiTable { is_recording, event, request };

/// Gives this copy's table to another copy of gpufetto. Nothing else should call it.
#[unsafe(no_mangle)]
extern "C" fn gpufetto_internal_table_v1() -> &'static ApiTable {
    // The program is using the API, so its ranges count from now, not from when CUDA starts.
    os::catch_panic((), || _ = crate::tracer::session::runtime::Runtime::injected());
    &OWN_TABLE
}

/// Returns the table of the copy that traces this process.
#[inline]
pub fn table() -> &'static ApiTable {
    // This is not a `OnceLock`, because a child that was forked during the search would wait
    // forever for the search to end.
    static TABLE: AtomicPtr<ApiTable> = AtomicPtr::new(std::ptr::null_mut());
    // SAFETY: the pointer is null, or the static reference stored below.
    unsafe { TABLE.load(Ordering::Acquire).as_ref() }.unwrap_or_else(|| {
        let table = injected_table().unwrap_or(&OWN_TABLE);
        TABLE.store(std::ptr::from_ref(table).cast_mut(), Ordering::Release);
        table
    })
}

fn injected_table() -> Option<&'static ApiTable> {
    let path = env::var_os(environment::LIBRARY)?;
    log!(DEBUG, "the program's calls go to the injected library", path);
    let found = Library::load(Path::new(&path)).and_then(|library| {
        // SAFETY: every release defines `gpufetto_internal_table_v1` with this signature.
        unsafe {
            library.function::<extern "C" fn() -> &'static ApiTable>("gpufetto_internal_table_v1")
        }
    });
    match found {
        Ok(get_table) => Some(get_table()),
        Err(why) => {
            os::warn(&why);
            None
        }
    }
}

extern "C" fn is_recording() -> bool {
    crate::tracer::intake::recording().is_some()
}

extern "C" fn event(event: &ProgramEvent<'_>) {
    os::catch_panic((), || handlers::on_event(event));
}

extern "C" fn request(request: &ApiRequest<'_>, answer: &mut ApiResponse) {
    match os::catch_panic(None, || Some(handlers::on_request(request)))
        .unwrap_or(Err("an internal error".into()))
    {
        Ok(value) => answer.value = value,
        Err(message) => {
            answer.error_len = message.len().min(answer.error.len());
            answer.error[..answer.error_len]
                .copy_from_slice(&message.as_bytes()[..answer.error_len]);
        }
    }
}
