//! Takes down collectives, with what many have in common kept once.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::trace::activity::{Call, Collective, Name, Timing, Work};

#[derive(Clone)]
pub struct Noted {
    /// All but its number.
    pub kind: Arc<Collective>,
    pub number: Number,
    pub is_finished: bool,
}

/// As in [`Collective`].
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Number {
    pub sequence: Option<u64>,
    pub replay: Option<u64>,
}

#[derive(Default)]
pub struct Notebook {
    kinds: FxHashSet<Arc<Collective>>,
    by_name: FxHashMap<Name, Collective>,
}

impl Notebook {
    /// For a kernel that communicates, whether or not it has a collective's args.
    pub fn note(&mut self, kernel: &Work) -> Noted {
        let collective = Collective::of(kernel).unwrap_or_else(|| {
            let named = self.by_name.entry(kernel.name.clone());
            named.or_insert_with(|| Collective::named(&kernel.name)).clone()
        });
        self.take_down(collective, kernel.timing == Timing::Measured)
    }

    #[inline]
    pub fn note_launch(&mut self, call: &Call) -> Option<Noted> {
        Some(self.take_down(Collective::among(&call.args)?, false))
    }

    fn take_down(&mut self, mut collective: Collective, is_finished: bool) -> Noted {
        let number =
            Number { sequence: collective.sequence.take(), replay: collective.replay.take() };
        let kind = self.kinds.get(&collective).cloned().unwrap_or_else(|| {
            let new = Arc::new(collective);
            self.kinds.insert(new.clone());
            new
        });
        Noted { kind, number, is_finished }
    }
}
