//! The tree of ranges and operators, in which each name lies under those that were open around it.

use rustc_hash::FxHashMap;

use super::kernel_classes::KernelClass;
use super::meanings::Meanings;
use super::range_names::{StepMarker, meanings_of, plain_name, step_marker_of};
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
    own_meanings: Meanings,
    /// This adds the meanings of the ranges around it.
    meanings: Meanings,
    /// If the name is an operator's, this is what its kernels are for.
    purpose: Option<KernelClass>,
    children: FxHashMap<Name, RangeNode>,
}

impl Default for RangeTree {
    fn default() -> Self {
        let root = NodeData {
            name: "".into(),
            parent: RangeNode::ROOT,
            depth: 0,
            step_marker: None,
            own_meanings: Meanings::default(),
            meanings: Meanings::default(),
            purpose: None,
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
        self.child_named(parent, &plain_name(full_name))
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
        let own_meanings = meanings_of(&name);
        self.nodes.push(NodeData {
            own_meanings,
            meanings: own_meanings | self.meanings(parent),
            purpose: KernelClass::of_operator(&name),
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

    /// Returns what the name of `node` itself means.
    pub fn own_meanings(&self, node: RangeNode) -> Meanings {
        self.nodes[node.index()].own_meanings
    }

    /// Returns what the names of `node` and of the ranges around it mean.
    #[inline]
    pub fn meanings(&self, node: RangeNode) -> Meanings {
        self.nodes[node.index()].meanings
    }

    #[inline]
    pub fn purpose(&self, node: RangeNode) -> Option<KernelClass> {
        self.nodes[node.index()].purpose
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
