//! Follows ranges, to tell which range owns which work. It also emits each range's shadows, which
//! are the copies of the range that lie over its work on the GPU's streams.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::graph_nodes::GraphNodes;
use super::item::{Item, RangeTrack, Timeline};
use crate::trace::activity::{
    Args, Count, DeviceId, HostEvent, Name, Nanos, RangeId, StreamId, ThreadId, Work,
};

/// Perfetto nests slices 512 deep, and calls need room under the ranges.
const MAX_DEPTH: usize = 480;
/// No more ranges than this are open at once, since a program may never end its ranges.
const MAX_OPEN: usize = 16 << 10;
const MAX_ROWS_PER_THREAD: usize = 256;
/// A range is copied onto no more streams than this, since each work has to search the copies.
const MAX_STREAMS_PER_RANGE: usize = 4096;
const IDLE_THREADS_KEPT: usize = 1024;

/// The ranges that are open on all the threads of a process.
#[derive(Default)]
pub struct Ranges {
    threads: FxHashMap<ThreadId, Vec<RangeStack>>,
    /// The thread that began each open numbered range.
    numbered: FxHashMap<u64, ThreadId>,
    open: usize,
    /// The range that each graph node was captured in.
    nodes: GraphNodes<Name>,
}

/// The ranges that are open on one track, from the outermost to the innermost.
#[derive(Clone)]
struct RangeStack {
    track: RangeTrack,
    stack: Vec<OpenRange>,
    /// How many ranges are open inside the top one but were lost or were beyond the limits. Their
    /// ends must not close other ranges.
    skipped: usize,
}

#[derive(Clone)]
struct OpenRange {
    name: Name,
    began: Nanos,
    number: Option<u64>,
    /// Whether the range's beginning made it into the trace.
    is_in_trace: bool,
    /// What the row's `skipped` was when this range began.
    skipped_outside: usize,
    shadows: SmallVec<[Shadow; 1]>,
}

/// The stretch of one stream that a range's work covers.
#[derive(Clone)]
struct Shadow {
    over: (DeviceId, StreamId),
    end: Nanos,
    is_in_trace: bool,
}

impl Ranges {
    /// Returns a copy that emits ranges on their threads, and knows of no work.
    pub fn for_preview(&self) -> Self {
        let mut threads = self.threads.clone();
        for row in threads.values_mut().flatten() {
            row.stack.iter_mut().for_each(|range| range.shadows.clear());
        }
        Self {
            threads,
            numbered: self.numbered.clone(),
            open: self.open,
            nodes: GraphNodes::default(),
        }
    }

    /// Learns which open ranges `preview` got into the trace. It has followed the same events as
    /// this.
    pub fn take_over_from(&mut self, preview: &Self) {
        for (thread, rows) in &mut self.threads {
            let previewed = preview.threads.get(thread).into_iter().flatten();
            let previewed = previewed.flat_map(|row| &row.stack);
            for (range, previewed) in rows.iter_mut().flat_map(|row| &mut row.stack).zip(previewed)
            {
                range.is_in_trace = previewed.is_in_trace;
            }
        }
    }

    /// Follows an event that begins or ends ranges. An error names the count that it adds to.
    #[inline]
    pub fn follow(&mut self, event: &HostEvent, out: &mut impl Timeline) -> Result<(), Count> {
        match *event {
            HostEvent::RangeBegin { thread, time, ref id, ref name, ref args } => {
                self.begin(thread, time, id, name, args, out)?;
            }
            HostEvent::RangeEnd { thread, time, ref id, ref args } => {
                self.end(thread, time, id, args, out)?;
            }
            HostEvent::RangeGap { thread, time, ref domain, ended, begun } => {
                self.bridge_gap(thread, time, domain, [ended, begun], out);
            }
            HostEvent::NumberedRangeGap { time } => self.end_all_numbered(time, out),
            // The callers match every kind of event, and pass on only the four above.
            _ => {}
        }
        Ok(())
    }

    fn begin(
        &mut self,
        thread: ThreadId,
        time: Nanos,
        id: &RangeId,
        name: &Name,
        args: &Args,
        out: &mut impl Timeline,
    ) -> Result<(), Count> {
        if self.threads.len() > IDLE_THREADS_KEPT + self.open {
            self.threads.retain(|_, rows| rows.iter().any(|row| !row.stack.is_empty()));
        }
        let (domain, number) = match id {
            RangeId::Nested { domain } => (domain, None),
            RangeId::Numbered { domain, number } => (domain, Some(*number)),
            RangeId::Scoped { number } => (&None, Some(*number)),
        };
        let rows = self.threads.entry(thread).or_default();
        let takes_lane = matches!(id, RangeId::Numbered { .. });
        let row = row_for(rows, thread, domain, takes_lane).ok_or(Count::LostRanges)?;
        if row.stack.len() == MAX_DEPTH || self.open == MAX_OPEN {
            row.skipped += usize::from(number.is_none());
            return Err(Count::LostRanges);
        }
        let is_in_trace =
            out.emit(Item::RangeBegin { track: &row.track, time, name, args }).is_some();
        row.stack.push(OpenRange {
            name: name.clone(),
            began: time,
            number,
            is_in_trace,
            skipped_outside: std::mem::take(&mut row.skipped),
            shadows: SmallVec::new(),
        });
        if let Some(number) = number {
            self.numbered.insert(number, thread);
        }
        self.open += 1;
        Ok(())
    }

    fn end(
        &mut self,
        thread: ThreadId,
        time: Nanos,
        id: &RangeId,
        args: &Args,
        out: &mut impl Timeline,
    ) -> Result<(), Count> {
        let (row, number) = match (self.row_of(thread, id), id) {
            (Some(found), _) => found,
            (None, RangeId::Scoped { .. }) => return Ok(()),
            (None, _) => return Err(Count::UnmatchedRangeEnds),
        };
        if number.is_none() && row.skipped > 0 {
            row.skipped -= 1;
            return Ok(());
        }
        let index = row.stack.iter().rposition(|range| range.number == number);
        row.end(index.ok_or(Count::UnmatchedRangeEnds)?, time, args, out);
        self.open -= 1;
        Ok(())
    }

    /// Makes up for lost records. It ends `ended` ranges, and expects the ends of `begun` ranges
    /// that it does not know.
    fn bridge_gap(
        &mut self,
        thread: ThreadId,
        time: Nanos,
        domain: &Option<Name>,
        [ended, begun]: [u32; 2],
        out: &mut impl Timeline,
    ) {
        let id = RangeId::Nested { domain: domain.clone() };
        // If fewer than `ended` ranges are open, the rest began before the recording.
        let _ = (0..ended).try_for_each(|_| self.end(thread, time, &id, &Args::default(), out));
        if let Some(row) = row_for(self.threads.entry(thread).or_default(), thread, domain, false) {
            row.skipped += begun as usize;
        }
    }

    fn end_all_numbered(&mut self, time: Nanos, out: &mut impl Timeline) {
        for (number, thread) in self.numbered.clone() {
            let id = RangeId::Numbered { domain: None, number };
            // The range is open, so ending it cannot fail.
            let _ = self.end(thread, time, &id, &Args::default(), out);
        }
    }

    /// Returns the row that holds the range which `id` ends, and the range's number if it has one.
    fn row_of(&mut self, thread: ThreadId, id: &RangeId) -> Option<(&mut RangeStack, Option<u64>)> {
        match *id {
            RangeId::Nested { ref domain } => {
                let mut rows = self.threads.get_mut(&thread)?.iter_mut();
                Some((rows.find(|row| row.track.lane == 0 && row.track.domain == *domain)?, None))
            }
            RangeId::Numbered { number, .. } | RangeId::Scoped { number } => {
                let mut rows = self.threads.get_mut(&self.numbered.remove(&number)?)?.iter_mut();
                let holds = |open: &OpenRange| open.number == Some(number);
                Some((rows.find(|row| row.stack.iter().rev().any(holds))?, Some(number)))
            }
        }
    }

    /// Stretches every range that is open on `thread` over `work`.
    pub fn cover(&mut self, thread: ThreadId, work: &Work, out: &mut impl Timeline) {
        let over = (work.device, work.stream);
        for row in self.threads.get_mut(&thread).into_iter().flatten() {
            for range in &mut row.stack {
                if let Some(shadow) = range.shadows.iter_mut().find(|shadow| shadow.over == over) {
                    shadow.end = shadow.end.max(work.time.end);
                    continue;
                }
                if range.shadows.len() == MAX_STREAMS_PER_RANGE {
                    continue;
                }
                let track = &RangeTrack { over: Some(over), ..row.track.clone() };
                let time = work.time.start;
                let name = &range.name;
                let args = &Args::default();
                let is_in_trace = out.emit(Item::RangeBegin { track, time, name, args }).is_some();
                range.shadows.push(Shadow { over, end: work.time.end, is_in_trace });
            }
        }
    }

    /// Returns the range that `work` was captured in, or else the innermost one that is open on
    /// `thread`.
    pub fn owner(&self, thread: Option<ThreadId>, work: &Work) -> Option<&Name> {
        self.nodes.of(work).or_else(|| self.innermost(thread?))
    }

    pub fn innermost(&self, thread: ThreadId) -> Option<&Name> {
        let tops = self.threads.get(&thread)?.iter().filter_map(|row| row.stack.last());
        tops.max_by_key(|range| range.began).map(|range| &range.name)
    }

    pub fn on_graph_node(&mut self, thread: ThreadId, node: u64, original: Option<u64>) {
        let name = self.innermost(thread).cloned();
        self.nodes.add(node, original, || name);
    }

    /// Ends the shadows whose work ended before `time`. Later work on their streams gets new ones.
    pub fn end_shadows_before(&mut self, time: Nanos, out: &mut impl Timeline) {
        for RangeStack { track, stack, .. } in self.threads.values_mut().flatten() {
            for range in stack.iter_mut().rev() {
                let shadows = std::mem::take(&mut range.shadows).into_iter();
                let (idle, busy) = shadows.partition(|shadow| shadow.end < time);
                range.shadows = idle;
                range.end_shadows(track, out);
                range.shadows = busy;
            }
        }
    }

    /// Calls `visit` with each range that is open in the trace, from the outermost of each row.
    pub fn for_each_open(&self, mut visit: impl FnMut(&RangeTrack, &Name)) {
        for row in self.threads.values().flatten() {
            for range in row.stack.iter().filter(|range| range.is_in_trace) {
                visit(&row.track, &range.name);
            }
        }
    }

    /// Does what [`Self::for_each_open`] does for the shadows. Each comes with a time that is no
    /// later than the end of any shadow on its track.
    pub fn for_each_open_shadow(&self, mut visit: impl FnMut(&RangeTrack, Nanos, &Name)) {
        for row in self.threads.values().flatten() {
            let shadows = || {
                let all = row
                    .stack
                    .iter()
                    .flat_map(|it| it.shadows.iter().map(move |shadow| (it, shadow)));
                all.filter(|(_, shadow)| shadow.is_in_trace)
            };
            // An inner range's shadow never ends after that of an outer one, and comes later here.
            let ends = FxHashMap::from_iter(shadows().map(|(_, shadow)| (shadow.over, shadow.end)));
            for (range, shadow) in shadows() {
                let track = &RangeTrack { over: Some(shadow.over), ..row.track.clone() };
                visit(track, ends[&shadow.over], &range.name);
            }
        }
    }

    /// Ranges that are still open stay so on the host, where Perfetto shows
    /// them as unfinished. Their shadows end with their work.
    pub fn finish(&mut self, out: &mut impl Timeline) {
        for row in self.threads.drain().flat_map(|(_, rows)| rows) {
            row.stack.iter().rev().for_each(|range| range.end_shadows(&row.track, out));
        }
    }
}

/// Finds or adds the row for a new range. A numbered range takes the first empty lane of its
/// domain.
fn row_for<'a>(
    rows: &'a mut Vec<RangeStack>,
    thread: ThreadId,
    domain: &Option<Name>,
    numbered: bool,
) -> Option<&'a mut RangeStack> {
    let alike = |row: &RangeStack| row.track.domain == *domain && (row.track.lane > 0) == numbered;
    let found = rows.iter().position(|row| alike(row) && (!numbered || row.stack.is_empty()));
    let index = found.unwrap_or(rows.len());
    if found.is_none() && rows.len() < MAX_ROWS_PER_THREAD {
        let lane = if numbered { 1 + rows.iter().filter(|row| alike(row)).count() } else { 0 };
        let track = RangeTrack { thread, domain: domain.clone(), lane: lane as u32, over: None };
        rows.push(RangeStack { track, stack: Vec::new(), skipped: 0 });
    }
    rows.get_mut(index)
}

impl RangeStack {
    /// Ends the range at `index`. Slices on a row must nest, so any ranges inside it are cut in
    /// two.
    fn end(&mut self, index: usize, time: Nanos, args: &Args, out: &mut impl Timeline) {
        let (track, no_args) = (&self.track, &Args::default());
        for (inside, range) in self.stack[index..].iter_mut().enumerate().rev() {
            range.end_shadows(track, out);
            range.shadows.clear();
            if range.is_in_trace {
                let args = if inside == 0 { args } else { no_args };
                out.emit(Item::RangeEnd { track, time, name: &range.name, args });
            }
        }
        self.skipped += self.stack.remove(index).skipped_outside;
        for range in &mut self.stack[index..] {
            let (name, args) = (&range.name, no_args);
            range.is_in_trace = out.emit(Item::RangeBegin { track, time, name, args }).is_some();
        }
    }
}

impl OpenRange {
    fn end_shadows(&self, host: &RangeTrack, out: &mut impl Timeline) {
        for shadow in self.shadows.iter().filter(|shadow| shadow.is_in_trace) {
            let track = &RangeTrack { over: Some(shadow.over), ..host.clone() };
            let args = &Args::default();
            out.emit(Item::RangeEnd { track, time: shadow.end, name: &self.name, args });
        }
    }
}
