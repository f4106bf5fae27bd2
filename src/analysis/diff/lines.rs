//! The lines of source whose GPU time, launches or synchronizations changed.
//!
//! An edit moves the lines below it, and two checkouts have different paths. So within a function,
//! a line is first paired with one that does the same, and only then with one of the same number.
//! A file that only one trace has may have been renamed, so all such files count as one.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde::Serialize;

use super::noise::{ChangeStatus, Comparison, TimeChange, counts_differ};
use super::profile::{LineProfile, Profile};
use crate::analysis::tables::call_tree::SourceLine;
use crate::trace::activity::Name;

/// The figures are means for a step. The names of the fields are keys of `--json`.
#[derive(Debug, Serialize)]
pub struct LineChange {
    /// This is the line as the later trace has it, unless it is gone.
    #[serde(flatten)]
    pub source: SourceLine,
    pub status: ChangeStatus,
    #[serde(flatten)]
    pub times: TimeChange,
    pub before_launches: f64,
    pub after_launches: f64,
    pub before_syncs: f64,
    pub after_syncs: f64,
    /// This is true if the work of either trace is scaled up from sampled replays.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_estimate: bool,
}

pub type Line<'a, T = LineProfile> = (&'a SourceLine, &'a T);
/// One line in the earlier trace and in the later one.
pub type LinePair<'a, T = LineProfile> = [Option<Line<'a, T>>; 2];

/// Returns the changes with the largest first. There are none unless both traces have stacks.
pub fn line_changes(profiles: &[Profile; 2], comparison: &Comparison) -> Vec<LineChange> {
    if profiles.iter().any(|profile| profile.by_line.is_empty()) {
        return Vec::new();
    }
    let pairs =
        by_function(profiles.each_ref().map(|profile| &profile.by_line)).flat_map(pair_lines);
    let mut changes =
        Vec::from_iter(pairs.filter_map(|pair| LineChange::beyond_noise(pair, comparison)));
    changes.sort_by_key(|change| {
        let syncs = (change.after_syncs - change.before_syncs).abs().round() as u64;
        Reverse((syncs, change.times.change_ns.unsigned_abs()))
    });
    changes
}

/// Returns the lines that each function has in the two traces.
pub fn by_function<T>(
    lines: [&BTreeMap<SourceLine, T>; 2],
) -> impl Iterator<Item = [Vec<(&SourceLine, &T)>; 2]> {
    let files = lines.map(|lines| BTreeSet::from_iter(lines.keys().map(file_name)));
    let mut functions = BTreeMap::<_, [Vec<_>; 2]>::new();
    for (side, lines) in lines.into_iter().enumerate() {
        for line @ (source, _) in lines {
            let shared_file = files[1 - side].get(file_name(source)).copied();
            functions.entry((shared_file, &source.function)).or_default()[side].push(line);
        }
    }
    functions.into_values()
}

fn file_name(source: &SourceLine) -> &str {
    source.file.rsplit('/').next().unwrap_or_default()
}

/// Pairs the lines of one function in the two traces.
fn pair_lines(mut unpaired: [Vec<Line<'_>>; 2]) -> Vec<LinePair<'_>> {
    fn number((source, _): Line<'_>) -> u32 {
        source.line
    }
    fn behaviour<'a>((_, profile): Line<'a>) -> (&'a BTreeSet<Name>, bool) {
        (&profile.work_names, profile.syncs > 0)
    }
    let mut pairs = take_pairs(&mut unpaired, |line| (number(line), behaviour(line)));
    pairs.extend(take_pairs(&mut unpaired, behaviour));
    pairs.extend(take_pairs(&mut unpaired, number));
    pairs.extend(without_partners(unpaired));
    pairs
}

/// Returns the lines that only one of the traces has.
pub fn without_partners<T>(
    [gone, new]: [Vec<Line<'_, T>>; 2],
) -> impl Iterator<Item = LinePair<'_, T>> {
    let gone = gone.into_iter().map(|line| [Some(line), None]);
    gone.chain(new.into_iter().map(|line| [None, Some(line)]))
}

/// Pairs each earlier line with the first later one that has the same key, and removes both.
pub fn take_pairs<'a, T, K: Ord>(
    [before, after]: &mut [Vec<Line<'a, T>>; 2],
    key: impl Fn(Line<'a, T>) -> K,
) -> Vec<LinePair<'a, T>> {
    let mut candidates = BTreeMap::<K, VecDeque<Line<'a, T>>>::new();
    for line in after.drain(..) {
        candidates.entry(key(line)).or_default().push_back(line);
    }
    let mut pairs = Vec::new();
    before.retain(|&line| {
        let partner = candidates.get_mut(&key(line)).and_then(VecDeque::pop_front);
        if partner.is_some() {
            pairs.push([Some(line), partner]);
        }
        partner.is_none()
    });
    after.extend(candidates.into_values().flatten());
    after.sort_by_key(|&(source, _)| source);
    pairs
}

impl LineChange {
    /// Returns `None` if nothing changed beyond the noise.
    fn beyond_noise(pair: LinePair<'_>, comparison: &Comparison) -> Option<Self> {
        let work = pair.map(|line| line.map(|(_, profile)| profile.work).unwrap_or_default());
        let times = comparison.row_change(work);
        let launches = comparison.per_step(work.map(|samples| samples.count));
        let syncs =
            comparison.per_step(pair.map(|line| line.map_or(0, |(_, profile)| profile.syncs)));
        let status = match (pair, times.status()) {
            (_, ChangeStatus::Same) if !counts_differ(launches) && !counts_differ(syncs) => {
                return None;
            }
            ([None, _], _) => ChangeStatus::New,
            ([_, None], _) => ChangeStatus::Gone,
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
            is_estimate: work.iter().any(|side| side.is_estimate),
        })
    }
}
