//! Keeps collectives small in memory. A job repeats the same few, with only their numbers changed.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::trace::activity::{Call, Collective, Name, Operation, Timing, Work};

/// One rank's part in one collective.
#[derive(Clone)]
pub struct InternedCollective {
    /// This has all but the numbers, and is shared with the collectives that are like it.
    pub description: Arc<Collective>,
    pub number: CollectiveNumber,
    pub is_finished: bool,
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
    /// Takes any kernel that communicates, whether or not it has the args of a collective.
    pub fn intern_kernel(&mut self, kernel: &Work) -> InternedCollective {
        let collective = Collective::of(kernel).unwrap_or_else(|| {
            let cached = self.by_kernel_name.entry(kernel.name.clone());
            cached.or_insert_with(|| Collective::named(&kernel.name)).clone()
        });
        self.intern(collective, kernel.timing == Timing::Measured)
    }

    /// A launch has the args of a collective only if it was written before its kernel had ended.
    #[inline]
    pub fn intern_launch(&mut self, call: &Call) -> Option<InternedCollective> {
        Some(self.intern(Collective::among(&call.args)?, false))
    }

    /// Takes a range in which the host waits for other ranks. Its name stands for the communicator.
    pub fn intern_range(&mut self, name: &Name, operation: Operation) -> InternedCollective {
        let communicator = Some(name.clone());
        self.intern(Collective { operation, communicator, ..Collective::default() }, true)
    }

    fn intern(&mut self, mut collective: Collective, is_finished: bool) -> InternedCollective {
        let number = CollectiveNumber {
            sequence: collective.sequence.take(),
            replay: collective.replay.take(),
        };
        let description = self.descriptions.get(&collective).cloned().unwrap_or_else(|| {
            let description = Arc::new(collective);
            self.descriptions.insert(description.clone());
            description
        });
        InternedCollective { description, number, is_finished }
    }
}
