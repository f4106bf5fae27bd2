//! The tables about memory, and its chart for the page.

use gpufetto::command_line::reading::{Measure, MemoryPicture, MemoryUsage, PeakChange, Report};
use gpufetto::command_line::text::{self, moment, size};
use maud::{Markup, html};

use super::flames;
use super::table::{MISSING, Table, largest_in_order};

const UNCERTAIN: &str = ", uncertain since records were lost";

/// Returns the table of the `top` highest peaks, and those that divide up the most pressing one.
pub fn tables(report: &Report, top: usize) -> [Table; 3] {
    let shown = largest_in_order(&report.memory, top, |usage| usage.peak_bytes);
    let header = ["peak", "unused", "growth a step", "at", "process, and what is measured"];
    let peaks = Table::new("GPU memory", header, shown, |usage| {
        let [unused, growth] = [usage.unused_bytes, usage.growth_bytes_per_step]
            .map(|bytes| bytes.map_or(MISSING.to_owned(), size));
        [size(usage.peak_bytes), unused, growth, moment(usage.span.at_ns), describe(usage)]
    });
    let usage = MemoryUsage::most_pressing(&report.memory);
    [peaks, origins(usage), lines(usage)]
}

fn describe(usage: &MemoryUsage) -> String {
    let mut words = format!("{}: {}", usage.worker.name(), measure_in_words(usage.measure));
    if usage.is_since_start {
        words += " since the recording began";
    }
    if let Some(step) = usage.step {
        words += &format!(", in step {step}");
    }
    if let Some(range) = &usage.range {
        words += &format!(", in {}", text::name(range));
    }
    words + if usage.is_uncertain { UNCERTAIN } else { "" }
}

fn measure_in_words(measure: Measure) -> &'static str {
    match measure {
        Measure::Pytorch => "allocated by PyTorch",
        Measure::Driver => "held from the driver",
        Measure::Gpu => "in use on the whole GPU",
    }
}

/// Returns words such as "at the peak of rank 0, GPU 0".
fn moment_of_profile(usage: &MemoryUsage) -> String {
    match usage.profiled_bytes.filter(|&bytes| bytes != usage.peak_bytes) {
        Some(bytes) => format!("at a high of {} in {}", size(bytes), usage.worker.name()),
        None => format!("at the peak of {}", usage.worker.name()),
    }
}

fn origins(usage: Option<&MemoryUsage>) -> Table {
    let mut rows = Vec::new();
    if let Some(usage) = usage.filter(|usage| !usage.origins.is_empty()) {
        rows.extend(usage.origins.iter().map(|origin| (origin.bytes, text::name(&origin.origin))));
        rows.extend(usage.unused_bytes.map(|it| (it, "PyTorch, reserved but unused".to_owned())));
        rows.extend(
            usage
                .rest_bytes
                .map(|it| (it, "the context, other processes and anything unrecorded".to_owned())),
        );
    }
    let title = format!("Memory by owner, {}", usage.map(moment_of_profile).unwrap_or_default());
    Table::new(title, ["size", "owner"], &rows, |(bytes, owner)| [size(*bytes), owner.clone()])
        .with_bars(rows.iter().map(|&(bytes, _)| bytes))
}

fn lines(usage: Option<&MemoryUsage>) -> Table {
    let lines = usage.map_or(&[][..], |usage| &usage.lines);
    let lines = if lines.iter().any(|line| line.source.is_some()) { lines } else { &[] };
    let title = format!("Memory by line, {}", usage.map(moment_of_profile).unwrap_or_default());
    Table::new(title, ["size", "blocks", "line"], lines, |line| {
        let blocks = if line.blocks == 0 { MISSING.to_owned() } else { line.blocks.to_string() };
        [size(line.bytes), blocks, line.in_words()]
    })
    .with_bars(lines.iter().map(|line| line.bytes))
}

/// Returns the sentence on a change of the peak, and the table of its lines.
pub fn change(change: &PeakChange, top: usize) -> (String, Table) {
    let [before, after] = [change.before_bytes, change.after_bytes];
    let sentence = format!(
        "The peak of memory {} went from {} to {} ({}){}.\n",
        measure_in_words(change.measure),
        size(before),
        size(after),
        size_change(before, after),
        if change.is_uncertain { UNCERTAIN } else { "" }
    );
    let header = ["change", "before", "after", "line"];
    let table =
        Table::new("Memory at the peak, by line", header, change.lines.iter().take(top), |line| {
            let [before, after] = [line.before_bytes, line.after_bytes];
            [size_change(before, after), size(before), size(after), line.source.in_words()]
        });
    (sentence, table)
}

fn size_change(before: u64, after: u64) -> String {
    format!("{}{}", if after < before { "-" } else { "+" }, size(before.abs_diff(after)))
}

/// Returns the chart of memory over time, and the flame graph of its peak.
pub fn charts(report: &Report) -> Markup {
    let (Some(picture), Some(usage)) =
        (&report.memory_picture, MemoryUsage::most_pressing(&report.memory))
    else {
        return html! {};
    };
    let title = format!("Memory by stack, {}", moment_of_profile(usage));
    html! {
        @if picture.span.duration_ns > 0 { (over_time(picture, usage)) }
        (flames::memory_graph(&title, &picture.flame_graph))
    }
}

fn over_time(picture: &MemoryPicture, usage: &MemoryUsage) -> Markup {
    let columns = || picture.allocated.iter().chain(&picture.reserved);
    let highest = columns().map(|&[_, high]| high).max().unwrap_or(0);
    // The outline of the area under the lowest or the highest value of each column.
    let area = |columns: &[[u64; 2]], extreme: usize| {
        let corners = columns.iter().enumerate().map(|(x, column)| {
            let y = 100.0 - 100.0 * column[extreme] as f64 / highest.max(1) as f64;
            format!(" {x},{y:.1} {},{y:.1}", x + 1)
        });
        format!("0,100{} {},100", String::from_iter(corners), columns.len())
    };
    html! {
        section #memory {
            h2 { "Memory of " (usage.worker.name()) " over time" }
            svg.memory viewBox={ "0 0 " (picture.allocated.len()) " 100" } preserveAspectRatio="none"
                role="img" aria-label="A chart of memory over time" {
                @if !picture.reserved.is_empty() { polygon.reserved points=(area(&picture.reserved, 1)) {} }
                polygon.highest points=(area(&picture.allocated, 1)) {}
                polygon.lowest points=(area(&picture.allocated, 0)) {}
            }
            p.legend {
                (text::nanos(picture.span.duration_ns)) " from left to right, beginning at "
                (moment(picture.span.at_ns)) ". The top is " (size(highest)) ". "
                span.lowest {} " " (measure_in_words(usage.measure)) " throughout "
                span.highest {} " for a moment "
                @if !picture.reserved.is_empty() { span.reserved {} " reserved" }
            }
        }
    }
}
