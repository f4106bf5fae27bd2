//! A report as plain text.

use gpufetto::command_line::reading::{Report, Warning};
use gpufetto::command_line::text;

use super::sections::{NO_FINDINGS, report_tables};
use super::table::Table;

pub fn report_text(report: &Report, top: usize) -> String {
    let mut findings = if report.findings.is_empty() {
        format!("{NO_FINDINGS}\n")
    } else {
        "Findings\n".to_owned()
    };
    for (number, finding) in (1..).zip(&report.findings) {
        let (start, length) =
            (text::moment(finding.span.at_ns), text::nanos(finding.span.duration_ns));
        findings += &format!(
            "  {number}. {}\n     {}\n     Look at {start}, where it lasts {length}.\n     Try: {}\n",
            finding.summary, finding.evidence, finding.advice
        );
    }
    let mut paragraphs = vec![findings];
    if !report.warnings.is_empty() {
        paragraphs.push(warnings_text(&report.warnings));
    }
    paragraphs.extend(report_tables(report, top).iter().map(table_text));
    paragraphs.join("\n")
}

pub fn warnings_text(warnings: &[Warning]) -> String {
    let lines = warnings.iter().map(|warning| format!("  {}\n", warning.message));
    format!("Warnings\n{}", String::from_iter(lines))
}

pub fn table_text(table: &Table) -> String {
    let header = Vec::from_iter(table.header.iter().map(|&title| title.to_owned()));
    format!("{}\n{}", table.title, text::aligned(&[&[header], &table.rows[..]].concat()))
}
