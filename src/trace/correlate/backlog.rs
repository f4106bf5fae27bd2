//! Holds GPU work until the replay reaches the call that launched it.

use crate::trace::activity::{CorrelationId, Nanos, Work};

/// The work that is waiting, by its launch. This is a sorted list rather than a map, because a list
/// is compact, allocates nothing once warm, and has an order that does not depend on the order of
/// arrival.
#[derive(Default)]
pub struct WorkBacklog {
    /// The work in order of arrival, since it is too large to sort. An entry is `None` once it is
    /// taken.
    works: Vec<Option<Work>>,
    /// The launch of each work, and the work's place in `works`.
    index: Vec<(Option<CorrelationId>, usize)>,
    /// Where in `index` the last `take` ended. Launches mostly come in order, so this saves a
    /// search.
    likely_next: usize,
}

impl WorkBacklog {
    #[inline]
    pub fn push(&mut self, work: Work) {
        self.index.push((work.correlation, self.works.len()));
        self.works.push(Some(work));
    }

    pub fn len(&self) -> usize {
        self.works.len()
    }

    /// Sorts the index. This must be called after pushing, and before any lookup.
    pub fn sort(&mut self) {
        let order = |place: usize| {
            let work = self.works[place].as_ref();
            work.map(|work| (work.time, work.device, work.stream, work.graph, &work.name))
        };
        self.index.sort_unstable_by(|a, b| a.0.cmp(&b.0).then_with(|| order(a.1).cmp(&order(b.1))));
    }

    /// Returns the work of a launch that has arrived, and has not been taken.
    #[inline]
    pub fn works_of(&self, correlation: CorrelationId) -> impl Iterator<Item = &Work> {
        let entries = self.index[self.first_entry_of(correlation)..].iter();
        let own = entries.take_while(move |entry| entry.0 == Some(correlation));
        own.map_while(|&(_, place)| self.works[place].as_ref())
    }

    /// Returns when the last work of a launch ended, if any has arrived.
    pub fn last_end(&self, correlation: CorrelationId) -> Option<Nanos> {
        self.works_of(correlation).map(|work| work.time.end).max()
    }

    /// Moves a launch's work to `into`, in order of start.
    #[inline]
    pub fn take(&mut self, correlation: CorrelationId, into: &mut Vec<Work>) {
        let mut next = self.first_entry_of(correlation);
        // A launch's work is taken all at once, so a second call with its id stops at the first.
        while let Some(&(launch, place)) = self.index.get(next)
            && launch == Some(correlation)
            && let Some(work) = self.works[place].take()
        {
            into.push(work);
            next += 1;
        }
        self.likely_next = next;
    }

    /// Moves out, in order of start, the work that had ended by `time`.
    pub fn take_ended_by(&mut self, time: Nanos, into: &mut Vec<Work>) {
        self.index.clear();
        self.works.retain_mut(|slot| match slot {
            None => false,
            Some(work) if work.time.end <= time => {
                into.extend(slot.take());
                false
            }
            Some(work) => {
                self.index.push((work.correlation, self.index.len()));
                true
            }
        });
        into.sort_unstable_by_key(|work| {
            (work.time, work.correlation, work.device, work.stream, work.graph)
        });
    }

    /// Returns where in `index` a launch's entries start, or would start if it had any.
    #[inline]
    fn first_entry_of(&self, correlation: CorrelationId) -> usize {
        let key = Some(correlation);
        let is_earlier = |entry: &(_, _)| entry.0 < key;
        let (before, after) = self.index.split_at(self.likely_next.min(self.index.len()));
        let fits = before.last().is_none_or(is_earlier) && !after.first().is_some_and(is_earlier);
        if fits { before.len() } else { self.index.partition_point(is_earlier) }
    }
}
