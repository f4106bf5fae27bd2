//! What changed from one trace's steps to another's, by line of source.
//!
//! An edit moves the lines below it, and two checkouts have different paths. So within a function,
//! a line is first paired with one that does the same, and only then with one of its number.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use crate::analysis::diff::compare::{ROW_NOISE, Status, Times};
use crate::analysis::diff::profile::Samples;
use crate::analysis::tables::call_tree::Source;
use crate::trace::activity::Name;

/// What one line does in a trace's steps.
#[derive(Clone, Default)]
pub struct LineProfile {
    pub work: Samples,
    pub syncs: u64,
    /// Of its kernels, copies and fills.
    pub names: BTreeSet<Name>,
}

/// The fields' names are keys of `--json`. The figures are means for a step.
#[derive(Debug, Serialize)]
pub struct LineChange {
    /// In the later trace, unless it is gone.
    #[serde(flatten)]
    pub source: Source,
    pub status: Status,
    #[serde(flatten)]
    pub times: Times,
    pub before_launches: f64,
    pub after_launches: f64,
    pub before_syncs: f64,
    pub after_syncs: f64,
}

type Entry<'a> = (&'a Source, &'a LineProfile);

/// The largest first. Empty unless both traces have stacks.
pub fn between(
    sides: [&BTreeMap<Source, LineProfile>; 2],
    steps: [f64; 2],
    least: f64,
) -> Vec<LineChange> {
    if sides.iter().any(|lines| lines.is_empty()) {
        return Vec::new();
    }
    let mut functions = BTreeMap::<_, [Vec<Entry<'_>>; 2]>::new();
    for (side, lines) in sides.into_iter().enumerate() {
        for entry @ (source, _) in lines {
            let key = (source.file.rsplit('/').next(), &source.function);
            functions.entry(key).or_default()[side].push(entry);
        }
    }
    let pairs = functions.into_values().flat_map(pair_up);
    let mut changes = Vec::from_iter(pairs.filter_map(|pair| LineChange::of(pair, steps, least)));
    changes.sort_by_key(|change| {
        let syncs = (change.after_syncs - change.before_syncs).abs().round() as u64;
        Reverse((syncs, change.times.change_ns.unsigned_abs()))
    });
    changes
}

fn pair_up([mut before, mut after]: [Vec<Entry<'_>>; 2]) -> Vec<[Option<Entry<'_>>; 2]> {
    fn does_the_same((_, a): Entry<'_>, (_, b): Entry<'_>) -> bool {
        a.names == b.names && (a.syncs > 0) == (b.syncs > 0)
    }
    fn has_its_number((a, _): Entry<'_>, (b, _): Entry<'_>) -> bool {
        a.line == b.line
    }
    let is_unchanged = |a: Entry<'_>, b: Entry<'_>| has_its_number(a, b) && does_the_same(a, b);
    let mut pairs = Vec::new();
    for matches in [is_unchanged, does_the_same, has_its_number] {
        before.retain(|&old| {
            let new = after.iter().position(|&new| matches(old, new)).map(|at| after.remove(at));
            pairs.extend(new.map(|new| [Some(old), Some(new)]));
            new.is_none()
        });
    }
    pairs.extend(before.into_iter().map(|old| [Some(old), None]));
    pairs.extend(after.into_iter().map(|new| [None, Some(new)]));
    pairs
}

impl LineChange {
    /// None if nothing changed beyond the noise.
    fn of(pair: [Option<Entry<'_>>; 2], steps: [f64; 2], least: f64) -> Option<Self> {
        let work = pair.map(|entry| entry.map(|(_, line)| line.work).unwrap_or_default());
        let times = Times::of(work, steps, ROW_NOISE, least);
        let per_step = |count: fn(&LineProfile) -> u64| {
            [0, 1].map(|side| pair[side].map_or(0, |(_, line)| count(line)) as f64 / steps[side])
        };
        let [launches, syncs] = [per_step(|line| line.work.count), per_step(|line| line.syncs)];
        let has_other_count = [launches, syncs].iter().any(|[old, new]| (new - old).abs() >= 0.5);
        let status = match (pair, times.status()) {
            (_, Status::Same) if !has_other_count => return None,
            ([None, _], _) => Status::New,
            ([_, None], _) => Status::Gone,
            (_, status) => status,
        };
        Some(Self {
            source: pair[1].or(pair[0])?.0.clone(),
            status,
            times,
            before_launches: launches[0],
            after_launches: launches[1],
            before_syncs: syncs[0],
            after_syncs: syncs[1],
        })
    }
}
