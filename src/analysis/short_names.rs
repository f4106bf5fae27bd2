//! Shortens the names of kernels so that they fit a line, and still tell the kernels apart.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::text;
use crate::trace::activity::Name;
use crate::trace::activity::short_name::{short_name, split_words};

/// Kernels with the same summary get a suffix of the words in which their names differ. They are
/// numbered instead if that takes more words or bytes than this, or if there are too many of them.
const MAX_SUFFIX_WORDS: usize = 3;
const MAX_SUFFIX_BYTES: usize = 64;
const MAX_NAMES_COMPARED: usize = 1024;

/// A short name for each of some kernels, all of which differ.
pub struct ShortNames(FxHashMap<Name, String>);

impl ShortNames {
    pub fn new<'a>(names: impl IntoIterator<Item = &'a Name>) -> Self {
        let mut by_summary = FxHashMap::<String, SmallVec<[&Name; 1]>>::default();
        for name in names {
            by_summary.entry(text::name(&short_name(name))).or_default().push(name);
        }
        let mut short_names = FxHashMap::default();
        short_names.reserve(by_summary.len());
        for (summary, mut names) in by_summary {
            names.sort();
            names.dedup();
            if let [name] = names[..] {
                short_names.insert(name.clone(), summary);
                continue;
            }
            let numbers = || (1..=names.len()).map(|number| number.to_string()).collect();
            let suffixes = distinguishing_words(&names).unwrap_or_else(numbers);
            for (&name, suffix) in names.iter().zip(suffixes) {
                short_names.insert(name.clone(), format!("{summary} [{}]", text::name(&suffix)));
            }
        }
        Self(short_names)
    }

    /// Returns text that is safe to print, also for a name that `new` was not given.
    pub fn get(&self, name: &str) -> String {
        self.0.get(name).cloned().unwrap_or_else(|| text::name(name))
    }
}

/// Returns for each name its words at the first few positions where the names differ. Returns
/// `None` if those do not tell all the names apart, or are too long.
fn distinguishing_words(names: &[&Name]) -> Option<Vec<String>> {
    if names.len() > MAX_NAMES_COMPARED {
        return None;
    }
    let words_of = |name| split_words(name).map(|word| word.rsplit(':').next().unwrap_or(word));
    let split_names = Vec::from_iter(names.iter().map(|name| Vec::from_iter(words_of(name))));
    let mut suffixes = vec![Vec::new(); names.len()];
    let mut distinct = 1;
    for position in 0..split_names.iter().map(Vec::len).max().unwrap_or(0) {
        let words = || split_names.iter().map(|words| words.get(position).copied().unwrap_or("-"));
        let distinct_with_word = BTreeSet::from_iter(suffixes.iter().zip(words())).len();
        if distinct_with_word > distinct {
            distinct = distinct_with_word;
            for (suffix, word) in suffixes.iter_mut().zip(words()) {
                suffix.push(word);
            }
        }
        if distinct == names.len() || suffixes[0].len() == MAX_SUFFIX_WORDS {
            break;
        }
    }
    let suffixes = Vec::from_iter(suffixes.iter().map(|words| words.join(", ")));
    let are_short = suffixes.iter().all(|suffix| suffix.len() <= MAX_SUFFIX_BYTES);
    if distinct == names.len() && are_short { Some(suffixes) } else { None }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_short_and_differ() {
        let add = |number| {
            format!(
                "void at::native::vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add<{number}>, \
                 std::array<char*, 3ul> >(int, at::native::CUDAFunctor_add<{number}>)"
            )
        };
        let long = |middle| format!("{0}{middle}{0}", "gemm_".repeat(20));
        let names = [
            add("float"),
            add("c10::BFloat16"),
            "void at::native::(anonymous namespace)::softmax<float, 2>(float*)".into(),
            "Memcpy HtoD (Pageable -> Device)".into(),
            long("a"),
            long("b"),
        ]
        .map(Name::from);
        let short_names = ShortNames::new(&names);
        let short = names.each_ref().map(|name| short_names.get(name));
        assert_eq!(
            short[..4],
            [
                "vectorized_elementwise_kernel<CUDAFunctor_add> [float]",
                "vectorized_elementwise_kernel<CUDAFunctor_add> [BFloat16]",
                "softmax",
                "Memcpy HtoD (Pageable -> Device)",
            ]
        );
        assert!(short[4] != short[5] && short[4].chars().count() < 90, "{short:?}");
    }
}
