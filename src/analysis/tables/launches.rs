//! Keeps what was true at each launch until its work comes, which may be many calls later.

use rustc_hash::FxHashMap;

use crate::analysis::tables::open_ranges::OperatorCall;
use crate::analysis::tables::rows::Link;
use crate::trace::activity::{CorrelationId, Nanos, Role};
use crate::trace::correlate::{FIRST_OF_SEVERAL, WorkId, WorkLinks};

#[derive(Clone, Copy, Default)]
pub struct Launch {
    /// Its place among its process's calls.
    pub call: Link,
    /// The call that it was made inside, if any.
    pub outer: Link,
    /// The operator that made it, with the index of that operator's inputs.
    pub operator: Option<(OperatorCall, u32)>,
    /// When a stream had last been told to wait for an event that the trace has no record of.
    pub unknown_wait: Option<Nanos>,
}

/// The launches of one recording.
#[derive(Default)]
pub struct Launches {
    /// The launch that was added or that got work last. The next work is usually its own.
    current: Option<(CorrelationId, Entry)>,
    /// The others whose work may still come.
    waiting: FxHashMap<CorrelationId, Entry>,
}

#[derive(Clone, Copy)]
struct Entry {
    launch: Launch,
    is_graph: bool,
    /// Whether it was written with an arrow that is meant for work in its turn.
    expects_work: bool,
    has_work: bool,
}

impl Launches {
    /// `last` is the last work that the launch has an arrow to.
    #[inline]
    pub fn add(&mut self, launch: Launch, last: WorkId, role: Role) {
        let (is_graph, expects_work) = (role == Role::LaunchGraph, last.index == FIRST_OF_SEVERAL);
        self.turn_to(last.correlation, Entry { launch, is_graph, expects_work, has_work: false });
    }

    /// Returns the work's launch, whose links are all empty if it is not in the trace.
    #[inline]
    pub fn on_work(&mut self, links: &WorkLinks<'_>) -> Launch {
        let correlation = links.id.correlation;
        let is_current = self.current.as_ref().is_some_and(|(id, _)| *id == correlation);
        if links.with_launch
            && !is_current
            && let Some(entry) = self.waiting.remove(&correlation)
        {
            self.turn_to(correlation, entry);
        }
        let entry = match &mut self.current {
            Some((id, entry)) if *id == correlation => Some(entry),
            _ => self.waiting.get_mut(&correlation),
        };
        let Some(entry) = entry else { return Launch::default() };
        entry.has_work = true;
        entry.launch
    }

    /// The calls that launched a graph, were written before its work arrived, and never got any.
    pub fn graphs_in_flight(&self) -> impl Iterator<Item = usize> {
        let entries = self.waiting.values().chain(self.current.iter().map(|(_, entry)| entry));
        entries
            .filter(|entry| entry.is_graph && entry.expects_work && !entry.has_work)
            .filter_map(|entry| entry.launch.call.get())
    }

    #[inline]
    fn turn_to(&mut self, correlation: CorrelationId, entry: Entry) {
        if let Some((earlier, entry)) = self.current.replace((correlation, entry))
            && (entry.is_graph || !entry.has_work)
        {
            self.waiting.insert(earlier, entry);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use crate::analysis::{Assembly, Collector, Part, Scope};
    use crate::trace::activity::{Activity, Arg, HostEvent, Process, operator};
    use crate::trace::correlate::programs::{Tick, in_time, late_program, replay_live};
    use crate::trace::correlate::{Anchor, Item, RecordingId, Recordings, Timeline};

    struct Drawing<'a>(Collector<'a>, RecordingId);

    impl Timeline for Drawing<'_> {
        fn emit(&mut self, item: Item<'_>) -> Option<Anchor> {
            self.0.emit(self.1, item)
        }
    }

    /// None for a program that launches nothing.
    fn report(ticks: &[Tick]) -> Option<String> {
        let scope = Scope::default();
        let mut collector = Collector::new(&scope);
        let recording = collector.open(Process::default());
        let mut drawing = Drawing(collector, recording);
        replay_live(ticks, &mut drawing);
        drawing.0.close(recording, None);
        let (tables, mut assembly) = (drawing.0.finish(), Assembly::default());
        assembly.add(&tables, Part::new(&tables, &scope, 100));
        Some(format!("{:?}", assembly.finish(&scope, 100, Vec::new()).ok()?))
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(300))]

        #[test]
        fn a_report_does_not_depend_on_when_work_arrived(mut ticks in late_program()) {
            // Each range becomes a call of one operator, with inputs of its own.
            for (size, record) in ticks[0].0.iter_mut().enumerate() {
                if let Activity::Host(HostEvent::RangeBegin { name, args, .. }) = record {
                    *name = "aten::add".into();
                    *args = vec![Arg::new(operator::SHAPES, format!("[[{size}]]"))].into();
                }
            }
            prop_assert_eq!(report(&ticks), report(&in_time(&ticks)));
        }
    }
}
