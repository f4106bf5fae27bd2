//! Reports and differences as plain text.

use gpufetto::command_line::reading::{ChangeStatus, Diff, Report, Warning};
use gpufetto::command_line::text;

use super::changes;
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

pub fn diff_text(diff: &Diff, top: usize) -> String {
    let mut paragraphs = vec![headline(diff)];
    if !diff.warnings.is_empty() {
        paragraphs.push(warnings_text(&diff.warnings));
    }
    if diff.changes.is_empty() {
        paragraphs.push("Nothing in it has changed beyond the noise.\n".to_owned());
    } else {
        let mut changes = table_text(&changes::by_name(diff, top));
        if diff.changes.len() > top {
            changes += &format!("  and {} smaller, which --top shows\n", diff.changes.len() - top);
        }
        paragraphs.push(changes);
    }
    if !diff.stacks.is_empty() {
        paragraphs.push(table_text(&changes::by_line(diff, top)));
    }
    paragraphs.join("\n")
}

fn headline(diff: &Diff) -> String {
    let (step, times) = (&diff.step, diff.step.times);
    let [before, after, noise] =
        [times.before_ns, times.after_ns, times.noise_ns].map(|time| text::duration(time as f64));
    let share = text::percent(times.change_ns.unsigned_abs() as f64, times.before_ns as f64);
    let verdict = match step.status {
        ChangeStatus::Slower => format!("is {share} slower"),
        ChangeStatus::Faster => format!("is {share} faster"),
        _ => "has not changed beyond the noise".to_owned(),
    };
    let (subject, basis) = match step.before_steps {
        0 => ("The GPU's work", String::new()),
        steps => ("The step", format!(", over {steps} and {} steps", step.after_steps)),
    };
    let change = text::signed_duration(times.change_ns);
    format!("{subject} {verdict}: {before} → {after} ({change}, noise ±{noise}{basis}).\n")
}

fn warnings_text(warnings: &[Warning]) -> String {
    let lines = warnings.iter().map(|warning| format!("  {}\n", warning.message));
    format!("Warnings\n{}", String::from_iter(lines))
}

fn table_text(table: &Table) -> String {
    let header = Vec::from_iter(table.header.iter().map(|&title| title.to_owned()));
    format!("{}\n{}", table.title, text::aligned(&[&[header], &table.rows[..]].concat()))
}
