//! The samples of the host's threads, and the Python calls that stand in for them.

use std::cmp::Reverse;

use super::call_tree::{CallTree, SourceLine, StackId};
use super::host_spans::{FunctionCallRow, Functions};
use crate::trace::activity::{Interval, MAX_FRAMES, Nanos, Obstacle, ThreadState};

/// PyTorch's profiler puts a slice of this name among the Python calls for each collection.
const PYTHON_GC: &str = "Python GC";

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

/// Turns the long Python calls that another profiler has traced into samples with exact times.
///
/// The time of a shorter call stays with its caller, so there are at most two samples for each row
/// of `function_calls`. Only the threads that can make a launch late get any.
pub fn sample_python_calls(
    calls: &[FunctionCallRow],
    functions: &Functions,
    can_delay_launches: impl Fn(u32) -> bool,
    stacks: &mut CallTree,
) -> Vec<SampleRow> {
    let mut calls = Vec::from_iter(calls.iter().filter(|call| can_delay_launches(call.thread)));
    calls.sort_by_key(|call| (call.thread, call.time.start, Reverse(call.time.end)));
    let mut open = OpenCalls::default();
    for of_thread in calls.chunk_by(|one, next| one.thread == next.thread) {
        for call in of_thread {
            let (name, function) =
                functions.get_index(call.function as usize).expect("the tables made this index");
            if function.source.is_some() || **name == *PYTHON_GC {
                open.enter(call, function.source.as_ref(), stacks);
            }
        }
        open.sample_until(Nanos::MAX);
    }
    open.samples
}

/// Follows the calls of one thread after the other.
#[derive(Default)]
struct OpenCalls {
    /// Each open call is kept as the sample of its whole time, from the outermost to the innermost.
    calls: Vec<SampleRow>,
    sampled_until: Nanos,
    samples: Vec<SampleRow>,
}

impl OpenCalls {
    /// `source` is `None` for a garbage collection, which has no frame of its own.
    fn enter(
        &mut self,
        call: &FunctionCallRow,
        source: Option<&SourceLine>,
        stacks: &mut CallTree,
    ) {
        self.sample_until(call.time.start);
        if self.calls.len() == MAX_FRAMES {
            return;
        }
        let mut row = self.calls.last().copied().unwrap_or(SampleRow {
            time: call.time,
            thread: call.thread,
            stack: StackId::ROOT,
            state: None,
            system_call: None,
            obstacle: None,
            gil_holder: None,
            is_throttled: false,
            is_traced_call: true,
        });
        // A profiler's rounding can make a call outlast its caller.
        row.time = row.time.intersection(call.time);
        match source {
            Some(source) => row.stack = stacks.child(row.stack, source.clone()),
            None => row.obstacle = Some(Obstacle::GarbageCollection),
        }
        self.calls.push(row);
        self.sampled_until = call.time.start;
    }

    /// Gives each moment before `now` to the innermost call that was open then.
    fn sample_until(&mut self, now: Nanos) {
        while let Some(&innermost) = self.calls.last() {
            let end = innermost.time.end.min(now);
            if self.sampled_until < end {
                let time = Interval::new(self.sampled_until, end);
                self.samples.push(SampleRow { time, ..innermost });
                self.sampled_until = end;
            }
            if innermost.time.end > now {
                break;
            }
            self.calls.pop();
        }
    }
}
