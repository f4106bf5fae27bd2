//! GPU time by stack: as a picture for the page, and as text for other tools.

use std::fmt::Write;

use maud::{Markup, html};

use super::sections::time;
use crate::analysis::{Flame, Source};
use crate::text::{self, percent, printable};
use crate::trace::activity::Owner;

/// A narrower box would be about two pixels wide.
const LEAST_SHARE: f64 = 0.002;

/// A line for each stack: its frames from the outermost, the work's name, and its nanoseconds.
pub fn folded(flames: &[Flame]) -> String {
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

pub fn graph(flames: &[Flame]) -> Markup {
    let whole = flames.last().map_or(0.0, |last| last.offset as f64 + last.gpu_ns as f64).max(1.0);
    let shown = || flames.iter().filter(|flame| flame.gpu_ns as f64 >= LEAST_SHARE * whole);
    let place = |flame: &Flame| {
        let [left, width] = [flame.offset, flame.gpu_ns].map(|it| 100.0 * it as f64 / whole);
        format!("--row: {}; left: {left:.2}%; width: {width:.2}%", flame.depth)
    };
    html! {
        @if let Some(deepest) = shown().map(|flame| flame.depth).max() {
            section {
                h2 { "GPU time by Python stack" }
                div.flames style={ "--rows: " (deepest + 1) } {
                    @for flame in shown() {
                        div class=(class(flame)) style=(place(flame)) title={
                            (full_name(&flame.source)) ": " (time(flame.gpu_ns))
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

fn class(flame: &Flame) -> &'static str {
    match flame.owner {
        Some(Owner::User) => "user",
        Some(Owner::Library | Owner::Framework) => "library",
        Some(Owner::Nobody) => "node",
        None => "work",
    }
}

fn full_name(Source { file, line, function }: &Source) -> String {
    printable(&if file.is_empty() {
        function.to_string()
    } else {
        format!("{function} ({file}:{line})")
    })
}
