//! GPU time by stack: as a picture for the page, and as text for other tools.

use std::fmt::Write;

use gpufetto::command_line::model::CodeOwner;
use gpufetto::command_line::reading::{FlameBox, SourceLine};
use gpufetto::command_line::text;
use gpufetto::command_line::text::{nanos, percent, printable};
use maud::{Markup, html};

/// A narrower box would be about two pixels wide.
const MIN_SHARE: f64 = 0.002;

/// Returns a line for each stack, with its frames from the outermost, the work's name, and the
/// work's nanoseconds.
pub fn folded_stacks(flames: &[FlameBox]) -> String {
    let (mut text, mut path) = (String::new(), Vec::new());
    for flame in flames {
        path.truncate(flame.depth);
        path.push(full_name(&flame.source).replace(';', ","));
        if flame.owner.is_none() {
            // Writing to a string cannot fail.
            let _ = writeln!(text, "{} {}", path.join(";"), flame.gpu_ns);
        }
    }
    text
}

/// Returns nothing if there are no boxes.
pub fn graph(flames: &[FlameBox]) -> Markup {
    let whole = flames.last().map_or(0.0, |last| last.offset as f64 + last.gpu_ns as f64).max(1.0);
    let shown = || flames.iter().filter(|flame| flame.gpu_ns as f64 >= MIN_SHARE * whole);
    let place = |flame: &FlameBox| {
        let [left, width] = [flame.offset, flame.gpu_ns].map(|time| 100.0 * time as f64 / whole);
        format!("--row: {}; left: {left:.2}%; width: {width:.2}%", flame.depth)
    };
    html! {
        @if let Some(deepest) = shown().map(|flame| flame.depth).max() {
            section {
                h2 { "GPU time by Python stack" }
                div.flames style={ "--rows: " (deepest + 1) } {
                    @for flame in shown() {
                        div class=(class(flame)) style=(place(flame)) title={
                            (full_name(&flame.source)) ": " (nanos(flame.gpu_ns))
                            ", " (percent(flame.gpu_ns as f64, whole))
                        } { (text::name(&flame.source.function)) @if flame.source.line > 0 { ":" (flame.source.line) } }
                    }
                }
                p.legend {
                    "Callers are above what they call. "
                    span.user {} " your code " span.library {} " libraries "
                    span.node {} " the backward pass " span.work {} " GPU work"
                }
            }
        }
    }
}

fn class(flame: &FlameBox) -> &'static str {
    match flame.owner {
        Some(CodeOwner::User) => "user",
        Some(CodeOwner::Library | CodeOwner::Framework) => "library",
        Some(CodeOwner::Nobody) => "node",
        None => "work",
    }
}

fn full_name(SourceLine { file, line, function }: &SourceLine) -> String {
    printable(&if file.is_empty() {
        function.to_string()
    } else {
        format!("{function} ({file}:{line})")
    })
}
