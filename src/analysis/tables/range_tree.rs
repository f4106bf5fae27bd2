//! Ranges and operators by name, each under those that were open around it.

use rustc_hash::FxHashMap;

use crate::trace::activity::Name;

/// One path of names. The default is the root, which stands for no range.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Node(u32);

impl Node {
    pub const ROOT: Self = Self(0);

    pub fn index(self) -> usize {
        self.0 as usize
    }
}

pub struct RangeTree {
    /// A parent comes before its children.
    nodes: Vec<Entry>,
}

struct Entry {
    name: Name,
    parent: Node,
    marker: Option<StepMarker>,
    children: FxHashMap<Name, Node>,
}

/// Ranges that steps can be found from, the most telling first.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StepMarker {
    ProfilerStep,
    Step,
    Optimizer,
}

impl Default for RangeTree {
    fn default() -> Self {
        let children = FxHashMap::default();
        Self { nodes: vec![Entry { name: "".into(), parent: Node::ROOT, marker: None, children }] }
    }
}

impl RangeTree {
    #[inline]
    pub fn child(&mut self, parent: Node, full_name: &str) -> Node {
        self.child_named(parent, plain_name(full_name))
    }

    /// Adds all of `other`. Returns what each of its nodes has become.
    pub fn adopt(&mut self, other: &Self) -> Vec<Node> {
        let mut adopted = vec![Node::ROOT];
        for entry in &other.nodes[1..] {
            adopted.push(self.child_named(adopted[entry.parent.index()], &entry.name));
        }
        adopted
    }

    #[inline]
    fn child_named(&mut self, parent: Node, name: &str) -> Node {
        if let Some(&node) = self.nodes[parent.index()].children.get(name) {
            return node;
        }
        let (node, name) = (Node(self.nodes.len() as u32), Name::from(name));
        self.nodes[parent.index()].children.insert(name.clone(), node);
        self.nodes.push(Entry {
            marker: marker_of(&name),
            name,
            parent,
            children: FxHashMap::default(),
        });
        node
    }

    /// Empty for the root.
    pub fn name(&self, node: Node) -> &Name {
        &self.nodes[node.index()].name
    }

    pub fn parent(&self, node: Node) -> Node {
        self.nodes[node.index()].parent
    }

    pub fn marker(&self, node: Node) -> Option<StepMarker> {
        self.nodes[node.index()].marker
    }

    /// Every node, parents first.
    pub fn nodes(&self) -> impl DoubleEndedIterator<Item = Node> + ExactSizeIterator + use<> {
        (0..self.nodes.len() as u32).map(Node)
    }

    pub fn children(&self, node: Node) -> impl Iterator<Item = Node> {
        self.nodes[node.index()].children.values().copied()
    }

    /// `node` and the ranges around it, from the inside out.
    pub fn ancestry(&self, node: Node) -> impl Iterator<Item = Node> {
        std::iter::successors(Some(node), |&node| Some(self.parent(node)))
            .take_while(|&node| node != Node::ROOT)
    }

    /// As in "step > optimizer > aten::item".
    pub fn path(&self, node: Node) -> String {
        let mut names = Vec::from_iter(self.ancestry(node).map(|node| &**self.name(node)));
        names.reverse();
        names.join(" > ")
    }
}

/// A name without what differs from one opening of the range to the next.
#[inline]
pub fn plain_name(name: &str) -> &str {
    if let Some(scope) = xla_scope(name) {
        return scope;
    }
    // What PyTorch's `emit_nvtx` appends.
    const DETAILS: [&str; 4] = [", op_id = ", ", seq = ", ", sizes = ", ", input_op_ids = "];
    let mut commas = memchr::memchr_iter(b',', name.as_bytes());
    let details = commas.find(|&at| DETAILS.iter().any(|detail| name[at..].starts_with(detail)));
    let name = &name[..details.unwrap_or(name.len())];
    let unnumbered = name.trim_end_matches(|c: char| c.is_ascii_digit());
    if unnumbered.len() == name.len() {
        return name;
    }
    let stem = unnumbered.trim_end_matches(['#', ' ', '_', '-', ':', '=']);
    if marker_of(stem).is_some() { stem } else { name }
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

fn marker_of(name: &str) -> Option<StepMarker> {
    const STEPS: [&str; 7] =
        ["step", "iter", "iteration", "batch", "train_step", "train step", "training_step"];
    let is = |word: &str| name.eq_ignore_ascii_case(word);
    if name == "ProfilerStep" {
        Some(StepMarker::ProfilerStep)
    } else if STEPS.into_iter().any(is) {
        Some(StepMarker::Step)
    } else {
        let is_optimizer =
            name.starts_with("Optimizer.step") || is("optimizer") || is("optimizer.step");
        is_optimizer.then_some(StepMarker::Optimizer)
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
