//! Follows which ranges are open on each thread, to give every call its place in the range tree.

use super::operator_inputs::OperatorInputs;
use super::range_names::{is_internal, plain_name};
use super::range_tree::RangeNode;
use super::rows::{RangeRow, Tables};
use crate::analysis::scope::{RangePattern, Scope};
use crate::trace::activity::{Args, Interval, Name, Nanos, Operation, operator};
use crate::trace::correlate::RangeTrack;

/// An operator or a function that is shorter than this cannot say where the host was in a stall.
pub const SHORTEST_KEPT: Nanos = 200_000;

/// The open ranges of one recording. Its methods name a thread by the number from `add_thread`.
#[derive(Default)]
pub struct OpenRanges {
    threads: Vec<ThreadRanges>,
    /// The thread that launched work last, not counting autograd's own threads.
    last_launcher: Option<usize>,
    /// This says for each call of an operator with known inputs whether it has had work yet.
    operator_has_work: Vec<bool>,
}

/// The beginning of a range.
pub struct RangeStart<'a> {
    pub name: &'a str,
    pub args: &'a Args,
    pub time: Interval,
    pub is_operator: bool,
    /// The range's end will come on this track. Without a track, it ends at `time.end`.
    pub track: Option<&'a RangeTrack>,
}

/// One call of an operator with known inputs.
#[derive(Clone, Copy)]
pub struct OperatorCall {
    pub node: RangeNode,
    number: u32,
}

struct ThreadRanges {
    /// The thread's index in the tables.
    row: usize,
    /// This has the ranges of all domains together, in the order in which they began.
    open: Vec<UnendedRange>,
    is_autograd: bool,
}

struct UnendedRange {
    row: RangeRow,
    /// The domain and the lane on which the end will come, unless the end is known already.
    track: Option<(Option<Name>, u32)>,
    operator: Option<(OperatorCall, OperatorInputs)>,
}

impl OpenRanges {
    /// Takes a thread's index in the tables, and returns its number here.
    pub fn add_thread(&mut self, row: usize) -> usize {
        self.threads.push(ThreadRanges { row, open: Vec::new(), is_autograd: false });
        self.threads.len() - 1
    }

    pub fn name_thread(&mut self, thread: usize, name: &str) {
        self.threads[thread].is_autograd |= name.starts_with("pt_autograd");
    }

    #[inline]
    pub fn note_launch(&mut self, thread: usize) {
        if !self.threads[thread].is_autograd {
            self.last_launcher = Some(thread);
        }
    }

    /// Returns the innermost range at `time`. An autograd thread works for the thread that called
    /// `backward()`, so it lies inside that thread's ranges.
    #[inline]
    pub fn current(&mut self, thread: usize, time: Nanos, tables: &mut Tables) -> RangeNode {
        if let Some(node) = self.innermost(thread, time, tables) {
            return node;
        }
        match self.last_launcher {
            Some(caller) if self.threads[thread].is_autograd => {
                self.innermost(caller, time, tables).unwrap_or(RangeNode::ROOT)
            }
            _ => RangeNode::ROOT,
        }
    }

    #[inline]
    fn innermost(&mut self, thread: usize, time: Nanos, tables: &mut Tables) -> Option<RangeNode> {
        let open = &mut self.threads[thread].open;
        while let Some(ended) =
            open.pop_if(|range| range.row.has_ended && range.row.time.end <= time)
        {
            keep_if_useful(ended.row, tables);
        }
        Some(open.last()?.row.node)
    }

    pub fn begin(
        &mut self,
        thread: usize,
        RangeStart { name, args, time, is_operator, track }: RangeStart<'_>,
        scope: &Scope,
        tables: &mut Tables,
    ) {
        // Older files do not name autograd's threads, so their ranges have to give them away. For
        // work on a CPU, though, autograd runs on the calling thread itself.
        if name.starts_with("autograd::engine::") && self.last_launcher != Some(thread) {
            self.threads[thread].is_autograd = true;
        }
        let parent = self.current(thread, time.start, tables);
        let is_named = |chosen: &Option<RangePattern>| {
            chosen.as_ref().is_some_and(|chosen| {
                let plain = plain_name(name);
                // SGLang's `step[DECODE]` and `step[EXTEND]` are both called `step`.
                let stem = plain.split('[').next().unwrap_or_default();
                [name, &plain, stem].into_iter().any(|name| chosen.matches(name))
            })
        };
        let row = RangeRow {
            time,
            node: tables.ranges.child(parent, name),
            thread: self.threads[thread].row as u32,
            has_ended: track.is_none(),
            is_annotation: !is_operator && !is_internal(name),
            is_numbered_step: args.get(operator::STEP_NUMBER).is_some(),
            is_chosen_step: is_named(&scope.step),
            is_chosen_range: is_named(&scope.range),
        };
        let mut operator = None;
        if let Some(inputs) = OperatorInputs::from_args(args) {
            let number = self.operator_has_work.len() as u32;
            self.operator_has_work.push(false);
            operator = Some((OperatorCall { node: row.node, number }, inputs));
        }
        let track = track.map(|track| (track.domain.clone(), track.lane));
        self.threads[thread].open.push(UnendedRange { row, track, operator });
    }

    /// Returns the thread's innermost range, if that is an operator with known inputs.
    #[inline]
    pub fn operator(&self, thread: usize) -> Option<&(OperatorCall, OperatorInputs)> {
        self.threads[thread].open.last()?.operator.as_ref()
    }

    /// Notes that a call of an operator has work, and returns whether this is its first.
    #[inline]
    pub fn note_work(&mut self, call: OperatorCall) -> bool {
        !std::mem::replace(&mut self.operator_has_work[call.number as usize], true)
    }

    pub fn end(&mut self, thread: usize, track: &RangeTrack, time: Nanos, tables: &mut Tables) {
        let open = &mut self.threads[thread].open;
        let is_on_track = |range: &UnendedRange| {
            let own = range.track.as_ref();
            own.is_some_and(|(domain, lane)| *domain == track.domain && *lane == track.lane)
        };
        if let Some(index) = open.iter().rposition(is_on_track) {
            let row = open.remove(index).row;
            let time = Interval::new(row.time.start, time.max(row.time.start));
            keep_if_useful(RangeRow { time, has_ended: true, ..row }, tables);
        }
    }

    /// Closes what is still open. A range that never ended lasts until `recording_end`.
    pub fn finish(self, recording_end: Nanos, tables: &mut Tables) {
        for thread in &self.threads {
            tables.threads[thread.row].is_autograd |= thread.is_autograd;
        }
        for UnendedRange { mut row, .. } in self.threads.into_iter().flat_map(|thread| thread.open)
        {
            if !row.has_ended {
                row.time.end = recording_end;
            }
            keep_if_useful(row, tables);
        }
    }
}

fn keep_if_useful(row: RangeRow, tables: &mut Tables) {
    let may_be_step = row.is_chosen_step || tables.ranges.step_marker(row.node).is_some();
    let is_collective = Operation::on_host(tables.ranges.name(row.node)).is_some();
    let is_wanted = may_be_step || is_collective || row.is_annotation || row.is_chosen_range;
    if is_wanted || row.time.duration() >= SHORTEST_KEPT {
        let process = tables.threads[row.thread as usize].process;
        tables.processes[process].has_host_collectives |= is_collective;
        tables.processes[process].ranges.push(row);
    }
}
