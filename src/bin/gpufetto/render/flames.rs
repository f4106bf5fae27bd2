//! Time or memory by stack: as a picture for the page, and as text for other tools.

use std::fmt::Write;

use gpufetto::command_line::model::CodeOwner;
use gpufetto::command_line::reading::{FlameBox, FlameKind, SourceLine};
use gpufetto::command_line::text;
use gpufetto::command_line::text::{nanos, percent, printable};
use maud::{Markup, html};

use super::idle_lines;

/// A narrower box would be about two pixels wide.
const MIN_SHARE: f64 = 0.002;

/// Returns a line for each stack, with its boxes from the outermost and then its nanoseconds.
pub fn folded_stacks(flames: &[FlameBox]) -> String {
    let (mut text, mut path) = (String::new(), Vec::new());
    for flame in flames {
        path.truncate(flame.depth);
        path.push(full_name(&flame.source).replace(';', ","));
        if let Some(time) = flame.self_weight {
            // Writing to a string cannot fail.
            let _ = writeln!(text, "{} {time}", path.join(";"));
        }
    }
    text
}

pub fn work_graph(flames: &[FlameBox], is_estimate: bool) -> Markup {
    let legend = html! { span.node {} " the backward pass " span.work {} " GPU work" };
    let note = if is_estimate { ", estimated from the sampled replays" } else { "" };
    graph(&format!("GPU time by stack{note}"), flames, nanos, &legend)
}

pub fn idle_graph(flames: &[FlameBox]) -> Markup {
    let legend =
        html! { span.obstacle {} " what held the thread up " span.unknown {} " not known" };
    graph(idle_lines::TITLE, flames, nanos, &legend)
}

pub fn memory_graph(title: &str, flames: &[FlameBox]) -> Markup {
    let legend =
        html! { span.node {} " the backward pass " span.origin {} " where the memory came from" };
    graph(title, flames, text::size, &legend)
}

/// Returns nothing if there are no boxes. `amount` formats a weight, and `legend` explains the
/// colours that only this graph has.
fn graph(title: &str, flames: &[FlameBox], amount: fn(u64) -> String, legend: &Markup) -> Markup {
    let outermost = flames.iter().filter(|flame| flame.depth == 0);
    let whole = outermost.map(|flame| flame.weight as f64).sum::<f64>().max(1.0);
    let shown = || flames.iter().filter(|flame| flame.weight as f64 >= MIN_SHARE * whole);
    let place = |flame: &FlameBox| {
        let [left, width] =
            [flame.offset, flame.weight].map(|weight| 100.0 * weight as f64 / whole);
        format!("--row: {}; left: {left:.2}%; width: {width:.2}%", flame.depth)
    };
    html! {
        @if let Some(deepest) = shown().map(|flame| flame.depth).max() {
            section {
                h2 { (title) }
                div.flames style={ "--rows: " (deepest + 1) } {
                    @for flame in shown() {
                        div class=(class(flame.kind)) style=(place(flame)) title={
                            (full_name(&flame.source)) ": " (amount(flame.weight))
                            ", " (percent(flame.weight as f64, whole))
                        } { (text::name(&flame.source.function)) @if flame.source.line > 0 { ":" (flame.source.line) } }
                    }
                }
                p.legend {
                    "Callers are above what they call. "
                    span.user {} " your code " span.library {} " libraries " (legend)
                }
            }
        }
    }
}

fn class(kind: FlameKind) -> &'static str {
    match kind {
        FlameKind::Frame(CodeOwner::User) => "user",
        FlameKind::Frame(CodeOwner::Nobody) => "node",
        FlameKind::Frame(_) => "library",
        FlameKind::Work => "work",
        FlameKind::Obstacle => "obstacle",
        FlameKind::Origin => "origin",
        FlameKind::Unknown => "unknown",
    }
}

fn full_name(SourceLine { file, line, function }: &SourceLine) -> String {
    printable(&if file.is_empty() {
        function.to_string()
    } else if *line == 0 {
        format!("{function} ({file})")
    } else {
        format!("{function} ({file}:{line})")
    })
}
