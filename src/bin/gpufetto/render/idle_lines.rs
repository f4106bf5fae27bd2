//! The table of GPU idle time by host stack.

use gpufetto::command_line::reading::{IdleLine, Totals};
use gpufetto::command_line::text;

use super::table::Table;

pub const TITLE: &str = "GPU idle time by host stack";
/// The table is printed unasked if its samples explain this share of the run, as a finding must.
const MIN_SHARE_OF_RUN: f64 = 0.05;

pub fn table(totals: &Totals) -> Table {
    let (rows, header) = (&totals.idle_stacks, ["idle", "share", "thread", "line"]);
    Table::new(format!("{TITLE}, while the host was late"), header, rows, |row| {
        [text::nanos(row.ns), text::percent(row.share, 1.0), thread(row), place(row)]
    })
    .with_bars(rows.iter().map(|row| row.ns))
}

pub fn explains_much(totals: &Totals) -> bool {
    let sampled = totals.idle_stacks.iter().filter(|row| row.is_sampled);
    let explained: f64 = sampled.map(|row| row.ns as f64).sum();
    explained >= MIN_SHARE_OF_RUN * totals.gpus.iter().map(|gpu| gpu.span_ns as f64).sum::<f64>()
}

/// Says what held the thread up, or else what state it was mostly in.
fn thread(row: &IdleLine) -> String {
    let state = match row.state {
        Some("io") => "I/O",
        state => state.unwrap_or_default(),
    };
    match (row.obstacle_title, &row.system_call) {
        (Some(obstacle), _) => obstacle.to_owned(),
        (None, Some(call)) => format!("{state} in {}", text::name(call)).trim_start().to_owned(),
        (None, None) => state.to_owned(),
    }
}

fn place(row: &IdleLine) -> String {
    match (&row.source, &row.mostly_in) {
        (Some(line), Some(callee)) => {
            format!("{}, mostly in {}", line.in_words(), callee.in_words())
        }
        (Some(line), None) => line.in_words(),
        (None, _) if row.is_sampled => "no stack".to_owned(),
        (None, _) => "no sample".to_owned(),
    }
}
