//! Says where the host was during a stall: in which ranges or functions, or else between which
//! two of its calls.

use std::cmp::Reverse;

use rustc_hash::FxHashSet;

use super::suspect::Suspect;
use super::waste::{Blame, MIN_STALL, Waste};
use crate::analysis::tables::call_tree::StackId;
use crate::analysis::tables::meanings::{Meaning, Meanings};
use crate::analysis::tables::range_names::StepMarker;
use crate::analysis::tables::range_tree::RangeNode;
use crate::analysis::tables::rows::{CallRow, ProcessRow, RangeRow, Tables};
use crate::trace::activity::{Interval, Nanos};

/// This bounds the work for one stall, in a trace whose ranges or calls are absurdly dense.
const MAX_SEARCHED: usize = 1 << 14;
/// A span with one of these meanings says more about a stall than any span inside it.
const TELLING: [Meaning; 4] = [
    Meaning::Compilation,
    Meaning::GarbageCollection,
    Meaning::HostCommunication,
    Meaning::WaitingForResult,
];

/// Describes the stalls of one process.
pub struct StallPlaces<'a> {
    tables: &'a Tables,
    process: &'a ProcessRow,
    /// These are the ranges and functions that are long enough to explain a stall, by their starts.
    spans: Vec<(Interval, Suspect)>,
    step_length: Nanos,
}

/// Where the host was during one stall.
pub struct StallPlace {
    /// Each of these spans explains the part of the stall that the ones before it leave.
    pub named: Vec<(Interval, Blame)>,
    /// This is for the rest.
    pub unnamed: Blame,
}

impl<'a> StallPlaces<'a> {
    pub fn new(tables: &'a Tables, process: &'a ProcessRow, step_length: Nanos) -> Self {
        // JAX may leave its launches to other threads, and gloo runs its collectives on its own.
        let calls_jax =
            |range: &&RangeRow| tables.ranges.name(range.node).starts_with("PjitFunction");
        let jax_threads =
            FxHashSet::from_iter(process.ranges.iter().filter(calls_jax).map(|range| range.thread));
        let is_on_path = |thread: u32, meanings: Meanings| {
            tables.threads[thread as usize].launches_kernels
                || jax_threads.contains(&thread)
                || meanings.has(Meaning::HostCommunication)
                || meanings.has(Meaning::GarbageCollection)
        };
        let mut spans = Vec::new();
        for range in process.ranges.iter().filter(|row| row.time.duration() >= MIN_STALL / 4) {
            let is_step = range.is_chosen_step
                || range.is_numbered_step
                || tables
                    .ranges
                    .step_marker(range.node)
                    .is_some_and(|by| by != StepMarker::Optimizer);
            if !is_step && is_on_path(range.thread, tables.ranges.own_meanings(range.node)) {
                spans.push((range.time, Suspect::Range(range.node)));
            }
        }
        for call in &process.function_calls {
            let function = &tables.functions[call.function as usize];
            let says_something =
                !function.is_plumbing || function.meanings.has(Meaning::Compilation);
            if says_something && is_on_path(call.thread, function.meanings) {
                spans.push((call.time, Suspect::Function(call.function)));
            }
        }
        spans.sort_by_key(|&(time, _)| time.start);
        Self { tables, process, spans, step_length }
    }

    /// `stall` ends where the launch of the next kernel returned.
    pub fn of(&self, stall: Interval) -> StallPlace {
        let (since_last_kernel, stacks) = self.calls_before(stall);
        let blame = |suspect: Suspect| Blame {
            stack_before: stacks[0],
            stack: stacks[1],
            ..Blame::on_host(Waste::of_stall(suspect.own_meanings(self.tables)), suspect)
        };
        // A span that is much longer than the stall says where it was, but not what it was.
        let longest = since_last_kernel.saturating_mul(2);
        let overlap = |time: Interval| time.intersection(stall).duration();
        let mut named = Vec::from_iter(self.spans_near(stall, longest));
        named.retain(|&(time, _)| overlap(time) >= stall.duration() / 10);
        // A span whose name means something comes first, and then the innermost one that has most
        // of the stall. For the rest of it, the outer ones say more.
        named.sort_by_key(|&(time, suspect)| {
            let meanings = suspect.own_meanings(self.tables);
            let is_telling = TELLING.into_iter().any(|meaning| meanings.has(meaning));
            let has_most = overlap(time) > stall.duration() / 4 * 3;
            (
                !is_telling,
                if has_most { time.duration() } else { Nanos::MAX },
                Reverse(time.duration()),
            )
        });
        // A range around many steps would say nothing.
        let mut near =
            self.spans_near(stall, self.step_length.max(stall.duration()).saturating_mul(2));
        let around = near.find_map(|(time, suspect)| match suspect {
            Suspect::Range(range) if overlap(time) == stall.duration() => Some(range),
            _ => None,
        });
        StallPlace {
            named: named.into_iter().map(|(time, suspect)| (time, blame(suspect))).collect(),
            unnamed: blame(Suspect::Unrecorded(around.unwrap_or(RangeNode::ROOT))),
        }
    }

    /// Returns the spans of up to this length that may reach into `stall`, the latest first.
    fn spans_near(
        &self,
        stall: Interval,
        longest: Nanos,
    ) -> impl Iterator<Item = (Interval, Suspect)> {
        let begun = &self.spans[..self.spans.partition_point(|(time, _)| time.start < stall.end)];
        let latest_first = begun.iter().rev().take(MAX_SEARCHED).copied();
        let near = latest_first
            .take_while(move |(time, _)| time.start >= stall.start.saturating_sub(longest));
        near.filter(move |(time, _)| time.duration() <= longest)
    }

    /// Returns how long the host had launched no kernel when `stall` ended. Also returns the stacks
    /// of the two calls between which most of the stall lies, or roots if there are no such two.
    fn calls_before(&self, stall: Interval) -> (Nanos, [StackId; 2]) {
        let (tables, calls) = (self.tables, &self.process.calls);
        let is_launchers =
            |call: &&CallRow| !call.is_nested && tables.thread_of(call).launches_kernels;
        let (begun, later) =
            calls.split_at(calls.partition_point(|call| call.time.start < stall.end));
        let mut after = later.iter().take(MAX_SEARCHED).find(is_launchers);
        let (mut longest, mut stacks) = (stall.duration() / 2, [StackId::ROOT; 2]);
        let mut last_kernel = stall.start;
        for before in begun.iter().rev().take(MAX_SEARCHED).filter(is_launchers) {
            let end = after.map_or(stall.end, |after| after.time.start).max(before.time.end);
            let silence = stall.intersection(Interval::new(before.time.end, end)).duration();
            if silence > longest {
                longest = silence;
                stacks = [before.stack, after.map_or(StackId::ROOT, |after| after.stack)];
            }
            let launches = tables.work_at(before.work).is_some_and(|work| tables.is_kernel(work));
            if launches && before.time.start <= stall.start {
                last_kernel = before.time.start;
                break;
            }
            after = Some(before);
        }
        (stall.end - last_kernel, stacks)
    }
}
