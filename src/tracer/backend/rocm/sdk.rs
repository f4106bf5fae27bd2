//! The part of rocprofiler-sdk that we call.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_void};
use std::{ptr, slice};

use super::agent::Agent;
use super::version::SdkVersion;
use crate::os::library::{self, Library, c_bytes, function_table, string_at};
use crate::os::log::log;
use crate::tracer::backend::record::RecordBytes;

/// The values of `rocprofiler_callback_tracing_kind_t`.
pub mod callback_kind {
    pub const HIP: u32 = 5;
    pub const MARKER: u32 = 7;
    pub const MARKER_NAME: u32 = 9;
    pub const CODE_OBJECT: u32 = 10;
    pub const SCRATCH_MEMORY: u32 = 11;
    pub const RCCL: u32 = 14;
}

/// The values of `rocprofiler_buffer_tracing_kind_t`. The kinds of request for an external
/// correlation id have the same numbers.
pub mod record_kind {
    pub const COPY: u32 = 10;
    pub const DISPATCH: u32 = 11;
    pub const ALL: [u32; 2] = [COPY, DISPATCH];
}

/// A `rocprofiler_callback_tracing_record_t`, which is passed by value. ROCm 7 added one word to
/// the correlation id in the middle of the struct. So `ADDED` is 0 for ROCm 6, and 1 for later
/// releases.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct CallbackRecord<const ADDED: usize> {
    context: u64,
    pub thread: u64,
    pub correlation: u64,
    external_correlation: u64,
    added: [u64; ADDED],
    pub kind: u32,
    pub operation: u32,
    pub phase: u32,
    pub payload: *const u64,
}
const _: () = assert!(size_of::<CallbackRecord<0>>() == 56 && size_of::<CallbackRecord<1>>() == 64);

/// The offset of the arguments in a call's payload. The payload's size comes before them, and the
/// call's result comes last.
pub const ARGUMENTS: usize = 8;

/// A `rocprofiler_record_header_t`, which precedes each record in a buffer.
#[repr(C)]
pub struct RecordHeader {
    pub category: u32,
    pub kind: u32,
    pub payload: *const u64,
}

pub type BufferCallback =
    unsafe extern "C" fn(u64, u64, *const *const RecordHeader, usize, *mut c_void, u64);
pub type TagCallback = unsafe extern "C" fn(u64, u64, u32, u32, u64, *mut u64, *mut c_void) -> i32;
pub type TableCallback = extern "C" fn(u32, u64, u64, *mut *mut c_void, u64, *mut c_void);
type AgentsCallback = unsafe extern "C" fn(u32, *const *const u64, usize, *mut c_void) -> u32;
type ArgumentCallback = unsafe extern "C" fn(
    u32,
    u32,
    u32,
    *const c_void,
    i32,
    *const c_char,
    *const c_char,
    *const c_char,
    i32,
    *mut c_void,
) -> i32;

function_table! {
    SdkFunctions {
        get_version = "rocprofiler_get_version"(*mut u32, *mut u32, *mut u32) -> u32;
        create_context = "rocprofiler_create_context"(*mut u64) -> u32;
        start_context = "rocprofiler_start_context"(u64) -> u32;
        stop_context = "rocprofiler_stop_context"(u64) -> u32;
        create_buffer = "rocprofiler_create_buffer"(u64, usize, usize, u32, BufferCallback, *mut c_void, *mut u64) -> u32;
        flush_buffer = "rocprofiler_flush_buffer"(u64) -> u32;
        trace_to_buffer = "rocprofiler_configure_buffer_tracing_service"(u64, u32, *const u32, usize, u64) -> u32;
        trace_by_callback = "rocprofiler_configure_callback_tracing_service"(u64, u32, *const u32, usize, *const c_void, *mut c_void) -> u32;
        request_tags = "rocprofiler_configure_external_correlation_id_request_service"(u64, *const u32, usize, TagCallback, *mut c_void) -> u32;
        watch_tables = "rocprofiler_at_intercept_table_registration"(TableCallback, u32, *mut c_void) -> u32;
        query_agents = "rocprofiler_query_available_agents"(u32, AgentsCallback, usize, *mut c_void) -> u32;
        query_name = "rocprofiler_query_callback_tracing_kind_operation_name"(u32, u32, *mut *const c_char, *mut u64) -> u32;
        iterate_arguments = "rocprofiler_iterate_callback_tracing_kind_operation_args"();
    }
}

impl SdkFunctions {
    /// Asks the SDK for its version, which does not start it.
    pub fn version(&self) -> SdkVersion {
        let mut version = SdkVersion(0, 0, 0);
        // SAFETY: the three pointers are valid for the call.
        unsafe { (self.get_version)(&mut version.0, &mut version.1, &mut version.2) };
        version
    }
}

/// A loaded copy of the SDK, with safe wrappers for the functions that we call.
pub struct Sdk {
    api: SdkFunctions,
    pub library: Library,
    pub version: SdkVersion,
}

/// Calls an SDK function whose arguments are plain values or live references.
macro_rules! call {
    ($sdk:ident.$function:ident($($argument:expr),*) $(, or $also_fine:pat)?) => {{
        // SAFETY: the arguments are numbers, the SDK's own handles, or valid for the call.
        match unsafe { ($sdk.api.$function)($($argument),*) } {
            0 $(| $also_fine)? => Ok(()),
            status => Err(format!("rocprofiler-sdk gave status {status} for {}", stringify!($function))),
        }
    }};
}

impl Sdk {
    /// Returns the copy of the SDK that is calling `rocprofiler_configure`. A process can have two
    /// copies, and `version_text` points into the one that is calling.
    pub fn find_caller(version: SdkVersion, version_text: *const c_char) -> Result<Self, String> {
        let library = library::file_of(version_text.cast()).and_then(Library::already_loaded);
        let library = library.ok_or("the calling rocprofiler-sdk was not found")?;
        log!(DEBUG, "rocprofiler-sdk {version} calls", path = library.path);
        Ok(Self { api: SdkFunctions::from_library(&library)?, library, version })
    }

    pub fn create_context(&self) -> Result<u64, String> {
        let mut context = 0;
        call!(self.create_context(&mut context)).map(|()| context)
    }

    pub fn start_context(&self, context: u64) -> Result<(), String> {
        call!(self.start_context(context))
    }

    pub fn stop_context(&self, context: u64) -> Result<(), String> {
        const WAS_NOT_STARTED: u32 = 2;
        call!(self.stop_context(context), or WAS_NOT_STARTED)
    }

    /// Makes the SDK call `callback` before the first call into each of HSA, HIP and ROCTx
    /// proceeds.
    pub fn at_first_use(&self, callback: TableCallback) -> Result<(), String> {
        const HSA: u32 = 1 << 0;
        const HIP: u32 = 1 << 1;
        const ROCTX: u32 = 1 << 3;
        call!(self.watch_tables(callback, HSA | HIP | ROCTX, ptr::null_mut()))
    }

    /// Creates a buffer with the lossless policy. The policy that drops records when the buffer is
    /// full does not work: each flush switches to a second buffer, which the SDK allocates only for
    /// the lossless policy.
    pub fn create_buffer(&self, context: u64, on_full: BufferCallback) -> Result<u64, String> {
        const LOSSLESS: u32 = 2;
        const BYTES: usize = 4 << 20;
        const FLUSH_AT: usize = BYTES / 4;
        let (data, mut buffer) = (ptr::null_mut(), 0);
        call!(self.create_buffer(context, BYTES, FLUSH_AT, LOSSLESS, on_full, data, &mut buffer))?;
        Ok(buffer)
    }

    pub fn flush(&self, buffer: u64) -> Result<(), String> {
        call!(self.flush_buffer(buffer))
    }

    pub fn trace_to_buffer(&self, context: u64, kind: u32, buffer: u64) -> Result<(), String> {
        call!(self.trace_to_buffer(context, kind, ptr::null(), 0, buffer))
    }

    /// Makes the SDK call us for these operations of one kind. An empty list means all of them.
    pub fn trace_by_callback(
        &self,
        context: u64,
        kind: u32,
        operations: &[u32],
    ) -> Result<(), String> {
        let callback = if self.version.has_rocm_7_layouts() {
            super::callbacks::on_callback::<1> as *const c_void
        } else {
            super::callbacks::on_callback::<0> as *const c_void
        };
        let list = if operations.is_empty() { ptr::null() } else { operations.as_ptr() };
        call!(self.trace_by_callback(
            context,
            kind,
            list,
            operations.len(),
            callback,
            ptr::null_mut()
        ))
    }

    /// Makes the SDK ask `callback` for a word to store in each dispatch and copy record.
    pub fn request_tags(&self, context: u64, callback: TagCallback) -> Result<(), String> {
        let kinds = record_kind::ALL;
        call!(self.request_tags(context, kinds.as_ptr(), kinds.len(), callback, ptr::null_mut()))
    }

    /// Returns `None` for an id that is not in use, and for a kind that this version does not have.
    pub fn function_name(&self, kind: u32, id: u32) -> Option<String> {
        let mut name = ptr::null();
        call!(self.query_name(kind, id, &mut name, ptr::null_mut())).ok()?;
        // SAFETY: the name is null or a static string.
        let name = unsafe { c_bytes(name) };
        if name.is_empty() { None } else { Some(String::from_utf8_lossy(name).into_owned()) }
    }

    /// Returns the GPUs among the agents, in the kernel driver's order.
    pub fn gpus(&self) -> Result<Vec<Agent>, String> {
        unsafe extern "C" fn collect(
            _: u32,
            agents: *const *const u64,
            len: usize,
            out: *mut c_void,
        ) -> u32 {
            // SAFETY: `out` is the list below, and the SDK passes `len` agents with their strings.
            crate::os::catch_panic((), || unsafe {
                let gpus = &mut *out.cast::<Vec<Agent>>();
                for index in 0..len {
                    let agent = size_prefixed(agents.add(index).read());
                    let ordinal = gpus.len() as u32;
                    if let Ok(Some(gpu)) = Agent::read(agent, ordinal, |address| string_at(address))
                    {
                        gpus.push(gpu);
                    }
                }
            });
            0
        }
        const INFO_VERSION_0: u32 = 1;
        let mut gpus = Vec::new();
        call!(self.query_agents(
            INFO_VERSION_0,
            collect,
            Agent::BYTES_READ,
            (&raw mut gpus).cast()
        ))?;
        Ok(gpus)
    }

    /// Returns the offset of the first `hipStream_t` among the arguments of the call in `record`.
    /// The SDK reports an address for each argument, but only the distances between them are valid.
    pub fn stream_offset<const ADDED: usize>(
        &self,
        record: CallbackRecord<ADDED>,
    ) -> Option<usize> {
        /// The address of the first argument, and the stream's offset from it once that is found.
        type Search = (usize, Option<usize>);
        unsafe extern "C" fn visit(
            _: u32,
            _: u32,
            index: u32,
            address: *const c_void,
            _: i32,
            type_name: *const c_char,
            _: *const c_char,
            _: *const c_char,
            _: i32,
            search: *mut c_void,
        ) -> i32 {
            // SAFETY: `search` is the pair below, and the type's name is a static string.
            let ((first, found), type_name) =
                unsafe { (&mut *search.cast::<Search>(), c_bytes(type_name)) };
            if index == 0 {
                *first = address.addr();
            }
            if type_name == b"P12ihipStream_t" {
                *found = address.addr().checked_sub(*first);
            }
            found.is_some().into()
        }
        type Iterate<const N: usize> =
            unsafe extern "C" fn(CallbackRecord<N>, ArgumentCallback, i32, *mut c_void) -> u32;
        let mut search: Search = (0, None);
        // SAFETY: this is the function's signature in this version, and `record` is live.
        unsafe {
            let iterate: Iterate<ADDED> = std::mem::transmute(self.api.iterate_arguments);
            iterate(record, visit, 0, (&raw mut search).cast());
        }
        search.1
    }
}

/// Returns the bytes of one of the SDK's structs, each of which starts with its own size.
///
/// # Safety
/// `start` is null, or points to such a struct that lives for `'a`.
pub unsafe fn size_prefixed<'a>(start: *const u64) -> RecordBytes<'a> {
    // SAFETY: the struct's first word is its size in bytes, and it lives for `'a`.
    RecordBytes(unsafe {
        start.as_ref().map_or(&[], |&size| slice::from_raw_parts(start.cast(), size as usize))
    })
}
