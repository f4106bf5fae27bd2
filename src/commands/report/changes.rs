//! A difference as tables of words.

use super::sections::Section;
use crate::analysis::{Diff, Status, Topic};
use crate::text;

pub fn signed(nanos: i64) -> String {
    format!("{}{}", if nanos > 0 { "+" } else { "" }, text::duration(nanos as f64))
}

pub fn by_topic(diff: &Diff, top: usize) -> Section {
    let title = if diff.step.before_steps == 0 { "Changes" } else { "Changes in a step" };
    Section::new(
        title,
        ["change", "before", "after", "count", "what"],
        diff.changes.iter().take(top),
        |it| {
            let [before, after] =
                [it.times.before_ns, it.times.after_ns].map(|ns| text::duration(ns as f64));
            let count = match it.kind {
                Topic::Idle => String::new(),
                _ => from_to(it.before_count, it.after_count),
            };
            let topic = match it.kind {
                Topic::Synchronization => "synchronizations, by the idle time after them",
                Topic::Kernel => "kernel",
                Topic::Copy => "copy or fill",
                Topic::Range => "GPU time in range",
                Topic::Idle => "idle time",
            };
            [
                signed(it.times.change_ns),
                before,
                after,
                count,
                format!("{}{topic}: {}", novelty(it.status), it.short_name),
            ]
        },
    )
}

pub fn by_line(diff: &Diff, top: usize) -> Section {
    let header = ["GPU time", "launches", "syncs", "line"];
    Section::new("Changes by line", header, diff.stacks.iter().take(top), |it| {
        [
            signed(it.times.change_ns),
            from_to(it.before_launches, it.after_launches),
            from_to(it.before_syncs, it.after_syncs),
            novelty(it.status).to_owned() + &it.source.in_words(),
        ]
    })
}

fn from_to(before: f64, after: f64) -> String {
    match [before, after].map(text::number) {
        [before, after] if before == after => after,
        [before, after] => format!("{before} → {after}"),
    }
}

fn novelty(status: Status) -> &'static str {
    match status {
        Status::New => "new ",
        Status::Gone => "no more ",
        _ => "",
    }
}
