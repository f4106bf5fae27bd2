//! The stack that each graph node was captured under, and a replay's time by those stacks.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::graph_nodes::GraphNodes;
use super::item::{Item, Timeline};
use super::recent::Recent;
use crate::trace::activity::{ByAddress, Call, Callsite, Name, Nanos, Stack, Work};

/// Divides the nodes of graphs into parts, with one part for each stack that nodes were captured
/// under.
#[derive(Default)]
pub struct GraphParts {
    nodes: GraphNodes<Arc<GraphPart>>,
    known: KnownParts,
    /// The parts of the current replay with their GPU time, in order of their first work.
    replay: Vec<(Arc<GraphPart>, Nanos)>,
    /// Each part's place in `replay`, by the part's address.
    places: FxHashMap<usize, usize>,
}

/// The parts that were made lately.
#[derive(Default)]
struct KnownParts {
    by_stack: Recent<ByAddress<Callsite>, Arc<GraphPart>, 4096>,
    /// How many parts have been named after each line of source.
    count_by_line: Recent<String, u32, { 16 << 10 }>,
}

/// The nodes that were captured under one stack.
struct GraphPart {
    /// The user's line, with a number if other stacks pass through it too.
    name: Name,
    stack: Stack,
}

impl KnownParts {
    fn part_for(&mut self, stack: Stack) -> Arc<GraphPart> {
        let key = ByAddress(stack.clone());
        if let Some(part) = self.by_stack.get(&key) {
            return part.clone();
        }
        let frame = stack.user_frame();
        let line = match stack.address {
            Some(_) => frame.function.to_string(),
            None => format!("{}:{}", frame.file, frame.line),
        };
        let count = self.count_by_line.get_or_default(line.clone());
        *count += 1;
        let name = if *count == 1 { line } else { format!("{line} ({count})") };
        let part = Arc::new(GraphPart { name: name.into(), stack });
        self.by_stack.insert(key, part.clone());
        part
    }
}

impl GraphParts {
    pub fn on_graph_node(&mut self, node: u64, original: Option<u64>, stack: Option<Stack>) {
        self.nodes.add(node, original, || Some(self.known.part_for(stack?)));
    }

    /// Returns the name and the stack of the part that `work` belongs to.
    #[inline]
    pub fn part_of(&self, work: &Work) -> Option<(&Name, &Stack)> {
        self.nodes.of(work).map(|part| (&part.name, &part.stack))
    }

    /// Adds up a launch's work by part. Returns the time of the work that is in no part.
    #[inline]
    pub fn weigh(&mut self, works: &[Work]) -> Nanos {
        let mut rest: Nanos = 0;
        for work in works {
            let total = match self.nodes.of(work) {
                Some(part) => {
                    let place = self.places.entry(Arc::as_ptr(part).addr()).or_insert_with(|| {
                        self.replay.push((part.clone(), 0));
                        self.replay.len() - 1
                    });
                    &mut self.replay[*place].1
                }
                None => &mut rest,
            };
            *total = total.saturating_add(work.measured_time());
        }
        rest
    }

    /// Emits the parts that `weigh` added up, spread over their launch so that each can be clicked.
    #[inline]
    pub fn emit(&mut self, launch: &Call, out: &mut impl Timeline) {
        if self.replay.is_empty() {
            return;
        }
        self.places.clear();
        let spacing = launch.time.duration() / (self.replay.len() as u64 + 1);
        for (number, (part, gpu_time)) in (1..).zip(self.replay.drain(..)) {
            let (thread, time) = (launch.thread, launch.time.start + number * spacing);
            out.emit(Item::GraphPart {
                thread,
                time,
                name: &part.name,
                stack: &part.stack,
                gpu_time,
            });
        }
    }
}
