//! The limits on imported files, which docs/formats.md states for users.
//!
//! They keep time and memory in step with the size of the file, and keep each packet that
//! `convert` writes far below the size that the decoder refuses.

use super::interface::{ReadError, ReadWarning};
use crate::trace::activity::Name;

/// A longer name or value is cut to this length. With its ellipsis it is then still short enough
/// for the encoder, which would cut it without a warning.
pub const MAX_TEXT_BYTES: usize = 30 << 10;
/// An event loses the args that come after this many, or after this many bytes.
pub const MAX_ARGS: usize = 1024;
pub const MAX_ARGS_BYTES: usize = 4 << 20;

/// A number of things of which one file may not have more.
#[derive(Clone, Copy)]
pub struct CountLimit {
    max: usize,
    things: &'static str,
}

/// This counts the ranks or runs that were merged into one file.
pub const RANKS: CountLimit = CountLimit { max: 4096, things: "ranks" };
pub const PROCESSES: CountLimit = CountLimit { max: 8192, things: "processes" };
pub const GPUS: CountLimit = CountLimit { max: 8192, things: "GPUs" };

impl CountLimit {
    pub fn check(self, count: usize) -> Result<(), ReadError> {
        let Self { max, things } = self;
        if count > max {
            let refusal = format!("it has more than {max} {things}, the limit for one file");
            return Err(ReadError::Unsupported(refusal));
        }
        Ok(())
    }
}

/// Copies a text, replacing what is not UTF-8. A text that had to be cut ends in an ellipsis, and
/// only such a text is longer than [`MAX_TEXT_BYTES`].
pub fn bounded_text(bytes: &[u8]) -> Name {
    // The spare bytes keep a character at the limit whole.
    let text = String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_TEXT_BYTES + 4)]);
    if text.len() <= MAX_TEXT_BYTES {
        return text.into();
    }
    let end = (MAX_TEXT_BYTES..).find(|&end| text.is_char_boundary(end)).unwrap_or(0);
    format!("{}…", &text[..end]).into()
}

/// Which of the limits that shorten a file's content, rather than refuse it, were reached.
#[derive(Clone, Copy, Default)]
pub struct Truncations {
    pub has_cut_text: bool,
    pub has_dropped_args: bool,
}

impl Truncations {
    /// Returns [`bounded_text`], and notes whether it was cut.
    pub fn copy_text(&mut self, bytes: &[u8]) -> Name {
        let text = bounded_text(bytes);
        self.has_cut_text |= text.len() > MAX_TEXT_BYTES;
        text
    }

    pub fn add(&mut self, other: Self) {
        self.has_cut_text |= other.has_cut_text;
        self.has_dropped_args |= other.has_dropped_args;
    }

    pub fn warn(self, warnings: &mut Vec<ReadWarning>) {
        if self.has_cut_text {
            let kib = MAX_TEXT_BYTES >> 10;
            warnings.push(ReadWarning::Note(format!(
                "names and values over the limit of {kib} KiB were cut"
            )));
        }
        if self.has_dropped_args {
            let mib = MAX_ARGS_BYTES >> 20;
            warnings.push(ReadWarning::Note(format!(
                "args over the limit of {MAX_ARGS} or {mib} MiB for one event were left out"
            )));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_text_is_cut_between_characters_and_only_past_the_limit() {
        let longest = "x".repeat(MAX_TEXT_BYTES);
        assert_eq!(*bounded_text(longest.as_bytes()), *longest);
        assert_eq!(*bounded_text(format!("{longest}y").as_bytes()), *format!("{longest}…"));
        let across = format!("{}é", &longest[1..]);
        assert_eq!(*bounded_text(format!("{across}yyyy").as_bytes()), *format!("{across}…"));
        assert!(bounded_text(&[0xff; MAX_TEXT_BYTES]).len() < MAX_TEXT_BYTES + 8);
    }
}
