//! Finds memory that each step keeps for good, and the stack that allocated it.
//!
//! Memory rises and falls within a step, so growth is judged by the floor: the least that is
//! allocated from a step on. A leak raises the floor all through the recording. A cache that has
//! filled stops raising it, and anything that is freed again never does.

use std::collections::BTreeMap;

use crate::analysis::statistics::quantile;
use crate::analysis::tables::call_tree::{CallTree, SourceLine, StackId};
use crate::analysis::tables::memory::ProfileRow;
use crate::analysis::timeline::phases::{Phase, StepKind};
use crate::analysis::timeline::worker::Worker;
use crate::trace::activity::memory::Origin;
use crate::trace::activity::{CodeOwner, Interval, Nanos};

/// Fewer steps than this cannot show a trend.
const MIN_STEPS: usize = 8;
/// The floor has to rise in each of this many equal parts of the steps.
const PARTS: usize = 4;
/// A server's cache grows all through each request, so it must have begun this many.
const MIN_REQUESTS: usize = 4;

/// A floor that rises steadily.
#[derive(Debug)]
pub struct Growth {
    pub bytes_per_step: u64,
    /// The floor rose from the first of these to the second, over `steps` steps that fill `time`.
    pub floors: [u64; 2],
    pub steps: usize,
    pub time: Interval,
    pub keeper: Option<Keeper>,
    /// This is true if it is the memory that libraries take from the driver in a job of PyTorch's.
    pub is_beside_pytorch: bool,
}

/// The line that allocated most of what was kept.
#[derive(Debug)]
pub struct Keeper {
    pub source: SourceLine,
    /// The program's outermost line on the way there, if that is another one.
    pub caller: Option<SourceLine>,
    pub origin: Origin,
    /// This is its part of all the growth, from 0 to 1.
    pub share: f64,
}

/// Returns when the host ran each of the steps that can be compared, or `None` if they are too few.
pub fn comparable_steps(worker: &Worker<'_>) -> Option<Vec<Interval>> {
    let steps = &worker.steps;
    // A program may free everything before its last step is over.
    let (_, steady) = steps.all[steps.warm_up..].split_last().filter(|_| steps.were_found())?;
    // Steps go unseen in the pauses between windows.
    let window_of = |time: Interval| worker.list.window_at(time.start);
    let windows = steady.chunk_by(|one, next| window_of(one.on_host) == window_of(next.on_host));
    let longest = windows.max_by_key(|steps| steps.len())?;
    let requests = longest.iter().filter(|step| {
        matches!(step.kind, Phase::Steps(StepKind::Prefill | StepKind::PrefillAndDecode))
    });
    if longest.len() < MIN_STEPS || (steps.is_serving && requests.count() < MIN_REQUESTS) {
        return None;
    }
    Some(longest.iter().map(|step| step.on_host).collect())
}

impl Growth {
    /// Returns `None` unless the floor of `series` rises steadily, and still does at the end.
    pub fn of(series: &[(Nanos, u64)], steps: &[Interval]) -> Option<Self> {
        let lows = Vec::from_iter(steps.iter().filter_map(|&step| Low::in_step(series, step)));
        let mut floors = Vec::from_iter(lows.iter().map(|low| low.bytes));
        for index in (1..floors.len()).rev() {
            floors[index - 1] = floors[index - 1].min(floors[index]);
        }
        let last = floors.len().checked_sub(1).filter(|last| last + 1 >= MIN_STEPS)?;
        let (rise, bytes_per_step) = (floors[last] - floors[0], slope(&lows, &floors));
        let rise_in = |part| floors[last * (part + 1) / PARTS] - floors[last * part / PARTS];
        let is_steady = (0..PARTS).all(|part| rise_in(part) > rise / (4 * PARTS as u64));
        if bytes_per_step == 0 || !is_steady || has_levelled_off(&floors, bytes_per_step) {
            return None;
        }
        Some(Self {
            bytes_per_step,
            floors: [floors[0], floors[last]],
            steps: last,
            time: steps[steps.len() - floors.len()].union(steps[steps.len() - 1]),
            keeper: None,
            is_beside_pytorch: false,
        })
    }

    /// Finds the keeper, by comparing an early high with a late one. Only the holders whose origin
    /// `is_counted` accepts are compared.
    pub fn with_keeper(
        mut self,
        profiles: &[&ProfileRow],
        is_counted: impl Fn(&Origin) -> bool,
        tree: &CallTree,
    ) -> Self {
        let Interval { start, end } = self.time;
        let count_before = |time| profiles.partition_point(|profile| profile.time < time);
        let (first, after_last) = (count_before(start), count_before(end));
        if after_last < first + 2 {
            return self;
        }
        // The highest profiles of two long times lie at the same point of their steps.
        let part = self.time.duration() / PARTS as Nanos;
        let early = &profiles[first..count_before(start + part).max(first + 1)];
        let late = &profiles[count_before(end - part).min(after_last - 1)..after_last];
        let ends = [early, late];
        if let [Some(early), Some(late)] = ends.map(|it| it.iter().max_by_key(|it| it.allocated)) {
            self.keeper = Keeper::between([early, late], is_counted, tree);
        }
        self
    }
}

impl Keeper {
    fn between(
        profiles: [&ProfileRow; 2],
        is_counted: impl Fn(&Origin) -> bool,
        tree: &CallTree,
    ) -> Option<Self> {
        let mut by_stack = BTreeMap::<(StackId, &Origin), i128>::new();
        for (profile, sign) in profiles.into_iter().zip([-1, 1]) {
            for holder in profile.holders.iter().filter(|holder| is_counted(&holder.origin)) {
                *by_stack.entry((holder.stack, &holder.origin)).or_default() +=
                    sign * i128::from(holder.bytes);
            }
        }
        let mut by_line = BTreeMap::<_, i128>::new();
        for (&(stack, origin), change) in &by_stack {
            *by_line.entry((tree.telling_line(stack), origin)).or_default() += change;
        }
        let total: i128 = by_line.values().filter(|&&change| change > 0).sum();
        let ((line, origin), change) = by_line.into_iter().max_by_key(|&(_, change)| change)?;
        let line = line.filter(|_| change > 0)?;
        by_stack.retain(|&(stack, _), _| tree.telling_line(stack) == Some(line));
        let ((stack, _), _) = by_stack.into_iter().max_by_key(|&(_, change)| change)?;
        let lines = tree.rows_from_inside(stack).map(|row| row.innermost);
        let outermost = lines.filter(|&line| tree.owner(line) == CodeOwner::User).last();
        Some(Self {
            source: tree.source(line).clone(),
            caller: outermost.filter(|&it| it != line).map(|it| tree.source(it).clone()),
            origin: origin.clone(),
            share: change as f64 / total as f64,
        })
    }
}

/// The least value of a series in one step.
struct Low {
    bytes: u64,
    /// This is false if the step has no point of its own. Counters are thinned, so the value that
    /// it takes over from an earlier step may be out of date.
    is_own: bool,
}

impl Low {
    fn in_step(series: &[(Nanos, u64)], step: Interval) -> Option<Self> {
        let count_before = |time| series.partition_point(|point| point.0 < time);
        let (first, end) = (count_before(step.start), count_before(step.end));
        Some(match series.get(first..end)?.iter().map(|&(_, bytes)| bytes).min() {
            Some(bytes) => Self { bytes, is_own: true },
            None => Self { bytes: series[first.checked_sub(1)?].1, is_own: false },
        })
    }
}

/// Returns the median rise in a step, between distant steps in which the series touches its floor.
fn slope(lows: &[Low], floors: &[u64]) -> u64 {
    let touches = |&step: &usize| lows[step].is_own && lows[step].bytes == floors[step];
    let steps = Vec::from_iter((0..floors.len()).filter(touches));
    let pairs = steps.iter().zip(&steps[steps.len().div_ceil(2)..]);
    quantile(
        pairs.map(|(&early, &late)| (floors[late] - floors[early]) / (late - early) as u64),
        0.5,
    )
}

/// Returns whether the floor has been level at the end for much longer than it ever was before.
fn has_levelled_off(floors: &[u64], bytes_per_step: u64) -> bool {
    let (mut last_rise, mut longest_wait) = (0, 0);
    for (step, &floor) in floors.iter().enumerate() {
        if floor - floors[last_rise] > bytes_per_step / 2 {
            longest_wait = longest_wait.max(step - last_rise);
            last_rise = step;
        }
    }
    floors.len() - 1 - last_rise > 2 * longest_wait
}
