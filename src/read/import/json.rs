//! A JSON scanner for files too large to hold, and not quite valid.
//!
//! A general parser will not do: numbers must keep every digit, names may have
//! invalid UTF-8 and raw control characters, and `NaN` is a value.

use std::borrow::Cow;

pub const MAX_DEPTH: usize = 256;

#[derive(Debug, PartialEq, Eq)]
pub enum Stop {
    /// The bytes end before the value does.
    Incomplete,
    /// What is wrong at this offset.
    Invalid(usize, Cow<'static, str>),
}

pub type Scan<T> = Result<T, Stop>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A string without escapes.
    Plain,
    Escaped,
    /// A number, `true`, `false`, `null`, `NaN` or an infinity.
    Word,
    /// An object or an array.
    Nested,
}

/// Where a value is. A string's place is that of its content.
#[derive(Clone, Copy, Debug)]
pub struct Token {
    pub kind: Kind,
    pub start: usize,
    pub end: usize,
}

pub struct Scanner<'a> {
    pub bytes: &'a [u8],
    pub at: usize,
    /// Whether to guess where a broken member of an object ends.
    pub is_lenient: bool,
}

impl<'a> Scanner<'a> {
    pub fn new(bytes: &'a [u8], at: usize) -> Self {
        Self { bytes, at, is_lenient: false }
    }

    /// The next byte that is not white space.
    #[inline]
    pub fn peek(&mut self) -> Scan<u8> {
        loop {
            match *self.bytes.get(self.at).ok_or(Stop::Incomplete)? {
                b' ' | b'\n' | b'\r' | b'\t' => self.at += 1,
                byte => return Ok(byte),
            }
        }
    }

    #[inline]
    pub fn expect(&mut self, byte: u8, what: &'static str) -> Scan<()> {
        if self.peek()? != byte {
            return Err(self.unexpected(what));
        }
        self.at += 1;
        Ok(())
    }

    #[cold]
    pub fn unexpected(&self, what: &str) -> Stop {
        let rest = &self.bytes[self.at..];
        // A crash can leave a file's last block filled with zeros.
        if rest.iter().all(|&byte| byte == 0) {
            return Stop::Incomplete;
        }
        let found = rest[..rest.len().min(16)].escape_ascii();
        Stop::Invalid(self.at, format!("expected {what}, found `{found}`").into())
    }

    /// Moves to the next item of an object or array. Returns false, past `close`, if there is none.
    #[inline]
    pub fn next_item(&mut self, close: u8, is_first: bool) -> Scan<bool> {
        if !is_first && self.peek()? != close {
            self.expect(b',', if close == b'}' { "`,` or `}`" } else { "`,` or `]`" })?;
        }
        let is_over = self.peek()? == close;
        self.at += usize::from(is_over);
        Ok(!is_over)
    }

    #[inline]
    pub fn key(&mut self) -> Scan<Token> {
        self.expect(b'"', "a key in double quotes")?;
        let key = self.string()?;
        self.expect(b':', "`:`")?;
        Ok(key)
    }

    /// Calls `member` for each key of an object. It has to scan the value.
    #[inline]
    pub fn object(&mut self, mut member: impl FnMut(&mut Self, Token) -> Scan<()>) -> Scan<()> {
        self.expect(b'{', "an object")?;
        let mut is_first = true;
        while self.next_item(b'}', std::mem::take(&mut is_first))? {
            let key = self.key()?;
            member(self, key)?;
        }
        Ok(())
    }

    #[inline]
    pub fn value(&mut self) -> Scan<Token> {
        self.value_at(0)
    }

    #[inline]
    fn value_at(&mut self, depth: usize) -> Scan<Token> {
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

    fn nested(&mut self, depth: usize) -> Scan<Token> {
        let start = self.at;
        if depth > MAX_DEPTH {
            return Err(too_deep(start));
        }
        if self.bytes[start] == b'{' {
            self.object(|scanner, _| scanner.value_at(depth).map(drop))?;
        } else {
            self.at += 1;
            while self.next_item(b']', self.at == start + 1)? {
                self.value_at(depth)?;
            }
        }
        Ok(Token { kind: Kind::Nested, start, end: self.at })
    }

    #[inline]
    fn string(&mut self) -> Scan<Token> {
        let (start, mut kind) = (self.at, Kind::Plain);
        loop {
            let rest = self.bytes.get(self.at..).ok_or(Stop::Incomplete)?;
            self.at += quote_or_backslash(rest).ok_or(Stop::Incomplete)? + 1;
            if self.bytes[self.at - 1] == b'"' {
                return Ok(Token { kind, start, end: self.at - 1 });
            }
            kind = Kind::Escaped;
            self.at += 1;
        }
    }

    #[inline]
    fn word(&mut self) -> Scan<Token> {
        let start = self.at;
        let rest = &self.bytes[self.at..];
        let digits = rest.iter().position(|&byte| !byte.is_ascii_digit() && byte != b'.');
        let digits = digits.ok_or(Stop::Incomplete)?;
        let is_part =
            |byte: &u8| byte.is_ascii_alphanumeric() || matches!(byte, b'.' | b'+' | b'-');
        let len = digits
            + rest[digits..].iter().position(|byte| !is_part(byte)).ok_or(Stop::Incomplete)?;
        let is_word = || {
            matches!(&rest[..len], b"true" | b"false" | b"null") || float(&rest[..len]).is_some()
        };
        if len == 0 || (len > digits && !is_word()) {
            return Err(self.unexpected("a value"));
        }
        self.at += len;
        Ok(Token { kind: Kind::Word, start, end: self.at })
    }

    /// A string's text, a word as it stands, or a nested value without its white space.
    #[inline]
    pub fn text(&self, token: Token) -> Cow<'a, [u8]> {
        let raw = &self.bytes[token.start..token.end];
        match token.kind {
            Kind::Plain | Kind::Word => raw.into(),
            Kind::Escaped => unescape(raw).map_or(raw.into(), Cow::Owned),
            Kind::Nested => minify(raw).into(),
        }
    }
}

pub fn too_deep(at: usize) -> Stop {
    Stop::Invalid(at, format!("values are nested more than {MAX_DEPTH} deep").into())
}

/// Most strings are short keys, for which setting up a vector search costs more than it saves.
#[inline]
fn quote_or_backslash(bytes: &[u8]) -> Option<usize> {
    const ONES: u64 = u64::MAX / 255;
    let zero_bytes = |word: u64| word.wrapping_sub(ONES) & !word & ONES << 7;
    let mut at = 0;
    while let Some(&chunk) = bytes[at..].first_chunk().filter(|_| at < 32) {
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

/// None if it has an escape that JSON does not: its writer then escaped nothing, and the
/// backslashes are those of a Windows path.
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

fn minify(raw: &[u8]) -> Vec<u8> {
    let (mut in_string, mut is_escaped) = (false, false);
    let kept = raw.iter().copied().filter(|&byte| {
        in_string ^= byte == b'"' && !is_escaped;
        is_escaped = byte == b'\\' && !is_escaped;
        in_string || !byte.is_ascii_whitespace()
    });
    kept.collect()
}

pub fn float(text: &[u8]) -> Option<f64> {
    str::from_utf8(text).ok()?.parse().ok()
}

#[inline]
pub fn integer(text: &[u8]) -> Option<i128> {
    let digits = text.strip_prefix(b"-").unwrap_or(text);
    if digits.is_empty() {
        return None;
    }
    let magnitude = digits.iter().try_fold(0_u64, |value, &byte| {
        value.checked_mul(10)?.checked_add(byte.is_ascii_digit().then(|| u64::from(byte - b'0'))?)
    })?;
    Some(if digits.len() < text.len() { -i128::from(magnitude) } else { magnitude.into() })
}

/// Also where the file has it in quotes.
pub fn whole_number(value: &serde_json::Value) -> Option<u64> {
    let float = || whole_from_float(value.as_f64()?);
    value.as_u64().or_else(float).or_else(|| value.as_str()?.parse().ok())
}

/// A file that went through a data frame spells its whole numbers as floats.
pub fn whole_from_float(value: f64) -> Option<u64> {
    (value >= 0.0 && value.fract() == 0.0).then_some(value as u64)
}

/// Decimal microseconds to the nearest nanosecond. Through a double, times since 1970 would be off by hundreds.
#[inline]
pub fn nanos_from_micros(text: &[u8]) -> Option<i64> {
    let (is_negative, text) = text.strip_prefix(b"-").map_or((false, text), |rest| (true, rest));
    let (digits, exponent) = match text.iter().position(|byte| byte | 0x20 == b'e') {
        Some(e) => (&text[..e], str::from_utf8(&text[e + 1..]).ok()?.parse::<i8>().ok()?),
        None => (text, 0),
    };
    let point = digits.iter().position(|&byte| byte == b'.').unwrap_or(digits.len());
    let whole = &digits[..point];
    let fraction = digits.get(point + 1..).unwrap_or_default();
    if whole.is_empty() || !whole.iter().chain(fraction).all(u8::is_ascii_digit) {
        return None;
    }
    let mut digits =
        whole.iter().chain(fraction).map(|byte| i64::from(byte - b'0')).chain(std::iter::repeat(0));
    let Ok(places) = usize::try_from(whole.len() as isize + 3 + isize::from(exponent)) else {
        return Some(0);
    };
    let nanos = digits
        .by_ref()
        .take(places)
        .try_fold(0_i64, |value, digit| value.checked_mul(10)?.checked_add(digit))?;
    let nanos = nanos.checked_add((digits.next() >= Some(5)).into())?;
    Some(if is_negative { -nanos } else { nanos })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn times_are_read_in_every_spelling() {
        for (text, nanos) in [
            ("1712867402348289.123", Some(1_712_867_402_348_289_123)),
            ("1.712867402348289123e+15", Some(1_712_867_402_348_289_123)),
            ("0.0005", Some(1)),
            ("5e-9", Some(0)),
            ("-2", Some(-2000)),
            ("1e30", None),
            ("NaN", None),
        ] {
            assert_eq!(nanos_from_micros(text.as_bytes()), nanos, "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(1024))]
        #[test]
        fn times_are_exact(nanos in 0..i64::MAX) {
            let text = format!("{}.{:03}", nanos / 1000, nanos % 1000);
            prop_assert_eq!(nanos_from_micros(text.as_bytes()), Some(nanos));
        }

        #[test]
        fn strings_read_as_a_strict_parser_reads_them(text: String, cut: prop::sample::Index) {
            let escaped: String = text.encode_utf16().map(|unit| format!("\\u{unit:04x}")).collect();
            for json in [serde_json::to_string(&text).unwrap(), format!("\"{escaped}\"")] {
                let mut scanner = Scanner::new(json.as_bytes(), 0);
                let token = scanner.value().unwrap();
                prop_assert_eq!(scanner.text(token), text.as_bytes());
                let mut scanner = Scanner::new(&json.as_bytes()[..cut.index(json.len())], 0);
                prop_assert_eq!(scanner.value().err(), Some(Stop::Incomplete));
            }
        }
    }
}
