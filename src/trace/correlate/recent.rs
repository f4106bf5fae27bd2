//! A map that forgets its oldest entries.

use std::hash::Hash;
use std::mem;

use rustc_hash::FxHashMap;

/// A map that keeps at least the `CAPACITY` entries written last, and at most twice as many.
#[derive(Clone)]
pub struct Recent<K, V, const CAPACITY: usize> {
    newer: FxHashMap<K, V>,
    older: FxHashMap<K, V>,
}

impl<K, V, const CAPACITY: usize> Default for Recent<K, V, CAPACITY> {
    fn default() -> Self {
        Self { newer: FxHashMap::default(), older: FxHashMap::default() }
    }
}

impl<K: Hash + Eq, V, const CAPACITY: usize> Recent<K, V, CAPACITY> {
    pub fn get(&self, key: &K) -> Option<&V> {
        self.newer.get(key).or_else(|| self.older.get(key))
    }

    pub fn get_mut(&mut self, key: &K) -> Option<&mut V> {
        self.newer.get_mut(key).or_else(|| self.older.get_mut(key))
    }

    pub fn is_empty(&self) -> bool {
        self.newer.is_empty() && self.older.is_empty()
    }

    pub fn insert(&mut self, key: K, value: V) {
        if !self.older.is_empty() {
            self.older.remove(&key);
        }
        self.make_room(&key);
        self.newer.insert(key, value);
    }

    pub fn remove(&mut self, key: &K) -> Option<V> {
        self.newer.remove(key).or_else(|| self.older.remove(key))
    }

    #[inline]
    pub fn get_or_default(&mut self, key: K) -> &mut V
    where
        V: Default,
    {
        if self.newer.len() >= CAPACITY && !self.newer.contains_key(&key) {
            let value = self.older.remove(&key).unwrap_or_default();
            self.make_room(&key);
            return self.newer.entry(key).or_insert(value);
        }
        self.newer.entry(key).or_insert_with_key(|key| self.older.remove(key).unwrap_or_default())
    }

    #[inline]
    fn make_room(&mut self, key: &K) {
        if self.newer.len() >= CAPACITY && !self.newer.contains_key(key) {
            mem::swap(&mut self.newer, &mut self.older);
            self.newer.clear();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_what_is_in_use_and_forgets_the_rest() {
        let mut map = Recent::<u32, u32, 4>::default();
        for key in 1..1000 {
            map.insert(key, key);
            *map.get_or_default(0) += 1;
        }
        assert_eq!(map.get(&0), Some(&999));
        assert_eq!(map.get(&997), Some(&997));
        assert!(map.newer.len() + map.older.len() <= 8);
    }
}
