//! GPU work that is waiting for its launch's turn.

use crate::activity::{CorrelationId, Nanos, Work};

/// A sorted list rather than a map: it is compact, it allocates nothing once
/// warm, and its order does not depend on the order of arrival.
#[derive(Default)]
pub struct Backlog {
    entries: Vec<Entry>,
    /// Where the last taking ended. Launches mostly come in order, so this saves a search.
    likely_next: usize,
}

struct Entry {
    correlation: Option<CorrelationId>,
    /// None once taken.
    work: Option<Work>,
}

impl Backlog {
    pub fn push(&mut self, work: Work) {
        self.entries.push(Entry { correlation: work.correlation, work: Some(work) });
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Must be called between pushing and looking up.
    pub fn sort(&mut self) {
        fn order(work: &Work) -> impl Ord {
            (work.time, work.device, work.stream, work.graph, &work.name)
        }
        self.entries.sort_unstable_by(|a, b| {
            let by_work = || a.work.as_ref().map(order).cmp(&b.work.as_ref().map(order));
            a.correlation.cmp(&b.correlation).then_with(by_work)
        });
    }

    /// When the last work of a launch ended, if any has arrived.
    pub fn last_end(&self, correlation: CorrelationId) -> Option<Nanos> {
        let entries = &self.entries[self.range_of(correlation)];
        entries.iter().filter_map(|entry| Some(entry.work.as_ref()?.time.end)).max()
    }

    /// Moves a launch's work to `into`, in order of start.
    pub fn take(&mut self, correlation: CorrelationId, into: &mut Vec<Work>) {
        let range = self.range_of(correlation);
        self.likely_next = range.end;
        into.extend(self.entries[range].iter_mut().filter_map(|entry| entry.work.take()));
    }

    /// Moves out, in order of start, the work that had ended by `time`.
    pub fn take_ended_by(&mut self, time: Nanos, into: &mut Vec<Work>) {
        self.entries.retain_mut(|entry| {
            into.extend(entry.work.take_if(|work| work.time.end <= time));
            entry.work.is_some()
        });
        into.sort_unstable_by_key(|work| (work.time, work.correlation, work.device, work.stream));
    }

    fn range_of(&self, correlation: CorrelationId) -> std::ops::Range<usize> {
        let key = Some(correlation);
        let is_earlier = |entry: &Entry| entry.correlation < key;
        let (before, after) = self.entries.split_at(self.likely_next.min(self.entries.len()));
        let fits = before.last().is_none_or(is_earlier) && !after.first().is_some_and(is_earlier);
        let start = if fits { before.len() } else { self.entries.partition_point(is_earlier) };
        start..start + self.entries[start..].iter().take_while(|e| e.correlation == key).count()
    }
}
