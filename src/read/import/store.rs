//! A file's strings and args, packed so that they take a fraction of the file's size.

use std::sync::Arc;

use prost::encoding::{decode_varint, encode_varint};
use rustc_hash::FxHashMap;

use super::json::{self, Kind, Scanner, Token};
use crate::trace::activity::{Name, Value};

/// The number of a string in [`Strings`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Text(u32);

impl Text {
    pub const EMPTY: Self = Self(0);

    pub fn index(self) -> usize {
        self.0 as usize
    }
}

pub struct Strings {
    numbers: FxHashMap<Arc<[u8]>, Text>,
    names: Vec<Name>,
}

impl Default for Strings {
    fn default() -> Self {
        let mut strings = Self { numbers: FxHashMap::default(), names: Vec::new() };
        strings.intern(b"");
        strings
    }
}

impl Strings {
    #[inline]
    pub fn intern(&mut self, bytes: &[u8]) -> Text {
        if let Some(&text) = self.numbers.get(bytes) {
            return text;
        }
        let text = Text(self.names.len() as u32);
        let name = Name::from(String::from_utf8_lossy(bytes));
        // Valid text, which is nearly all, is kept only once.
        let key = if name.as_bytes() == bytes { name.clone().into() } else { bytes.into() };
        self.numbers.insert(key, text);
        self.names.push(name);
        text
    }

    #[inline]
    pub fn get(&self, text: Text) -> &Name {
        &self.names[text.index()]
    }

    #[inline]
    pub fn scalar(&mut self, scanner: &Scanner<'_>, token: Token) -> Scalar {
        let text = scanner.text(token);
        let word = || match (json::integer(&text), &*text) {
            (Some(value), _) => Scalar::from_integer(value),
            (None, b"true") => Some(Scalar::Bool(true)),
            (None, b"false") => Some(Scalar::Bool(false)),
            // SQLite would turn NaN into null.
            (None, text) => json::float(text).filter(|value| value.is_finite()).map(Scalar::Float),
        };
        (token.kind == Kind::Word)
            .then(word)
            .flatten()
            .unwrap_or_else(|| Scalar::Text(self.intern(&text)))
    }

    pub fn value(&self, scalar: Scalar) -> Value {
        match scalar {
            Scalar::Bool(value) => Value::Bool(value),
            Scalar::Uint(value) => Value::Uint(value),
            Scalar::Negative(value) => Value::Int(value),
            Scalar::Float(value) => Value::Float(value),
            Scalar::Text(text) => Value::Text(self.get(text).clone()),
        }
    }

    /// The value as a whole number, also where the file has it in quotes.
    pub fn number(&self, scalar: Scalar) -> Option<u64> {
        match scalar {
            Scalar::Uint(value) => Some(value),
            Scalar::Float(value) => json::whole_from_float(value),
            Scalar::Text(text) => self.get(text).parse().ok(),
            Scalar::Bool(_) | Scalar::Negative(_) => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scalar {
    Bool(bool),
    Uint(u64),
    Negative(i64),
    Float(f64),
    Text(Text),
}

impl Scalar {
    pub fn from_integer(value: i128) -> Option<Self> {
        u64::try_from(value)
            .map(Self::Uint)
            .or_else(|_| i64::try_from(value).map(Self::Negative))
            .ok()
    }
}

/// Appends one arg: its key and type in one varint, and its value in another.
#[inline]
pub fn pack(key: Text, value: Scalar, out: &mut Vec<u8>) {
    let (tag, bits) = match value {
        Scalar::Bool(value) => (1, value.into()),
        Scalar::Uint(value) => (2, value),
        Scalar::Negative(value) => (3, !value.cast_unsigned()),
        Scalar::Float(value) => (4, value.to_bits()),
        Scalar::Text(text) => (5, text.0.into()),
    };
    encode_varint(u64::from(key.0) << 3 | tag, out);
    encode_varint(bits, out);
}

/// Packed args, up to a zero byte or the end.
#[derive(Clone, Copy)]
pub struct Packed<'a>(pub &'a [u8]);

impl Iterator for Packed<'_> {
    type Item = (Text, Scalar);

    #[inline]
    fn next(&mut self) -> Option<(Text, Scalar)> {
        let head = decode_varint(&mut self.0).ok().filter(|&head| head != 0)?;
        let bits = decode_varint(&mut self.0).ok()?;
        let value = match head & 7 {
            1 => Scalar::Bool(bits != 0),
            2 => Scalar::Uint(bits),
            3 => Scalar::Negative((!bits).cast_signed()),
            4 => Scalar::Float(f64::from_bits(bits)),
            _ => Scalar::Text(Text(bits as u32)),
        };
        Some((Text((head >> 3) as u32), value))
    }
}
