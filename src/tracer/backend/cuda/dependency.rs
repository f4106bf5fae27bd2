//! Reads from a CUDA call's parameters which streams, events and contexts it uses. That says what
//! the call records or waits for.
#![allow(unsafe_code)]

use super::callbacks::CallData;
use super::cupti::{Cupti, Handle};
use super::decode::stream_id;
use super::driver::Driver;
use crate::trace::activity::{Api, Dependency, EventId, Role, StreamId};
use crate::tracer::backend::registry::ApiFunction;

/// `CU_STREAM_PER_THREAD`.
const PER_THREAD_STREAM: Handle = std::ptr::without_provenance_mut(2);

/// Returns the handle by which any function knows the stream that `function` was given as `stream`.
/// The two differ for a null stream, which some functions take to be the thread's own.
pub fn stream_meant_by(function: &ApiFunction, stream: Handle) -> Handle {
    if stream.is_null() && function.per_thread_stream { PER_THREAD_STREAM } else { stream }
}

/// The parameters of a call that has succeeded, but has not yet returned to the program. The
/// handles among them are therefore valid.
pub struct CallParameters<'a> {
    cupti: &'a Cupti,
    function: &'a ApiFunction,
    data: &'a CallData,
}

impl<'a> CallParameters<'a> {
    /// # Safety
    /// CUPTI passed `data` to the running callback, for the exit of a successful call of
    /// `function`.
    pub unsafe fn new(cupti: &'a Cupti, function: &'a ApiFunction, data: &'a CallData) -> Self {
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
            Role::StreamMemoryOperation => Dependency::StreamMemoryOperation(self.stream_id()?),
            Role::LaunchGraph => Dependency::LaunchGraph(self.stream_id()?),
            _ => return None,
        })
    }

    /// Returns whether the call's stream is being captured.
    pub fn is_captured(&self) -> bool {
        let (Some(driver), Some(stream)) = (Driver::known(), self.stream()) else { return false };
        // SAFETY: the stream is live, since the call has just succeeded with it.
        unsafe { driver.is_capturing(stream_meant_by(self.function, stream)) == Some(true) }
    }

    fn stream(&self) -> Option<Handle> {
        match self.function.call.role {
            Role::StreamWaitEvent | Role::StreamMemoryOperation | Role::SynchronizeStream => {
                self.handle(0)
            }
            Role::RecordEvent | Role::LaunchGraph => self.handle(1),
            _ => None,
        }
    }

    fn stream_id(&self) -> Option<StreamId> {
        let per_thread = self.function.per_thread_stream;
        // SAFETY: the stream is live, since the call has just succeeded with it.
        unsafe { self.cupti.stream_id(self.data.context, self.stream()?, per_thread) }
            .map(stream_id)
    }

    fn event(&self, index: usize) -> Option<EventId> {
        Some(EventId(self.handle(index)?.addr() as u64))
    }

    /// Returns the id of the context that the call names, or else of the thread's current context.
    ///
    /// The runtime's manual calls an execution context opaque. As measured with CUDA 13.5, it is the
    /// driver's handle, and CUPTI gives its id.
    fn context(&self) -> Option<u32> {
        let name = &*self.function.call.name;
        let names_one = name.contains("Ctx") && name != "cuCtxSynchronize";
        let named = if names_one { self.handle(0) } else { None };
        let handle = match named {
            Some(handle) if !handle.is_null() => handle,
            _ => return Some(self.data.context_id),
        };
        // SAFETY: the context is live, since the call has just succeeded with it.
        unsafe {
            let is_green = name.starts_with("cuGreen");
            let context = if is_green { Driver::known()?.context_of(handle)? } else { handle };
            self.cupti.context_id(context)
        }
    }

    /// Returns the call's parameter at `index`, which is a handle.
    fn handle(&self, index: usize) -> Option<Handle> {
        let parameters = self.data.parameters;
        if parameters.is_null() {
            return None;
        }
        // SAFETY: a function gets one of the roles above only by its exact name, and the parameters
        // of each such function start with the handles that are read for its role.
        Some(unsafe { *parameters.add(index) })
    }
}
