//! How the step changed over the windows of `record --every`.

use std::time::{Duration, SystemTime};

use gpufetto::command_line::reading::{Level, Trend, TrendWindow};
use gpufetto::command_line::text;

use super::table::{MISSING, Table, largest_in_order};

/// Returns a sentence for each of the `top` largest changes, or one that says that there is none.
pub fn changes(trend: &Trend, top: usize) -> Vec<String> {
    let pairs = Vec::from_iter(trend.levels.windows(2).map(|pair| (&pair[0], &pair[1])));
    let largest = largest_in_order(&pairs, top, |(old, new)| old.step_ns.abs_diff(new.step_ns));
    let mut sentences = match &trend.levels[..] {
        [] => vec!["No window has steps to compare.".to_owned()],
        [level] => vec![format!("The step stayed at about {}.", text::nanos(level.step_ns))],
        _ => largest.into_iter().map(|(old, new)| change(trend, old, new)).collect(),
    };
    let reported = time_of(&trend.windows[trend.reported]);
    sentences.push(format!("The rest of this report is about the window at {reported}."));
    sentences
}

fn change(trend: &Trend, old: &Level, new: &Level) -> String {
    let [before, after] = [old.last, new.first].map(|index| &trend.windows[index]);
    let [before_file, after_file] =
        [before, after].map(|window| text::printable(&text::shell_word(&window.files[0])));
    format!(
        "Between {} and {}, the step became {} {}: from {} to {}. `gpufetto diff {before_file} \
         {after_file}` says why.",
        time_of(before),
        time_of(after),
        text::percent(old.step_ns.abs_diff(new.step_ns) as f64, old.step_ns as f64),
        if new.step_ns > old.step_ns { "longer" } else { "shorter" },
        text::nanos(old.step_ns),
        text::nanos(new.step_ns)
    )
}

/// Returns a row for each window if `all` is set, and otherwise for each of the `top` latest.
pub fn windows(trend: &Trend, top: usize, all: bool) -> Table {
    let count = trend.windows.len();
    let shown = &trend.windows[if all { 0 } else { count.saturating_sub(top) }..];
    let part =
        if shown.len() < count { format!("the last {} of ", shown.len()) } else { String::new() };
    let title = format!("The step over time, in {part}{count} windows");
    let table = Table::new(title, ["time", "median step", "first finding"], shown, |window| {
        let step = window.step_ns.map_or_else(|| MISSING.to_owned(), text::nanos);
        [time_of(window), step, window.finding.unwrap_or(MISSING).to_owned()]
    });
    table.with_bars(shown.iter().map(|window| window.step_ns.unwrap_or(0)))
}

fn time_of(window: &TrendWindow) -> String {
    let time = SystemTime::UNIX_EPOCH + Duration::from_nanos(window.time_ns);
    humantime::format_rfc3339_seconds(time).to_string()
}
