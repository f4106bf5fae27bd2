//! Reads a row's values from left to right. SQLite lets any column hold any type.

use std::borrow::Cow;

use rusqlite::Row;
use rusqlite::types::ValueRef;

use crate::read::import::limits::bounded_text;
use crate::trace::activity::{Name, Value};

/// A row, and the next column to read. Each method consumes its columns, and returns `None` for
/// a NULL or for a value of another type.
pub struct Columns<'a> {
    row: &'a Row<'a>,
    next: usize,
}

impl<'a> Columns<'a> {
    pub fn new(row: &'a Row<'a>, first: usize) -> Self {
        Self { row, next: first }
    }

    #[inline]
    fn take(&mut self) -> ValueRef<'a> {
        self.next += 1;
        self.row.get_ref_unwrap(self.next - 1)
    }

    /// Reads a whole number, if it fits in a `T`.
    #[inline]
    pub fn number<T: TryFrom<i64>>(&mut self) -> Option<T> {
        match self.take() {
            ValueRef::Integer(value) => value.try_into().ok(),
            // If a table went through a data frame, any column that has a NULL holds floats.
            ValueRef::Real(value) if value.fract() == 0.0 => (value as i64).try_into().ok(),
            _ => None,
        }
    }

    /// Reads the three columns of a grid or a block.
    #[inline]
    pub fn sizes(&mut self) -> Option<[u32; 3]> {
        let (x, y, z) = (self.number(), self.number(), self.number());
        Some([x?, y?, z?])
    }

    /// Reads a text of any length, to be parsed. One that is kept is read with [`Self::name`].
    #[inline]
    pub fn text(&mut self) -> Option<Cow<'a, str>> {
        self.take().as_bytes().ok().map(String::from_utf8_lossy)
    }

    /// Reads a text, and cuts it if it is too long.
    #[inline]
    pub fn name(&mut self) -> Option<Name> {
        self.take().as_bytes().ok().map(bounded_text)
    }

    /// Reads a number or a text as the value of an arg.
    #[inline]
    pub fn value(&mut self) -> Option<Value> {
        match self.take() {
            ValueRef::Integer(value) => Some(value.into()),
            ValueRef::Real(value) => Some(value.into()),
            ValueRef::Text(text) => Some(Value::Text(bounded_text(text))),
            ValueRef::Null | ValueRef::Blob(_) => None,
        }
    }
}
