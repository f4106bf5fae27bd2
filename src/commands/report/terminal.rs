//! Reports and differences as plain text.

use super::changes::{self, signed};
use super::sections::{self, Section, time};
use crate::analysis::{Diff, Report, Status, Warning};
use crate::text::{self, duration, moment};

pub const NO_FINDINGS: &str = "No findings: nothing keeps the GPU waiting for 5% of the time.";

pub fn report_text(report: &Report, top: usize) -> String {
    let findings = (1..).zip(&report.findings).map(|(number, finding)| {
        let (at, length) = (moment(finding.place.at_ns), time(finding.place.duration_ns));
        format!(
            "  {number}. {}\n     {}\n     Look at {at}, where it lasts {length}.\n     Try: {}\n",
            finding.summary, finding.evidence, finding.advice
        )
    });
    let findings = match report.findings.is_empty() {
        true => format!("{NO_FINDINGS}\n"),
        false => format!("Findings\n{}", findings.collect::<String>()),
    };
    let tables = sections::of_report(report, top);
    let parts =
        [findings].into_iter().chain(warnings(&report.warnings)).chain(tables.iter().map(table));
    Vec::from_iter(parts).join("\n")
}

pub fn diff_text(diff: &Diff, top: usize) -> String {
    let (step, times) = (&diff.step, diff.step.times);
    let [before, after, noise] =
        [times.before_ns, times.after_ns, times.noise_ns].map(|ns| duration(ns as f64));
    let share = text::percent(times.change_ns.unsigned_abs() as f64, times.before_ns as f64);
    let verdict = match step.status {
        Status::Slower => format!("is {share} slower"),
        Status::Faster => format!("is {share} faster"),
        _ => "has not changed beyond the noise".to_owned(),
    };
    let (subject, basis) = match step.before_steps {
        0 => ("The GPU's work", String::new()),
        steps => ("The step", format!(", over {steps} and {} steps", step.after_steps)),
    };
    let change = signed(times.change_ns);
    let headline =
        format!("{subject} {verdict}: {before} → {after} ({change}, noise ±{noise}{basis}).\n");
    let changes = match diff.changes.len().saturating_sub(top) {
        _ if diff.changes.is_empty() => "Nothing in it has changed beyond the noise.\n".to_owned(),
        0 => table(&changes::by_topic(diff, top)),
        more => {
            table(&changes::by_topic(diff, top))
                + &format!("  and {more} smaller, which --top shows\n")
        }
    };
    let lines = (!diff.stacks.is_empty()).then(|| table(&changes::by_line(diff, top)));
    let parts = [Some(headline), warnings(&diff.warnings), Some(changes), lines];
    Vec::from_iter(parts.into_iter().flatten()).join("\n")
}

fn warnings(warnings: &[Warning]) -> Option<String> {
    let lines: String = warnings.iter().map(|warning| format!("  {}\n", warning.message)).collect();
    (!lines.is_empty()).then(|| format!("Warnings\n{lines}"))
}

fn table(section: &Section) -> String {
    let header = Vec::from_iter(section.header.iter().map(|&title| title.to_owned()));
    format!("{}\n{}", section.title, aligned(&[&[header], &section.rows[..]].concat()))
}

/// Aligns columns to the right, but for the last, which holds names.
pub fn aligned(rows: &[Vec<String>]) -> String {
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths = Vec::from_iter((0..rows.first().map_or(0, |row| row.len() - 1)).map(width));
    let line = |row: &Vec<String>| {
        let cells = row
            .iter()
            .zip(widths.iter().chain(&[0]))
            .map(|(cell, width)| format!("  {cell:>width$}"));
        cells.collect::<String>() + "\n"
    };
    rows.iter().map(line).collect()
}
