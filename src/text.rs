//! Numbers and names for people to read.

use std::path::Path;

use crate::trace::activity::{Count, Counts};

const NAME_WIDTH: usize = 72;
const FILE_WIDTH: usize = 160;
const PATH_WIDTH: usize = 96;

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

/// A time in the trace, to the microsecond, as `--from` takes it.
pub fn moment(nanos: u64) -> String {
    format!("{}.{:06}s", nanos / 1_000_000_000, nanos / 1000 % 1_000_000)
}

pub fn percent(part: f64, whole: f64) -> String {
    format!("{:.1}%", if whole > 0.0 { 100.0 * part / whole } else { 0.0 })
}

/// A count, or a mean of counts.
pub fn number(value: f64) -> String {
    format!("{value:.*}", usize::from(value < 100.0 && value.fract() != 0.0))
}

pub fn count(value: f64, one: &str, many: &str) -> String {
    format!("{} {}", number(value), if value == 1.0 { one } else { many })
}

pub fn process(rank: Option<u32>, pid: u32) -> String {
    rank.map_or_else(|| format!("pid {pid}"), |rank| format!("rank {rank}"))
}

/// The first few of `items`.
pub fn list(items: &[String]) -> String {
    const SHOWN: usize = 8;
    match items.split_at_checked(SHOWN) {
        Some((first, rest @ [_, ..])) => format!("{} and {} more", first.join(", "), rest.len()),
        _ => items.join(", "),
    }
}

/// Text from a program or a file, with nothing in it that a terminal would obey.
pub fn printable(text: &str) -> String {
    text.replace(controls_terminal, "\u{fffd}")
}

/// Whether a terminal would obey `character`, or would reorder the text around it.
pub fn controls_terminal(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{61c}' | '\u{200e}' | '\u{200f}')
        || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// A name from a traced program, printable and short.
pub fn name(name: &str) -> String {
    shortened(name, NAME_WIDTH, NAME_WIDTH / 3)
}

/// The same for the name of a file.
pub fn file(path: impl AsRef<Path>) -> String {
    shortened(&path.as_ref().to_string_lossy(), FILE_WIDTH, FILE_WIDTH / 2)
}

/// Text that is wider than `width` loses its middle.
fn shortened(text: &str, width: usize, tail: usize) -> String {
    let chars = Vec::from_iter(text.chars());
    if chars.len() <= width {
        return printable(text);
    }
    let (head, tail) = (&chars[..width - tail - 1], &chars[chars.len() - tail..]);
    printable(&String::from_iter(head.iter().chain(&['…']).chain(tail)))
}

/// Quotes `word` for a POSIX shell.
pub fn shell_word(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}

/// Ranges inside each other, as in "step > loss > aten::item", without the middle ones if need be.
pub fn path(path: &str) -> String {
    let mut names = Vec::from_iter(path.split(" > ").map(name));
    let all = names.len();
    while names.len() > 2 && names.iter().map(|name| name.len() + 3).sum::<usize>() > PATH_WIDTH {
        names.remove(names.len() / 2);
    }
    if names.len() < all {
        names.insert(names.len().div_ceil(2), "…".to_owned());
    }
    names.join(" > ")
}

/// None if no loss was counted.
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

/// The end of a summary. `may_lack_more` is whether anything else hints at missing records.
pub fn verdict(counts: &Counts, may_lack_more: bool) -> String {
    let uncounted = if may_lack_more { "records may be missing" } else { "nothing lost" };
    losses(counts).unwrap_or_else(|| uncounted.to_owned())
}

pub fn kinds(counts: &Counts) -> String {
    let kinds = [
        (Count::Kernels, "kernel", "kernels"),
        (Count::Copies, "copy", "copies"),
        (Count::Fills, "fill", "fills"),
        (Count::HostCalls, "host call", "host calls"),
    ];
    kinds.map(|(kind, one, many)| count(counts[kind] as f64, one, many)).join(", ")
}
