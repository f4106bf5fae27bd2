//! Gives the addresses in the call tree their names, which a trace has only at its end.

use rustc_hash::FxHashMap;

use super::call_tree::{CallTree, LineFacts, LineId, StackId};
use super::memory::MemoryRows;
use super::rows::Tables;
use crate::trace::activity::native_owner::{is_driver, is_gpu_runtime, is_stub_of};
use crate::trace::activity::{CodeAddress, MAX_FRAMES, Name, Symbols};

/// Once inlined functions have added this many stacks, further addresses get only the function that
/// was not inlined. This bounds what a small file can make the tree take.
const MAX_ADDED_STACKS: usize = 1 << 20;

/// What one line of the old tree stands for.
#[derive(Default)]
struct NamedLine {
    /// Its lines in the new tree, from the outermost, up to any that is in the GPU's runtime.
    lines: Vec<LineId>,
    /// The function with which the GPU's runtime or its driver begins, if it does here.
    runtime_entry: Option<Name>,
    is_in_driver: bool,
    is_unnamed: bool,
}

/// What one stack of the old tree has become.
#[derive(Clone, Copy)]
struct NamedStack {
    id: StackId,
    depth: usize,
    /// Whether the stack has reached the GPU's runtime. The frames from there on are left out,
    /// since they say no more than the name of the call.
    is_in_runtime: bool,
    /// Whether the last frame has no name, and so might be the runtime's without our knowing.
    may_end_in_runtime: bool,
}

/// Replaces each stack of addresses with the stack of functions and lines that it stands for.
pub fn name_native_stacks(tables: &mut Tables, symbols: &Symbols) {
    if !tables.stacks.has_addresses() {
        return;
    }
    let (tree, named) = name_addresses(&tables.stacks, symbols);
    let mut new_ids = Vec::from_iter(named.iter().map(|stack| stack.id));
    // In a stripped program, only the name of a call shows that its last frame is CUDA's runtime.
    for call in tables.processes.iter().flat_map(|process| &process.calls) {
        let stack = named[call.stack.index()];
        if stack.may_end_in_runtime && tables.call_type_of(call).name.starts_with("cuda") {
            new_ids[call.stack.index()] = tree.get(stack.id).map_or(stack.id, |row| row.caller);
        }
    }
    tables.stacks = tree;
    let of_hosts = tables.processes.iter_mut().flat_map(|process| {
        let of_samples = process.samples.iter_mut().map(|sample| &mut sample.stack);
        let of_memory = process.memory.values_mut().flat_map(MemoryRows::stacks_mut);
        let of_snapshots = process.snapshots.iter_mut().flat_map(|row| &mut row.launch_stacks);
        let of_calls = process.calls.iter_mut().map(|call| &mut call.stack);
        of_calls.chain(of_samples).chain(of_memory).chain(of_snapshots)
    });
    for stack in tables.works.iter_mut().map(|work| &mut work.stack).chain(of_hosts) {
        *stack = new_ids[stack.index()];
    }
}

/// Returns a tree that has functions and lines where `old` has addresses, and what each stack of
/// `old` has become in it.
fn name_addresses(old: &CallTree, symbols: &Symbols) -> (CallTree, Vec<NamedStack>) {
    let (mut tree, mut lines) = (CallTree::default(), FxHashMap::default());
    let root =
        NamedStack { id: StackId::ROOT, depth: 0, is_in_runtime: false, may_end_in_runtime: false };
    let mut named = vec![root];
    for row in old.ids().filter_map(|id| old.get(id)) {
        let mut stack = named[row.caller.index()];
        if !stack.is_in_runtime {
            let line =
                lines.entry(row.innermost).or_insert_with(|| match old.address(row.innermost) {
                    Some(address) => NamedLine::of(address, symbols, &mut tree),
                    None => NamedLine {
                        lines: vec![tree.adopt_line(old, row.innermost)],
                        ..NamedLine::default()
                    },
                });
            let keeps_inlined = tree.ids().len() < named.len() + MAX_ADDED_STACKS;
            stack.enter(line, keeps_inlined, &mut tree);
        }
        named.push(stack);
    }
    (tree, named)
}

impl NamedLine {
    fn of(address: &CodeAddress, symbols: &Symbols, tree: &mut CallTree) -> Self {
        let (module, known) = (&address.module, symbols.frames(address));
        let mut named = Self {
            is_in_driver: is_driver(module),
            is_unnamed: known.is_empty(),
            ..Self::default()
        };
        let frames = if known.is_empty() { vec![address.unnamed_frame()] } else { known.to_vec() };
        for mut frame in frames.into_iter().rev() {
            if frame.line == 0 {
                frame.file = module.path.clone();
            }
            if is_gpu_runtime(&frame, module) {
                named.runtime_entry = Some(frame.function);
                break;
            }
            let facts = LineFacts::of_native(&frame, module);
            named.lines.push(tree.add_line(frame.into(), None, |_| facts));
        }
        named
    }
}

impl NamedStack {
    /// Adds the frames of `line` inside this stack.
    fn enter(&mut self, line: &NamedLine, keeps_inlined: bool, tree: &mut CallTree) {
        let room = MAX_FRAMES - self.depth;
        for &id in line.lines.iter().take(if keeps_inlined { room } else { room.min(1) }) {
            self.id = tree.inside(self.id, id);
            self.depth += 1;
        }
        let Some(entry) = &line.runtime_entry else {
            self.may_end_in_runtime = line.is_unnamed;
            return;
        };
        self.is_in_runtime = true;
        self.may_end_in_runtime &= line.is_in_driver;
        if let Some(row) = tree.get(self.id)
            && is_stub_of(entry, &tree.source(row.innermost).function)
        {
            self.id = row.caller;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::trace::activity::{Callsite, Frame, Module};

    #[test]
    fn inlined_functions_cannot_make_the_tree_grow_without_bound() {
        let module = Arc::new(Module { path: "/solver".into(), ..Module::default() });
        let at = |caller, offset| {
            let address = CodeAddress { module: module.clone(), offset };
            Callsite::at_address(caller, address.unnamed_frame(), Some(address))
        };
        let mut symbols = Symbols::default();
        let inlined = (1..=64).map(|line| Frame { file: "a.c".into(), function: "f".into(), line });
        symbols.set_frames(CodeAddress { module: module.clone(), offset: 0 }, inlined.collect());
        let mut old = CallTree::default();
        for offset in 1..=40_000 {
            old.add(Some(&at(Some(at(None, offset)), 0)));
        }
        let (tree, named) = name_addresses(&old, &symbols);
        assert!(tree.ids().len() <= named.len() + MAX_ADDED_STACKS + 64);
        assert_eq!([named[2].depth, named[80_000].depth], [65, 2]);
    }
}
