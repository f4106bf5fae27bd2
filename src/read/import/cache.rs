//! A cache for what many events have in common, such as a kernel's args.

use std::hash::Hash;

use rustc_hash::FxHashMap;

const MAX_ENTRIES: usize = 16 << 10;

/// A map that forgets everything when it is full, so that a file in which nothing repeats cannot
/// fill the memory with it.
pub struct BoundedCache<K, V>(FxHashMap<K, V>);

impl<K, V> Default for BoundedCache<K, V> {
    fn default() -> Self {
        Self(FxHashMap::default())
    }
}

impl<K: Hash + Eq, V> BoundedCache<K, V> {
    #[inline]
    pub fn get_or_make(&mut self, key: K, make: impl FnOnce() -> V) -> &V {
        if self.0.len() > MAX_ENTRIES {
            self.0.clear();
        }
        self.0.entry(key).or_insert_with(make)
    }
}
