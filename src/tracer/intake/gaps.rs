//! What a thread's lost records did to its ranges, so that the ones after them still pair up.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::ptr;

use super::entry::{Domain, Entry, Gap};

thread_local! {
    /// One for each domain. Has no destructor, so it is still there for calls made by others.
    static GAPS: ManuallyDrop<Cell<Vec<Gap>>> = const { ManuallyDrop::new(Cell::new(Vec::new())) };
}

/// Notes that the calling thread could not write `entry`.
#[cold]
pub fn note_lost(entry: &Entry) {
    let lost = match *entry {
        Entry::RangeBegin { time, domain, number: None, .. } => Gap::of_beginning(time, domain),
        Entry::RangeEnd { time, domain, number: None, .. } => {
            Gap { time, domain, ended: 1, begun: 0 }
        }
        Entry::RangeGap(gap) => gap,
        _ => return,
    };
    let mut gaps = take();
    match gaps.iter_mut().find(|gap| is_same(gap.domain, lost.domain)) {
        Some(gap) => gap.extend(lost),
        None => gaps.push(lost),
    }
    keep(gaps);
}

/// Takes what the calling thread has to write before anything else.
pub fn take() -> Vec<Gap> {
    GAPS.with(|gaps| gaps.take())
}

pub fn keep(unwritten: Vec<Gap>) {
    GAPS.with(|gaps| gaps.set(unwritten));
}

fn is_same(a: Domain, b: Domain) -> bool {
    a.map(ptr::from_ref) == b.map(ptr::from_ref)
}

impl Gap {
    fn extend(&mut self, later: Self) {
        let paired = self.begun.min(later.ended);
        if later.ended > paired || self.ended == 0 {
            self.time = later.time;
        }
        self.ended = self.ended.saturating_add(later.ended - paired);
        self.begun = (self.begun - paired).saturating_add(later.begun);
    }
}
