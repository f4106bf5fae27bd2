//! Gives the addresses in a call tree their names, which a trace has only at its end.

use super::call_tree::{CallTree, LineFacts, SourceLine, StackId};
use crate::trace::activity::native_owner::{is_gpu_runtime, is_stub_of};
use crate::trace::activity::{CodeAddress, Frame, MAX_FRAMES, Module, Symbols};

/// Once inlined functions have added this many stacks, further addresses get only the function that
/// was not inlined. This bounds what a small file can make the tree take.
const MAX_ADDED_STACKS: usize = 1 << 20;

/// What one stack of the old tree has become.
#[derive(Clone, Copy)]
struct NamedStack {
    id: StackId,
    depth: usize,
    /// Whether the stack has reached the GPU's runtime. The frames from there on are left out,
    /// since they say no more than the name of the call.
    is_in_runtime: bool,
}

/// Returns a tree that has functions and lines where `old` has addresses, and what each stack of
/// `old` is called in it.
pub fn name_addresses(old: &CallTree, symbols: &Symbols) -> (CallTree, Vec<StackId>) {
    let mut tree = CallTree::default();
    let mut named = vec![NamedStack { id: StackId::ROOT, depth: 0, is_in_runtime: false }];
    for row in old.ids().filter_map(|id| old.get(id)) {
        let mut stack = named[row.caller.index()];
        match old.address(row.innermost) {
            Some(address) => {
                let keeps_inlined = tree.ids().len() < named.len() + MAX_ADDED_STACKS;
                for frame in frames_at(address, symbols, keeps_inlined) {
                    stack.enter(frame, &address.module, &mut tree);
                }
            }
            None => {
                stack.id = tree.adopt_line(stack.id, old, row.innermost);
                stack.depth += 1;
            }
        }
        named.push(stack);
    }
    (tree, named.into_iter().map(|stack| stack.id).collect())
}

/// Returns the frames at an address, outermost first. One that has no line has the module for its
/// file.
fn frames_at(address: &CodeAddress, symbols: &Symbols, keeps_inlined: bool) -> Vec<Frame> {
    let known = symbols.frames(address);
    if known.is_empty() {
        return vec![address.unnamed_frame()];
    }
    let with_file = |frame: &Frame| match frame.line {
        0 => Frame { file: address.module.path.clone(), ..frame.clone() },
        _ => frame.clone(),
    };
    known.iter().rev().take(if keeps_inlined { known.len() } else { 1 }).map(with_file).collect()
}

impl NamedStack {
    /// Adds `frame` inside this stack.
    fn enter(&mut self, frame: Frame, module: &Module, tree: &mut CallTree) {
        if self.is_in_runtime || self.depth == MAX_FRAMES {
            return;
        }
        if is_gpu_runtime(&frame, module) {
            self.is_in_runtime = true;
            if let Some(row) = tree.get(self.id)
                && is_stub_of(&frame.function, &tree.source(row.innermost).function)
            {
                self.id = row.caller;
            }
            return;
        }
        let facts = |_: &SourceLine| LineFacts::of_native(&frame, module);
        self.id = tree.child_with(self.id, frame.clone().into(), None, facts);
        self.depth += 1;
    }
}
