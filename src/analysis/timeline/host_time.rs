//! The times in which the trace says outright what kept the host from launching: the tracer, an
//! obstacle such as the GIL, a slow call into the driver, or a data loader.

use super::host_code::HostCode;
use super::suspect::Suspect;
use super::tracing_cost;
use super::waste::{Blame, Waste};
use crate::analysis::interval_map::IntervalMap;
use crate::analysis::tables::call_tree::StackId;
use crate::analysis::tables::kinds::SetupCall;
use crate::analysis::tables::meanings::Meaning;
use crate::analysis::tables::range_tree::RangeNode;
use crate::analysis::tables::rows::{CallRow, ProcessRow, Tables};
use crate::trace::activity::{Interval, MILLISECOND, Nanos};

/// A call usually takes microseconds. One that keeps the GPU waiting for this long is itself slow.
const MIN_SLOW_CALL: Nanos = MILLISECOND / 4;

/// Each of the first four counts only where the ones before it have nothing.
pub struct HostTime<'a> {
    overheads: IntervalMap<Blame>,
    pub code: HostCode<'a>,
    /// The second part is the call's thread, if the call matters only to that thread's launches.
    calls: IntervalMap<(Blame, Option<u32>)>,
    loaders: IntervalMap<Suspect>,
    /// These calls blocked the host although they are no synchronizations, in order of start.
    pub blocking_calls: Vec<(&'a CallRow, Waste)>,
}

impl<'a> HostTime<'a> {
    pub fn new(tables: &'a Tables, process: &'a ProcessRow) -> Self {
        let (mut calls, mut blocking_calls) = (Vec::new(), Vec::new());
        for call in process.calls.iter().filter(|call| tables.thread_of(call).launches_kernels) {
            let copy = tables.work_at(call.work);
            let copy = copy.filter(|copy| copy.is_large() && tables.type_of(copy).is_pageable());
            if let Some(setup) = tables.call_type_of(call).setup {
                let waste = match setup {
                    SetupCall::Allocation => Waste::Allocation,
                    SetupCall::ModuleLoad => Waste::ModuleLoad,
                };
                calls.push((call.time, (Blame::on_call(waste, call), None)));
                blocking_calls.push((call, waste));
            } else if let Some(copy) = copy {
                calls.push((call.time, (Blame::on_work(Waste::PageableCopy, copy), None)));
            } else if !call.is_nested {
                if let Some(tracing) = tracing_cost::of_graph_launch(tables, call) {
                    calls.push((tracing, (Blame::on_call(Waste::Tracer, call), None)));
                }
                if call.time.duration() >= MIN_SLOW_CALL {
                    let blame = Blame::on_call(Waste::SlowCall, call);
                    calls.push((call.time, (blame, Some(call.thread))));
                }
            }
        }
        Self {
            overheads: overheads(tables, process),
            code: HostCode::new(tables, process),
            calls: IntervalMap::new(calls),
            loaders: loaders(tables, process),
            blocking_calls,
        }
    }

    /// Calls `visit` with each part of `time` in order, and with what is to blame if that is known.
    /// `launcher` is the thread that was late.
    #[inline]
    pub fn split(
        &self,
        time: Interval,
        launcher: Option<u32>,
        mut visit: impl FnMut(Interval, Option<Blame>),
    ) {
        self.overheads.split(time, |time, overhead| {
            if overhead.is_some() {
                return visit(time, overhead);
            }
            self.code.split_by_obstacle(time, launcher, |time, obstacle| match obstacle {
                Some(_) => visit(time, obstacle),
                None => self.split_by_call_or_loader(time, launcher, &mut visit),
            });
        });
    }

    #[inline]
    fn split_by_call_or_loader(
        &self,
        time: Interval,
        launcher: Option<u32>,
        visit: &mut impl FnMut(Interval, Option<Blame>),
    ) {
        self.calls.split(time, |time, call| match call {
            Some((blame, None)) => visit(time, Some(blame)),
            Some((blame, thread)) if thread == launcher && time.duration() >= MIN_SLOW_CALL => {
                visit(time, Some(blame));
            }
            _ => self.loaders.split(time, |time, loader| {
                let Some(loader) = loader else { return visit(time, None) };
                let blame = Blame::on_host(Waste::InputStall, loader);
                self.code
                    .split_by_code(time, launcher, blame, |time, blame| visit(time, Some(blame)));
            }),
        });
    }
}

fn overheads(tables: &Tables, process: &ProcessRow) -> IntervalMap<Blame> {
    IntervalMap::new(process.overheads.iter().map(|overhead| {
        let begun = process.calls.partition_point(|call| call.time.start <= overhead.time.start);
        let call = process.calls[..begun].last().filter(|call| call.time.end >= overhead.time.end);
        let call = call.filter(|call| tables.thread_of(call).launches_kernels);
        let blame = Blame {
            waste: if overhead.is_module_load { Waste::ModuleLoad } else { Waste::Tracer },
            suspect: Suspect::Overhead {
                name: overhead.name,
                call_type: call.map(|call| call.call_type),
                range: call.map_or(RangeNode::ROOT, |call| call.range),
            },
            stack: call.map_or(StackId::ROOT, |call| call.stack),
            stack_before: StackId::ROOT,
            sample: None,
        };
        (overhead.time, blame)
    }))
}

fn loaders(tables: &Tables, process: &ProcessRow) -> IntervalMap<Suspect> {
    let mut loaders = Vec::new();
    for (time, thread, suspect) in Suspect::host_spans(process) {
        if suspect.own_meanings(tables).has(Meaning::Loading)
            && tables.threads[thread as usize].launches_kernels
        {
            loaders.push((time, suspect));
        }
    }
    loaders.sort_by_key(|&(time, _)| time.start);
    IntervalMap::new(loaders)
}
