//! A report as one page that needs no other file and runs no script.

use std::collections::HashSet;

use gpufetto::command_line::reading::{Finding, Report, StepTimes};
use gpufetto::command_line::text;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::open_commands::OpenCommands;
use super::table::Table;
use super::terminal::{STACKS_TITLE, TRACER_TITLE, where_to_look};
use super::{flames, hang, memory, rank_chart, run, sampling, sections, step_timeline, trend};

const STYLE: &str = include_str!("page.css");
/// Should a name ever get through unescaped, it still can neither run nor fetch anything.
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'";
/// With more steps than this, a bar stands for the longest of several.
const MAX_BARS: usize = 300;

pub fn report_page(report: &Report, title: &str, top: usize, commands: &OpenCommands) -> String {
    let sampling = sampling::report_lines(report);
    let is_estimate = report.graph_sampling.iter().any(|it| it.sampled_replays < it.replays);
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "gpufetto: " (title) }
                style { (PreEscaped(STYLE)) }
            }
            body {
                h1 { (title) }
                @if let Some(trend) = &report.trend {
                    (table(&trend::windows(trend, top, true)))
                    @for sentence in trend::changes(trend, top) { p { (sentence) } }
                }
                @if let Some(sentence) = run::why_saved(report) { p { (sentence) } }
                @for figures in run::phases(report, top, false) { (table(&figures)) }
                @if run::only_stacks(report).is_none() { (findings(report, commands)) }
                @if let Some(diagnosis) = &report.hang {
                    section #stacks {
                        h2 { (STACKS_TITLE) }
                        pre { (hang::diagnosis_text(diagnosis, top)) }
                    }
                }
                @if !sampling.is_empty() {
                    section #sampling {
                        h2 { (sampling::TITLE) }
                        @for line in &sampling { p { (line) } }
                    }
                }
                @if !report.warnings.is_empty() {
                    section #warnings {
                        h2 { "Warnings" }
                        ul { @for warning in &report.warnings { li { (warning.message) } } }
                    }
                }
                (step_timeline::chart(report))
                (rank_chart::chart(report))
                @for steps in run::shown_steps(report, top) { (step_chart(steps)) }
                (flames::work_graph(&report.flame_graph, is_estimate))
                (flames::idle_graph(&report.idle_flame_graph))
                (memory::charts(report))
                @for figures in sections::report_tables(report, top, true) { (table(&figures)) }
                footer { "Made by gpufetto " (gpufetto::VERSION) ". Times count from the trace's first event." }
            }
        }
    };
    page.into_string()
}

fn findings(report: &Report, commands: &OpenCommands) -> Markup {
    html! {
        section #findings {
            h2 { "Findings" }
            @if report.findings.is_empty() { p { (report.lack_of_findings()) } }
            ol {
                @for (number, found) in (1..).zip(&report.findings) {
                    li { (finding(found, commands.for_finding(number))) }
                }
            }
            @for cost in &report.tracer {
                h2 { (TRACER_TITLE) }
                (finding(cost, commands.for_moment(cost.span.at_ns)))
            }
        }
    }
}

fn finding(finding: &Finding, command: Option<String>) -> Markup {
    html! {
        strong { (finding.summary) }
        p {
            (finding.evidence) " " (where_to_look(finding))
        }
        p { em { "Try: " } (finding.advice) }
        @if let Some(command) = command { p { em { "See: " } code { (command) } } }
    }
}

fn step_chart(steps: &StepTimes) -> Markup {
    // Warm-up can take a thousand times as long as a step, and would flatten the others.
    let longest_steady = steps.durations_ns[steps.warm_up..].iter().copied().max().unwrap_or(0);
    let ceiling = (longest_steady as f64 * 1.15).max(1.0);
    let height =
        |nanos: u64| format!("height: {:.1}%", (100.0 * nanos as f64 / ceiling).min(100.0));
    let numbered = Vec::from_iter(steps.durations_ns.iter().copied().zip(0..));
    let bars =
        numbered.chunks(numbered.len().div_ceil(MAX_BARS)).filter_map(|chunk| chunk.iter().max());
    let slow: HashSet<usize> = steps.outliers.iter().map(|outlier| outlier.step).collect();
    html! {
        section {
            h2 { "Step times of " (steps.worker.name()) }
            div.steps role="img" aria-label="A bar for each step's time" {
                @for &(nanos, step) in bars {
                    div.step.warm-up[step < steps.warm_up].slow[slow.contains(&step)]
                        style=(height(nanos)) title={ "step " (step) ": " (text::nanos(nanos)) } {}
                }
                div.median style=(height(steps.main.median_ns)) { span { "median " (text::nanos(steps.main.median_ns)) } }
            }
            p.legend {
                (steps.count) " steps, from left to right. "
                span.warm-up {} " warm-up, cut off at the top " span.slow {} " slow"
            }
        }
    }
}

fn table(figures: &Table) -> Markup {
    html! {
        section {
            h2 { (figures.title) }
            table {
                tr {
                    @if !figures.bars.is_empty() { th {} }
                    @for title in &figures.header { th { (title) } }
                }
                @for (index, row) in figures.rows.iter().enumerate() {
                    tr {
                        @if let Some(share) = figures.bars.get(index) {
                            td.chart { div.bar style=(format!("width: {:.1}%", 100.0 * share)) {} }
                        }
                        @for cell in row { td { (cell) } }
                    }
                }
            }
        }
    }
}
