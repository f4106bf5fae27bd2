//! Remembers which beginnings and ends of nested ranges a thread has lost to a full journal.
//!
//! Nested ranges are paired by their order, so one lost entry would pair all later ones wrongly.
//! The thread therefore sums up its losses as a [`LostRangeEvents`], and writes that once there is
//! room again.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::ptr;

use super::entry::{Domain, JournalEntry, LostRangeEvents};

thread_local! {
    /// The thread's unwritten gaps, at most one for each domain. This has no destructor, so that it
    /// is still there when another thread-local's destructor makes a call.
    static GAPS: ManuallyDrop<Cell<Vec<LostRangeEvents>>> = const { ManuallyDrop::new(Cell::new(Vec::new())) };
}

/// Notes that the calling thread could not write `entry`.
#[cold]
pub fn note_lost(entry: &JournalEntry) {
    let lost = match *entry {
        JournalEntry::RangeBegin { time, domain, number: None, .. } => {
            LostRangeEvents::of_beginning(time, domain)
        }
        JournalEntry::RangeEnd { time, domain, number: None, .. } => {
            LostRangeEvents { time, domain, ended: 1, begun: 0 }
        }
        JournalEntry::RangeGap(gap) => gap,
        _ => return,
    };
    let mut gaps = take();
    match gaps.iter_mut().find(|gap| is_same_domain(gap.domain, lost.domain)) {
        Some(gap) => gap.extend(lost),
        None => gaps.push(lost),
    }
    put_back(gaps);
}

/// Takes the calling thread's unwritten gaps, which it has to write before any other entry.
pub fn take() -> Vec<LostRangeEvents> {
    GAPS.with(|gaps| gaps.take())
}

/// Stores the gaps that are still unwritten.
pub fn put_back(unwritten: Vec<LostRangeEvents>) {
    GAPS.with(|gaps| gaps.set(unwritten));
}

fn is_same_domain(a: Domain, b: Domain) -> bool {
    a.map(ptr::from_ref) == b.map(ptr::from_ref)
}

impl LostRangeEvents {
    /// Adds a later loss to this gap.
    fn extend(&mut self, later: Self) {
        // A range whose beginning and end were both lost leaves no trace.
        let paired = self.begun.min(later.ended);
        if later.ended > paired || self.ended == 0 {
            self.time = later.time;
        }
        self.ended = self.ended.saturating_add(later.ended - paired);
        self.begun = (self.begun - paired).saturating_add(later.begun);
    }
}
