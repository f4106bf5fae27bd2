//! Turns the Python calls that another profiler has traced into samples with exact times.
//!
//! Only long calls are in the tables, and the time of a shorter one stays with its caller. So there
//! are at most two samples for each row of `function_calls`.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::call_tree::CallTree;
use super::host_samples::SampleRow;
use super::host_spans::FunctionCallRow;
use super::rows::{Tables, ThreadRow};
use crate::trace::activity::{Callsites, Frame, Interval, Nanos, Obstacle, Stack};
use crate::trace::correlate::parse_python_call;

/// PyTorch's profiler puts a slice of this name among the Python calls for each collection.
const PYTHON_GC: &str = "Python GC";

/// What a call adds to its thread's samples. A built-in function adds nothing.
enum PythonCall {
    Function(Frame),
    Collection,
}

/// Adds the samples of the threads that can make a launch late.
pub fn sample_python_calls(tables: &mut Tables) {
    let Tables { processes, threads, functions, stacks, .. } = tables;
    let kinds = Vec::from_iter(functions.keys().map(|name| match parse_python_call(name) {
        Some(frame) => Some(PythonCall::Function(frame)),
        None if **name == *PYTHON_GC => Some(PythonCall::Collection),
        None => None,
    }));
    for process in processes {
        let mut by_thread = BTreeMap::<u32, Vec<_>>::new();
        for call in &process.function_calls {
            if let Some(kind) = &kinds[call.function as usize] {
                by_thread.entry(call.thread).or_default().push((call, kind));
            }
        }
        // XLA gives Python's threads numbers of its own, so the busiest is taken for the main one.
        if !by_thread.keys().any(|&thread| can_delay_launches(&threads[thread as usize]))
            && let Some((&busiest, _)) = by_thread.iter().max_by_key(|(_, calls)| calls.len())
        {
            threads[busiest as usize].is_main = true;
        }
        by_thread.retain(|&thread, _| can_delay_launches(&threads[thread as usize]));
        for (thread, mut calls) in by_thread {
            calls.sort_by_key(|(call, _)| (call.time.start, Reverse(call.time.end)));
            let mut sampler = CallSampler::new(thread, stacks, &mut process.samples);
            calls.into_iter().for_each(|(call, kind)| sampler.enter(call, kind));
            sampler.sample_until(Nanos::MAX);
        }
    }
}

fn can_delay_launches(thread: &ThreadRow) -> bool {
    thread.launches_kernels || thread.is_main || thread.is_autograd
}

/// Follows the calls of one thread.
struct CallSampler<'a> {
    thread: u32,
    /// The calls are listed from the outermost to the innermost.
    open: Vec<OpenCall>,
    sampled_until: Nanos,
    callsites: Callsites,
    stacks: &'a mut CallTree,
    samples: &'a mut Vec<SampleRow>,
}

#[derive(Clone)]
struct OpenCall {
    end: Nanos,
    stack: Option<Stack>,
    obstacle: Option<Obstacle>,
}

impl<'a> CallSampler<'a> {
    fn new(thread: u32, stacks: &'a mut CallTree, samples: &'a mut Vec<SampleRow>) -> Self {
        let callsites = Callsites::default();
        Self { thread, open: Vec::new(), sampled_until: 0, callsites, stacks, samples }
    }

    fn enter(&mut self, call: &FunctionCallRow, kind: &PythonCall) {
        self.sample_until(call.time.start);
        let outermost = OpenCall { end: Nanos::MAX, stack: None, obstacle: None };
        let mut open = self.open.last().cloned().unwrap_or(outermost);
        // A profiler's rounding can make a call outlast its caller.
        open.end = open.end.min(call.time.end);
        match kind {
            PythonCall::Function(frame) => {
                open.stack = Some(self.callsites.inside(open.stack.as_ref(), frame));
            }
            PythonCall::Collection => open.obstacle = Some(Obstacle::GarbageCollection),
        }
        self.open.push(open);
        self.sampled_until = call.time.start;
    }

    /// Gives each moment before `now` to the innermost call that was open then.
    fn sample_until(&mut self, now: Nanos) {
        while let Some(innermost) = self.open.last() {
            let end = innermost.end.min(now);
            if self.sampled_until < end {
                self.samples.push(SampleRow {
                    time: Interval::new(self.sampled_until, end),
                    thread: self.thread,
                    stack: self.stacks.add(innermost.stack.as_ref()),
                    state: None,
                    system_call: None,
                    obstacle: innermost.obstacle,
                    gil_holder: None,
                    is_throttled: false,
                    is_traced_call: true,
                });
                self.sampled_until = end;
            }
            if innermost.end > now {
                break;
            }
            self.open.pop();
        }
    }
}
