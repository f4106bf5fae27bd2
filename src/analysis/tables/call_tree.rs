//! The tree of a trace's stacks, in which each frame lies under the frames that called it.

use indexmap::IndexMap;
use rustc_hash::{FxBuildHasher, FxHashMap};
use serde::Serialize;

use super::kernel_classes::KernelClass;
use super::meanings::{Meaning, Meanings};
use crate::text;
use crate::trace::activity::native_owner::plain_function_name;
use crate::trace::activity::source_line::with_one_folder;
use crate::trace::activity::{
    ByAddress, Callsite, CodeAddress, CodeOwner, Frame, Module, Name, Stack,
};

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
    /// For a native frame whose line is unknown, this is its module, and `line` is 0.
    pub file: Name,
    pub line: u32,
    pub function: Name,
}

/// What follows from a line's file, function and module.
#[derive(Clone, Copy)]
pub struct LineFacts {
    pub owner: CodeOwner,
    pub meanings: Meanings,
    pub is_native: bool,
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
    /// This has what the names of all its frames mean.
    pub meanings: Meanings,
    /// If the innermost frame stands for an operator, this is what its kernels are for.
    purpose: Option<KernelClass>,
    /// The innermost line that is not the framework's, or that is in one of its modules' `forward`.
    pub module_line: LineId,
}

/// Each distinct stack is kept once, however many launches were made under it.
#[derive(Default)]
pub struct CallTree {
    /// The key is the caller and the innermost line. A caller comes before what it calls. The root
    /// has no entry, so a stack's id is its index here plus one.
    stacks: IndexMap<(StackId, LineId), StackRow, FxBuildHasher>,
    /// A native line has its address until [`super::native_frames`] has named it.
    lines: IndexMap<(SourceLine, Option<CodeAddress>), LineFacts, FxBuildHasher>,
    /// A line of the user's, such as `trainer.train()`, under which a library does nearly all work.
    umbrella: Option<LineId>,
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
        for site in Vec::from_iter(stack.0.callsites()).into_iter().rev() {
            let line =
                self.add_line(site.frame.clone().into(), site.address.clone(), LineFacts::of);
            id = self.inside(id, line);
        }
        if self.by_address.len() == MAX_CACHED_ADDRESSES {
            self.by_address.clear();
        }
        self.by_address.insert(stack, id);
        id
    }

    /// Returns the id of a line. `facts` is called if the line is new.
    pub(super) fn add_line(
        &mut self,
        source: SourceLine,
        address: Option<CodeAddress>,
        facts: impl FnOnce(&SourceLine) -> LineFacts,
    ) -> LineId {
        let entry = self.lines.entry((source, address));
        let line = LineId(entry.index() as u32);
        entry.or_insert_with_key(|(source, _)| facts(source));
        line
    }

    /// Returns the stack that has `line` inside `caller`.
    pub(super) fn inside(&mut self, caller: StackId, line: LineId) -> StackId {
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
            meanings: self.facts(line).meanings | self.meanings(caller),
            purpose: KernelClass::of_operator(&self.source(line).function),
            module_line: line,
        };
        let Some(outer) = self.get(caller) else { return row };
        // Only the frames that stand for autograd's nodes have no file.
        let is_autograd_node = self.owner(line) == CodeOwner::Nobody;
        if self.owner(line) >= CodeOwner::Framework
            && !self.facts(line).meanings.has(Meaning::Model)
        {
            row.module_line = outer.module_line;
        }
        let is_preferred_to = |other| self.owner(line) <= self.owner(other);
        row.is_backward = outer.is_backward || is_autograd_node;
        if !is_preferred_to(outer.user_line) {
            // The user knows the function with which a native library begins, and not the rest.
            let replaces = |inner| {
                if self.facts(line).is_native {
                    self.owner(line) < self.owner(inner)
                } else {
                    is_preferred_to(inner)
                }
            };
            let is_inner_line = !is_autograd_node && outer.inner_line.is_none_or(replaces);
            row.user_line = outer.user_line;
            row.inner_line = if is_inner_line { Some(line) } else { outer.inner_line };
        }
        row
    }

    /// Adds all the stacks of `other`, and returns what each of them is called in this tree.
    pub fn adopt(&mut self, other: &Self) -> Vec<StackId> {
        let mut adopted = vec![StackId::ROOT];
        for row in other.stacks.values() {
            let line = self.adopt_line(other, row.innermost);
            adopted.push(self.inside(adopted[row.caller.index()], line));
        }
        if let Some(line) = other.umbrella {
            let index = self.lines.get_index_of(other.key(line));
            self.umbrella = index.map(|index| LineId(index as u32));
        }
        adopted
    }

    /// Returns the stack that has all the frames of `inner` inside `outer`.
    pub(super) fn nest(&mut self, inner: StackId, outer: StackId) -> StackId {
        let lines = self.lines_from_outside(inner).into_iter();
        lines.fold(outer, |caller, line| self.inside(caller, line))
    }

    /// Adds a line of `other`, and returns what it is called in this tree.
    pub(super) fn adopt_line(&mut self, other: &Self, line: LineId) -> LineId {
        let (source, address) = other.key(line).clone();
        self.add_line(source, address, |_| other.facts(line))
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

    /// Returns `None` for the root, and for a native stack that has only frameworks in it, as on a
    /// thread of XLA's or NCCL's. No line of such a stack is worth pointing to.
    #[inline]
    pub fn with_user_line(&self, stack: StackId) -> Option<&StackRow> {
        let row = self.get(stack)?;
        match self.facts(row.user_line) {
            LineFacts { owner: CodeOwner::Framework, is_native: true, .. } => None,
            // All that is known of the stack is that its outer frames are not.
            LineFacts { owner: CodeOwner::Nobody, .. } => None,
            _ => Some(row),
        }
    }

    #[inline]
    pub fn user_line(&self, stack: StackId) -> Option<LineId> {
        Some(self.with_user_line(stack)?.user_line)
    }

    pub fn user_source(&self, stack: StackId) -> Option<&SourceLine> {
        Some(self.source(self.user_line(stack)?))
    }

    pub fn source(&self, line: LineId) -> &SourceLine {
        &self.key(line).0
    }

    pub(super) fn address(&self, line: LineId) -> Option<&CodeAddress> {
        self.key(line).1.as_ref()
    }

    pub(super) fn has_addresses(&self) -> bool {
        self.lines.keys().any(|(_, address)| address.is_some())
    }

    fn key(&self, line: LineId) -> &(SourceLine, Option<CodeAddress>) {
        self.lines.get_index(line.0 as usize).expect("only this tree makes the ids of its lines").0
    }

    pub fn owner(&self, line: LineId) -> CodeOwner {
        self.facts(line).owner
    }

    #[inline]
    fn facts(&self, line: LineId) -> LineFacts {
        self.lines[line.0 as usize]
    }

    pub fn files(&self) -> impl Iterator<Item = &Name> {
        self.lines.keys().map(|(source, _)| &source.file)
    }

    #[inline]
    pub fn meanings(&self, stack: StackId) -> Meanings {
        self.get(stack).map_or_else(Meanings::default, |row| row.meanings)
    }

    #[inline]
    pub fn purpose(&self, stack: StackId) -> Option<KernelClass> {
        self.get(stack)?.purpose
    }

    /// Returns the line at which a model calls the framework. That is the user's line, or the line
    /// of a library that it calls.
    #[inline]
    pub fn model_line(&self, stack: StackId) -> Option<LineId> {
        let row = self.with_user_line(stack)?;
        let is_of_library = |&inner: &LineId| {
            matches!(
                self.facts(inner),
                LineFacts { owner: CodeOwner::Library, is_native: false, .. }
            )
        };
        Some(row.inner_line.filter(is_of_library).unwrap_or(row.user_line))
    }

    /// Looks for an umbrella, given how many launches each stack has, by the stack's index.
    pub fn find_umbrella(&mut self, launches: &[u64]) {
        let mut by_line = FxHashMap::<LineId, u64>::default();
        let mut total = 0;
        for (stack, &count) in self.ids().zip(launches) {
            let Some(row) = self.with_user_line(stack) else { continue };
            total += count;
            if row.inner_line.is_some_and(|inner| self.owner(inner) == CodeOwner::Library) {
                *by_line.entry(row.user_line).or_default() += count;
            }
        }
        let mut lines = by_line.into_iter();
        self.umbrella = lines.find(|&(_, count)| count * 10 > total * 9).map(|(line, _)| line);
    }

    pub fn is_umbrella(&self, line: LineId) -> bool {
        self.umbrella == Some(line)
    }

    /// Returns the line that tells `stack` from the others. That is the user's line, unless it is
    /// the umbrella, which they all share.
    pub fn telling_line(&self, stack: StackId) -> Option<LineId> {
        let row = self.with_user_line(stack)?;
        match row.inner_line {
            Some(inner) if self.umbrella == Some(row.user_line) => Some(inner),
            _ => Some(row.user_line),
        }
    }

    /// Returns the lines at which two stacks part. Those are the user's lines if they differ, and
    /// otherwise the outermost frames that do.
    pub fn parting_lines(&self, stacks: [StackId; 2]) -> Option<[LineId; 2]> {
        let user_lines = [self.user_line(stacks[0])?, self.user_line(stacks[1])?];
        if user_lines[0] != user_lines[1] {
            return Some(user_lines);
        }
        let [one, other] = stacks.map(|stack| self.lines_from_outside(stack));
        let parting = one.into_iter().zip(other).find(|(one, other)| one != other);
        Some(parting.map_or([self.telling_line(stacks[0])?; 2], Into::into))
    }

    /// Returns the line that called the outermost function with this meaning, if `stack` has one.
    pub fn line_that_enters(&self, stack: StackId, meaning: Meaning) -> Option<LineId> {
        if !self.meanings(stack).has(meaning) {
            return None;
        }
        Some(self.rows_from_inside(stack).find(|row| !row.meanings.has(meaning))?.innermost)
    }

    /// Returns the innermost stack that both of these lie within.
    pub fn common_caller(&self, mut one: StackId, mut other: StackId) -> StackId {
        // A caller's id is smaller than that of what it calls.
        while one != other {
            let deeper = if one > other { &mut one } else { &mut other };
            *deeper = self.get(*deeper).map_or(StackId::ROOT, |row| row.caller);
        }
        one
    }

    pub fn rows_from_inside(&self, stack: StackId) -> impl Iterator<Item = &StackRow> {
        std::iter::successors(self.get(stack), |row| self.get(row.caller))
    }

    fn lines_from_outside(&self, stack: StackId) -> Vec<LineId> {
        let mut lines = Vec::from_iter(self.rows_from_inside(stack).map(|row| row.innermost));
        lines.reverse();
        lines
    }
}

impl LineFacts {
    /// Returns the facts of a line of Python, or of a native frame that another profiler has named.
    /// Such a frame has its module's path and no line.
    fn of(source: &SourceLine) -> Self {
        let SourceLine { file, function, line } = source.clone();
        if line == 0 && file.starts_with('/') && !file.ends_with(".py") {
            let module = Module { path: file.clone(), ..Module::default() };
            return Self::of_native(&Frame { file, function, line }, &module);
        }
        let (owner, meanings) = (CodeOwner::of(&file), Meanings::of_function(&file, &function));
        Self { owner, meanings, is_native: false }
    }

    pub(super) fn of_native(frame: &Frame, module: &Module) -> Self {
        let owner = CodeOwner::of_native(frame, module);
        let meanings = match owner {
            CodeOwner::Framework => Meanings::default(),
            _ => Meanings::of_function(&frame.file, plain_function_name(&frame.function)),
        };
        Self { owner, meanings, is_native: true }
    }
}

impl From<Frame> for SourceLine {
    fn from(Frame { file, function, line }: Frame) -> Self {
        Self { file, line, function }
    }
}

impl SourceLine {
    /// Returns a line that has only a name, for something that is not in any file.
    pub fn named(function: Name) -> Self {
        Self { file: "".into(), line: 0, function }
    }

    pub fn of_frame(frame: &Frame) -> Self {
        Self { file: frame.file.clone(), line: frame.line, function: frame.function.clone() }
    }

    /// Returns printable text such as "models/llama.py:31 (forward)", with one folder of the path.
    /// With no line it is "forward in libmodel.so", and with no name "libmodel.so+0x2f1c".
    pub fn in_words(&self) -> String {
        let function = text::name(&self.function);
        let file_name = self.file.rsplit('/').next().unwrap_or_default();
        let is_unnamed =
            self.function.strip_prefix(file_name).is_some_and(|rest| rest.starts_with("+0x"));
        match with_one_folder(&self.file) {
            "" => function,
            _ if is_unnamed => function,
            _ if self.line == 0 => format!("{function} in {}", text::name(file_name)),
            file => format!("{}:{} ({function})", text::name(file), self.line),
        }
    }
}
