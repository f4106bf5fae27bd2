//! Formats numbers and names for people to read.
//!
//! Names come from traced programs and from files, so every function here that takes one returns
//! text that is safe to print on a terminal.

use std::path::{Path, PathBuf};

use bytesize::ByteSize;
use unicode_width::UnicodeWidthStr;

use crate::trace::activity::{Count, Counts, Nanos};

/// This stands between a range and the range inside it.
pub const RANGE_SEPARATOR: &str = " > ";

/// Names, files and paths of ranges are shortened to about this many characters.
const NAME_WIDTH: usize = 72;
const FILE_WIDTH: usize = 160;
const RANGE_PATH_WIDTH: usize = 96;

/// Formats a length of time, which may be a mean or a negative difference, as in "1.5 ms".
pub fn duration(nanos: f64) -> String {
    let units = [("s", 1e9), ("ms", 1e6), ("µs", 1e3)];
    match units.into_iter().find(|&(_, unit)| nanos.abs() >= unit) {
        Some((name, unit)) => format!("{:.1} {name}", nanos / unit),
        None => format!("{nanos:.0} ns"),
    }
}

/// Formats a whole number of nanoseconds as [`duration`] does.
pub fn nanos(nanos: Nanos) -> String {
    duration(nanos as f64)
}

/// Formats a difference between times with its sign, as in "+1.5 ms".
pub fn signed_duration(nanos: i64) -> String {
    format!("{}{}", if nanos > 0 { "+" } else { "" }, duration(nanos as f64))
}

pub fn size(bytes: u64) -> String {
    ByteSize(bytes).display().iec().to_string()
}

/// Formats a time in the trace to the microsecond, in the form that `--from` takes.
pub fn moment(nanos: Nanos) -> String {
    format!("{}.{:06}s", nanos / 1_000_000_000, nanos / 1000 % 1_000_000)
}

pub fn percent(part: f64, whole: f64) -> String {
    format!("{:.1}%", if whole > 0.0 { 100.0 * part / whole } else { 0.0 })
}

/// Formats a count, or a mean of counts. Only a small fraction gets a decimal.
pub fn number(value: f64) -> String {
    format!("{value:.*}", usize::from(value < 100.0 && value.fract() != 0.0))
}

/// Formats a whole number with commas between its thousands, as in "4,812".
pub fn thousands(value: u64) -> String {
    match value {
        ..1000 => value.to_string(),
        _ => format!("{},{:03}", thousands(value / 1000), value % 1000),
    }
}

/// Formats a number with the singular or the plural of what it counts.
pub fn count(value: f64, one: &str, many: &str) -> String {
    format!("{} {}", number(value), if value == 1.0 { one } else { many })
}

/// Names a process by its rank, or by its pid if it has none.
pub fn process(rank: Option<u32>, pid: u32) -> String {
    rank.map_or_else(|| format!("pid {pid}"), |rank| format!("rank {rank}"))
}

/// Lists the first few of `items`, and counts the rest.
pub fn list(items: &[String]) -> String {
    const SHOWN: usize = 8;
    match items.split_at_checked(SHOWN) {
        Some((first, rest @ [_, ..])) => format!("{} and {} more", first.join(", "), rest.len()),
        _ => items.join(", "),
    }
}

pub fn capitalized(text: &str) -> String {
    let mut characters = text.chars();
    let first = characters.next().map(|first| first.to_ascii_uppercase());
    first.into_iter().chain(characters).collect()
}

/// Replaces every character that a terminal would obey.
pub fn printable(text: &str) -> String {
    text.replace(controls_terminal, "\u{fffd}")
}

/// Returns whether a terminal would obey `character`, or would reorder the text around it.
pub fn controls_terminal(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{61c}' | '\u{200e}' | '\u{200f}')
        || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Makes a name from a traced program printable and short.
pub fn name(name: &str) -> String {
    shortened(name, NAME_WIDTH, NAME_WIDTH / 3)
}

/// Makes the path of a file printable and short.
pub fn file(path: impl AsRef<Path>) -> String {
    shortened(&path.as_ref().to_string_lossy(), FILE_WIDTH, FILE_WIDTH / 2)
}

/// Names some files or folders together.
pub fn files(paths: &[PathBuf]) -> String {
    list(&Vec::from_iter(paths.iter().map(file)))
}

/// Text with more than `width` characters loses its middle, and keeps its last `tail` characters.
fn shortened(text: &str, width: usize, tail: usize) -> String {
    if text.chars().nth(width).is_none() {
        return printable(text);
    }
    let tail_start = text.char_indices().nth_back(tail - 1).map_or(0, |(index, _)| index);
    let head = String::from_iter(text.chars().take(width - tail - 1));
    printable(&format!("{head}…{}", &text[tail_start..]))
}

/// Quotes `word` for a POSIX shell, if it needs that.
pub fn shell_word(word: &str) -> String {
    // Only a NUL cannot be quoted, and no path or variable has one.
    shlex::try_quote(word).map_or_else(|_| printable(word), Into::into)
}

/// Formats ranges that lie inside each other, as in "step > loss > aten::item". A long path loses
/// its middle ranges.
pub fn range_path(ranges: &[&str]) -> String {
    let mut names = Vec::from_iter(ranges.iter().copied().map(name));
    let width_of = |name: &String| name.len() + RANGE_SEPARATOR.len();
    let mut width: usize = names.iter().map(width_of).sum();
    while names.len() > 2 && width > RANGE_PATH_WIDTH {
        width -= width_of(&names.remove(names.len() / 2));
    }
    if names.len() < ranges.len() {
        names.insert(names.len().div_ceil(2), "…".to_owned());
    }
    names.join(RANGE_SEPARATOR)
}

/// Formats a table. Its columns are aligned to the right, except the last, which holds names.
pub fn aligned(rows: &[Vec<String>]) -> String {
    let column_count = rows.first().map_or(0, Vec::len);
    let width_of = |column: usize| rows.iter().map(|row| row[column].width()).max().unwrap_or(0);
    let widths = Vec::from_iter((0..column_count.saturating_sub(1)).map(width_of).chain([0]));
    let mut table = String::new();
    for row in rows {
        for (cell, width) in row.iter().zip(&widths) {
            table += &" ".repeat(2 + width.saturating_sub(cell.width()));
            table += cell;
        }
        table.push('\n');
    }
    table
}

/// Says what was lost, or returns `None` if nothing is known to be.
pub fn losses(counts: &Counts) -> Option<String> {
    let stages = counts
        .losses()
        .map(|(stage, lost)| format!("{lost} {}", stage.name().trim_start_matches("lost_")));
    let stages = Vec::from_iter(stages).join(", ");
    let (has_gaps, is_unknown) = (counts[Count::Gaps] > 0, counts[Count::VendorLossUnknown] > 0);
    match counts.lost() {
        0 if has_gaps => Some("GPU work may be missing".to_owned()),
        0 if is_unknown => Some("the vendor could not say whether it lost any".to_owned()),
        0 => None,
        lost if has_gaps || is_unknown => Some(format!("at least {lost} records LOST ({stages})")),
        lost => Some(format!("{lost} records LOST ({stages})")),
    }
}

/// Returns the last words of a summary. `may_lack_more` says whether anything other than the counts
/// hints at missing records.
pub fn verdict(counts: &Counts, may_lack_more: bool) -> String {
    let uncounted = if may_lack_more { "records may be missing" } else { "nothing lost" };
    losses(counts).unwrap_or_else(|| uncounted.to_owned())
}

/// Lists how many kernels, copies, fills and host calls there are.
pub fn kinds(counts: &Counts) -> String {
    let kinds = [
        (Count::Kernels, "kernel", "kernels"),
        (Count::Copies, "copy", "copies"),
        (Count::Fills, "fill", "fills"),
        (Count::HostCalls, "host call", "host calls"),
    ];
    kinds.map(|(kind, one, many)| count(counts[kind] as f64, one, many)).join(", ")
}
