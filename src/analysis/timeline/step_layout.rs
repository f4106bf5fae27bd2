//! Turns the times at which the host made steps into the times that count as those steps' own.
//!
//! A step ends when the host has left it and the GPU has finished its work, and what follows it
//! begins there. So steps are true however far the host runs ahead, and every recorded moment
//! belongs to one step or to one interlude.

use rustc_hash::FxHashMap;

use super::phases::{Interlude, Phase};
use super::view::{View, WorkList};
use crate::analysis::interval_map::IntervalMap;
use crate::analysis::statistics::quantile;
use crate::trace::activity::{Interval, MILLISECOND, Nanos};

/// If the first work waits for this long after its launch, unrecorded work was ahead of it.
const MIN_UNSEEN_BACKLOG: Nanos = MILLISECOND / 2;

/// The steps of one worker, and what interrupted them.
#[derive(Default)]
pub struct Layout {
    /// Each entry has the time in which a step's calls were made, and the step's own time.
    pub steps: Vec<(Interval, Interval)>,
    pub interludes: Vec<Interlude>,
}

/// A stretch of the host's time that lies in one step, and in at most one interruption.
struct Piece {
    on_host: Interval,
    /// The pieces of one step have the same number.
    step: usize,
    phase: Option<Phase>,
    launches: usize,
    work_end: Nanos,
}

impl Layout {
    /// `steps` has the times on the host of the worker's steps, in order. A step that reaches across
    /// a pause in the recording was recorded only in part, and is left out.
    pub fn new(
        view: &View<'_>,
        list: &WorkList,
        steps: &[Interval],
        interruptions: &IntervalMap<Phase>,
    ) -> Self {
        let mut layout = Self::default();
        let mut whole = steps.to_vec();
        whole.retain(|step| list.window_at(step.start) == list.window_at(step.end));
        let in_one_window = |one: &Interval, next: &Interval| {
            list.window_at(one.start) == list.window_at(next.start)
        };
        for steps in whole.chunk_by(in_one_window) {
            let mut pieces = cut_into_pieces(list, steps, interruptions);
            if !pieces.is_empty() {
                let start = count_work(view, list, &mut pieces);
                layout.add_window(pieces, steps.len(), start);
            }
        }
        layout
    }

    /// Time in which no work was launched becomes part of the next step. An interrupted step keeps
    /// its piece with the most launches, and its other pieces go to the interruption.
    fn add_window(&mut self, mut pieces: Vec<Piece>, step_count: usize, mut start: Nanos) {
        for of_step in pieces.chunk_by_mut(|one, next| one.step == next.step) {
            let Some(mut phase) = of_step.iter().find_map(|piece| piece.phase) else { continue };
            let uninterrupted = (0..of_step.len()).filter(|&index| of_step[index].phase.is_none());
            let kept = uninterrupted.max_by_key(|&index| of_step[index].launches);
            for (index, piece) in of_step.iter_mut().enumerate() {
                phase = piece.phase.unwrap_or(phase);
                if piece.step < step_count && (Some(index) != kept || piece.launches == 0) {
                    piece.phase = Some(phase);
                }
            }
        }
        let (first_step, mut host_start) = (self.steps.len(), pieces[0].on_host.start);
        let mut idle_ends = Vec::new();
        for piece in pieces {
            let is_after_steps = piece.step == step_count;
            let phase = piece.phase.or(if is_after_steps { Some(Phase::AfterSteps) } else { None });
            if phase.is_none() && piece.launches == 0 {
                continue;
            }
            let time = Interval::new(start, piece.on_host.end.max(piece.work_end).max(start));
            let on_host = Interval::new(host_start, piece.on_host.end);
            match (phase, self.interludes.last_mut()) {
                (None, _) => {
                    self.steps.push((on_host, time));
                    idle_ends.push(time.end - piece.work_end.max(start));
                }
                (Some(phase), Some(last)) if last.phase == phase && last.time.end == start => {
                    (last.on_host.end, last.time.end) = (on_host.end, time.end);
                }
                (Some(phase), _) => self.interludes.push(Interlude { phase, on_host, time }),
            }
            (host_start, start) = (on_host.end, time.end);
        }
        // The last range may last until the profiler has stopped. No work waits for that, so the
        // last step ends as soon after its work as the others do.
        if let (Some((_, time)), Some(last)) =
            (self.steps[first_step..].last_mut(), idle_ends.pop())
            && time.end == start
        {
            time.end -= last.saturating_sub(quantile(idle_ends.into_iter(), 0.5));
        }
    }
}

/// Each step begins where the one before it ended. After the last step, the pieces go on until the
/// last interruption of the window has ended.
fn cut_into_pieces(
    list: &WorkList,
    steps: &[Interval],
    interruptions: &IntervalMap<Phase>,
) -> Vec<Piece> {
    let (mut pieces, mut start) = (Vec::new(), steps[0].start);
    let ends = steps.iter().map(|step| step.end).chain([list.window_at(start).end]);
    for (step, end) in ends.enumerate() {
        interruptions.split(Interval::new(start, end), |on_host, phase| {
            pieces.push(Piece { on_host, step, phase, launches: 0, work_end: 0 });
        });
        start = end;
    }
    pieces.pop_if(|last| last.step == steps.len() && last.phase.is_none());
    pieces
}

/// Notes in each piece the work that was launched in it. Returns when the first piece's own time
/// begins, which is not before its stream has finished the work from earlier. If nothing at all ran
/// for long after the first launch, that earlier work was launched before the recording began.
fn count_work(view: &View<'_>, list: &WorkList, pieces: &mut [Piece]) -> Nanos {
    let (tables, host_start) = (view.tables, pieces[0].on_host.start);
    let works = || view.works_in_window(list, list.window_at(host_start));
    // Work with no launch is left over from before the recording, unless no work has a launch.
    let has_launches = works().any(|work| work.launch.get().is_some());
    // For each stream, this has the time of its work in the first piece that has any, and the end of
    // the earlier work that was ahead of that.
    let mut streams = FxHashMap::<u32, (Nanos, Nanos)>::default();
    let mut first_with_work = usize::MAX;
    let mut index = 0;
    for work in works() {
        let launched = tables.launch_time(work);
        let is_own = view.is_in_scope(work) && work.launch.get().is_some() == has_launches;
        let holds_launch =
            |piece: &Piece| (piece.on_host.start..piece.on_host.end).contains(&launched);
        if !pieces.get(index).is_some_and(holds_launch) {
            index = pieces.partition_point(|piece| piece.on_host.end <= launched);
        }
        match pieces.get_mut(index) {
            Some(piece) if is_own && launched >= host_start => {
                piece.launches += 1;
                piece.work_end = piece.work_end.max(work.time.end);
                first_with_work = first_with_work.min(index);
                if index == first_with_work {
                    let (time, _) = streams.entry(work.stream).or_default();
                    *time = time.saturating_add(work.time.duration().max(1));
                }
            }
            _ => {
                if let (0, backlog_end) = streams.entry(work.stream).or_default() {
                    *backlog_end = work.time.end.max(*backlog_end);
                }
            }
        }
    }
    let unseen_backlog_end = works().next().and_then(|first| {
        let waited = first.time.start.checked_sub(tables.launch_of(first)?.time.end)?;
        if waited >= MIN_UNSEEN_BACKLOG { Some(first.time.start) } else { None }
    });
    let busiest = streams.into_values().filter(|&(time, _)| time > 0).max();
    let backlog_end = busiest.map(|(_, backlog_end)| backlog_end).max(unseen_backlog_end);
    host_start.max(backlog_end.unwrap_or(0))
}
