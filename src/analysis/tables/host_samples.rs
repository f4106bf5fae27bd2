//! The samples of the host's threads.

use super::call_tree::StackId;
use crate::trace::activity::{Interval, Obstacle, ThreadState};

/// What one thread was doing for a while.
#[derive(Clone, Copy)]
pub struct SampleRow {
    pub time: Interval,
    pub thread: u32,
    pub stack: StackId,
    pub state: Option<ThreadState>,
    /// This is an index into the tables' names of system calls.
    pub system_call: Option<u32>,
    pub obstacle: Option<Obstacle>,
    /// This is an index into the tables' threads.
    pub gil_holder: Option<u32>,
    pub is_throttled: bool,
    /// This is true for a part of a traced call. Its times are exact, but its lines are only those
    /// at which its functions begin.
    pub is_traced_call: bool,
}
