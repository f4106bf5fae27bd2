//! Finds the launch that each piece of work belongs to, by the ids of the arrows between them.

use rustc_hash::FxHashMap;

use crate::trace::correlate::{FIRST_OF_SEVERAL, Recent, WorkId};
use crate::trace::encode::correlation_in;

/// The arrows that have started at a launch and have yet to reach their work.
#[derive(Default)]
pub struct LaunchArrows {
    /// The ids of the arrows that start at the latest slice on the host.
    ids: Vec<u64>,
    /// The index, among its launch's work, of the work that the first of `ids` points to.
    first_index: u32,
    /// How many of `ids` lie at or before the latest work that was read.
    passed: usize,
    /// The place of each of `ids`. This is filled only if work does not come in their order.
    places: Option<FxHashMap<u64, u32>>,
    /// The id of the first work of each launch that was written before that work arrived.
    awaited: Recent<u64, (), { 64 << 10 }>,
}

impl LaunchArrows {
    /// Returns the empty list for the ids of a new slice's arrows.
    #[inline]
    pub fn begin_slice(&mut self) -> &mut Vec<u64> {
        self.ids.clear();
        self.first_index = 0;
        self.passed = 0;
        self.places = None;
        &mut self.ids
    }

    /// Treats the latest slice as a call, and returns the last work that it has an arrow to.
    #[inline]
    pub fn on_call(&mut self) -> Option<WorkId> {
        if let [_, first] = self.ids[..] {
            self.awaited.insert(first, ());
        }
        self.last()
    }

    /// Treats the latest slice as a `LateWork`, and returns the last work that it has an arrow to.
    pub fn on_late_work(&mut self) -> Option<WorkId> {
        self.first_index = FIRST_OF_SEVERAL + 1;
        self.last()
    }

    /// Treats the latest slice as one whose arrows lead to other slices, and returns their ids.
    pub fn take_flows(&mut self) -> Box<[u64]> {
        self.ids.drain(..).collect()
    }

    #[inline]
    pub fn awaits_work(&self) -> bool {
        !self.awaited.is_empty()
    }

    /// Returns the index of the work with this id among its launch's work. Returns `None` if the
    /// work has no launch, or does not follow it in the trace.
    #[inline]
    pub fn index_of(&mut self, id: u64) -> Option<u32> {
        if self.awaits_work() && self.awaited.remove(&id).is_some() {
            return Some(FIRST_OF_SEVERAL);
        }
        if correlation_in(*self.ids.first()?) != correlation_in(id) {
            return None;
        }
        let is_next = self.ids.get(self.passed) == Some(&id);
        let place = if is_next { self.passed } else { self.later_place_of(id)? };
        self.passed = place + 1;
        Some(self.first_index + place as u32)
    }

    #[cold]
    fn later_place_of(&mut self, id: u64) -> Option<usize> {
        let places = self.places.get_or_insert_with(|| self.ids.iter().copied().zip(0..).collect());
        let place = *places.get(&id)? as usize;
        if place >= self.passed { Some(place) } else { None }
    }

    #[inline]
    fn last(&self) -> Option<WorkId> {
        let correlation = correlation_in(*self.ids.first()?);
        Some(WorkId { correlation, index: self.first_index + self.ids.len() as u32 - 1 })
    }
}
