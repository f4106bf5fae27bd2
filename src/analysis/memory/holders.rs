//! The holders of a profile, added up by line and by origin. The names of the fields are keys of
//! `--json`.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use crate::analysis::statistics::add_saturating;
use crate::analysis::tables::call_tree::{CallTree, SourceLine};
use crate::analysis::tables::memory::HolderRow;
use crate::text;
use crate::trace::activity::memory::Origin;

/// The live blocks that one line of source allocated in one way.
#[derive(Clone, Debug, Serialize)]
pub struct HeldByLine {
    /// This is `None` for blocks whose stack is not known.
    pub source: Option<SourceLine>,
    /// This is "PyTorch", a library's file name, or words for what was not followed.
    pub origin: String,
    pub bytes: u64,
    /// This is 0 if the blocks were not counted.
    pub blocks: u64,
    #[serde(skip)]
    pub is_pytorch: bool,
}

/// The live blocks that have one origin.
#[derive(Debug, Serialize)]
pub struct HeldByOrigin {
    pub origin: String,
    pub bytes: u64,
}

impl HeldByLine {
    /// Returns the lines of `holders`, with the largest first.
    pub fn all_of(holders: &[HolderRow], tree: &CallTree) -> Vec<Self> {
        let mut sums = BTreeMap::<_, (u64, u64)>::new();
        for holder in holders {
            let source = tree.telling_line(holder.stack).map(|line| tree.source(line));
            let (bytes, blocks) = sums.entry((source, &holder.origin)).or_default();
            add_saturating(bytes, holder.bytes);
            add_saturating(blocks, holder.blocks);
        }
        let line =
            |((source, origin), (bytes, blocks)): ((Option<&SourceLine>, &Origin), _)| Self {
                source: source.cloned(),
                origin: origin.title().to_owned(),
                bytes,
                blocks,
                is_pytorch: origin.is_pytorch(),
            };
        let mut lines = Vec::from_iter(sums.into_iter().map(line));
        lines.sort_by_key(|line| Reverse(line.bytes));
        lines
    }

    /// Returns printable text such as "train.py:7 (step)" or "train.py:3 (main), by libnccl.so.2".
    pub fn in_words(&self) -> String {
        match &self.source {
            Some(source) if self.is_pytorch => source.in_words(),
            Some(source) => format!("{}, by {}", source.in_words(), text::name(&self.origin)),
            None if self.origin == Origin::PyTorch.title() => "PyTorch, with no stack".to_owned(),
            None => text::name(&self.origin),
        }
    }
}

impl HeldByOrigin {
    /// Returns the origins of `lines`, with the largest first.
    pub fn all_of(lines: &[HeldByLine]) -> Vec<Self> {
        let mut sums = BTreeMap::<&str, u64>::new();
        for line in lines {
            add_saturating(sums.entry(&line.origin).or_default(), line.bytes);
        }
        let origin = |(origin, bytes): (&str, _)| Self { origin: origin.to_owned(), bytes };
        let mut origins = Vec::from_iter(sums.into_iter().map(origin));
        origins.sort_by_key(|origin| Reverse(origin.bytes));
        origins
    }
}
