//! A timeline of one typical step for the page, with the findings marked on it.

use gpufetto::command_line::reading::{Report, RowSubject, StepPicture};
use gpufetto::command_line::text;
use gpufetto::command_line::text::nanos;
use maud::{Markup, html};

pub fn chart(report: &Report) -> Markup {
    let Some(picture) = &report.step_picture else { return html! {} };
    let length = picture.span.duration_ns;
    let percent = |time: u64| 100.0 * time as f64 / length.max(1) as f64;
    html! {
        section #timeline {
            h2 { (title(picture)) }
            @for row in &picture.rows {
                @if let Some((label, class)) = label_and_class(row.subject, report) {
                    div.lane {
                        span { (label) }
                        div.(class) {
                            @for bar in &row.bars {
                                @let filled = bar.filled_ns as f64 / bar.time.duration().max(1) as f64;
                                @let name = if bar.name.is_empty() { &label } else { &bar.name };
                                @let more = if bar.count > 1 { format!(" and {} more", bar.count - 1) } else { String::new() };
                                div.copy[bar.is_copy]
                                    style=(format!("left: {:.2}%; width: {:.2}%; opacity: {:.2}",
                                        percent(bar.time.start), percent(bar.time.duration()), filled.max(0.15)))
                                    title={ (name) (more) ": " (nanos(bar.filled_ns)) } {
                                    @if percent(bar.time.duration()) > 4.0 { (bar.name) }
                                }
                            }
                        }
                    }
                }
            }
            p.legend {
                (nanos(length)) " from left to right, beginning at " (text::moment(picture.span.at_ns)) ". "
                span.kernel {} " kernel " span.copy {} " copy or fill " span.slow {} " the time that a finding is about"
            }
        }
    }
}

fn title(picture: &StepPicture) -> String {
    let worker = picture.worker.name();
    match picture.step {
        Some(step) => format!(
            "Step {step} of {worker}, which is typical of its {}",
            picture.phase.title(true)
        ),
        None => format!("The work of {worker}"),
    }
}

/// Returns `None` for waste that no finding is about.
fn label_and_class(subject: RowSubject, report: &Report) -> Option<(String, &'static str)> {
    match subject {
        RowSubject::Ranges(level) => {
            Some((if level == 0 { "Host" } else { "" }.to_owned(), "host"))
        }
        RowSubject::Stream(number) => Some((format!("Stream {number}"), "stream")),
        RowSubject::Waste(kind) if report.tracer.iter().any(|cost| cost.kind == kind) => {
            Some(("The tracer".to_owned(), "finding"))
        }
        RowSubject::Waste(kind) => {
            let index = report.findings.iter().position(|finding| finding.kind == kind)?;
            Some((format!("Finding {}: {}", index + 1, kind.replace('_', " ")), "finding"))
        }
    }
}
