//! The table of GPU time by line of source.

use gpufetto::command_line::reading::{LineTotal, Totals};
use gpufetto::command_line::text::nanos;

use super::sampling::marked;
use super::table::Table;

/// A library's line is shown under the user's only if it has this share of all the lines' time.
const MIN_INNER_SHARE: f64 = 0.03;

/// Returns the lines that are worth a row, each with the words that go before it.
pub fn shown_lines(totals: &Totals) -> Vec<(&'static str, &LineTotal)> {
    let weight = |line: &LineTotal| line.cost.gpu_ns as f64 + line.cost.idle_after_ns as f64;
    let min_inner_weight = MIN_INNER_SHARE * totals.stacks.iter().map(weight).sum::<f64>();
    let mut shown = Vec::new();
    for line in &totals.stacks {
        shown.push(("", line));
        let inner_lines = line.inside.iter().filter(|inner| weight(inner) >= min_inner_weight);
        shown.extend(inner_lines.map(|inner| ("  in ", inner)));
    }
    shown
}

pub fn table(totals: &Totals) -> Table {
    let shown = shown_lines(totals);
    let header = ["total", "backward", "launches", "syncs", "idle after", "line"];
    Table::new("GPU time by line", header, &shown, |&(indent, LineTotal { source, cost, .. })| {
        let [total, backward] =
            [cost.gpu_ns, cost.backward_ns].map(|it| marked(cost.is_estimate && it > 0, nanos(it)));
        let launches = marked(cost.is_estimate, cost.launches);
        let (syncs, idle) = (cost.syncs.to_string(), nanos(cost.idle_after_ns));
        [total, backward, launches, syncs, idle, indent.to_owned() + &source.in_words()]
    })
    .with_bars(shown.iter().map(|(_, line)| line.cost.gpu_ns))
}
