//! A report as plain text.

use gpufetto::command_line::reading::{Finding, Report, Warning};
use gpufetto::command_line::text;

use super::open_commands::OpenCommands;
use super::sections::report_tables;
use super::table::Table;
use super::{hang, run, sampling, trend};

pub const TRACER_TITLE: &str = "The tracer's own cost";
pub const STACKS_TITLE: &str = "Where the job was at the end";

/// Unless `all` is set, only the tables that bear on the findings are printed.
pub fn report_text(report: &Report, top: usize, all: bool, commands: &OpenCommands) -> String {
    let mut paragraphs = Vec::new();
    if let Some(trend) = &report.trend {
        paragraphs.push(table_text(&trend::windows(trend, top, all)));
        paragraphs.push(trend::changes(trend, top).join("\n") + "\n");
    }
    paragraphs.extend(run::why_saved(report).map(|sentence| sentence + "\n"));
    if let Some(diagnosis) = run::only_stacks(report) {
        paragraphs.push(hang::diagnosis_text(diagnosis, top));
        if !report.warnings.is_empty() {
            paragraphs.push(warnings_text(&report.warnings));
        }
        return paragraphs.join("\n");
    }
    paragraphs.extend(run::phases(report, top, all).iter().map(table_text));
    if report.findings.is_empty() {
        paragraphs.push(report.lack_of_findings() + "\n");
    } else {
        let numbered = (1..).zip(&report.findings);
        let findings = numbered.map(|(number, finding)| {
            finding_text(&format!("{number}."), finding, commands.for_finding(number))
        });
        paragraphs.push(format!("Findings\n{}", String::from_iter(findings)));
    }
    for cost in &report.tracer {
        paragraphs.push(format!(
            "{TRACER_TITLE}\n{}",
            finding_text("  ", cost, commands.for_moment(cost.span.at_ns))
        ));
    }
    paragraphs.extend(sampling::paragraph(&sampling::report_lines(report)));
    if !report.warnings.is_empty() {
        paragraphs.push(warnings_text(&report.warnings));
    }
    if let Some(diagnosis) = &report.hang {
        // The verdict on a job that is stuck is among the findings.
        let to_text = if diagnosis.is_stuck { hang::stacks_text } else { hang::diagnosis_text };
        paragraphs.push(format!("{STACKS_TITLE}\n{}", to_text(diagnosis, top)));
    }
    paragraphs.extend(report_tables(report, top, all).iter().map(table_text));
    if !all {
        paragraphs.push("--all prints the other tables.\n".to_owned());
    }
    paragraphs.join("\n")
}

/// Returns the sentence that says where in the trace a finding shows.
pub fn where_to_look(finding: &Finding) -> String {
    let start = text::moment(finding.span.at_ns);
    match finding.span.duration_ns {
        0 => format!("Look at {start}."),
        length => format!("Look at {start}, where it lasts {}.", text::nanos(length)),
    }
}

fn finding_text(number: &str, finding: &Finding, command: Option<String>) -> String {
    let command = command.map(|command| format!("     See: {command}\n")).unwrap_or_default();
    let evidence = if finding.evidence.is_empty() {
        String::new()
    } else {
        format!("     {}\n", finding.evidence)
    };
    format!(
        "  {number} {}\n{evidence}     {}\n     Try: {}\n{command}",
        finding.summary,
        where_to_look(finding),
        finding.advice
    )
}

pub fn warnings_text(warnings: &[Warning]) -> String {
    let lines = warnings.iter().map(|warning| format!("  {}\n", warning.message));
    format!("Warnings\n{}", String::from_iter(lines))
}

pub fn table_text(table: &Table) -> String {
    let header = Vec::from_iter(table.header.iter().map(|&title| title.to_owned()));
    format!("{}\n{}", table.title, text::aligned(&[&[header], &table.rows[..]].concat()))
}
