//! A file's strings and args, packed so that they take a fraction of the file's size.

use std::borrow::Borrow;
use std::hash::{Hash, Hasher};

use indexmap::IndexSet;
use prost::encoding::decode_varint;
use rustc_hash::FxBuildHasher;

use crate::read::import::interface::ReadError;
use crate::read::import::json::numbers;
use crate::read::import::json::scanner::{JsonToken, Scanner, TokenKind};
use crate::read::import::limits::{MAX_ARGS, MAX_ARGS_BYTES, MAX_TEXT_BYTES, Truncations};
use crate::trace::activity::{Arg, Name, Value};

/// The number of a string in a [`Store`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TextId(u32);

impl TextId {
    pub const EMPTY: Self = Self(0);
}

/// The value of an arg.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scalar {
    Bool(bool),
    Uint(u64),
    Negative(i64),
    Float(f64),
    Text(TextId),
}

impl Scalar {
    #[inline]
    pub fn from_integer(value: i128) -> Option<Self> {
        match u64::try_from(value) {
            Ok(value) => Some(Self::Uint(value)),
            Err(_) => i64::try_from(value).ok().map(Self::Negative),
        }
    }
}

/// Where the args of one event are in a [`Store`]. The default has no args.
#[derive(Clone, Copy, Debug, Default)]
pub struct ArgsId {
    pub shared: SharedArgsId,
    own_offset: u32,
}

/// The number of a set of args that many events may have in common.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct SharedArgsId(u32);

/// The strings and args of all the traces in one file.
///
/// Most args repeat from event to event, such as a kernel's grid. An event's set of those is its
/// *shared* args, and each distinct set is stored, and later encoded, once. The args that vary,
/// such as an id, are the event's *own*.
pub struct Store {
    strings: IndexSet<StoredText, FxBuildHasher>,
    /// The names of the varying args are interned first, so they are the strings below this index.
    varying_end: u32,
    /// Each event's own args are packed here, with a zero byte after them.
    own_args: Vec<u8>,
    shared_args: IndexSet<Box<[u8]>, FxBuildHasher>,
    scratch: Vec<u8>,
    pub truncations: Truncations,
}

/// A string that can be looked up by bytes which have not been checked for UTF-8.
#[derive(PartialEq, Eq)]
struct StoredText(Name);

impl Borrow<[u8]> for StoredText {
    #[inline]
    fn borrow(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

impl Hash for StoredText {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.as_bytes().hash(state);
    }
}

impl Store {
    /// `varying_args` names the args that differ from one event to the next in this format.
    pub fn new<'a>(varying_args: impl IntoIterator<Item = &'a str>) -> Self {
        let mut store = Self {
            strings: IndexSet::from_iter([StoredText(Name::default())]),
            varying_end: 0,
            own_args: vec![0],
            shared_args: IndexSet::from_iter([Box::default()]),
            scratch: Vec::new(),
            truncations: Truncations::default(),
        };
        for name in varying_args {
            store.intern(name);
        }
        store.varying_end = store.strings.len() as u32;
        store
    }

    /// Fails if the args have outgrown the offsets that point to them.
    pub fn check_size(&self) -> Result<(), ReadError> {
        if u32::try_from(self.own_args.len()).is_err() {
            let refusal = "its args take over 4 GiB when packed, the limit for one file";
            return Err(ReadError::Unsupported(refusal.to_owned()));
        }
        Ok(())
    }

    /// Returns the number of a string, which is cut if it is too long.
    #[inline]
    pub fn intern(&mut self, text: impl AsRef<[u8]>) -> TextId {
        match self.strings.get_index_of(text.as_ref()) {
            Some(index) => TextId(index as u32),
            None => self.insert(text.as_ref()),
        }
    }

    fn insert(&mut self, bytes: &[u8]) -> TextId {
        let text = self.truncations.copy_text(bytes);
        TextId(self.strings.insert_full(StoredText(text)).0 as u32)
    }

    /// Returns the number of a string if the file has it anywhere.
    #[inline]
    pub fn find(&self, text: &str) -> Option<TextId> {
        Some(TextId(self.strings.get_index_of(text.as_bytes())? as u32))
    }

    #[inline]
    pub fn text(&self, id: TextId) -> &Name {
        &self.strings[id.0 as usize].0
    }

    /// Converts a JSON value. One that is neither a number nor a boolean becomes its text.
    #[inline]
    pub fn scalar(&mut self, scanner: &Scanner<'_>, token: JsonToken) -> Scalar {
        let text = scanner.text(token);
        if token.kind == TokenKind::Word
            && let Some(scalar) = scalar_from_word(&text)
        {
            return scalar;
        }
        Scalar::Text(self.intern(text))
    }

    /// Stores the args of one event, except any that are past the limits.
    #[inline]
    pub fn add_args(&mut self, mut args: &[(TextId, Scalar)]) -> ArgsId {
        // Fewer args than this cannot reach the limit on bytes, however long their texts are.
        if args.len() >= MAX_ARGS_BYTES / (2 * MAX_TEXT_BYTES) {
            args = self.within_limits(args);
        }
        let own_start = self.own_args.len();
        self.scratch.clear();
        for &(key, value) in args {
            let varies = (1..self.varying_end).contains(&key.0);
            pack(key, value, if varies { &mut self.own_args } else { &mut self.scratch });
        }
        let mut own_offset = 0;
        if self.own_args.len() > own_start {
            self.own_args.push(0);
            // If the offset does not fit, `check_size` refuses the file.
            own_offset = u32::try_from(own_start).unwrap_or(0);
        }
        let shared = match self.shared_args.get_index_of(&self.scratch[..]) {
            Some(index) => index,
            None => self.shared_args.insert_full(self.scratch[..].into()).0,
        };
        ArgsId { shared: SharedArgsId(shared as u32), own_offset }
    }

    fn within_limits<'a>(&mut self, args: &'a [(TextId, Scalar)]) -> &'a [(TextId, Scalar)] {
        let mut bytes = 0;
        for (count, &(key, value)) in args.iter().enumerate() {
            bytes += self.text(key).len();
            if let Scalar::Text(text) = value {
                bytes += self.text(text).len();
            }
            if count == MAX_ARGS || bytes > MAX_ARGS_BYTES {
                self.truncations.has_dropped_args = true;
                return &args[..count];
            }
        }
        args
    }

    /// Returns `args` with one more, which replaces any that has its name.
    pub fn with_arg(&mut self, args: ArgsId, name: &str, value: Scalar) -> ArgsId {
        let name = self.intern(name);
        let mut list = Vec::from_iter(self.args(args).filter(|&(other, _)| other != name));
        list.push((name, value));
        self.add_args(&list)
    }

    #[inline]
    pub fn own_args(&self, args: ArgsId) -> PackedArgs<'_> {
        PackedArgs(&self.own_args[args.own_offset as usize..])
    }

    pub fn shared_args(&self, args: SharedArgsId) -> PackedArgs<'_> {
        PackedArgs(&self.shared_args[args.0 as usize])
    }

    pub fn args(&self, args: ArgsId) -> impl Iterator<Item = (TextId, Scalar)> {
        self.own_args(args).chain(self.shared_args(args.shared))
    }

    pub fn arg(&self, args: ArgsId, name: &str) -> Option<Scalar> {
        let name = self.find(name)?;
        if (1..self.varying_end).contains(&name.0) {
            self.own_args(args).get(name)
        } else {
            self.shared_args(args.shared).get(name)
        }
    }

    pub fn number_arg(&self, args: ArgsId, name: &str) -> Option<u64> {
        self.number(self.arg(args, name)?)
    }

    pub fn text_arg(&self, args: ArgsId, name: &str) -> Option<&Name> {
        match self.arg(args, name)? {
            Scalar::Text(text) => Some(self.text(text)),
            _ => None,
        }
    }

    /// Returns the value as a whole number, even if the file has it in quotes or as a float.
    #[inline]
    pub fn number(&self, scalar: Scalar) -> Option<u64> {
        match scalar {
            Scalar::Uint(value) => Some(value),
            Scalar::Float(value) => numbers::whole_from_float(value),
            Scalar::Text(text) => self.text(text).parse().ok(),
            Scalar::Bool(_) | Scalar::Negative(_) => None,
        }
    }

    /// Returns an arg in the form that records have.
    #[inline]
    pub fn unpack(&self, (name, value): (TextId, Scalar)) -> Arg {
        let value = match value {
            Scalar::Bool(value) => Value::Bool(value),
            Scalar::Uint(value) => Value::Uint(value),
            Scalar::Negative(value) => Value::Int(value),
            Scalar::Float(value) => Value::Float(value),
            Scalar::Text(text) => Value::Text(self.text(text).clone()),
        };
        Arg { name: self.text(name).clone(), value }
    }
}

#[inline]
fn scalar_from_word(word: &[u8]) -> Option<Scalar> {
    match (numbers::integer(word), word) {
        (Some(value), _) => Scalar::from_integer(value),
        (None, b"true") => Some(Scalar::Bool(true)),
        (None, b"false") => Some(Scalar::Bool(false)),
        // NaN stays text, because Perfetto's SQLite would turn the number into null.
        (None, _) => numbers::float(word).filter(|value| value.is_finite()).map(Scalar::Float),
    }
}

/// Appends one arg: its key and its type in one varint, and its value in another.
#[inline]
pub fn pack(key: TextId, value: Scalar, out: &mut Vec<u8>) {
    let (tag, bits) = match value {
        Scalar::Bool(value) => (1, value.into()),
        Scalar::Uint(value) => (2, value),
        Scalar::Negative(value) => (3, !value.cast_unsigned()),
        Scalar::Float(value) => (4, value.to_bits()),
        Scalar::Text(text) => (5, text.0.into()),
    };
    push_varint(u64::from(key.0) << 3 | tag, out);
    push_varint(bits, out);
}

/// Appends a varint. prost's `encode_varint` is slower, since it is written for any buffer.
#[inline]
fn push_varint(mut value: u64, out: &mut Vec<u8>) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

/// Args that [`pack`] wrote. They end at a zero byte, or at the end of the slice.
#[derive(Clone, Copy)]
pub struct PackedArgs<'a>(pub &'a [u8]);

impl PackedArgs<'_> {
    #[inline]
    pub fn get(mut self, name: TextId) -> Option<Scalar> {
        Some(self.find(|&(key, _)| key == name)?.1)
    }
}

impl Iterator for PackedArgs<'_> {
    type Item = (TextId, Scalar);

    #[inline]
    fn next(&mut self) -> Option<(TextId, Scalar)> {
        if *self.0.first()? == 0 {
            return None;
        }
        let head = decode_varint(&mut self.0).ok()?;
        let bits = decode_varint(&mut self.0).ok()?;
        let value = match head & 7 {
            1 => Scalar::Bool(bits != 0),
            2 => Scalar::Uint(bits),
            3 => Scalar::Negative((!bits).cast_signed()),
            4 => Scalar::Float(f64::from_bits(bits)),
            _ => Scalar::Text(TextId(bits as u32)),
        };
        Some((TextId((head >> 3) as u32), value))
    }
}
