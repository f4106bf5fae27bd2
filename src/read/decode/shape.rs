//! Rebuilds work from its args, which are the same in both layouts.

use super::facts::DecodedFacts;
use crate::trace::activity::{
    Arg, DeviceId, Direction, GraphNode, Interval, Name, Queue, StreamId, Timing, Value, Work,
    WorkKind, source_line,
};
use crate::trace::encode::full_name_in;

/// Work with the links that are stored among its args.
#[derive(Clone)]
pub struct DecodedWork {
    pub work: Work,
    pub range: Option<Name>,
    pub captured_at: Option<Name>,
    pub source_line: Option<Name>,
    pub replay_stream: Option<u64>,
}

impl DecodedWork {
    /// Rebuilds what all work that was launched the same way has in common, from the args that the
    /// encoder's `of_shape` wrote.
    pub fn of_shape(mut name: Name, mut args: Vec<Arg>, facts: &mut DecodedFacts) -> Self {
        let mut take = |name: &str| {
            let index = args.iter().position(|arg| *arg.name == *name)?;
            Some(args.remove(index).value)
        };
        let [kind, direction, stream_name, source_line] =
            ["kind", "direction", "stream_name", source_line::ARG].map(|name| {
                if let Some(Value::Text(text)) = take(name) { Some(text) } else { None }
            });
        let [gpu, ordinal, stream, queue, graph] = ["gpu", "device", "stream", "queue", "graph_id"]
            .map(
                |name| if let Some(Value::Uint(number)) = take(name) { Some(number) } else { None },
            );
        let kind = kind_named(kind.as_deref(), direction.as_deref());
        if kind == WorkKind::Kernel {
            // The encoder writes these from the process, whose pid may have to change.
            take("process_name");
            take("process_id");
            if let Some(full_name) = full_name_in(&args) {
                name = full_name.clone();
            }
        }

        let device = facts.device(gpu.unwrap_or(0) as u32);
        facts.set_ordinal(device, ordinal.unwrap_or(0) as u32);
        let stream = stream_of(device, stream.unwrap_or(0));
        if let Some(label) = stream_name {
            facts.label_stream(stream, label);
        }
        let mut work = Work::new(kind, name, Interval::default(), device, stream);
        work.graph = graph.map(|graph| GraphNode { graph: graph as u32, node: 0 });
        work.queue = match (queue, kind) {
            (None, _) => Queue::Unknown,
            (Some(number), WorkKind::Copy(_)) => Queue::Copy(number as u32),
            (Some(number), _) => Queue::Compute(number as u32),
        };
        let mut decoded =
            Self { work, range: None, captured_at: None, source_line, replay_stream: None };
        // In a file that the first release merged, a work's own args can lie among those of its
        // shape.
        decoded.take_own(&mut args);
        decoded.work.args.shared = Some(args.into());
        decoded
    }

    /// Returns one piece of work of this shape, and moves its own `args` into it.
    #[inline]
    pub fn instance(&self, args: &mut Vec<Arg>) -> Self {
        let mut decoded = self.clone();
        decoded.take_own(args);
        decoded.work.args.own = args.drain(..).collect();
        decoded
    }

    /// Moves the args that the encoder's `of_work` wrote back into fields. The others stay in
    /// `args`.
    #[inline]
    fn take_own(&mut self, args: &mut Vec<Arg>) {
        let work = &mut self.work;
        args.retain(|arg| {
            match (&*arg.name, &arg.value, &mut work.graph) {
                ("range", Value::Text(range), _) => self.range = Some(range.clone()),
                ("captured_at", Value::Text(part), _) => self.captured_at = Some(part.clone()),
                ("bytes", &Value::Uint(bytes), _) => work.bytes = Some(bytes),
                ("bandwidth_gb_per_s", ..) if work.bytes.is_some() => {}
                ("graph_node_id", &Value::Uint(node), Some(graph)) => graph.node = node,
                ("replay_stream", &Value::Uint(stream), _) => self.replay_stream = Some(stream),
                ("unfinished", Value::Uint(1), _) => work.timing = Timing::Unfinished,
                _ => return true,
            }
            false
        });
    }
}

pub fn stream_of(device: DeviceId, number: u64) -> StreamId {
    StreamId { api: device.api, scope: device.ordinal, number }
}

fn kind_named(kind: Option<&str>, direction: Option<&str>) -> WorkKind {
    let direction = Direction::KNOWN.into_iter().find(|known| Some(known.name()) == direction);
    let others = [
        WorkKind::Copy(direction.unwrap_or(Direction::Unknown)),
        WorkKind::Fill,
        WorkKind::Barrier,
    ];
    others.into_iter().find(|known| Some(known.name()) == kind).unwrap_or(WorkKind::Kernel)
}
