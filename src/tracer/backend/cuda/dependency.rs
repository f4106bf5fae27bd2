//! The streams, events and contexts that a CUDA call names.
#![allow(unsafe_code)]

use std::ptr;

use super::callbacks::CallData;
use super::cupti::{Cupti, Handle};
use super::decode::stream_id;
use super::driver::Driver;
use crate::trace::activity::{Api, Dependency, EventId, Role, StreamId};
use crate::tracer::backend::registry::Function;

/// The parameters of a call that has accepted them, and has not returned yet.
pub struct Parameters<'a> {
    cupti: &'a Cupti,
    function: &'a Function,
    data: &'a CallData,
}

impl<'a> Parameters<'a> {
    /// # Safety
    /// `data` is CUPTI's for the exit of a successful call of `function`.
    pub unsafe fn new(cupti: &'a Cupti, function: &'a Function, data: &'a CallData) -> Self {
        Self { cupti, function, data }
    }

    pub fn dependency(&self) -> Option<Dependency> {
        let api = Api::Cuda;
        Some(match self.function.call.role {
            Role::RecordEvent => {
                Dependency::RecordEvent { event: self.event(0)?, stream: self.stream_id()? }
            }
            Role::StreamWaitEvent => {
                Dependency::StreamWaitEvent { stream: self.stream_id()?, event: self.event(1)? }
            }
            Role::RecordContextEvent => Dependency::RecordContextEvent {
                event: self.event(1)?,
                api,
                context: self.context()?,
            },
            Role::ContextWaitEvent => Dependency::ContextWaitEvent {
                api,
                context: self.context()?,
                event: self.event(1)?,
            },
            Role::SynchronizeEvent => Dependency::SynchronizeEvent(self.event(0)?),
            Role::SynchronizeStream => Dependency::SynchronizeStream(self.stream_id()?),
            Role::SynchronizeDevice => {
                Dependency::SynchronizeContext { api, context: self.context()? }
            }
            Role::LaunchGraph => Dependency::LaunchGraph(self.stream_id()?),
            _ => return None,
        })
    }

    /// Whether the call names a stream that is being captured.
    pub fn is_captured(&self) -> bool {
        const PER_THREAD: Handle = ptr::without_provenance_mut(2);
        let (Some(driver), Some(stream)) = (Driver::known(), self.stream()) else { return false };
        let is_own = stream.is_null() && self.function.per_thread_stream;
        // SAFETY: the call has accepted the stream.
        unsafe { driver.is_capturing(if is_own { PER_THREAD } else { stream }) }
    }

    fn stream(&self) -> Option<Handle> {
        match self.function.call.role {
            Role::StreamWaitEvent | Role::SynchronizeStream => self.handle(0),
            Role::RecordEvent | Role::LaunchGraph => self.handle(1),
            _ => None,
        }
    }

    fn stream_id(&self) -> Option<StreamId> {
        let per_thread = self.function.per_thread_stream;
        // SAFETY: the call has accepted the stream.
        unsafe { self.cupti.stream_id(self.data.context, self.stream()?, per_thread) }
            .map(stream_id)
    }

    fn event(&self, index: usize) -> Option<EventId> {
        Some(EventId(self.handle(index)?.addr() as u64))
    }

    /// The context that the call names, else the thread's current one.
    fn context(&self) -> Option<u32> {
        let name = &*self.function.call.name;
        let names_one = name.contains("Ctx") && name != "cuCtxSynchronize";
        let named = names_one.then(|| self.handle(0)).flatten().filter(|handle| !handle.is_null());
        let Some(handle) = named else { return Some(self.data.context_id) };
        // SAFETY: the call has accepted the context.
        unsafe {
            let is_green = name.starts_with("cuGreen");
            let context = if is_green { Driver::known()?.context_of(handle)? } else { handle };
            self.cupti.context_id(context)
        }
    }

    fn handle(&self, index: usize) -> Option<Handle> {
        let parameters = self.data.parameters;
        // SAFETY: these roles are given by exact name, to functions whose parameters start
        // with the handles that are read for them.
        (!parameters.is_null()).then(|| unsafe { *parameters.add(index) })
    }
}
