//! A difference as plain text.

use gpufetto::command_line::reading::{Change, ChangeKind, ChangeStatus, Diff, StepChange};
use gpufetto::command_line::text;

use super::sampling::{self, marked};
use super::table::Table;
use super::terminal::{table_text, warnings_text};
use super::{kernels, memory};

const NOTHING_CHANGED: &str = "Nothing in it has changed beyond the noise.\n";
const CHANGES_DO_NOT_SHOW: &str =
    "Parts of it have changed, but they cancel out, overlap, or are too small to show.\n";

pub fn diff_text(diff: &Diff, top: usize) -> String {
    let mut paragraphs = vec![headline(diff)];
    paragraphs.extend(sampling::paragraph(&sampling::diff_lines(diff)));
    if !diff.warnings.is_empty() {
        paragraphs.push(warnings_text(&diff.warnings));
    }
    if diff.is_unexplained() {
        paragraphs.push(busy_and_idle(diff));
    } else if !diff.step.may_have_changed() {
        let has_rows = !diff.changes.is_empty() || !diff.stacks.is_empty();
        paragraphs.push(if has_rows { CHANGES_DO_NOT_SHOW } else { NOTHING_CHANGED }.to_owned());
    }
    let title = if diff.step.before_steps == 0 { "Changes" } else { "Changes in a step" };
    for (title, changes) in [
        (title, &diff.changes),
        ("The largest changes that are within their own noise", &diff.within_noise),
    ] {
        if !changes.is_empty() {
            let mut table = table_text(&by_name(title, changes, top));
            if changes.len() > top {
                table += &format!("  and {} smaller, which --top shows\n", changes.len() - top);
            }
            paragraphs.push(table);
        }
    }
    if !diff.stacks.is_empty() {
        paragraphs.push(table_text(&by_line(diff, top)));
    }
    let bounds = kernels::bound_changes(diff.bounds.as_deref().unwrap_or_default(), top);
    paragraphs.extend(bounds.iter().filter(|table| !table.rows.is_empty()).map(table_text));
    if let Some(change) = diff.memory.as_ref().filter(|change| change.has_changed) {
        let (sentence, lines) = memory::change(change, top);
        paragraphs.push(sentence);
        if !lines.rows.is_empty() {
            paragraphs.push(table_text(&lines));
        }
    }
    paragraphs.join("\n")
}

fn headline(diff: &Diff) -> String {
    let Some(other) = diff.other_step else {
        let subject = if diff.step.before_steps == 0 { "The GPU's work" } else { "The step" };
        return verdict(subject, diff.step);
    };
    let sentence = |step: StepChange| match (step.before_slow_steps, step.after_slow_steps) {
        (0, 0) => verdict("The usual step", step),
        (before, after) => {
            verdict(&format!("With the slow steps ({before} and {after}), the mean step"), step)
        }
    };
    sentence(diff.step) + &sentence(other)
}

fn verdict(subject: &str, step: StepChange) -> String {
    let times = step.times;
    let [before, after, noise] =
        [times.before_ns, times.after_ns, times.noise_ns].map(|time| text::duration(time as f64));
    let share = text::percent(times.change_ns.unsigned_abs() as f64, times.before_ns as f64);
    let direction = if times.change_ns > 0 { "slower" } else { "faster" };
    let verdict = match step.status {
        ChangeStatus::Same if step.may_have_changed() => format!("may be {share} {direction}"),
        ChangeStatus::Same => "has not changed beyond the noise".to_owned(),
        _ => format!("is {share} {direction}"),
    };
    let basis = match step.before_steps {
        0 => String::new(),
        steps => format!(", over {steps} and {} steps", step.after_steps),
    };
    let change = text::signed_duration(times.change_ns);
    format!("{subject} {verdict}: {before} → {after} ({change}, noise ±{noise}{basis}).\n")
}

/// Says where the time went, for a change of the step that no row explains.
fn busy_and_idle(diff: &Diff) -> String {
    let [busy, idle] = [diff.busy, diff.idle].map(|times| {
        let [before, after] =
            [times.before_ns, times.after_ns].map(|time| text::duration(time as f64));
        format!("{before} → {after} ({})", text::signed_duration(times.change_ns))
    });
    format!(
        "Most of that has no single cause that stands out from its own noise.\n  \
         Kernels run for {busy}.\n  The GPU is idle for {idle}.\n"
    )
}

fn by_name(title: &str, changes: &[Change], top: usize) -> Table {
    let header = ["change", "before", "after", "count", "what changed"];
    Table::new(title, header, changes.iter().take(top), |change| {
        let (figures, times) = (change.figures, change.figures.times);
        let [before, after] =
            [times.before_ns, times.after_ns].map(|time| text::duration(time as f64));
        let count = match change.kind {
            ChangeKind::Host | ChangeKind::Idle => String::new(),
            _ => count_change(figures.before_count, figures.after_count),
        };
        let kind = match change.kind {
            ChangeKind::Synchronization => "synchronizations, by the idle time after them",
            ChangeKind::Kernel => "kernel",
            ChangeKind::Copy => "copy or fill",
            ChangeKind::Range => "GPU time in range",
            ChangeKind::Host => "idle time, by what the host was doing",
            ChangeKind::Idle => "idle time",
        };
        let prefix = if figures.is_rest { "other " } else { status_prefix(figures.status) };
        let place = change.short_range.as_ref().map(|range| format!(", in {range}"));
        let name = format!("{prefix}{kind}: {}{}", change.short_name, place.unwrap_or_default());
        let change = marked(figures.is_estimate, text::signed_duration(times.change_ns));
        [change, before, after, count, name]
    })
}

fn by_line(diff: &Diff, top: usize) -> Table {
    let header = ["GPU time", "launches", "syncs", "line"];
    Table::new("Changes by line", header, diff.stacks.iter().take(top), |change| {
        [
            marked(change.is_estimate, text::signed_duration(change.times.change_ns)),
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
