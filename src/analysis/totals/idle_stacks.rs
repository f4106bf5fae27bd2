//! The time in which a GPU waited for a late host, by what the host's samples show. The names of
//! the fields are keys of `--json`.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::idle::IdleTotal;
use super::sums::{IdleKey, JobSums};
use crate::analysis::statistics::{add_saturating, saturating_sum};
use crate::analysis::tables::call_tree::{CallTree, LineId, SourceLine};
use crate::trace::activity::{Name, Nanos, Obstacle};

/// The idle time in which the host was at one line, with one obstacle or with none.
#[derive(Debug, Default, Serialize)]
pub struct IdleLine {
    pub ns: Nanos,
    /// This is the row's part of all the time in which the host was late, from 0 to 1.
    pub share: f64,
    /// This is false for the one row that has the time of which nothing is known.
    pub is_sampled: bool,
    /// This is `None` if the samples have no stack.
    pub source: Option<SourceLine>,
    pub obstacle: Option<&'static str>,
    #[serde(skip)]
    pub obstacle_title: Option<&'static str>,
    /// This is the innermost function below `source` that has more than half of the time.
    pub mostly_in: Option<SourceLine>,
    /// Each of these two is given only if it holds for more than half of the time.
    pub state: Option<&'static str>,
    pub system_call: Option<Name>,
}

/// One of the sums that make up a row.
type Part<'a> = (&'a IdleKey, Nanos);

/// Returns the `top` longest rows, followed by the time that has no sample. There are no rows if
/// none of the time has one.
pub fn idle_lines(job: &JobSums, gpus: &[IdleTotal], top: usize) -> Vec<IdleLine> {
    if job.sums.idle.is_empty() {
        return Vec::new();
    }
    let mut by_line = BTreeMap::<_, Vec<Part<'_>>>::new();
    for (key, &ns) in &job.sums.idle {
        // Even a stack that has only frameworks in it says more than none.
        let of_framework = || Some(job.stacks.get(key.stack)?.user_line);
        let line = job.stacks.telling_line(key.stack).or_else(of_framework);
        by_line.entry((line, key.obstacle)).or_default().push((key, ns));
    }
    let mut longest = Vec::from_iter(by_line);
    longest.sort_by_cached_key(|(_, parts)| Reverse(time_of(parts)));
    longest.truncate(top);
    let mut rows = Vec::from_iter(
        longest
            .into_iter()
            .map(|((line, obstacle), parts)| IdleLine::new(&job.stacks, line, obstacle, parts)),
    );
    let unsampled = unsampled_time(job, gpus);
    if unsampled > 0 {
        rows.push(IdleLine { ns: unsampled, ..IdleLine::default() });
    }
    let late = late_time(gpus) as f64;
    for row in &mut rows {
        row.share = row.ns as f64 / late;
    }
    rows
}

/// Returns the time in which the host was late, and no sample says why.
pub fn unsampled_time(job: &JobSums, gpus: &[IdleTotal]) -> Nanos {
    late_time(gpus).saturating_sub(saturating_sum(job.sums.idle.values().copied()))
}

fn late_time(gpus: &[IdleTotal]) -> Nanos {
    saturating_sum(gpus.iter().map(|gpu| gpu.late_ns))
}

fn time_of(parts: &[Part<'_>]) -> Nanos {
    saturating_sum(parts.iter().map(|&(_, ns)| ns))
}

impl IdleLine {
    fn new(
        tree: &CallTree,
        line: Option<LineId>,
        obstacle: Option<Obstacle>,
        mut parts: Vec<Part<'_>>,
    ) -> Self {
        parts.sort_by_key(|&(key, ns)| (Reverse(ns), key.stack));
        let mostly_in = line.and_then(|line| usual_callee(tree, line, &parts));
        Self {
            ns: time_of(&parts),
            share: 0.0,
            is_sampled: true,
            source: line.map(|line| tree.source(line).clone()),
            obstacle: obstacle.map(obstacle_key),
            obstacle_title: obstacle.map(Obstacle::title),
            mostly_in: mostly_in.map(|line| tree.source(line).clone()),
            state: usual(&parts, |key| key.state),
            system_call: usual(&parts, |key| key.system_call.clone()),
        }
    }
}

/// Programs rely on these names, which are those of the findings about the same obstacles.
fn obstacle_key(obstacle: Obstacle) -> &'static str {
    match obstacle {
        Obstacle::GarbageCollection => "garbage_collection",
        Obstacle::Gil => "gil",
        Obstacle::NoCpu => "cpu_starved",
    }
}

/// Returns the value that holds for more than half of the time, if one does.
fn usual<T: Ord>(parts: &[Part<'_>], value_of: impl Fn(&IdleKey) -> Option<T>) -> Option<T> {
    let mut times = BTreeMap::new();
    for &(key, ns) in parts {
        add_saturating(times.entry(value_of(key)).or_default(), ns);
    }
    let half = time_of(parts) / 2;
    times.into_iter().find(|&(_, ns)| ns > half)?.0
}

/// Returns the innermost function below `line` that has more than half of the time, at the line
/// that it has in the longest part. `parts` has the longest first.
fn usual_callee(tree: &CallTree, line: LineId, parts: &[Part<'_>]) -> Option<LineId> {
    // The value has a function's time, its depth below `line`, and its own line.
    let mut functions = BTreeMap::<_, (Nanos, usize, LineId)>::new();
    for &(key, ns) in parts {
        let frames = tree.rows_from_inside(key.stack).map(|row| row.innermost);
        let callees = Vec::from_iter(frames.take_while(|&frame| frame != line));
        let mut seen = BTreeSet::new();
        for (depth, &callee) in callees.iter().rev().enumerate() {
            let SourceLine { file, function, .. } = tree.source(callee);
            // A function that calls itself has the time only once.
            if seen.insert((file, function)) {
                let (time, ..) = functions.entry((file, function)).or_insert((0, depth, callee));
                add_saturating(time, ns);
            }
        }
    }
    let half = time_of(parts) / 2;
    let usual = functions.into_values().filter(|&(time, ..)| time > half);
    usual.max_by_key(|&(_, depth, _)| depth).map(|(.., callee)| callee)
}
