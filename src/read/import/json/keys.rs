//! Scans objects whose keys come in the same order time after time, as those of events do.
//!
//! Between two values lies a *separator*: a comma, a key and a colon, or the closing brace, with
//! any white space. Separators are most of a trace's bytes, and a file has few distinct ones. So
//! this remembers which have followed which, and recognises the next by one comparison.

use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;

use super::scanner::{ScanResult, Scanner};

const MAX_SEPARATORS: usize = 1024;
const MAX_SEPARATOR_BYTES: usize = 128;

/// Remembers the separators in one kind of object, and what each one's key means as a `T`.
pub struct KeyCache<T> {
    separators: IndexMap<Box<[u8]>, Separator<T>, FxBuildHasher>,
    /// These have begun an object.
    first: Successors,
}

struct Separator<T> {
    /// This is `None` for the end of the object.
    meaning: Option<T>,
    successors: Successors,
}

/// The indexes of the last few separators that have come at one place.
type Successors = [Option<u16>; 4];

/// How far an object has been scanned.
#[derive(Clone, Copy)]
pub enum KeyPosition {
    Start,
    After(u16),
    /// The last separator could not be remembered.
    AfterUnknown,
}

impl<T> Default for KeyCache<T> {
    fn default() -> Self {
        Self { separators: IndexMap::default(), first: Successors::default() }
    }
}

impl<T: Copy> KeyCache<T> {
    /// Moves to the value of the next member and returns what its key means, or moves past the end
    /// of the object and returns `None`. `interpret` must always give one key the same meaning.
    ///
    /// For an object's first member, the scanner must be just past the opening brace.
    #[inline(always)]
    pub fn next_key(
        &mut self,
        scanner: &mut Scanner<'_>,
        position: &mut KeyPosition,
        interpret: impl FnOnce(&[u8]) -> T,
    ) -> ScanResult<Option<T>> {
        let rest = &scanner.bytes[scanner.at..];
        for &index in self.successors(*position).into_iter().flatten().flatten() {
            if let Some((bytes, separator)) = self.separators.get_index(index.into())
                && starts_with(rest, bytes)
            {
                scanner.at += bytes.len();
                *position = KeyPosition::After(index);
                return Ok(separator.meaning);
            }
        }
        self.scan_and_remember(scanner, position, interpret)
    }

    #[inline(never)]
    fn scan_and_remember(
        &mut self,
        scanner: &mut Scanner<'_>,
        position: &mut KeyPosition,
        interpret: impl FnOnce(&[u8]) -> T,
    ) -> ScanResult<Option<T>> {
        let (start, mut meaning) = (scanner.at, None);
        if scanner.next_item(b'}', matches!(position, KeyPosition::Start))? {
            let key = scanner.key()?;
            scanner.peek()?;
            meaning = Some(interpret(&scanner.text(key)));
        }
        let previous = std::mem::replace(position, KeyPosition::AfterUnknown);
        if let Some(index) = self.index_of(&scanner.bytes[start..scanner.at], meaning) {
            *position = KeyPosition::After(index);
            let successors = match previous {
                KeyPosition::Start => &mut self.first,
                KeyPosition::After(previous) => {
                    &mut self.separators[usize::from(previous)].successors
                }
                KeyPosition::AfterUnknown => return Ok(meaning),
            };
            successors.rotate_right(1);
            successors[0] = Some(index);
        }
        Ok(meaning)
    }

    #[inline]
    fn successors(&self, position: KeyPosition) -> Option<&Successors> {
        match position {
            KeyPosition::Start => Some(&self.first),
            KeyPosition::After(index) => Some(&self.separators[usize::from(index)].successors),
            KeyPosition::AfterUnknown => None,
        }
    }

    /// Returns the index of a separator, adding it if it is new and there is room.
    fn index_of(&mut self, bytes: &[u8], meaning: Option<T>) -> Option<u16> {
        if let Some(index) = self.separators.get_index_of(bytes) {
            return Some(index as u16);
        }
        if bytes.len() > MAX_SEPARATOR_BYTES || self.separators.len() == MAX_SEPARATORS {
            return None;
        }
        let separator = Separator { meaning, successors: Successors::default() };
        Some(self.separators.insert_full(bytes.into(), separator).0 as u16)
    }
}

/// Compares a word at a time. For a few bytes that is much faster than a call to `memcmp`.
#[inline(always)]
fn starts_with(bytes: &[u8], prefix: &[u8]) -> bool {
    let Some(bytes) = bytes.get(..prefix.len()) else { return false };
    match (bytes.last_chunk::<8>(), prefix.last_chunk::<8>()) {
        (Some(end), Some(expected_end)) => {
            end == expected_end
                && bytes
                    .as_chunks::<8>()
                    .0
                    .iter()
                    .zip(prefix.as_chunks::<8>().0)
                    .all(|(a, b)| a == b)
        }
        _ => bytes.iter().zip(prefix).all(|(a, b)| a == b),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded_cases(256))]
        #[test]
        fn an_object_reads_the_same_whatever_came_before(
            objects in prop::collection::vec(r#"\{(,? ?"(a|b|a long key)": ?1){0,4},? ?\}?"#, 1..40),
        ) {
            let mut cache = KeyCache::default();
            for object in objects {
                let (mut plain, mut expected) = (Scanner::new(object.as_bytes(), 0), Vec::new());
                let outcome = plain.object(|scanner, key| {
                    expected.push(scanner.text(key)[0]);
                    scanner.value().map(drop)
                });
                let (mut scanner, mut keys) = (Scanner::new(object.as_bytes(), 1), Vec::new());
                let mut position = KeyPosition::Start;
                let mut scan = || {
                    while let Some(key) = cache.next_key(&mut scanner, &mut position, |key| key[0])? {
                        keys.push(key);
                        scanner.value()?;
                    }
                    Ok(())
                };
                prop_assert_eq!(scan(), outcome);
                prop_assert_eq!((keys, scanner.at), (expected, plain.at));
            }
        }
    }
}
