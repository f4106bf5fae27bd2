//! Numbers, names and tables for people to read.

use std::io::{self, Write};

use gpufetto::internal::activity::{Count, Counts};

/// Writes to standard output. A reader that has seen enough, such as `head`, is no error.
pub fn print(text: &str) -> io::Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}

pub fn duration(nanos: f64) -> String {
    scaled(nanos, 1000.0, &["ns", "µs", "ms", "s"])
}

pub fn size(bytes: u64) -> String {
    scaled(bytes as f64, 1024.0, &["B", "KiB", "MiB", "GiB", "TiB"])
}

fn scaled(value: f64, step: f64, units: &[&str]) -> String {
    let power =
        (1..units.len()).take_while(|&power| value.abs() >= step.powi(power as i32)).count();
    format!("{:.*} {}", usize::from(power > 0), value / step.powi(power as i32), units[power])
}

pub fn percent(part: f64, whole: f64) -> String {
    format!("{:.1}%", if whole > 0.0 { 100.0 * part / whole } else { 0.0 })
}

/// A name from a traced program, short and safe to show on a terminal.
pub fn name(name: &str) -> String {
    const WIDTH: usize = 72;
    let name = name.strip_prefix("void ").unwrap_or(name);
    let shown = name
        .chars()
        .take(WIDTH)
        .map(|c| if c.is_control() { char::REPLACEMENT_CHARACTER } else { c });
    shown.chain(name.chars().nth(WIDTH).map(|_| '…')).collect()
}

/// Aligns columns to the right, but for the last, which holds names.
pub fn table(rows: &[Vec<String>]) -> String {
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let line = |row: &Vec<String>| {
        let cells = row.iter().enumerate().map(|(column, cell)| {
            format!("  {cell:>0$}", if column + 1 == row.len() { 0 } else { width(column) })
        });
        cells.collect::<String>() + "\n"
    };
    rows.iter().map(line).collect()
}

pub fn counts(counts: &Counts) -> String {
    let count = |count, one, many| {
        format!("{} {}", counts[count], if counts[count] == 1 { one } else { many })
    };
    let stages = counts
        .losses()
        .map(|(stage, lost)| format!("{lost} {}", stage.name().trim_start_matches("lost_")));
    let lost = match (counts.lost(), counts[Count::VendorLossUnknown]) {
        (0, 0) => "nothing lost".to_owned(),
        (0, _) => "the vendor could not say whether it lost any".to_owned(),
        (lost, 0) => format!("{lost} records LOST ({})", Vec::from_iter(stages).join(", ")),
        (lost, _) => {
            format!("at least {lost} records LOST ({})", Vec::from_iter(stages).join(", "))
        }
    };
    let kinds = [
        count(Count::Kernels, "kernel", "kernels"),
        count(Count::Copies, "copy", "copies"),
        count(Count::Fills, "fill", "fills"),
        count(Count::HostCalls, "host call", "host calls"),
    ];
    format!("{}; {lost}", kinds.join(", "))
}

/// Quotes `word` for a POSIX shell.
pub fn shell_word(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}
