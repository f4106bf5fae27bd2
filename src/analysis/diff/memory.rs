//! How the peak of memory changed, and at which lines. The names of the fields are keys of
//! `--json`.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use super::lines::{Line, LinePair, by_function, take_pairs, without_partners};
use crate::analysis::memory::usage::{Measure, MemoryInScope, MemoryUsage};
use crate::analysis::statistics::add_saturating;
use crate::analysis::tables::call_tree::SourceLine;
use crate::analysis::timeline::view::View;
use crate::analysis::timeline::worker::Worker;

/// A peak or a line has changed if it differs by this share of the larger peak.
const MIN_SHARE: f64 = 0.01;

/// The highest peak of any process in each of two traces.
#[derive(Debug, Serialize)]
pub struct PeakChange {
    pub measure: Measure,
    pub before_bytes: u64,
    pub after_bytes: u64,
    pub has_changed: bool,
    /// This is true if either trace lost events.
    pub is_uncertain: bool,
    /// The largest change comes first. There are none unless both traces have stacks.
    pub lines: Vec<HeldChange>,
}

/// What one line held at the two peaks.
#[derive(Debug, Serialize)]
pub struct HeldChange {
    /// This is the line as the later trace has it, unless it is gone. Blocks with no stack have
    /// only their origin, as the `function`.
    #[serde(flatten)]
    pub source: SourceLine,
    pub before_bytes: u64,
    pub after_bytes: u64,
}

impl PeakChange {
    /// Returns `None` unless both traces have a whole peak, of the same measure.
    pub fn of(views: &[View<'_>; 2], workers: &[Vec<Worker<'_>>; 2]) -> Option<Self> {
        let highest = |side: usize| {
            let usages =
                MemoryInScope::all_of(&views[side]).filter_map(|it| it.usage(&workers[side]));
            usages.max_by_key(|usage| usage.peak_bytes).filter(|usage| !usage.is_since_start)
        };
        let (before, after) = (highest(0)?, highest(1)?);
        if before.measure != after.measure {
            return None;
        }
        let least = MIN_SHARE * before.peak_bytes.max(after.peak_bytes) as f64;
        let differ = |one: u64, other: u64| one.abs_diff(other) as f64 > least;
        let mut lines = Vec::new();
        if [&before, &after].iter().all(|it| it.lines.iter().any(|line| line.source.is_some())) {
            let held = [&before, &after].map(bytes_by_line);
            let pairs = by_function(held.each_ref()).flat_map(pair_lines);
            lines.extend(pairs.filter_map(HeldChange::of));
            lines.retain(|line| differ(line.before_bytes, line.after_bytes));
            lines.sort_by_key(|line| Reverse(line.before_bytes.abs_diff(line.after_bytes)));
        }
        Some(Self {
            measure: after.measure,
            before_bytes: before.peak_bytes,
            after_bytes: after.peak_bytes,
            has_changed: differ(before.peak_bytes, after.peak_bytes),
            is_uncertain: before.is_uncertain || after.is_uncertain,
            lines,
        })
    }
}

impl HeldChange {
    fn of(pair: LinePair<'_, u64>) -> Option<Self> {
        let [before_bytes, after_bytes] = pair.map(|line| line.map_or(0, |(_, &bytes)| bytes));
        Some(Self { source: pair[1].or(pair[0])?.0.clone(), before_bytes, after_bytes })
    }
}

fn bytes_by_line(usage: &MemoryUsage) -> BTreeMap<SourceLine, u64> {
    let mut sums = BTreeMap::<SourceLine, u64>::new();
    for line in &usage.lines {
        let origin = || SourceLine::named(line.origin[..].into());
        let source = line.source.clone().unwrap_or_else(origin);
        add_saturating(sums.entry(source).or_default(), line.bytes);
    }
    sums
}

/// Pairs the lines of one function. An edit moves the lines below it, so equal sizes count for more
/// than equal numbers. If both traces are then left with as many lines, those pair up in order.
fn pair_lines(mut unpaired: [Vec<Line<'_, u64>>; 2]) -> Vec<LinePair<'_, u64>> {
    let mut pairs = take_pairs(&mut unpaired, |(source, bytes)| (source.line, bytes));
    pairs.extend(take_pairs(&mut unpaired, |(_, bytes)| bytes));
    if unpaired[0].len() == unpaired[1].len() {
        pairs.extend(take_pairs(&mut unpaired, |_| ()));
    }
    pairs.extend(take_pairs(&mut unpaired, |(source, _)| source.line));
    pairs.extend(without_partners(unpaired));
    pairs
}
