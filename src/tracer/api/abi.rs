//! The calls beneath both public APIs, as a C table.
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

use super::service;
use crate::os;
use crate::os::library::Library;
use crate::os::log::log;
use crate::tracer::session::environment;

const MAX_ERROR_LEN: usize = 1024;

/// A borrowed slice.
#[repr(C)]
pub struct Span<'a, T = u8> {
    start: *const T,
    len: usize,
    lifetime: PhantomData<&'a [T]>,
}

impl<T> Clone for Span<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Span<'_, T> {}

impl<'a, T> Span<'a, T> {
    pub const EMPTY: Self = Self::new(&[]);

    pub const fn new(items: &'a [T]) -> Self {
        Self { start: items.as_ptr(), len: items.len(), lifetime: PhantomData }
    }

    pub fn get(self) -> &'a [T] {
        // SAFETY: `new` is the only way to make one.
        unsafe { slice::from_raw_parts(self.start, self.len) }
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "tracing"), allow(dead_code))]
pub enum Datum<'a> {
    Bool(bool),
    Int(i64),
    Uint(u64),
    Float(f64),
    Text(Span<'a>),
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Field<'a> {
    pub name: Span<'a>,
    pub value: Datum<'a>,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Kernel,
    Copy,
    Fill,
}

/// What the program says. None of these can fail or wait.
#[repr(C)]
pub enum ProgramEvent<'a> {
    Push {
        name: Span<'a>,
        fields: Span<'a, Field<'a>>,
    },
    Pop,
    Mark {
        name: Span<'a>,
        fields: Span<'a, Field<'a>>,
    },
    Counter {
        name: Span<'a>,
        value: f64,
    },
    Trigger {
        name: Span<'a>,
    },
    /// A call on this thread, from `start` until now.
    Launch {
        name: Span<'a>,
        start: u64,
        id: u64,
    },
    /// `launch` and `bytes` are 0 for none.
    Work {
        kind: Kind,
        name: Span<'a>,
        device: u32,
        stream: u32,
        time: [u64; 2],
        launch: u64,
        bytes: u64,
        fields: Span<'a, Field<'a>>,
    },
}

/// What the program asks for. The answer is a number or an error.
#[repr(C)]
pub enum Request<'a> {
    /// Answers with a handle.
    Record {
        path: Span<'a>,
        settings: Span<'a>,
    },
    Finish {
        handle: u64,
    },
    Register {
        settings: Span<'a>,
    },
    /// Answers with the device's number.
    AddDevice {
        name: Span<'a>,
        vendor: Span<'a>,
    },
    /// Answers with a number that no launch has had.
    NextLaunch,
}

#[repr(C)]
pub struct Answer {
    value: u64,
    /// 0 on success.
    error_len: usize,
    error: [u8; MAX_ERROR_LEN],
}

#[repr(C)]
pub struct Table {
    pub is_recording: extern "C" fn() -> bool,
    pub event: extern "C" fn(&ProgramEvent<'_>),
    request: extern "C" fn(&Request<'_>, &mut Answer),
}

impl Table {
    pub fn request(&self, request: &Request<'_>) -> Result<u64, String> {
        let mut answer = Answer { value: 0, error_len: 0, error: [0; MAX_ERROR_LEN] };
        (self.request)(request, &mut answer);
        match answer.error_len {
            0 => Ok(answer.value),
            len => Err(String::from_utf8_lossy(&answer.error[..len]).into_owned()),
        }
    }
}

static OWN: Table = Table { is_recording, event, request };

/// Private to copies of gpufetto.
#[unsafe(no_mangle)]
extern "C" fn gpufetto_internal_table_v1() -> &'static Table {
    // The program is using the API, so its ranges count from now, not from when CUDA starts.
    os::contain((), || _ = crate::tracer::session::runtime::Runtime::injected());
    &OWN
}

/// The table of the copy that traces this process.
#[inline]
pub fn table() -> &'static Table {
    // No `OnceLock`: a child forked during the search would wait for its end for good.
    static TABLE: AtomicPtr<Table> = AtomicPtr::new(std::ptr::null_mut());
    // SAFETY: the pointer is null, or the static reference stored below.
    unsafe { TABLE.load(Ordering::Acquire).as_ref() }.unwrap_or_else(|| {
        let table = injected_table().unwrap_or(&OWN);
        TABLE.store(std::ptr::from_ref(table).cast_mut(), Ordering::Release);
        table
    })
}

fn injected_table() -> Option<&'static Table> {
    let path = env::var_os(environment::LIBRARY)?;
    log!(DEBUG, "the program's calls go to the injected library", path);
    let found = Library::load(Path::new(&path)).and_then(|library| {
        // SAFETY: this is the signature above.
        unsafe {
            library.function::<extern "C" fn() -> &'static Table>("gpufetto_internal_table_v1")
        }
    });
    found.inspect_err(|why| os::warn(why)).ok().map(|get_table| get_table())
}

extern "C" fn is_recording() -> bool {
    crate::tracer::intake::recording().is_some()
}

extern "C" fn event(event: &ProgramEvent<'_>) {
    os::contain((), || service::on_event(event));
}

extern "C" fn request(request: &Request<'_>, answer: &mut Answer) {
    match os::contain(None, || Some(service::on_request(request)))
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
