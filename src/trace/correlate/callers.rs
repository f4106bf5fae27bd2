//! What each thread is in the middle of, which decides whether its calls reach a GPU.

use super::captures::Captures;
use super::recent::Recent;
use crate::trace::activity::{Call, CorrelationId, Nanos, ThreadId};

/// Follows each thread's calls, to tell which of them can be expected to launch work.
#[derive(Clone, Default)]
pub struct Callers {
    pub captures: Captures,
    /// Each thread's latest call, inside which a runtime may go on to call its driver.
    outer: Recent<ThreadId, OuterCall, 1024>,
}

#[derive(Clone)]
struct OuterCall {
    correlation: Option<CorrelationId>,
    end: Nanos,
    launches: bool,
}

impl Callers {
    #[inline]
    pub fn expects_work(&self, call: &Call) -> bool {
        call.role.launches()
            && call.status == 0
            && !self.captures.holds(call)
            && !self.is_nested(call)
    }

    /// Returns whether `call` is the driver call that a runtime call, already seen, made to do its
    /// work.
    #[inline]
    pub fn is_nested(&self, call: &Call) -> bool {
        call.correlation.is_some()
            && self.around(call).is_some_and(|outer| outer.correlation == call.correlation)
    }

    #[inline]
    pub fn follow(&mut self, call: &Call) {
        let launches = call.role.launches();
        // A launch stays the outer call, since it may make other driver calls before it launches.
        if launches || !self.around(call).is_some_and(|outer| outer.launches) {
            let outer = OuterCall { correlation: call.correlation, end: call.time.end, launches };
            self.outer.insert(call.thread, outer);
        }
        self.captures.follow(call);
    }

    pub fn end_of_last_call(&self, thread: ThreadId) -> Option<Nanos> {
        Some(self.outer.get(&thread)?.end)
    }

    /// Returns the earlier call of the same thread that `call` lies inside, if there is one.
    #[inline]
    fn around(&self, call: &Call) -> Option<&OuterCall> {
        self.outer.get(&call.thread).filter(|outer| call.time.end <= outer.end)
    }
}
