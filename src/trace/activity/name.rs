//! Names from the traced program, copied once and shared.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use rustc_hash::FxHashMap;

/// A string that many records share.
pub type Name = Arc<str>;

/// Longer names are cut. Heavily templated kernels reach a few KiB.
const MAX_NAME_BYTES: usize = 16 << 10;

/// Copies a name, replacing what is not UTF-8 and cutting what is too long.
pub fn name_from_bytes(bytes: &[u8]) -> Name {
    match bytes.get(..MAX_NAME_BYTES) {
        Some(head) if head.len() < bytes.len() => {
            format!("{}…", String::from_utf8_lossy(head)).into()
        }
        _ => String::from_utf8_lossy(bytes).into(),
    }
}

/// Returns as much of a name as [`name_from_bytes`] looks at.
#[inline]
pub fn significant_part(bytes: &[u8]) -> &[u8] {
    &bytes[..bytes.len().min(MAX_NAME_BYTES + 1)]
}

/// Remembers what was made from each name, within a fixed amount of memory.
pub struct NameCache<V = Name> {
    entries: FxHashMap<Box<[u8]>, V>,
    bytes: usize,
}

impl<V> Default for NameCache<V> {
    fn default() -> Self {
        Self { entries: FxHashMap::default(), bytes: 0 }
    }
}

impl<V: Clone> NameCache<V> {
    const BUDGET: usize = 1 << 20;
    const ENTRY_OVERHEAD: usize = 64;

    /// Returns the value for a name, and calls `make` and allocates only if the name is not in the
    /// cache.
    pub fn get_or_make(&mut self, bytes: &[u8], make: impl FnOnce(&[u8]) -> V) -> V {
        let bytes = significant_part(bytes);
        if let Some(value) = self.entries.get(bytes) {
            return value.clone();
        }
        if self.bytes > Self::BUDGET {
            self.entries.clear();
            self.bytes = 0;
        }
        self.bytes += bytes.len() + Self::ENTRY_OVERHEAD;
        self.entries.entry(bytes.into()).or_insert(make(bytes)).clone()
    }
}

impl NameCache {
    pub fn get(&mut self, bytes: &[u8]) -> Name {
        self.get_or_make(bytes, name_from_bytes)
    }
}

/// A map key that stands for an allocation, so that long contents are not hashed.
pub struct ByAddress<T: ?Sized>(pub Arc<T>);

impl<T: ?Sized> PartialEq for ByAddress<T> {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl<T: ?Sized> Eq for ByAddress<T> {}

impl<T: ?Sized> Hash for ByAddress<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).addr().hash(state);
    }
}
