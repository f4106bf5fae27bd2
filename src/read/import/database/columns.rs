//! A row's values, from left to right. SQLite lets any column hold any type.

use std::borrow::Cow;

use rusqlite::Row;
use rusqlite::types::ValueRef;

use crate::trace::activity::{Name, Value};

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

    /// None for NULL, and for what does not fit.
    #[inline]
    pub fn number<T: TryFrom<i64>>(&mut self) -> Option<T> {
        match self.take() {
            ValueRef::Integer(value) => value.try_into().ok(),
            // A table that went through a data frame has floats wherever it has NULLs.
            ValueRef::Real(value) if value.fract() == 0.0 => (value as i64).try_into().ok(),
            _ => None,
        }
    }

    #[inline]
    pub fn sizes(&mut self) -> Option<[u32; 3]> {
        let [x, y, z] = [(); 3].map(|()| self.number());
        Some([x?, y?, z?])
    }

    #[inline]
    pub fn text(&mut self) -> Option<Cow<'a, str>> {
        self.take().as_bytes().ok().map(String::from_utf8_lossy)
    }

    #[inline]
    pub fn name(&mut self) -> Option<Name> {
        self.text().map(Name::from)
    }

    #[inline]
    pub fn value(&mut self) -> Option<Value> {
        match self.take() {
            ValueRef::Integer(value) => Some(value.into()),
            ValueRef::Real(value) => Some(value.into()),
            ValueRef::Text(text) => Some(Value::Text(String::from_utf8_lossy(text).into())),
            ValueRef::Null | ValueRef::Blob(_) => None,
        }
    }
}
