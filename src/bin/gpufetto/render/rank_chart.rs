//! A heat map for the page, with a row for each rank and a column for each step.

use gpufetto::command_line::model::Nanos;
use gpufetto::command_line::reading::Report;
use gpufetto::command_line::text;
use maud::{Markup, html};

/// With more than these, a cell stands for the worst of several ranks or steps.
const MAX_ROWS: usize = 64;
const MAX_COLUMNS: usize = 100;

/// The delay of one rank in each step.
struct RankDelays {
    name: String,
    by_step: Vec<Nanos>,
}

pub fn chart(report: &Report) -> Markup {
    let (rows, meaning) = rows(report);
    let steps = rows.iter().map(|row| row.by_step.len()).max().unwrap_or(0);
    // The colour is scaled by the length of a step, so that a healthy job's jitter stays pale.
    let full = report.steps.iter().map(|times| times.main.median_ns).max().unwrap_or(0).max(4)
        as f64
        / 4.0;
    let stride = steps.div_ceil(MAX_COLUMNS).max(1);
    html! {
        @if rows.len() > 1 && steps > 1 {
            section #ranks {
                h2 { "Delays by rank and step" }
                @for band in rows.chunks(rows.len().div_ceil(MAX_ROWS)) {
                    div.rank {
                        span { (band[0].name) @if band.len() > 1 { " and " (band.len() - 1) " more" } }
                        @for first in (0..steps).step_by(stride) {
                            @match worst(band, first..first + stride) {
                                Some((nanos, step, name)) => div
                                    style=(format!("--heat: {:.0}%", (100.0 * nanos as f64 / full).min(100.0)))
                                    title={ (name) ", step " (step) ": " (text::nanos(nanos)) } {},
                                None => div {},
                            }
                        }
                    }
                }
                p.legend {
                    (steps) " steps, from left to right. "
                    span.slow {} " " (meaning) " by a quarter of a step or more"
                }
            }
        }
    }
}

/// Returns the rows, and the words for what their times mean.
fn rows(report: &Report) -> (Vec<RankDelays>, &'static str) {
    if !report.ranks.is_empty() {
        let ranks = report.ranks.iter();
        let rows = ranks.map(|rank| RankDelays {
            name: rank.worker.name(),
            by_step: rank.late_by_step_ns.clone(),
        });
        return (rows.collect(), "late for collectives");
    }
    let fastest = report.steps.iter().map(|times| times.main.median_ns).min().unwrap_or(0);
    let rows = report.steps.iter().map(|times| RankDelays {
        name: times.worker.name(),
        by_step: times.durations_ns.iter().map(|step| step.saturating_sub(fastest)).collect(),
    });
    (rows.collect(), "slower than the fastest rank's median")
}

/// Returns the largest time among some rows and steps, with its step and its rank's name.
fn worst(band: &[RankDelays], steps: std::ops::Range<usize>) -> Option<(Nanos, usize, &str)> {
    let cells = band.iter().flat_map(|row| {
        steps.clone().filter_map(move |step| Some((*row.by_step.get(step)?, step, &*row.name)))
    });
    cells.max_by_key(|&(nanos, ..)| nanos)
}
