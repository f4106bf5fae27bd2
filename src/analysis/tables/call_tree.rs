//! The tree of a trace's stacks, in which each frame lies under the frames that called it.

use indexmap::IndexMap;
use rustc_hash::{FxBuildHasher, FxHashMap};
use serde::Serialize;

use crate::text;
use crate::trace::activity::{ByAddress, Callsite, CodeOwner, Frame, Name, Stack};

const MAX_CACHED_ADDRESSES: usize = 64 << 10;

/// One whole stack. The root stands for no stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StackId(u32);

impl StackId {
    pub const ROOT: Self = Self(0);

    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// One line of source, in whichever stacks it appears.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LineId(u32);

/// A frame as a report shows it. The names of the fields are keys of `--json`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct SourceLine {
    pub file: Name,
    pub line: u32,
    pub function: Name,
}

/// One stack, with the lines of it that a report points to.
#[derive(Clone, Copy)]
pub struct StackRow {
    pub caller: StackId,
    pub innermost: LineId,
    /// The line that the user would look at, by the rule of [`Callsite::user_frame`].
    pub user_line: LineId,
    /// The line that the same rule picks among the frames that `user_line` called.
    pub inner_line: Option<LineId>,
    /// This is true if the stack runs through a node of autograd's backward pass.
    pub is_backward: bool,
}

/// Each distinct stack is kept once, however many launches were made under it.
#[derive(Default)]
pub struct CallTree {
    /// The key is the caller and the innermost line. A caller comes before what it calls. The root
    /// has no entry, so a stack's id is its index here plus one.
    stacks: IndexMap<(StackId, LineId), StackRow, FxBuildHasher>,
    lines: IndexMap<SourceLine, CodeOwner, FxBuildHasher>,
    by_address: FxHashMap<ByAddress<Callsite>, StackId>,
}

impl CallTree {
    #[inline]
    pub fn add(&mut self, stack: Option<&Stack>) -> StackId {
        let Some(stack) = stack else { return StackId::ROOT };
        let key = ByAddress(stack.clone());
        self.by_address.get(&key).copied().unwrap_or_else(|| self.add_uncached(key))
    }

    #[cold]
    fn add_uncached(&mut self, stack: ByAddress<Callsite>) -> StackId {
        let mut id = StackId::ROOT;
        for frame in Vec::from_iter(stack.0.frames()).into_iter().rev() {
            let Frame { file, function, line } = frame.clone();
            id = self.child(id, SourceLine { file, line, function });
        }
        if self.by_address.len() == MAX_CACHED_ADDRESSES {
            self.by_address.clear();
        }
        self.by_address.insert(stack, id);
        id
    }

    fn child(&mut self, caller: StackId, source: SourceLine) -> StackId {
        let entry = self.lines.entry(source);
        let line = LineId(entry.index() as u32);
        entry.or_insert_with_key(|source| CodeOwner::of(&source.file));
        let index = match self.stacks.get_index_of(&(caller, line)) {
            Some(index) => index,
            None => self.stacks.insert_full((caller, line), self.new_row(caller, line)).0,
        };
        StackId(index as u32 + 1)
    }

    fn new_row(&self, caller: StackId, line: LineId) -> StackRow {
        let mut row = StackRow {
            caller,
            innermost: line,
            user_line: line,
            inner_line: None,
            is_backward: false,
        };
        let Some(outer) = self.get(caller) else { return row };
        // Only the frames that stand for autograd's nodes have no file.
        let is_autograd_node = self.owner(line) == CodeOwner::Nobody;
        let is_preferred_to = |other| self.owner(line) <= self.owner(other);
        row.is_backward = outer.is_backward || is_autograd_node;
        if !is_preferred_to(outer.user_line) {
            let is_inner_line = !is_autograd_node && outer.inner_line.is_none_or(is_preferred_to);
            row.user_line = outer.user_line;
            row.inner_line = if is_inner_line { Some(line) } else { outer.inner_line };
        }
        row
    }

    /// Adds all the stacks of `other`, and returns what each of them is called in this tree.
    pub fn adopt(&mut self, other: &Self) -> Vec<StackId> {
        let mut adopted = vec![StackId::ROOT];
        for row in other.stacks.values() {
            let source = other.source(row.innermost).clone();
            adopted.push(self.child(adopted[row.caller.index()], source));
        }
        adopted
    }

    pub fn is_empty(&self) -> bool {
        self.stacks.is_empty()
    }

    /// Returns every stack, from the root, with callers before what they call.
    pub fn ids(&self) -> impl DoubleEndedIterator<Item = StackId> + ExactSizeIterator + use<> {
        (0..self.stacks.len() as u32 + 1).map(StackId)
    }

    /// Returns `None` for the root.
    #[inline]
    pub fn get(&self, stack: StackId) -> Option<&StackRow> {
        Some(&self.stacks[stack.index().checked_sub(1)?])
    }

    #[inline]
    pub fn user_line(&self, stack: StackId) -> Option<LineId> {
        Some(self.get(stack)?.user_line)
    }

    pub fn user_source(&self, stack: StackId) -> Option<&SourceLine> {
        Some(self.source(self.user_line(stack)?))
    }

    pub fn source(&self, line: LineId) -> &SourceLine {
        self.lines.get_index(line.0 as usize).expect("only this tree makes the ids of its lines").0
    }

    pub fn owner(&self, line: LineId) -> CodeOwner {
        self.lines[line.0 as usize]
    }
}

impl SourceLine {
    /// Returns printable text such as "models/llama.py:31 (forward)", with one folder of the path.
    pub fn in_words(&self) -> String {
        let function = text::name(&self.function);
        let start = self.file.rmatch_indices('/').nth(1).map_or(0, |(slash, _)| slash + 1);
        match &self.file[start..] {
            "" => function,
            file => format!("{}:{} ({function})", text::name(file), self.line),
        }
    }
}
