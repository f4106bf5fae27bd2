//! Finds the tokens in a buffer of JSON, without copying or converting them.

use std::borrow::Cow;

use super::{numbers, repair};

pub const MAX_DEPTH: usize = 256;

/// Why a value could not be scanned.
#[derive(Debug, PartialEq, Eq)]
pub enum ScanError {
    /// The bytes end before the value does.
    Incomplete,
    /// The text at this offset is wrong, for this reason.
    Invalid(usize, Cow<'static, str>),
}

pub type ScanResult<T> = Result<T, ScanError>;

/// The kinds of value that need different handling to get their text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TokenKind {
    /// A string without escapes.
    Plain,
    /// A string with a backslash in it, or one whose end was guessed.
    Escaped,
    /// A number, `true`, `false`, `null`, `NaN` or an infinity.
    Word,
    /// An object or an array.
    Nested,
}

/// Where a value lies in the buffer. The range of a string leaves out its quotes.
#[derive(Clone, Copy, Debug)]
pub struct JsonToken {
    pub kind: TokenKind,
    pub start: usize,
    pub end: usize,
}

/// A position in a buffer that may end in the middle of a value.
pub struct Scanner<'a> {
    pub bytes: &'a [u8],
    pub at: usize,
    /// A lenient scanner guesses where a broken member of an object ends.
    pub is_lenient: bool,
}

impl<'a> Scanner<'a> {
    pub fn new(bytes: &'a [u8], at: usize) -> Self {
        Self { bytes, at, is_lenient: false }
    }

    /// Skips white space, and returns the next byte without consuming it.
    #[inline]
    pub fn peek(&mut self) -> ScanResult<u8> {
        loop {
            match *self.bytes.get(self.at).ok_or(ScanError::Incomplete)? {
                b' ' | b'\n' | b'\r' | b'\t' => self.at += 1,
                byte => return Ok(byte),
            }
        }
    }

    /// Consumes `byte`. `what` describes it in the error if something else comes.
    #[inline]
    pub fn expect(&mut self, byte: u8, what: &'static str) -> ScanResult<()> {
        if self.peek()? != byte {
            return Err(self.unexpected(what));
        }
        self.at += 1;
        Ok(())
    }

    #[cold]
    pub fn unexpected(&self, what: &str) -> ScanError {
        let rest = &self.bytes[self.at..];
        // A crash can leave a file's last block filled with zeros.
        if rest.iter().all(|&byte| byte == 0) {
            return ScanError::Incomplete;
        }
        let found = rest[..rest.len().min(16)].escape_ascii();
        ScanError::Invalid(self.at, format!("expected {what}, found `{found}`").into())
    }

    /// Moves to the next item of an object or array. If there is none, consumes `close` and
    /// returns false.
    #[inline]
    pub fn next_item(&mut self, close: u8, is_first: bool) -> ScanResult<bool> {
        if !is_first && self.peek()? != close {
            self.expect(b',', if close == b'}' { "`,` or `}`" } else { "`,` or `]`" })?;
        }
        let is_over = self.peek()? == close;
        self.at += usize::from(is_over);
        Ok(!is_over)
    }

    #[inline]
    pub fn key(&mut self) -> ScanResult<JsonToken> {
        self.expect(b'"', "a key in double quotes")?;
        let key = self.string()?;
        self.expect(b':', "`:`")?;
        Ok(key)
    }

    /// Calls `member` for each key of an object. `member` has to consume the value.
    #[inline]
    pub fn object(
        &mut self,
        mut member: impl FnMut(&mut Self, JsonToken) -> ScanResult<()>,
    ) -> ScanResult<()> {
        self.expect(b'{', "an object")?;
        let mut is_first = true;
        while self.next_item(b'}', std::mem::take(&mut is_first))? {
            let key = self.key()?;
            member(self, key)?;
        }
        Ok(())
    }

    /// Calls `element` for each element of an array. `element` has to consume it.
    pub fn array(
        &mut self,
        mut element: impl FnMut(&mut Self) -> ScanResult<()>,
    ) -> ScanResult<()> {
        self.expect(b'[', "an array")?;
        let mut is_first = true;
        while self.next_item(b']', std::mem::take(&mut is_first))? {
            element(self)?;
        }
        Ok(())
    }

    #[inline(always)]
    pub fn value(&mut self) -> ScanResult<JsonToken> {
        self.value_at(0)
    }

    #[inline(always)]
    fn value_at(&mut self, depth: usize) -> ScanResult<JsonToken> {
        match self.peek()? {
            b'"' | b',' | b'}' if self.is_lenient => self.broken_value(),
            b'"' => {
                self.at += 1;
                self.string()
            }
            b'{' | b'[' => self.nested(depth + 1),
            _ => self.word(),
        }
    }

    #[inline(never)]
    fn nested(&mut self, depth: usize) -> ScanResult<JsonToken> {
        let start = self.at;
        if depth > MAX_DEPTH {
            return Err(too_deep(start));
        }
        if self.bytes[start] == b'{' {
            self.object(|scanner, _| scanner.value_at(depth).map(drop))?;
        } else {
            self.array(|scanner| scanner.value_at(depth).map(drop))?;
        }
        Ok(JsonToken { kind: TokenKind::Nested, start, end: self.at })
    }

    #[inline(always)]
    fn string(&mut self) -> ScanResult<JsonToken> {
        let (start, mut kind) = (self.at, TokenKind::Plain);
        loop {
            let rest = self.bytes.get(self.at..).ok_or(ScanError::Incomplete)?;
            self.at += quote_or_backslash(rest).ok_or(ScanError::Incomplete)? + 1;
            if self.bytes[self.at - 1] == b'"' {
                return Ok(JsonToken { kind, start, end: self.at - 1 });
            }
            kind = TokenKind::Escaped;
            self.at += 1;
        }
    }

    #[inline(always)]
    fn word(&mut self) -> ScanResult<JsonToken> {
        let start = self.at;
        let rest = &self.bytes[start..];
        let digits = rest.iter().position(|&byte| !byte.is_ascii_digit() && byte != b'.');
        let mut length = digits.ok_or(ScanError::Incomplete)?;
        // Nearly every word is a plain number, which needs no further check.
        if length == 0 || rest[length] != b',' && is_in_word(rest[length]) {
            length = self.other_word_length()?;
        }
        self.at += length;
        Ok(JsonToken { kind: TokenKind::Word, start, end: self.at })
    }

    #[inline(never)]
    fn other_word_length(&self) -> ScanResult<usize> {
        let rest = &self.bytes[self.at..];
        let length = rest.iter().position(|&byte| !is_in_word(byte));
        let word = &rest[..length.ok_or(ScanError::Incomplete)?];
        if !matches!(word, b"true" | b"false" | b"null") && numbers::float(word).is_none() {
            return Err(self.unexpected("a value"));
        }
        Ok(word.len())
    }

    /// Scans a value that is missing, or a string that may have unescaped quotes. Such a string
    /// ends at the first quote after which the JSON makes sense.
    #[cold]
    fn broken_value(&mut self) -> ScanResult<JsonToken> {
        let is_member = self.bytes[..self.at].trim_ascii_end().ends_with(b":");
        match self.bytes[self.at] {
            b'"' => {}
            _ if is_member => {
                return Ok(JsonToken { kind: TokenKind::Plain, start: self.at, end: self.at });
            }
            // In an array there is no key to move past, so empty values would come for ever.
            _ => return Err(self.unexpected("a value")),
        }
        let start = self.at + 1;
        // A name may hold JSON, so a quote between braces does not end it.
        let mut braces = 0_usize;
        for (end, &byte) in (start..).zip(&self.bytes[start..]) {
            self.at = end + 1;
            match byte {
                b'\n' => break,
                b'{' if repair::starts_with_key(&self.bytes[end + 1..], &[b"ph"]) => break,
                b'{' => braces += 1,
                b'}' => braces = braces.saturating_sub(1),
                b'"' if braces == 0 && Self::new(self.bytes, end + 1).can_follow(is_member)? => {
                    return Ok(JsonToken { kind: TokenKind::Escaped, start, end });
                }
                _ if end + 1 == self.bytes.len() => return Err(ScanError::Incomplete),
                _ => {}
            }
        }
        Err(ScanError::Invalid(start, "this string does not end".into()))
    }

    /// Returns whether what comes next can follow a member of an object or, if `is_member` is
    /// false, an element of an array.
    fn can_follow(&mut self, is_member: bool) -> ScanResult<bool> {
        let close = if is_member { b'}' } else { b']' };
        let next = self.peek()?;
        self.at += 1;
        match next {
            b',' if is_member => match self.key() {
                Err(ScanError::Incomplete) => Err(ScanError::Incomplete),
                key => Ok(key.is_ok()),
            },
            b',' => Ok(true),
            // This brace may be the file's last byte.
            _ if next == close => Ok(self.peek().map_or(true, |byte| b",]}".contains(&byte))),
            _ => Ok(false),
        }
    }

    /// Returns a string's text, a word as it stands, or a nested value without its white space.
    #[inline(always)]
    pub fn text(&self, token: JsonToken) -> Cow<'a, [u8]> {
        let raw = &self.bytes[token.start..token.end];
        match token.kind {
            TokenKind::Plain | TokenKind::Word => raw.into(),
            TokenKind::Escaped => unescape(raw).map_or(raw.into(), Cow::Owned),
            TokenKind::Nested => minify(raw).into(),
        }
    }
}

#[inline]
fn is_in_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'.' | b'+' | b'-')
}

pub fn too_deep(at: usize) -> ScanError {
    ScanError::Invalid(at, format!("values are nested more than {MAX_DEPTH} deep").into())
}

/// Finds the first quote or backslash. The first 32 bytes are searched a word at a time, because
/// most strings are short keys, for which setting up a vector search costs more than it saves.
#[inline]
fn quote_or_backslash(bytes: &[u8]) -> Option<usize> {
    const ONES: u64 = u64::MAX / 255;
    let zero_bytes = |word: u64| word.wrapping_sub(ONES) & !word & ONES << 7;
    let mut at = 0;
    while at < 32
        && let Some(&chunk) = bytes[at..].first_chunk()
    {
        let word = u64::from_le_bytes(chunk);
        let hits = zero_bytes(word ^ (ONES * u64::from(b'"')))
            | zero_bytes(word ^ (ONES * u64::from(b'\\')));
        if hits != 0 {
            return Some(at + hits.trailing_zeros() as usize / 8);
        }
        at += 8;
    }
    Some(at + memchr::memchr2(b'"', b'\\', &bytes[at..])?)
}

/// Resolves a string's escapes. Returns `None` if it has an escape that JSON does not allow: its
/// writer then escaped nothing, and the backslashes are those of a Windows path.
fn unescape(mut raw: &[u8]) -> Option<Vec<u8>> {
    let mut text = Vec::with_capacity(raw.len());
    while let Some(backslash) = memchr::memchr(b'\\', raw) {
        text.extend_from_slice(&raw[..backslash]);
        raw = &raw[backslash..];
        let mut units = Vec::new();
        while let Some(unit) = utf16_unit(raw) {
            units.push(unit);
            raw = &raw[6..];
        }
        if !units.is_empty() {
            text.extend_from_slice(String::from_utf16_lossy(&units).as_bytes());
            continue;
        }
        let letter = raw.get(1)?;
        let escape = br#""\/bfnrt"#.iter().position(|known| known == letter)?;
        text.push(b"\"\\/\x08\x0c\n\r\t"[escape]);
        raw = &raw[2..];
    }
    text.extend_from_slice(raw);
    Some(text)
}

fn utf16_unit(raw: &[u8]) -> Option<u16> {
    u16::from_str_radix(str::from_utf8(raw.strip_prefix(b"\\u")?.get(..4)?).ok()?, 16).ok()
}

/// Removes the white space outside strings.
fn minify(raw: &[u8]) -> Vec<u8> {
    let mut kept = Vec::with_capacity(raw.len());
    let (mut in_string, mut is_escaped) = (false, false);
    for &byte in raw {
        in_string ^= byte == b'"' && !is_escaped;
        is_escaped = byte == b'\\' && !is_escaped;
        if in_string || !byte.is_ascii_whitespace() {
            kept.push(byte);
        }
    }
    kept
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded_cases(1024))]
        #[test]
        fn strings_read_as_a_strict_parser_reads_them(text: String, cut: prop::sample::Index) {
            let escaped: String = text.encode_utf16().map(|unit| format!("\\u{unit:04x}")).collect();
            for json in [serde_json::to_string(&text).unwrap(), format!("\"{escaped}\"")] {
                let mut scanner = Scanner::new(json.as_bytes(), 0);
                let token = scanner.value().unwrap();
                prop_assert_eq!(scanner.text(token), text.as_bytes());
                let mut scanner = Scanner::new(&json.as_bytes()[..cut.index(json.len())], 0);
                prop_assert_eq!(scanner.value().err(), Some(ScanError::Incomplete));
            }
        }
    }
}
