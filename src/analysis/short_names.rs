//! Names for kernels that fit a line and still tell them apart.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;

use crate::text;
use crate::trace::activity::Name;

/// Words in templates' arguments that say how a kernel was built, not what it does.
const PLUMBING: [&str; 25] = [
    "void",
    "bool",
    "char",
    "short",
    "int",
    "long",
    "signed",
    "unsigned",
    "float",
    "double",
    "true",
    "false",
    "const",
    "lambda",
    "operator",
    "array",
    "anonymous",
    "namespace",
    "BFloat16",
    "Half",
    "ReduceOp",
    "func_wrapper_t",
    "TensorListMetadata",
    "TensorIteratorBase",
    "TensorIterator",
];
const PLUMBING_PREFIXES: [&str; 5] =
    ["gpu_kernel_impl", "BinaryFunctor", "AUnaryFunctor", "BUnaryFunctor", "__"];

/// Names that take more than this to tell apart are numbered instead.
const LONGEST_MARK: usize = 64;

#[derive(Default)]
pub struct ShortNames(FxHashMap<Name, String>);

impl ShortNames {
    pub fn new<'a>(names: impl IntoIterator<Item = &'a Name>) -> Self {
        let mut alike = BTreeMap::<String, BTreeSet<&Name>>::new();
        for name in names {
            alike.entry(text::name(&gist(name))).or_default().insert(name);
        }
        let mut short = FxHashMap::default();
        for (gist, names) in alike {
            let marks = telling_words(&names);
            let are_helpful = BTreeSet::from_iter(&marks).len() == marks.len()
                && marks.iter().all(|mark| mark.len() <= LONGEST_MARK);
            for (number, (name, mark)) in (1..).zip(names.iter().zip(&marks)) {
                let name_with_mark = match (names.len(), are_helpful) {
                    (1, _) => gist.clone(),
                    (_, true) => format!("{gist} [{}]", text::name(mark)),
                    (_, false) => format!("{gist} [{number}]"),
                };
                short.insert(Name::clone(name), name_with_mark);
            }
        }
        Self(short)
    }

    /// Safe to show on a terminal.
    pub fn get(&self, name: &str) -> String {
        self.0.get(name).cloned().unwrap_or_else(|| text::name(name))
    }
}

/// A C++ function's own name, with the first template argument that says what it does.
fn gist(name: &str) -> String {
    let name = name.replace("(anonymous namespace)::", "");
    let Some(at) = name.find(['<', '(']).filter(|&at| at > 0 && !name[..at].ends_with(' ')) else {
        return name;
    };
    let (head, arguments) = name.split_at(at);
    let function = head.rsplit([' ', ':']).next().unwrap_or(head);
    let mut depth = 0;
    let template_end = arguments.find(|c| {
        depth += i32::from(c == '<') - i32::from(c == '>');
        depth == 0
    });
    let template = &arguments[..template_end.unwrap_or(arguments.len())];
    let is_telling = |word: &&str| {
        word.len() > 2
            && word.starts_with(|c: char| !c.is_ascii_digit())
            && !word.ends_with("::")
            && !PLUMBING.contains(word)
            && !PLUMBING_PREFIXES.iter().any(|prefix| word.starts_with(prefix))
    };
    match template.split_inclusive("::").flat_map(split_words).find(is_telling) {
        Some(word) => format!("{function}<{word}>"),
        None => function.to_owned(),
    }
}

/// A namespace keeps the `::` after it.
fn split_words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && !"_:".contains(c)).filter(|word| !word.is_empty())
}

/// For each of `names`, its words at the first few places where the names differ.
fn telling_words(names: &BTreeSet<&Name>) -> Vec<String> {
    const MOST_WORDS: usize = 3;
    let words_of = |name| split_words(name).map(|word| word.rsplit(':').next().unwrap_or(word));
    let split = Vec::from_iter(names.iter().map(|name| Vec::from_iter(words_of(name))));
    let mut marks = vec![Vec::new(); names.len()];
    let mut distinct = 1;
    for place in 0..split.iter().map(Vec::len).max().unwrap_or(0) {
        let words = || split.iter().map(|words| words.get(place).copied().unwrap_or("-"));
        let told_apart = BTreeSet::from_iter(marks.iter().zip(words())).len();
        if told_apart > distinct {
            distinct = told_apart;
            marks.iter_mut().zip(words()).for_each(|(mark, word)| mark.push(word));
        }
        if distinct == names.len() || marks[0].len() == MOST_WORDS {
            break;
        }
    }
    marks.iter().map(|mark| mark.join(", ")).collect()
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
