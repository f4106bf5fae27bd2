//! The most that the encoder writes of what a converted file may have in any size.
//!
//! The decoder's limits are derived from these, so it never refuses a trace of our own.

/// A longer name or title is cut to this many bytes.
pub const MAX_NAME_BYTES: usize = 32 << 10;
/// A longer text in an arg is cut to this many bytes.
pub const MAX_TEXT_BYTES: usize = 1 << 20;
/// A record keeps this many of its own args, and this many of those that it shares with others.
pub const MAX_LISTED_ARGS: usize = 2000;
/// An arg with a longer name than this is not split into nested args at its dots.
pub const MAX_NESTED_NAME_BYTES: usize = 256;
/// A process keeps this many labels.
pub const MAX_LABELS: usize = 16;
/// A process describes this many GPUs. Any others have only their numbers.
pub const MAX_DESCRIBED_GPUS: usize = 256;
/// A GPU is described only if its number is below this. Perfetto's list of GPUs is dense, so each
/// process has to write an empty entry for every lower number.
pub const MAX_DESCRIBED_GPU_INDEX: u32 = 8192;
/// A GPU keeps as many of its properties as fit in this many bytes.
pub const MAX_PROPERTY_BYTES: usize = 64 << 10;

/// Returns the start of `text` that fits in `max_bytes` and ends with a whole character.
pub fn cut_to(text: &str, max_bytes: usize) -> &str {
    let mut end = text.len().min(max_bytes);
    while !text.is_char_boundary(end) {
        end -= 1;
    }
    &text[..end]
}
