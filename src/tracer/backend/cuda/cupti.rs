//! Safe wrappers for the CUPTI functions that we call, and the differences between CUPTI's
//! versions.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_void};
use std::path::PathBuf;
use std::{fmt, ptr};

use super::callback_table::subscribe_safely;
use super::driver::out_parameter;
use super::sharing;
use crate::os::library::{Library, c_bytes, function_table};
use crate::trace::activity::Nanos;
use crate::tracer::backend::registry::FunctionRegistry;

/// An opaque handle of CUDA's or CUPTI's, such as a context, a stream or a graph node.
pub type Handle = *mut c_void;
pub type SubscriberCallback = unsafe extern "C" fn(*mut c_void, u32, u32, *const c_void);
pub type BufferRequested = unsafe extern "C" fn(*mut *mut u8, *mut usize, *mut usize);
pub type BufferCompleted = unsafe extern "C" fn(Handle, u32, *mut u8, usize, usize);

/// `CUpti_CallbackDomain`.
pub mod domain {
    pub const DRIVER: u32 = 1;
    pub const RUNTIME: u32 = 2;
    pub const RESOURCE: u32 = 3;
    pub const API: [u32; 2] = [DRIVER, RUNTIME];
}

/// These are values of `CUptiResult`. The first one marks the end of a buffer's records.
pub const MAX_LIMIT_REACHED: u32 = 12;
const MULTIPLE_SUBSCRIBERS: u32 = 39;

function_table! {
    Functions {
        get_version = "cuptiGetVersion"(*mut u32) -> u32;
        get_result_string = "cuptiGetResultString"(u32, *mut *const c_char) -> u32;
        get_callback_name = "cuptiGetCallbackName"(u32, u32, *mut *const c_char) -> u32;
        get_timestamp = "cuptiGetTimestamp"(*mut u64) -> u32;
        get_stream_id = "cuptiGetStreamIdEx"(Handle, Handle, u8, *mut u32) -> u32;
        get_context_id = "cuptiGetContextId"(Handle, *mut u32) -> u32;
        get_graph_node_id = "cuptiGetGraphNodeId"(Handle, *mut u64) -> u32;
        get_thread_id_type = "cuptiGetThreadIdType"(*mut u32) -> u32;
        set_thread_id_type = "cuptiSetThreadIdType"(u32) -> u32;
        subscribe = "cuptiSubscribe"(*mut Handle, SubscriberCallback, *mut c_void) -> u32;
        unsubscribe = "cuptiUnsubscribe"(Handle) -> u32;
        enable_callback = "cuptiEnableCallback"(u32, Handle, u32, u32) -> u32;
        register_clock = "cuptiActivityRegisterTimestampCallback"(extern "C" fn() -> u64) -> u32;
        register_buffers = "cuptiActivityRegisterCallbacks"(BufferRequested, BufferCompleted) -> u32;
        enable = "cuptiActivityEnable"(u32) -> u32;
        disable = "cuptiActivityDisable"(u32) -> u32;
        flush_all = "cuptiActivityFlushAll"(u32) -> u32;
        next_record = "cuptiActivityGetNextRecord"(*mut u8, usize, *mut *mut u8) -> u32;
        dropped_records = "cuptiActivityGetNumDroppedRecords"(Handle, u32, *mut usize) -> u32;
        finalize = "cuptiFinalize"() -> u32;
    }
}

function_table! {
    /// Early releases of CUDA 12 lack this function.
    ExecutableGraphs {
        get_id = "cuptiGetGraphExecId"(Handle, *mut u32) -> u32;
    }
}

/// `CUPTI_API_VERSION`: 18 to 28 for CUDA 12.0 to 12.9, then `xxyyzz`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u32);

impl Version {
    const CUDA_12_0: Self = Self(18);
    /// From this version on, CUPTI survives being finalized in a program with graphs.
    pub const CUDA_12_6: Self = Self(24);
    /// From this version on, an event's record has a device and that device's timestamp.
    pub const CUDA_12_8: Self = Self(26);
    /// From this version on, a buffer may be refused, and event records have to be asked for.
    pub const CUDA_12_9: Self = Self(27);
    /// From this version on, switching the kernel records off cannot deadlock.
    pub const CUDA_13_0_UPDATE_1: Self = Self(130_001);
    /// From this version on, several tools can subscribe, and each can choose its records' fields.
    /// The first release of 13.3 allows that too, but can crash when two of them ask for records.
    const CUDA_13_3_UPDATE_1: Self = Self(130_301);
    /// From this version on, each subscriber can have its own clock.
    pub const CUDA_13_4: Self = Self(130_400);
    /// From this version on, CUPTI cannot go back to nodes once it has traced graphs whole.
    pub const CUDA_13_5: Self = Self(130_500);
    /// Up to this version, records are known to have grown only at their end.
    const NEWEST_KNOWN: Self = Self(130_599);

    /// Returns whether this version has the leak that [`super::leak`] describes.
    pub fn leaks_after_graphs(self) -> bool {
        (130_000..130_400).contains(&self.0)
    }

    pub fn is_newer_than_known(self) -> bool {
        self > Self::NEWEST_KNOWN
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MINOR_OF_12: [u32; 11] = [0, 2, 3, 3, 4, 5, 6, 7, 8, 9, 9];
        match (self.0, self.0.checked_sub(18).and_then(|index| MINOR_OF_12.get(index as usize))) {
            (_, Some(minor)) => write!(f, "12.{minor}"),
            (version @ 130_000.., _) => write!(f, "{}.{}", version / 10_000, version / 100 % 100),
            (version, _) => write!(f, "API {version}"),
        }
    }
}

/// A CUPTI call that failed, with CUPTI's name for the error.
#[derive(Debug, thiserror::Error)]
#[error("{call} failed with {name}")]
pub struct CuptiError {
    call: &'static str,
    code: u32,
    name: String,
}

impl CuptiError {
    /// Returns whether the call failed because another tool has subscribed.
    pub fn is_other_subscriber(&self) -> bool {
        self.code == MULTIPLE_SUBSCRIBERS
    }
}

/// A `CUpti_SubscriberHandle`. It is kept as a number, so that it can be sent between threads.
#[derive(Clone, Copy)]
pub struct Subscriber(usize);

/// A loaded libcupti, with its version and the names of the functions that it can call back for.
pub struct Cupti {
    api: Functions,
    /// The functions for sharing CUPTI. This is `None` unless the library has all of them.
    pub shared_api: Option<sharing::Functions>,
    executable_graphs: Option<ExecutableGraphs>,
    library: Library,
    pub version: Version,
    /// The first registry has the driver's functions, and the second has the runtime's.
    registries: [FunctionRegistry; 2],
}

/// Calls a CUPTI function whose arguments are plain values or live references.
macro_rules! call {
    ($cupti:ident.$function:ident($($argument:expr),*), $name:literal) => {{
        // SAFETY: the arguments are numbers, CUPTI's own handles, or valid for the call.
        let code = unsafe { ($cupti.api.$function)($($argument),*) };
        $cupti.check($name, code)
    }};
}

impl Cupti {
    pub fn new(library: Library) -> Result<Self, String> {
        let api = Functions::from_library(&library)?;
        let mut cupti = Self {
            api,
            shared_api: None,
            executable_graphs: ExecutableGraphs::from_library(&library).ok(),
            library,
            version: Version(0),
            registries: Default::default(),
        };
        let mut version = 0;
        call!(cupti.get_version(&mut version), "cuptiGetVersion")
            .map_err(|error| format!("{} does not work: {error}", cupti.path().display()))?;
        cupti.version = Version(version);
        if cupti.version < Version::CUDA_12_0 {
            return Err(format!("{} is older than CUDA 12", cupti.path().display()));
        }
        if cupti.version >= Version::CUDA_13_3_UPDATE_1 {
            cupti.shared_api = sharing::Functions::from_library(&cupti.library).ok();
        }
        cupti.registries =
            domain::API.map(|domain| FunctionRegistry::new(|id| cupti.callback_name(domain, id)));
        Ok(cupti)
    }

    pub fn path(&self) -> &PathBuf {
        &self.library.path
    }

    pub fn address_of(&self, function: &str) -> Option<usize> {
        self.library.address(function)
    }

    #[inline]
    pub fn registry(&self, domain: u32) -> &FunctionRegistry {
        &self.registries[usize::from(domain == domain::RUNTIME)]
    }

    fn callback_name(&self, domain: u32, id: u32) -> Option<String> {
        let mut name = ptr::null();
        // SAFETY: `name` is valid for the call, and then points to a static string.
        let name = unsafe {
            if (self.api.get_callback_name)(domain, id, &mut name) != 0 {
                return None;
            }
            c_bytes(name)
        };
        if id == 0 || name.is_empty() {
            return None;
        }
        Some(String::from_utf8_lossy(name).into_owned())
    }

    pub fn subscribe(&self, callback: SubscriberCallback) -> Result<Subscriber, CuptiError> {
        let mut handle = ptr::null_mut();
        subscribe_safely(self.api.get_version as usize, || {
            call!(self.subscribe(&mut handle, callback, ptr::null_mut()), "cuptiSubscribe")
        })?;
        Ok(Subscriber::new(handle))
    }

    pub fn unsubscribe(&self, subscriber: Subscriber) -> Result<(), CuptiError> {
        call!(self.unsubscribe(subscriber.handle()), "cuptiUnsubscribe")
    }

    pub fn switch_callback(
        &self,
        to: Subscriber,
        domain: u32,
        id: u32,
        on: bool,
    ) -> Result<(), CuptiError> {
        call!(self.enable_callback(on.into(), to.handle(), domain, id), "cuptiEnableCallback")
    }

    pub fn switch_kind(&self, kind: u32, on: bool) -> Result<(), CuptiError> {
        if on {
            call!(self.enable(kind), "cuptiActivityEnable")
        } else {
            call!(self.disable(kind), "cuptiActivityDisable")
        }
    }

    /// Switches the records of single API functions on or off, if this CUPTI can. Failures are
    /// ignored, because the decoder leaves unwanted calls out anyway.
    pub fn switch_call_records(&self, domain: u32, ids: impl Iterator<Item = u32>, on: bool) {
        let name = match domain {
            domain::RUNTIME => "cuptiActivityEnableRuntimeApi",
            _ => "cuptiActivityEnableDriverApi",
        };
        // SAFETY: both functions have this signature, and the arguments are numbers.
        unsafe {
            if let Ok(switch) = self.library.function::<unsafe extern "C" fn(u32, u8) -> u32>(name)
            {
                for id in ids {
                    switch(id, on.into());
                }
            }
        }
    }

    pub fn switch_event_timestamps(&self, on: bool) -> Result<(), String> {
        const NAME: &str = "cuptiActivityEnableCudaEventDeviceTimestamps";
        // SAFETY: the function has this signature, and the argument is a number.
        let code =
            unsafe { self.library.function::<unsafe extern "C" fn(u8) -> u32>(NAME)?(on.into()) };
        self.check(NAME, code).map_err(|error| error.to_string())
    }

    pub fn timestamp(&self) -> Result<Nanos, CuptiError> {
        let mut time = 0;
        call!(self.get_timestamp(&mut time), "cuptiGetTimestamp").map(|()| time)
    }

    pub fn register_clock(&self, clock: extern "C" fn() -> u64) -> Result<(), CuptiError> {
        call!(self.register_clock(clock), "cuptiActivityRegisterTimestampCallback")
    }

    /// Sets the `CUpti_ActivityThreadIdType`, and returns the previous one.
    pub fn replace_thread_id_type(&self, wanted: u32) -> Result<u32, CuptiError> {
        let mut before = 0;
        call!(self.get_thread_id_type(&mut before), "cuptiGetThreadIdType")?;
        call!(self.set_thread_id_type(wanted), "cuptiSetThreadIdType").map(|()| before)
    }

    pub fn register_buffers(
        &self,
        request: BufferRequested,
        complete: BufferCompleted,
    ) -> Result<(), CuptiError> {
        call!(self.register_buffers(request, complete), "cuptiActivityRegisterCallbacks")
    }

    /// Makes CUPTI return its buffers. A plain flush holds back every buffer that has unfinished
    /// work in it. A forced flush returns those too, and their work is never reported again.
    pub fn flush(&self, forced: bool) -> Result<(), CuptiError> {
        call!(self.flush_all(forced.into()), "cuptiActivityFlushAll")
    }

    pub fn dropped_records(&self) -> Result<u64, CuptiError> {
        let mut dropped = 0;
        call!(
            self.dropped_records(ptr::null_mut(), 0, &mut dropped),
            "cuptiActivityGetNumDroppedRecords"
        )?;
        Ok(dropped as u64)
    }

    pub fn finalize(&self) -> Result<(), CuptiError> {
        call!(self.finalize(), "cuptiFinalize")
    }

    /// Appends the offset of each record in `buffer`. Returns false if the buffer is damaged.
    pub fn record_offsets(&self, buffer: &mut [u8], offsets: &mut Vec<usize>) -> bool {
        // SAFETY: the buffer is valid for `len` bytes, and `cursor` is null or where CUPTI last
        // left it.
        let step =
            |start, len, cursor: &mut _| unsafe { (self.api.next_record)(start, len, cursor) };
        crate::tracer::backend::record::walk(buffer, offsets, MAX_LIMIT_REACHED, step)
    }

    /// Returns the number that `stream` has in CUPTI's records.
    ///
    /// # Safety
    /// `stream` is live, and so is `context` unless it is null.
    #[inline]
    pub unsafe fn stream_id(
        &self,
        context: Handle,
        stream: Handle,
        per_thread: bool,
    ) -> Option<u32> {
        // Only the three default streams need a context. Any other stream may belong to a context
        // that is not the current one, so none is passed for it.
        let context = if stream.addr() <= 2 { context } else { ptr::null_mut() };
        // SAFETY: the stream is live, the context is live or null, and `id` is valid for the call.
        out_parameter(|id| unsafe {
            (self.api.get_stream_id)(context, stream, per_thread.into(), id)
        })
    }

    /// Returns the number that `context` has in CUPTI's records.
    ///
    /// # Safety
    /// `context` is live.
    pub unsafe fn context_id(&self, context: Handle) -> Option<u32> {
        // SAFETY: the context is live, and `id` is valid for the call.
        out_parameter(|id| unsafe { (self.api.get_context_id)(context, id) })
    }

    /// Returns the number that `node` has in CUPTI's records.
    ///
    /// # Safety
    /// `node` is one that CUPTI passed to the callback that is running.
    pub unsafe fn graph_node_id(&self, node: Handle) -> Option<u64> {
        // SAFETY: the node is live while its callback runs, and `id` is valid for the call.
        out_parameter(|id| unsafe { (self.api.get_graph_node_id)(node, id) })
    }

    /// Returns the number that an executable graph has in CUPTI's records.
    ///
    /// # Safety
    /// `graph` is null or live.
    pub unsafe fn executable_graph_id(&self, graph: Handle) -> Option<u32> {
        let get_id = self.executable_graphs.as_ref().filter(|_| !graph.is_null())?.get_id;
        // SAFETY: the graph is live, and `id` is valid for the call.
        out_parameter(|id| unsafe { get_id(graph, id) })
    }

    /// Turns the status `code` of the CUPTI function named `call` into a `Result`.
    pub fn check(&self, call: &'static str, code: u32) -> Result<(), CuptiError> {
        if code == 0 {
            return Ok(());
        }
        let mut name = ptr::null();
        // SAFETY: `name` is valid for the call, and then null or a static string.
        let name = unsafe {
            (self.api.get_result_string)(code, &mut name);
            String::from_utf8_lossy(c_bytes(name))
        };
        Err(CuptiError { call, code, name: format!("{name} ({code})").trim_start().to_owned() })
    }
}

impl Subscriber {
    pub fn new(handle: Handle) -> Self {
        Self(handle.expose_provenance())
    }

    pub fn handle(self) -> Handle {
        ptr::with_exposed_provenance_mut(self.0)
    }
}
