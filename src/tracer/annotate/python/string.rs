//! Decodes Python's `str`.

use super::layout::{self, PythonLayout};

/// How a string stores its characters.
pub struct StringForm {
    pub characters: Characters,
    /// How many bytes each character takes.
    pub width: usize,
}

/// Where a string's characters are, as an offset in the string.
pub enum Characters {
    At(usize),
    BehindPointerAt(usize),
}

impl StringForm {
    /// `state` is the string's byte at [`layout::STRING_STATE`].
    #[inline]
    pub fn of(state: u8, layout: &PythonLayout) -> Self {
        let [ascii_header, header] = layout.string_headers;
        let characters = match (state & layout::IS_COMPACT != 0, state & layout::IS_ASCII != 0) {
            (true, true) => Characters::At(ascii_header),
            (true, false) => Characters::At(header),
            (false, _) => Characters::BehindPointerAt(header),
        };
        Self { characters, width: usize::from(state >> 2 & 7).max(1) }
    }
}

/// Decodes characters that take `width` bytes each.
pub fn decode(bytes: &[u8], width: usize) -> String {
    String::from_iter(bytes.chunks_exact(width).map(decode_character))
}

/// Python stores the bytes of a path that is not UTF-8 as surrogates. A `char` cannot hold those,
/// so they become the replacement character.
fn decode_character(little_endian: &[u8]) -> char {
    let number = little_endian.iter().rfold(0, |number, &byte| number << 8 | u32::from(byte));
    char::from_u32(number).unwrap_or(char::REPLACEMENT_CHARACTER)
}
