//! A difference as plain text.

use gpufetto::command_line::reading::{ChangeKind, ChangeStatus, Diff};
use gpufetto::command_line::text;

use super::table::Table;
use super::terminal::{table_text, warnings_text};

pub fn diff_text(diff: &Diff, top: usize) -> String {
    let mut paragraphs = vec![headline(diff)];
    if !diff.warnings.is_empty() {
        paragraphs.push(warnings_text(&diff.warnings));
    }
    if diff.changes.is_empty() {
        paragraphs.push("Nothing in it has changed beyond the noise.\n".to_owned());
    } else {
        let mut changes = table_text(&by_name(diff, top));
        if diff.changes.len() > top {
            changes += &format!("  and {} smaller, which --top shows\n", diff.changes.len() - top);
        }
        paragraphs.push(changes);
    }
    if !diff.stacks.is_empty() {
        paragraphs.push(table_text(&by_line(diff, top)));
    }
    paragraphs.join("\n")
}

fn headline(diff: &Diff) -> String {
    let (step, times) = (&diff.step, diff.step.times);
    let [before, after, noise] =
        [times.before_ns, times.after_ns, times.noise_ns].map(|time| text::duration(time as f64));
    let share = text::percent(times.change_ns.unsigned_abs() as f64, times.before_ns as f64);
    let verdict = match step.status {
        ChangeStatus::Slower => format!("is {share} slower"),
        ChangeStatus::Faster => format!("is {share} faster"),
        _ => "has not changed beyond the noise".to_owned(),
    };
    let (subject, basis) = match step.before_steps {
        0 => ("The GPU's work", String::new()),
        steps => ("The step", format!(", over {steps} and {} steps", step.after_steps)),
    };
    let change = text::signed_duration(times.change_ns);
    format!("{subject} {verdict}: {before} → {after} ({change}, noise ±{noise}{basis}).\n")
}

fn by_name(diff: &Diff, top: usize) -> Table {
    let title = if diff.step.before_steps == 0 { "Changes" } else { "Changes in a step" };
    let header = ["change", "before", "after", "count", "what changed"];
    Table::new(title, header, diff.changes.iter().take(top), |change| {
        let (figures, times) = (change.figures, change.figures.times);
        let [before, after] =
            [times.before_ns, times.after_ns].map(|time| text::duration(time as f64));
        let count = match change.kind {
            ChangeKind::Idle => String::new(),
            _ => count_change(figures.before_count, figures.after_count),
        };
        let kind = match change.kind {
            ChangeKind::Synchronization => "synchronizations, by the idle time after them",
            ChangeKind::Kernel => "kernel",
            ChangeKind::Copy => "copy or fill",
            ChangeKind::Range => "GPU time in range",
            ChangeKind::Idle => "idle time",
        };
        let name = format!("{}{kind}: {}", status_prefix(figures.status), change.short_name);
        [text::signed_duration(times.change_ns), before, after, count, name]
    })
}

fn by_line(diff: &Diff, top: usize) -> Table {
    let header = ["GPU time", "launches", "syncs", "line"];
    Table::new("Changes by line", header, diff.stacks.iter().take(top), |change| {
        [
            text::signed_duration(change.times.change_ns),
            count_change(change.before_launches, change.after_launches),
            count_change(change.before_syncs, change.after_syncs),
            status_prefix(change.status).to_owned() + &change.source.in_words(),
        ]
    })
}

fn count_change(before: f64, after: f64) -> String {
    let [before, after] = [before, after].map(text::number);
    if before == after { after } else { format!("{before} → {after}") }
}

fn status_prefix(status: ChangeStatus) -> &'static str {
    match status {
        ChangeStatus::New => "new ",
        ChangeStatus::Gone => "no more ",
        ChangeStatus::Slower | ChangeStatus::Faster | ChangeStatus::Same => "",
    }
}
