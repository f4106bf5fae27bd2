//! A report as plain text.

use gpufetto::command_line::reading::{Finding, Report, Warning};
use gpufetto::command_line::text;

use super::run;
use super::sections::report_tables;
use super::table::Table;

pub const TRACER_TITLE: &str = "The tracer's own cost";

/// Unless `all` is set, only the tables that bear on the findings are printed.
pub fn report_text(report: &Report, top: usize, all: bool) -> String {
    let mut paragraphs = Vec::from_iter(run::phases(report, top, all).iter().map(table_text));
    if report.findings.is_empty() {
        paragraphs.push(run::no_findings(report) + "\n");
    } else {
        let numbered = (1..).zip(&report.findings);
        let findings =
            numbered.map(|(number, finding)| finding_text(&format!("{number}."), finding));
        paragraphs.push(format!("Findings\n{}", String::from_iter(findings)));
    }
    for cost in &report.tracer {
        paragraphs.push(format!("{TRACER_TITLE}\n{}", finding_text("  ", cost)));
    }
    if !report.warnings.is_empty() {
        paragraphs.push(warnings_text(&report.warnings));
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

fn finding_text(number: &str, finding: &Finding) -> String {
    let evidence = if finding.evidence.is_empty() {
        String::new()
    } else {
        format!("     {}\n", finding.evidence)
    };
    format!(
        "  {number} {}\n{evidence}     {}\n     Try: {}\n",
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
