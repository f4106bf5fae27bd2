//! The source lines that the analysis knows, and that the work in the trace does not say itself.
//!
//! Earlier releases wrote none. Nor can a recording write the line of a native stack, which has only
//! addresses until the recording has ended.

use rustc_hash::FxHashMap;

use crate::analysis::tables::call_tree::{CallTree, StackId};
use crate::analysis::tables::rows::Tables;
use crate::trace::activity::{CodeOwner, Interval, Name, NameCache, Work, source_line};

/// Gives the source line of a piece of work. The entries are sorted by their key, which is the work's
/// time and the number of its stream.
#[derive(Debug, Default)]
pub struct MissingSourceLines(Vec<((Interval, u64), Name)>);

impl MissingSourceLines {
    /// Adds the lines of all the work in `tables`, unless the trace has them already.
    pub fn add(&mut self, tables: &Tables) {
        let works = tables.works.iter();
        let with_line = works.filter(|work| tables.stacks.with_user_line(work.stack).is_some());
        if with_line.clone().count() <= tables.works_with_source_line {
            return;
        }
        let (mut by_stack, mut distinct) = (FxHashMap::default(), NameCache::default());
        for work in with_line {
            let in_words = || Some(distinct.get(in_words(&tables.stacks, work.stack)?.as_bytes()));
            if let Some(line) = by_stack.entry(work.stack).or_insert_with(in_words) {
                self.0.push(((work.time, tables.stream_of(work).number), line.clone()));
            }
        }
        self.0.sort_by_key(|&(key, _)| key);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn of(&self, work: &Work) -> Option<&Name> {
        let index = self.0.binary_search_by_key(&(work.time, work.stream.number), |&(key, _)| key);
        Some(&self.0[index.ok()?].1)
    }
}

fn in_words(tree: &CallTree, stack: StackId) -> Option<String> {
    let row = tree.with_user_line(stack)?;
    let library = row.inner_line.filter(|&line| tree.owner(line) == CodeOwner::Library);
    let in_words = |line| tree.source(line).in_words();
    Some(source_line::join(in_words(row.user_line), library.map(in_words), row.is_backward))
}
