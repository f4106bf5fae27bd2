//! Turns a trace with all the nodes of its graphs into one in which only some replays have them.

use std::collections::HashMap;

use gpufetto::command_line::model::{Counts, Interval, Nanos, Process};
use gpufetto::test_support::records::{CorrelationId, Fact, GraphNode, Value, Work, WorkKind};
use gpufetto::test_support::stages::{Anchor, Item, RecordingId, Recordings, WorkId, WorkLinks};

use super::records::read_into;
use super::samples::SampleWriter;

/// Kineto's files have no graphs, so a made-up node has these args instead.
pub(super) const GRAPH: &str = "made-up graph";
pub(super) const SAMPLED: &str = "made-up sample";

/// Keeps the nodes of each graph's first replay, and of one in every `period` after it.
pub fn sample_graphs(trace: &[u8], period: usize) -> Vec<u8> {
    rewrite(trace, |_, replay| replay % period == 0)
}

/// Keeps the nodes of the replays that a made-up job says are sampled.
pub(super) fn sample_marked_replays(kineto: &str) -> Vec<u8> {
    rewrite(kineto.as_bytes(), |node, _| node.args.get(SAMPLED) == Some(&Value::Uint(1)))
}

/// `is_sampled` takes a replay's first node, and how often its graph has been replayed before.
fn rewrite(input: &[u8], is_sampled: impl Fn(&Work, usize) -> bool) -> Vec<u8> {
    let mut finder = ReplayFinder { is_sampled, counts: HashMap::new(), replays: HashMap::new() };
    read_into(input, &mut finder);
    let mut writer =
        Writer { out: SampleWriter::new(&[]), replays: finder.replays, is_in_whole_replay: false };
    read_into(input, &mut writer);
    writer.out.into_trace()
}

fn node_of(work: &Work) -> Option<GraphNode> {
    match work.args.get(GRAPH) {
        Some(&Value::Uint(graph)) => Some(GraphNode { graph: graph as u32, node: 1 }),
        _ => work.graph,
    }
}

struct Replay {
    is_sampled: bool,
    first: WorkId,
    time: Interval,
    /// This is set once a replay that is not sampled has been written.
    anchor: Option<Anchor>,
}

struct ReplayFinder<F> {
    is_sampled: F,
    counts: HashMap<u32, usize>,
    replays: HashMap<CorrelationId, Replay>,
}

impl<F: Fn(&Work, usize) -> bool> Recordings for ReplayFinder<F> {
    fn open(&mut self, _: Process) -> RecordingId {
        RecordingId(0)
    }

    fn emit(&mut self, _: RecordingId, item: Item<'_>) -> Option<Anchor> {
        let Item::Work(work, links) = item else { return None };
        let count = self.counts.entry(node_of(work)?.graph).or_default();
        let replay = self.replays.entry(links.id.correlation).or_insert_with(|| {
            *count += 1;
            let is_sampled = (self.is_sampled)(work, *count - 1);
            Replay { is_sampled, first: links.id, time: work.time, anchor: None }
        });
        replay.time = replay.time.union(work.time);
        None
    }
}

struct Writer {
    out: SampleWriter<'static>,
    replays: HashMap<CorrelationId, Replay>,
    is_in_whole_replay: bool,
}

impl Writer {
    fn write_node(&mut self, node: &Work, links: WorkLinks<'_>) -> Option<Anchor> {
        let graph = node_of(node)?;
        let replay = self.replays.get_mut(&links.id.correlation)?;
        let mut write = |work: &Work, links| self.out.emit(RecordingId(0), Item::Work(work, links));
        if replay.is_sampled {
            return write(&Work { graph: Some(graph), ..node.clone() }, links);
        }
        if replay.anchor.is_none() {
            let name = format!("CUDA graph {}", graph.graph).into();
            let whole = Work {
                graph: Some(GraphNode { node: 0, ..graph }),
                correlation: node.correlation,
                ..Work::new(WorkKind::Kernel, name, replay.time, node.device, node.stream)
            };
            let links = WorkLinks { with_launch: links.with_launch, ..WorkLinks::new(links.id) };
            replay.anchor = write(&whole, links);
        }
        replay.anchor
    }
}

impl Recordings for Writer {
    fn open(&mut self, process: Process) -> RecordingId {
        self.out.open(process)
    }

    fn learn(&mut self, recording: RecordingId, fact: &Fact) {
        self.out.learn(recording, fact);
    }

    fn emit(&mut self, recording: RecordingId, mut item: Item<'_>) -> Option<Anchor> {
        match &mut item {
            Item::Work(work, links) if node_of(work).is_some() => {
                return self.write_node(work, *links);
            }
            Item::Call(_, links) => {
                let replay = links.launched.and_then(|last| self.replays.get(&last.correlation));
                let whole = replay.filter(|replay| !replay.is_sampled);
                self.is_in_whole_replay = whole.is_some();
                links.launched = whole.map(|replay| replay.first).or(links.launched);
            }
            Item::GraphPart { .. } if self.is_in_whole_replay => return None,
            _ => {}
        }
        self.out.emit(recording, item)
    }

    fn close(&mut self, recording: RecordingId, ending: Option<(Nanos, &Counts)>) {
        self.out.close(recording, ending);
    }
}
