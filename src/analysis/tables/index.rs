//! How the rows of the tables refer to each other.

use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;

/// Keeps each distinct value once, and gives it an index that rows can hold.
pub type Interner<T> = IndexSet<T, FxBuildHasher>;

/// An index that may be absent. It takes four bytes, where `Option<usize>` would take sixteen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OptionalIndex(u32);

impl OptionalIndex {
    pub const NONE: Self = Self(0);

    pub fn new(index: usize) -> Self {
        Self(index as u32 + 1)
    }

    #[inline]
    pub fn get(self) -> Option<usize> {
        (self.0 as usize).checked_sub(1)
    }
}
