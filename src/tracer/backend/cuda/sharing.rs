//! CUPTI's calls for each subscriber. They let other tools record beside us, and let us choose the
//! fields of our records, which makes them cheaper. CUPTI does not allow mixing in the older calls.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{c_char, c_void};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::{ptr, slice};

use super::buffers::{on_shared_complete, on_shared_request};
use super::cupti::{Callback, Cupti, Error, Handle, MAX_LIMIT_REACHED, Subscriber, Version};
use super::layout::{self, Layouts};
use crate::os::clock;
use crate::os::library::function_table;
use crate::tracer::backend::record;

type BufferRequested = unsafe extern "C" fn(*mut *mut u8, *mut usize, *mut usize, Handle);
type BufferCompleted = unsafe extern "C" fn(*mut u8, usize, usize, *const BufferInfo);

function_table! {
    Functions {
        subscribe = "cuptiSubscribe_v2"(*mut Handle, Callback, Handle, *mut Parameters) -> u32;
        enable_all_domains = "cuptiEnableAllDomains"(u32, Handle) -> u32;
        get = "cuptiActivityGetAttribute_v2"(Handle, u32, *mut usize, *mut c_void) -> u32;
        set = "cuptiActivitySetAttribute_v2"(Handle, u32, *mut usize, *mut c_void) -> u32;
        register_buffers = "cuptiActivityRegisterCallbacks_v2"(Handle, BufferRequested, BufferCompleted) -> u32;
        enable = "cuptiActivityEnable_v2"(Handle, u32, *mut Choice) -> u32;
        disable = "cuptiActivityDisable_v2"(Handle, u32, *mut Choice) -> u32;
        next_record = "cuptiActivityGetNextRecord_v2"(Handle, *mut u8, usize, *mut *mut u8) -> u32;
        dropped_records = "cuptiActivityGetNumDroppedRecords_v2"(Handle, Handle, u32, *mut usize) -> u32;
    }
}

/// `CUpti_ActivityAttribute`.
mod attribute {
    pub const CHOSEN_FIELDS: u32 = 11;
    pub const EVENT_TIMESTAMPS: u32 = 17;
    pub const WHOLE_GRAPHS: u32 = 20;
    pub const CLOCK: u32 = 22;
}

/// `CUpti_SubscriberParams`.
#[repr(C)]
pub struct Parameters {
    size: usize,
    name: *const c_char,
    first_name: *mut c_char,
    first_name_size: usize,
    allows_others: u8,
    padding: [u8; 7],
}

impl Parameters {
    /// # Safety
    /// `parameters` is null, or is a tool's for any version of CUPTI. Older ones are shorter.
    pub unsafe fn allow_others(parameters: *const Self) -> bool {
        // SAFETY: the caller's promise, and the size says whether the field is there.
        !parameters.is_null()
            && unsafe {
                (*parameters).size > std::mem::offset_of!(Self, allows_others)
                    && (*parameters).allows_others != 0
            }
    }
}

/// `CUpti_ActivityConfig`, as of CUDA 13.3.
#[repr(C)]
pub struct Choice {
    size: usize,
    selection_size: usize,
    count: usize,
    ids: *const i32,
}

/// `CUpti_BufferCallbackCompleteInfo`.
#[repr(C)]
pub struct BufferInfo {
    size: usize,
    thread: u64,
    by_kind: *const *const RecordLayout,
    kinds: usize,
}

/// `CUpti_ActivityRecordLayout`.
#[repr(C)]
struct RecordLayout {
    size: usize,
    fields: *const FieldLayout,
    count: usize,
}

/// The start of `CUpti_ActivityFieldLayoutEntry`.
#[repr(C)]
struct FieldLayout {
    size: usize,
    id: i32,
    offset: usize,
}

/// For the buffer callback, which is not told whose buffer it has.
static LATEST: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());

pub struct Subscription {
    cupti: &'static Cupti,
    api: &'static Functions,
    pub subscriber: Subscriber,
    /// Otherwise records have the wall clock's times.
    pub has_our_clock: bool,
    /// Those that CUPTI has told of, and that are not counted yet.
    dropped: Cell<u64>,
}

/// Calls a function of the subscription, with arguments that are plain values or live references.
macro_rules! call {
    ($self:ident.$function:ident($($argument:expr),*), $name:literal) => {{
        // SAFETY: the arguments are numbers, CUPTI's own handles, or valid for the call.
        let code = unsafe { ($self.api.$function)($self.subscriber.handle(), $($argument),*) };
        $self.cupti.check($name, code)
    }};
}

impl Subscription {
    pub fn new(
        cupti: &'static Cupti,
        api: &'static Functions,
        callback: Callback,
    ) -> Result<Self, Error> {
        let subscriber = subscribe(cupti, api, callback, true)?;
        LATEST.store(subscriber.handle(), Ordering::Release);
        let mut this = Self { cupti, api, subscriber, has_our_clock: false, dropped: Cell::new(0) };
        // CUPTI 13.3 takes the clock and ignores it. Later ones refuse it if we come second.
        let clock: extern "C" fn() -> u64 = clock::now_for_vendor;
        this.has_our_clock =
            cupti.version >= Version::CUDA_13_4 && this.set(attribute::CLOCK, clock).is_ok();
        match this.register_buffers() {
            Ok(()) => Ok(this),
            Err(error) => this.end().and(Err(error)),
        }
    }

    /// Once, since CUPTI wants the choice of fields made while no records are on.
    fn register_buffers(&self) -> Result<(), Error> {
        self.set(attribute::CHOSEN_FIELDS, true)?;
        let (request, complete) = (on_shared_request, on_shared_complete);
        call!(self.register_buffers(request, complete), "cuptiActivityRegisterCallbacks_v2")
    }

    /// Asks for whole graphs if `wanted`, and returns whether they are. The first tool to record
    /// decides that for all.
    pub fn settle_whole_graphs(&self, wanted: bool) -> bool {
        if wanted {
            let _ = self.set(attribute::WHOLE_GRAPHS, true);
        }
        let mut is_on = 0_u8;
        let value = (&raw mut is_on).cast();
        let _ =
            call!(self.get(attribute::WHOLE_GRAPHS, &mut 1, value), "cuptiActivityGetAttribute_v2");
        is_on != 0
    }

    pub fn switch_kind(&self, kind: u32, on: bool) -> Result<(), Error> {
        const KIND: i32 = 0;
        if !on {
            return call!(self.disable(kind, ptr::null_mut()), "cuptiActivityDisable_v2");
        }
        let fields = layout::fields_of(kind).iter().map(|&(_, id, _)| id);
        let ids = Vec::from_iter([KIND].into_iter().chain(fields));
        let (size, count) = (size_of::<Choice>(), ids.len());
        let selection_size = size - size_of::<usize>();
        let mut choice = Choice { size, selection_size, count, ids: ids.as_ptr() };
        call!(self.enable(kind, &mut choice), "cuptiActivityEnable_v2")
    }

    pub fn switch_event_timestamps(&self, on: bool) -> Result<(), Error> {
        self.set(attribute::EVENT_TIMESTAMPS, on)
    }

    pub fn dropped_records(&self) -> Result<u64, Error> {
        self.ask_for_dropped().map(|()| self.dropped.take())
    }

    /// Whether another tool has finalized CUPTI, which ends every subscription.
    pub fn is_void(&self) -> bool {
        self.ask_for_dropped().is_err()
    }

    fn ask_for_dropped(&self) -> Result<(), Error> {
        let mut dropped = 0;
        call!(
            self.dropped_records(ptr::null_mut(), 0, &mut dropped),
            "cuptiActivityGetNumDroppedRecords_v2"
        )?;
        self.dropped.update(|before| before + dropped as u64);
        Ok(())
    }

    /// Records stay on, which they would not after unsubscribing.
    pub fn stop_callbacks(&self) -> Result<(), Error> {
        // SAFETY: the arguments are a number and CUPTI's own handle.
        let code = unsafe { (self.api.enable_all_domains)(0, self.subscriber.handle()) };
        self.cupti.check("cuptiEnableAllDomains", code)
    }

    pub fn end(self) -> Result<(), Error> {
        // By now the handle may be another tool's.
        if self.is_void() { Ok(()) } else { self.cupti.unsubscribe(self.subscriber) }
    }

    fn set<T>(&self, attribute: u32, mut value: T) -> Result<(), Error> {
        let value = (&raw mut value).cast();
        call!(self.set(attribute, &mut size_of::<T>(), value), "cuptiActivitySetAttribute_v2")
    }
}

/// CUPTI lists no subscribers, but refuses one that wants it to itself while there is another.
pub fn has_no_subscriber(cupti: &Cupti) -> bool {
    extern "C" fn ignore(_: Handle, _: u32, _: u32, _: *const c_void) {}
    let sole = cupti.shared_api.as_ref().map(|api| subscribe(cupti, api, ignore, false));
    matches!(sole, Some(Ok(subscriber)) if cupti.unsubscribe(subscriber).is_ok())
}

fn subscribe(
    cupti: &Cupti,
    api: &Functions,
    callback: Callback,
    allows_others: bool,
) -> Result<Subscriber, Error> {
    let mut parameters = Parameters {
        size: size_of::<Parameters>(),
        name: c"gpufetto".as_ptr(),
        first_name: ptr::null_mut(),
        first_name_size: 0,
        allows_others: allows_others.into(),
        padding: [0; 7],
    };
    let mut handle = ptr::null_mut();
    // SAFETY: the pointers are valid for the call.
    let code = unsafe { (api.subscribe)(&mut handle, callback, ptr::null_mut(), &mut parameters) };
    cupti.check("cuptiSubscribe_v2", code).map(|()| Subscriber::new(handle))
}

/// As [`Cupti::record_offsets`], for a buffer of the latest subscription's.
pub fn record_offsets(cupti: &Cupti, buffer: &mut [u8], offsets: &mut Vec<usize>) -> bool {
    let Some(api) = &cupti.shared_api else { return false };
    let subscriber = LATEST.load(Ordering::Acquire);
    // SAFETY: the buffer is valid for its length, and `cursor` is CUPTI's own in it.
    let step =
        |start, len, cursor: &mut _| unsafe { (api.next_record)(subscriber, start, len, cursor) };
    record::walk(buffer, offsets, MAX_LIMIT_REACHED, step)
}

impl BufferInfo {
    /// # Safety
    /// CUPTI passed this to the callback that is running.
    pub unsafe fn layouts(&self) -> Layouts {
        let mut layouts = Layouts::EMPTY;
        if self.by_kind.is_null() {
            return layouts;
        }
        // SAFETY: the caller's promise. Each field's entry starts with its own size.
        unsafe {
            for (kind, record) in (0..).zip(slice::from_raw_parts(self.by_kind, self.kinds)) {
                let Some(&RecordLayout { mut fields, count, .. }) = record.as_ref() else {
                    continue;
                };
                for _ in 0..count {
                    layouts.place(kind, (*fields).id, (*fields).offset);
                    fields = fields.byte_add((*fields).size);
                }
            }
        }
        layouts
    }
}
