//! Keeps collectives small in memory. A job repeats the same few, with only their numbers changed.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::trace::activity::{Call, Collective, Interval, Name, Nanos, Operation, Timing, Work};

/// One rank's part in one collective.
#[derive(Clone)]
pub struct InternedCollective {
    /// This has all but the numbers, and is shared with the collectives that are like it.
    pub description: Arc<Collective>,
    pub number: CollectiveNumber,
    /// For a collective of several parts, this is false until the last of them has been added.
    pub is_finished: bool,
    /// When the last of its parts ended. It is 0 for a collective that has no further parts.
    pub parts_end: Nanos,
}

impl InternedCollective {
    /// Returns the time of the whole collective, given that of its first part.
    pub fn time(&self, first_part: Interval) -> Interval {
        Interval::new(first_part.start, first_part.end.max(self.parts_end))
    }
}

/// The fields of [`Collective`] that tell one call of it from the next.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct CollectiveNumber {
    pub sequence: Option<u64>,
    pub replay: Option<u64>,
}

/// Makes collectives that differ only in their numbers share one description.
#[derive(Default)]
pub struct CollectiveInterner {
    descriptions: FxHashSet<Arc<Collective>>,
    /// This caches what a kernel's name says, for kernels that have no args of a collective.
    by_kernel_name: FxHashMap<Name, Collective>,
}

impl CollectiveInterner {
    /// Takes any work that communicates, whether or not it has the args of a collective. Returns which
    /// part of the collective the work is too, if that has several.
    pub fn intern_work(&mut self, work: &Work) -> (InternedCollective, Option<u32>) {
        let collective = Collective::of(work).unwrap_or_else(|| {
            let cached = self.by_kernel_name.entry(work.name.clone());
            cached.or_insert_with(|| Collective::named(&work.name)).clone()
        });
        let part = collective.part;
        let is_finished = work.timing == Timing::Measured && part == collective.parts;
        (self.intern(collective, is_finished), part)
    }

    /// A launch has the args of a collective only if it was written before its work had ended.
    #[inline]
    pub fn intern_launch(&mut self, call: &Call) -> Option<InternedCollective> {
        let collective = Collective::among(&call.args)?;
        if collective.part.unwrap_or(1) == 1 { Some(self.intern(collective, false)) } else { None }
    }

    /// Takes a range in which the host waits for other ranks. Its name stands for the communicator.
    pub fn intern_range(&mut self, name: &Name, operation: Operation) -> InternedCollective {
        let communicator = Some(name.clone());
        self.intern(Collective { operation, communicator, ..Collective::default() }, true)
    }

    fn intern(&mut self, mut collective: Collective, is_finished: bool) -> InternedCollective {
        collective.part = None;
        let number = CollectiveNumber {
            sequence: collective.sequence.take(),
            replay: collective.replay.take(),
        };
        let description = self.descriptions.get(&collective).cloned().unwrap_or_else(|| {
            let description = Arc::new(collective);
            self.descriptions.insert(description.clone());
            description
        });
        InternedCollective { description, number, is_finished, parts_end: 0 }
    }
}
