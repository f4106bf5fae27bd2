//! The tree of ranges and operators, in which each name lies under those that were open around it.

use rustc_hash::FxHashMap;

use crate::trace::activity::Name;

/// A program that never ends its ranges nests them without limit, and every walk up the tree would
/// pay for that. A range that lies deeper than this is put beside its ancestor at this depth.
pub const MAX_RANGE_DEPTH: usize = 256;

/// One path of names through the tree. The root stands for no range.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RangeNode(u32);

impl RangeNode {
    pub const ROOT: Self = Self(0);

    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// Each distinct path of names is kept once, however often it was opened.
pub struct RangeTree {
    /// A parent comes before its children.
    nodes: Vec<NodeData>,
    was_too_deep: bool,
}

struct NodeData {
    name: Name,
    parent: RangeNode,
    depth: usize,
    step_marker: Option<StepMarker>,
    children: FxHashMap<Name, RangeNode>,
}

/// The kinds of range from which steps can be found, from the most reliable to the least.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StepMarker {
    ProfilerStep,
    Step,
    Optimizer,
}

impl Default for RangeTree {
    fn default() -> Self {
        let root = NodeData {
            name: "".into(),
            parent: RangeNode::ROOT,
            depth: 0,
            step_marker: None,
            children: FxHashMap::default(),
        };
        Self { nodes: vec![root], was_too_deep: false }
    }
}

impl RangeTree {
    /// Returns the node for a range of this name inside `parent`, and adds it if it is new.
    #[inline]
    pub fn child(&mut self, mut parent: RangeNode, full_name: &str) -> RangeNode {
        if self.nodes[parent.index()].depth == MAX_RANGE_DEPTH {
            (parent, self.was_too_deep) = (self.parent(parent), true);
        }
        self.child_named(parent, plain_name(full_name))
    }

    /// Adds all the nodes of `other`, and returns what each of them is called in this tree.
    pub fn adopt(&mut self, other: &Self) -> Vec<RangeNode> {
        let mut adopted = vec![RangeNode::ROOT];
        for entry in &other.nodes[1..] {
            adopted.push(self.child_named(adopted[entry.parent.index()], &entry.name));
        }
        adopted
    }

    #[inline]
    fn child_named(&mut self, parent: RangeNode, name: &str) -> RangeNode {
        if let Some(&node) = self.nodes[parent.index()].children.get(name) {
            return node;
        }
        let (node, name) = (RangeNode(self.nodes.len() as u32), Name::from(name));
        self.nodes[parent.index()].children.insert(name.clone(), node);
        self.nodes.push(NodeData {
            step_marker: step_marker_of(&name),
            depth: self.nodes[parent.index()].depth + 1,
            name,
            parent,
            children: FxHashMap::default(),
        });
        node
    }

    /// Returns whether any range lay deeper than [`MAX_RANGE_DEPTH`].
    pub fn was_too_deep(&self) -> bool {
        self.was_too_deep
    }

    /// The root's name is empty.
    pub fn name(&self, node: RangeNode) -> &Name {
        &self.nodes[node.index()].name
    }

    pub fn parent(&self, node: RangeNode) -> RangeNode {
        self.nodes[node.index()].parent
    }

    pub fn step_marker(&self, node: RangeNode) -> Option<StepMarker> {
        self.nodes[node.index()].step_marker
    }

    /// Returns every node, with parents before their children.
    pub fn nodes(&self) -> impl DoubleEndedIterator<Item = RangeNode> + ExactSizeIterator + use<> {
        (0..self.nodes.len() as u32).map(RangeNode)
    }

    pub fn children(&self, node: RangeNode) -> impl Iterator<Item = RangeNode> {
        self.nodes[node.index()].children.values().copied()
    }

    /// Returns `node` and the ranges around it, from the inside out and without the root.
    pub fn ancestry(&self, node: RangeNode) -> impl Iterator<Item = RangeNode> {
        std::iter::successors(Some(node), |&node| Some(self.parent(node)))
            .take_while(|&node| node != RangeNode::ROOT)
    }

    /// Returns the names of `node` and of the ranges around it, from the outside in.
    pub fn path(&self, node: RangeNode) -> Vec<&str> {
        let mut names = Vec::from_iter(self.ancestry(node).map(|node| &**self.name(node)));
        names.reverse();
        names
    }
}

/// Returns a name without the parts that differ from one opening of its range to the next.
#[inline]
pub fn plain_name(name: &str) -> &str {
    if let Some(scope) = xla_scope(name) {
        return scope;
    }
    // PyTorch's `emit_nvtx` appends these to an operator's name.
    const DETAILS: [&str; 4] = [", op_id = ", ", seq = ", ", sizes = ", ", input_op_ids = "];
    let mut commas = memchr::memchr_iter(b',', name.as_bytes());
    let details = commas.find(|&at| DETAILS.iter().any(|detail| name[at..].starts_with(detail)));
    let name = &name[..details.unwrap_or(name.len())];
    let unnumbered = name.trim_end_matches(|c: char| c.is_ascii_digit());
    if unnumbered.len() == name.len() {
        return name;
    }
    let stem = unnumbered.trim_end_matches(['#', ' ', '_', '-', ':', '=']);
    if step_marker_of(stem).is_some() { stem } else { name }
}

/// XLA writes `Thunk:#name=SCOPE,hlo_op=OP,…#`, where a scope may hold commas or be missing.
#[inline]
fn xla_scope(name: &str) -> Option<&str> {
    let fields = name.strip_suffix('#')?;
    if let Some(scope) = fields.strip_prefix("Thunk:#name=") {
        return scope.split(",hlo_op=").next();
    }
    let prefixes = ["Thunk:#hlo_op=", "XlaModule:#hlo_module="];
    prefixes.into_iter().find_map(|prefix| fields.strip_prefix(prefix)?.split(',').next())
}

fn step_marker_of(name: &str) -> Option<StepMarker> {
    const STEPS: [&str; 7] =
        ["step", "iter", "iteration", "batch", "train_step", "train step", "training_step"];
    let is = |word: &str| name.eq_ignore_ascii_case(word);
    if name == "ProfilerStep" {
        Some(StepMarker::ProfilerStep)
    } else if STEPS.into_iter().any(is) {
        Some(StepMarker::Step)
    } else if name.starts_with("Optimizer.step") || is("optimizer") || is("optimizer.step") {
        Some(StepMarker::Optimizer)
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_varies_is_cut_from_a_name() {
        for (full, plain) in [
            ("aten::mm, op_id = 8753", "aten::mm"),
            ("aten::add, seq = 3, op_id = 4, sizes = [[2], [2]]", "aten::add"),
            ("ProfilerStep#17", "ProfilerStep"),
            ("Iteration 3", "Iteration"),
            ("model.layers.3", "model.layers.3"),
            ("Thunk:#name=jit(f)/sum[axes=(0,1)],hlo_op=fusion.2,id=7#", "jit(f)/sum[axes=(0,1)]"),
            ("Thunk:#hlo_op=fusion.1,unique_hlo_op_id=9#", "fusion.1"),
            ("XlaModule:#hlo_module=jit_step,program_id=8#", "jit_step"),
            ("load, then decode", "load, then decode"),
        ] {
            assert_eq!(plain_name(full), plain);
        }
    }
}
