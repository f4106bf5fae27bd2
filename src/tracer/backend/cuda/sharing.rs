//! The CUPTI functions that act on one subscriber, which exist from CUPTI 13.3 on. They let other
//! tools record beside us, and let us choose the fields of our records, which makes the records
//! cheaper. CUPTI does not allow them to be mixed with its older, global functions.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{c_char, c_void};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::{ptr, slice};

use super::buffers::{on_shared_complete, on_shared_request};
use super::callback_table::subscribe_safely;
use super::cupti::{
    Cupti, CuptiError, Handle, MAX_LIMIT_REACHED, Subscriber, SubscriberCallback, Version,
};
use super::layout::{self, Layouts};
use crate::os::clock;
use crate::os::library::function_table;
use crate::tracer::backend::record;

type SharedBufferRequested = unsafe extern "C" fn(*mut *mut u8, *mut usize, *mut usize, Handle);
type SharedBufferCompleted = unsafe extern "C" fn(*mut u8, usize, usize, *const BufferInfo);

function_table! {
    Functions {
        subscribe = "cuptiSubscribe_v2"(*mut Handle, SubscriberCallback, Handle, *mut SubscriberParameters) -> u32;
        enable_all_domains = "cuptiEnableAllDomains"(u32, Handle) -> u32;
        get = "cuptiActivityGetAttribute_v2"(Handle, u32, *mut usize, *mut c_void) -> u32;
        set = "cuptiActivitySetAttribute_v2"(Handle, u32, *mut usize, *mut c_void) -> u32;
        register_buffers = "cuptiActivityRegisterCallbacks_v2"(Handle, SharedBufferRequested, SharedBufferCompleted) -> u32;
        enable = "cuptiActivityEnable_v2"(Handle, u32, *mut ActivityConfig) -> u32;
        disable = "cuptiActivityDisable_v2"(Handle, u32, *mut ActivityConfig) -> u32;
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
pub struct SubscriberParameters {
    size: usize,
    name: *const c_char,
    first_name: *mut c_char,
    first_name_size: usize,
    allows_others: u8,
    padding: [u8; 7],
}

impl SubscriberParameters {
    /// Returns whether the tool that passes `parameters` is willing to share CUPTI.
    ///
    /// # Safety
    /// `parameters` is null, or is valid for the size that it states. The struct is shorter in
    /// older versions of CUPTI.
    pub unsafe fn allow_others(parameters: *const Self) -> bool {
        // SAFETY: every version has `size`, and `allows_others` is read only if that size covers
        // it.
        !parameters.is_null()
            && unsafe {
                (*parameters).size > std::mem::offset_of!(Self, allows_others)
                    && (*parameters).allows_others != 0
            }
    }
}

/// `CUpti_ActivityConfig`, as of CUDA 13.3.
#[repr(C)]
pub struct ActivityConfig {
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

/// The handle of our latest subscription. The buffer callback needs it, but is not told whose
/// buffer it has.
static LATEST_SUBSCRIBER: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());

/// Our subscription to a CUPTI that other tools may be using too.
pub struct SharedSubscription {
    cupti: &'static Cupti,
    api: &'static Functions,
    pub subscriber: Subscriber,
    /// Whether records are stamped with the trace's clock. If not, they have the wall clock's
    /// times.
    pub has_our_clock: bool,
    /// The number of dropped records that CUPTI has reported, and that [`Self::dropped_records`]
    /// has not returned yet.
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

impl SharedSubscription {
    pub fn new(
        cupti: &'static Cupti,
        api: &'static Functions,
        callback: SubscriberCallback,
    ) -> Result<Self, CuptiError> {
        let subscriber = subscribe(cupti, api, callback, true)?;
        LATEST_SUBSCRIBER.store(subscriber.handle(), Ordering::Release);
        let mut this = Self { cupti, api, subscriber, has_our_clock: false, dropped: Cell::new(0) };
        // CUPTI 13.3 accepts the clock and ignores it. Later versions refuse it if another tool
        // came first.
        let clock: extern "C" fn() -> u64 = clock::now_for_vendor;
        this.has_our_clock =
            cupti.version >= Version::CUDA_13_4 && this.set(attribute::CLOCK, clock).is_ok();
        match this.register_buffers() {
            Ok(()) => Ok(this),
            Err(error) => this.end().and(Err(error)),
        }
    }

    /// Asks for records of chosen fields, and registers the buffer callbacks. This is done only
    /// once, since CUPTI wants that choice made while no records are on.
    fn register_buffers(&self) -> Result<(), CuptiError> {
        self.set(attribute::CHOSEN_FIELDS, true)?;
        let (request, complete) = (on_shared_request, on_shared_complete);
        call!(self.register_buffers(request, complete), "cuptiActivityRegisterCallbacks_v2")
    }

    /// Asks for whole graphs if `wanted`, and returns whether graphs are traced whole. The first
    /// tool to record decides that for all.
    pub fn negotiate_whole_graphs(&self, wanted: bool) -> bool {
        if wanted {
            let _ = self.set(attribute::WHOLE_GRAPHS, true);
        }
        let mut is_on = 0_u8;
        let value = (&raw mut is_on).cast();
        let _ =
            call!(self.get(attribute::WHOLE_GRAPHS, &mut 1, value), "cuptiActivityGetAttribute_v2");
        is_on != 0
    }

    pub fn kind_switch(&self) -> SharedKindSwitch {
        SharedKindSwitch { cupti: self.cupti, api: self.api, subscriber: self.subscriber }
    }

    pub fn switch_event_timestamps(&self, on: bool) -> Result<(), CuptiError> {
        self.set(attribute::EVENT_TIMESTAMPS, on)
    }

    pub fn dropped_records(&self) -> Result<u64, CuptiError> {
        self.ask_for_dropped().map(|()| self.dropped.take())
    }

    /// Returns whether another tool has finalized CUPTI, which ends every subscription.
    pub fn is_invalidated(&self) -> bool {
        self.ask_for_dropped().is_err()
    }

    fn ask_for_dropped(&self) -> Result<(), CuptiError> {
        let mut dropped = 0;
        call!(
            self.dropped_records(ptr::null_mut(), 0, &mut dropped),
            "cuptiActivityGetNumDroppedRecords_v2"
        )?;
        self.dropped.update(|before| before + dropped as u64);
        Ok(())
    }

    /// Switches our callbacks off. The records stay on, which they would not if we unsubscribed.
    pub fn stop_callbacks(&self) -> Result<(), CuptiError> {
        // SAFETY: the arguments are a number and CUPTI's own handle.
        let code = unsafe { (self.api.enable_all_domains)(0, self.subscriber.handle()) };
        self.cupti.check("cuptiEnableAllDomains", code)
    }

    pub fn end(self) -> Result<(), CuptiError> {
        // If CUPTI was finalized, it may have given our handle to another tool since.
        if self.is_invalidated() { Ok(()) } else { self.cupti.unsubscribe(self.subscriber) }
    }

    fn set<T>(&self, attribute: u32, mut value: T) -> Result<(), CuptiError> {
        let value = (&raw mut value).cast();
        call!(self.set(attribute, &mut size_of::<T>(), value), "cuptiActivitySetAttribute_v2")
    }
}

/// Switches the kinds of records of one subscription.
#[derive(Clone, Copy)]
pub struct SharedKindSwitch {
    cupti: &'static Cupti,
    api: &'static Functions,
    subscriber: Subscriber,
}

impl SharedKindSwitch {
    pub fn set(self, kind: u32, on: bool) -> Result<(), CuptiError> {
        const KIND: i32 = 0;
        if !on {
            return call!(self.disable(kind, ptr::null_mut()), "cuptiActivityDisable_v2");
        }
        let fields = layout::fields_of(kind).iter().map(|&(_, id, _)| id);
        let ids = Vec::from_iter([KIND].into_iter().chain(fields));
        let (size, count) = (size_of::<ActivityConfig>(), ids.len());
        let selection_size = size - size_of::<usize>();
        let mut config = ActivityConfig { size, selection_size, count, ids: ids.as_ptr() };
        call!(self.enable(kind, &mut config), "cuptiActivityEnable_v2")
    }
}

/// Returns whether no tool is subscribed. CUPTI cannot list its subscribers, but it refuses an
/// exclusive subscription while there is any other. So this tries one, and ends it at once.
pub fn has_no_subscriber(cupti: &Cupti) -> bool {
    extern "C" fn ignore(_: Handle, _: u32, _: u32, _: *const c_void) {}
    let sole = cupti.shared_api.as_ref().map(|api| subscribe(cupti, api, ignore, false));
    matches!(sole, Some(Ok(subscriber)) if cupti.unsubscribe(subscriber).is_ok())
}

fn subscribe(
    cupti: &Cupti,
    api: &Functions,
    callback: SubscriberCallback,
    allows_others: bool,
) -> Result<Subscriber, CuptiError> {
    let mut parameters = SubscriberParameters {
        size: size_of::<SubscriberParameters>(),
        name: c"gpufetto".as_ptr(),
        first_name: ptr::null_mut(),
        first_name_size: 0,
        allows_others: allows_others.into(),
        padding: [0; 7],
    };
    let mut handle = ptr::null_mut();
    let code = subscribe_safely(api.next_record as usize, || {
        // SAFETY: the pointers are valid for the call.
        unsafe { (api.subscribe)(&mut handle, callback, ptr::null_mut(), &mut parameters) }
    });
    cupti.check("cuptiSubscribe_v2", code).map(|()| Subscriber::new(handle))
}

/// Does the work of [`Cupti::record_offsets`] for a buffer of our latest subscription.
pub fn record_offsets(cupti: &Cupti, buffer: &mut [u8], offsets: &mut Vec<usize>) -> bool {
    let Some(api) = &cupti.shared_api else { return false };
    let subscriber = LATEST_SUBSCRIBER.load(Ordering::Acquire);
    // SAFETY: the buffer is valid for `len` bytes, and `cursor` is null or where CUPTI last left
    // it.
    let step =
        |start, len, cursor: &mut _| unsafe { (api.next_record)(subscriber, start, len, cursor) };
    record::walk(buffer, offsets, MAX_LIMIT_REACHED, step)
}

impl BufferInfo {
    /// Returns the offsets that the chosen fields have in this buffer's records.
    ///
    /// # Safety
    /// CUPTI passed `self` to the callback that is running.
    pub unsafe fn layouts(&self) -> Layouts {
        let mut layouts = Layouts::EMPTY;
        if self.by_kind.is_null() {
            return layouts;
        }
        // SAFETY: CUPTI's arrays have the stated lengths, and live while the callback runs. Each
        // field's entry starts with its own size, which is the distance to the next.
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
