//! Which calls went into a graph under capture, and so reached no GPU.

use crate::trace::activity::{Call, Role, ThreadId};

/// No more captures than this are followed at once, since their ends may have been lost.
const MAX_OPEN: usize = 256;

/// The graph captures that are under way. They matter only for sources that do not say whether a
/// call was captured. A capture is then taken to hold the calls of the thread that began it.
#[derive(Clone, Default)]
pub struct Captures {
    begun_by: Vec<ThreadId>,
}

impl Captures {
    pub fn follow(&mut self, call: &Call) {
        match call.role {
            Role::BeginCapture if call.status == 0 && self.begun_by.len() < MAX_OPEN => {
                self.begun_by.push(call.thread);
            }
            // A capture also ends when ending it fails, and another thread may end it.
            Role::EndCapture if !self.begun_by.is_empty() => {
                let own = self.begun_by.iter().rposition(|&thread| thread == call.thread);
                self.begun_by.remove(own.unwrap_or(0));
            }
            _ => {}
        }
    }

    /// Returns whether `call` went into a graph.
    pub fn holds(&self, call: &Call) -> bool {
        call.is_captured.unwrap_or_else(|| self.begun_by.contains(&call.thread))
    }

    /// Returns whether `call` may have gone into a graph. A thread can launch into another thread's
    /// capture, as PyTorch's backward pass does.
    pub fn may_hold(&self, call: &Call) -> bool {
        call.is_captured.unwrap_or(!self.begun_by.is_empty())
    }
}
