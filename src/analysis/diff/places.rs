//! The ranges of both traces in one tree, in which the same path of names is the same node.

use rustc_hash::FxHashMap;

use super::noise::{Samples, Total};
use super::profile::{Profile, Subject};
use crate::analysis::tables::range_tree::{RangeNode, RangeTree};

/// A change lies in a range if the range has at least this share of it.
const SHARE_THAT_LOCATES: f64 = 0.8;

/// A part of what one subject did: in which trace, in which innermost range, and how much.
#[derive(Clone, Copy)]
pub struct Occurrence {
    pub side: usize,
    pub range: RangeNode,
    pub total: Total,
}

/// Where the work and the synchronizations of both traces lie.
pub struct Places<'p> {
    pub tree: RangeTree,
    /// This has the GPU work inside each node, by the node's index.
    pub work: Vec<[Samples; 2]>,
    occurrences: FxHashMap<&'p Subject, Vec<Occurrence>>,
    /// This counts the work of each trace, whether or not it is in a range.
    work_counts: [u64; 2],
}

impl<'p> Places<'p> {
    /// `trees` has the ranges of each profile's tables.
    pub fn new(profiles: &'p [Profile; 2], trees: [&RangeTree; 2]) -> Self {
        let mut tree = RangeTree::default();
        let nodes = trees.map(|of_side| tree.adopt(of_side));
        let mut places = Self {
            work: vec![Default::default(); tree.nodes().len()],
            tree,
            occurrences: FxHashMap::default(),
            work_counts: [0; 2],
        };
        for (side, profile) in profiles.iter().enumerate() {
            for (node, &samples) in &profile.by_range {
                places.work[nodes[side][node.index()].index()][side] = samples;
            }
            for ((subject, node), &total) in &profile.by_place {
                let range = nodes[side][node.index()];
                places.occurrences.entry(subject).or_default().push(Occurrence {
                    side,
                    range,
                    total,
                });
                if subject.0.is_work() {
                    places.work_counts[side] += total.count;
                }
            }
        }
        places
    }

    pub fn occurrences(&self, subject: &Subject) -> &[Occurrence] {
        self.occurrences.get(subject).map_or(&[], Vec::as_slice)
    }

    /// Returns the innermost range that has most of a subject's change. `part_of_change` says how
    /// much an occurrence adds to that. A range around all the work does not count.
    pub fn locate(
        &self,
        subject: &Subject,
        part_of_change: impl Fn(Occurrence) -> f64,
    ) -> Option<RangeNode> {
        let (mut whole, mut by_range) = (0.0, FxHashMap::<RangeNode, f64>::default());
        for &occurrence in self.occurrences(subject) {
            let part = part_of_change(occurrence);
            whole += part;
            for range in self.tree.ancestry(occurrence.range) {
                *by_range.entry(range).or_default() += part;
            }
        }
        by_range.retain(|_, part| *part / whole >= SHARE_THAT_LOCATES);
        // A node comes after the nodes around it.
        let innermost = by_range.into_keys().max()?;
        let counts = self.work[innermost.index()].map(|samples| samples.count);
        if counts == self.work_counts { None } else { Some(innermost) }
    }
}
