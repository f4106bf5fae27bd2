//! Follows which ranges are open on each thread, to give every call its place in the range tree.

use crate::analysis::tables::range_tree::{Node, plain_name};
use crate::analysis::tables::rows::{RangeRow, Tables};
use crate::analysis::timeline::view::Scope;
use crate::analysis::totals::shapes::Inputs;
use crate::trace::activity::{Args, Interval, Name, Nanos, operator};
use crate::trace::correlate::RangeTrack;

/// A shorter range cannot say where the host was during a stall.
const SHORTEST_KEPT: Nanos = 200_000;

#[derive(Default)]
pub struct OpenRanges {
    /// By thread index.
    threads: Vec<Stack>,
    /// For each process, the thread that last launched work, autograd's aside.
    callers: Vec<Option<usize>>,
    /// For each call of an operator with known inputs, whether it has had work.
    has_work: Vec<bool>,
}

/// One call of an operator with known inputs.
#[derive(Clone, Copy)]
pub struct OperatorCall {
    pub node: Node,
    number: u32,
}

#[derive(Default)]
struct Stack {
    /// The ranges of all domains together, in the order of their beginnings.
    open: Vec<OpenRange>,
    is_autograd: bool,
}

struct OpenRange {
    row: RangeRow,
    /// The domain and the lane that its end will come on. None if its end is known already.
    track: Option<(Option<Name>, u32)>,
    operator: Option<(OperatorCall, Inputs)>,
}

impl OpenRanges {
    pub fn add_thread(&mut self, process: usize) {
        self.threads.push(Stack::default());
        self.callers.resize(self.callers.len().max(process + 1), None);
    }

    pub fn name_thread(&mut self, thread: usize, name: &str) {
        self.threads[thread].is_autograd |= name.starts_with("pt_autograd");
    }

    #[inline]
    pub fn note_launch(&mut self, thread: usize, process: usize) {
        if !self.threads[thread].is_autograd {
            self.callers[process] = Some(thread);
        }
    }

    /// The innermost range at `time`. The autograd thread works for the one that called
    /// `backward()`, and so lies inside that thread's ranges.
    #[inline]
    pub fn current(&mut self, thread: usize, time: Nanos, tables: &mut Tables) -> Node {
        if let Some(node) = self.innermost(thread, time, tables) {
            return node;
        }
        match self.callers[tables.threads[thread].process] {
            Some(caller) if self.threads[thread].is_autograd => {
                self.innermost(caller, time, tables).unwrap_or_default()
            }
            _ => Node::ROOT,
        }
    }

    #[inline]
    fn innermost(&mut self, thread: usize, time: Nanos, tables: &mut Tables) -> Option<Node> {
        let open = &mut self.threads[thread].open;
        while let Some(over) =
            open.pop_if(|range| range.row.has_ended && range.row.time.end <= time)
        {
            keep(over.row, tables);
        }
        Some(open.last()?.row.node)
    }

    /// Opens a range that ends at `time.end`, or else by `end` on `track`.
    pub fn begin(
        &mut self,
        thread: usize,
        (name, time, args): (&str, Interval, &Args),
        track: Option<&RangeTrack>,
        scope: &Scope,
        tables: &mut Tables,
    ) {
        // Older files do not name the thread. On a CPU, autograd runs inside the caller's ranges.
        if name.starts_with("autograd::engine::")
            && self.callers[tables.threads[thread].process] != Some(thread)
        {
            self.threads[thread].is_autograd = true;
        }
        let parent = self.current(thread, time.start, tables);
        let is = |chosen: &Option<String>| {
            chosen.as_deref().is_some_and(|chosen| chosen == name || chosen == plain_name(name))
        };
        let row = RangeRow {
            time,
            node: tables.ranges.child(parent, name),
            thread: thread as u32,
            has_ended: track.is_none(),
            is_chosen_step: is(&scope.step)
                || scope.step.is_none() && args.get(operator::STEP_NUMBER).is_some(),
            is_chosen_range: is(&scope.range),
        };
        let operator = Inputs::among(args).map(|inputs| {
            self.has_work.push(false);
            (OperatorCall { node: row.node, number: self.has_work.len() as u32 - 1 }, inputs)
        });
        let track = track.map(|track| (track.domain.clone(), track.lane));
        self.threads[thread].open.push(OpenRange { row, track, operator });
    }

    /// The innermost range of `thread`, if that is an operator with known inputs.
    #[inline]
    pub fn operator(&self, thread: usize) -> Option<&(OperatorCall, Inputs)> {
        self.threads[thread].open.last()?.operator.as_ref()
    }

    /// Notes that an operator's call has work. Returns whether this is its first.
    #[inline]
    pub fn note_work(&mut self, call: OperatorCall) -> bool {
        !std::mem::replace(&mut self.has_work[call.number as usize], true)
    }

    pub fn end(&mut self, thread: usize, track: &RangeTrack, time: Nanos, tables: &mut Tables) {
        let open = &mut self.threads[thread].open;
        let is_on_track = |range: &OpenRange| {
            range
                .track
                .as_ref()
                .is_some_and(|(domain, lane)| (domain, *lane) == (&track.domain, track.lane))
        };
        if let Some(index) = open.iter().rposition(is_on_track) {
            let row = open.remove(index).row;
            let time = Interval::new(row.time.start, time.max(row.time.start));
            keep(RangeRow { time, has_ended: true, ..row }, tables);
        }
    }

    /// Ranges that never ended last as long as the trace.
    pub fn finish(self, tables: &mut Tables) {
        for OpenRange { mut row, .. } in self.threads.into_iter().flat_map(|stack| stack.open) {
            if !row.has_ended {
                row.time.end = tables.extent.unwrap_or_default().end;
            }
            keep(row, tables);
        }
        for process in &mut tables.processes {
            process.ranges.sort_by_key(|range| (range.time.start, range.node));
        }
    }
}

fn keep(row: RangeRow, tables: &mut Tables) {
    let may_be_step = row.is_chosen_step || tables.ranges.marker(row.node).is_some();
    if may_be_step || row.is_chosen_range || row.time.duration() >= SHORTEST_KEPT {
        let process = tables.threads[row.thread as usize].process;
        tables.processes[process].ranges.push(row);
    }
}
