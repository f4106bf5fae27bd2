//! What a rank spends a step on, and what one spends more on than the others.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use crate::analysis::short_names::ShortNames;
use crate::analysis::tables::call_tree::{Site, Source};
use crate::analysis::timeline::attribution::{Charge, Ledger, Suspect, Waste};
use crate::analysis::timeline::steps::quantile;
use crate::analysis::timeline::suspect::describe;
use crate::analysis::timeline::view::View;
use crate::analysis::timeline::worker::Worker;
use crate::trace::activity::Nanos;

/// Of each rank. What is too small to be among them explains no lateness either.
const MOST_PASTIMES: usize = 64;

/// Means for a steady step.
#[derive(Default)]
pub struct Habits {
    by_cause: BTreeMap<Cause, Nanos>,
    pastimes: FxHashMap<Pastime, Nanos>,
}

/// None while the GPU computes.
pub type Cause = Option<Waste>;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Pastime {
    pub cause: Cause,
    /// As [`describe`] has it.
    pub suspect: String,
    pub source: Option<Source>,
    /// For a stall, which `source` ends: the line of the last call before it.
    pub after: Option<Source>,
}

/// Both are what it has beyond the median rank.
pub struct Excess {
    pub of_cause: Nanos,
    pub of_pastime: Nanos,
    pub pastime: Pastime,
}

impl Habits {
    pub fn of(view: &View<'_>, worker: &Worker<'_>, ledger: &Ledger, names: &ShortNames) -> Self {
        let (tables, steps) = (view.tables, &worker.steps);
        let mut times = FxHashMap::<_, Nanos>::default();
        let mut add = |cause, suspect, stacks: [Site; 2], time: Nanos| {
            let lines = stacks.map(|stack| tables.stacks.users_line(stack));
            let total = times.entry((cause, suspect, lines)).or_default();
            *total = total.saturating_add(time);
        };
        for (&(Charge { waste, suspect, stack }, before), &time) in &ledger.doings {
            add(Some(waste), suspect, [stack, before], time);
        }
        let kernels = view.works_in(worker.lane).filter(|work| tables.is_kernel(work));
        for work in kernels.filter(|work| !tables.type_of(work).is_communication) {
            let suspect = Suspect::Work { work_type: work.work_type, range: work.range };
            let time = work.time.intersection(steps.steady_span()).duration();
            add(None, suspect, [work.stack, Site::ROOT], time);
        }

        // Whether a stall is for input can be a guess. One place gets one answer for all steps.
        let places = times.keys().filter(|(cause, ..)| *cause == Some(Waste::InputStall));
        for (_, suspect, lines) in Vec::from_iter(places.copied()) {
            let mut keys =
                [Waste::InputStall, Waste::HostStall].map(|it| (Some(it), suspect, lines));
            keys.sort_by_key(|key| times.get(key).copied());
            let lesser = times.remove(&keys[0]).unwrap_or(0);
            times.entry(keys[1]).and_modify(|total| *total = total.saturating_add(lesser));
        }

        let mut times = Vec::from_iter(times);
        times.sort_by_key(|&(key, time)| (Reverse(time), key));
        let mut habits = Self::default();
        for ((cause, suspect, lines), time) in times {
            let time = time / steps.steady().len() as Nanos;
            let total = habits.by_cause.entry(cause).or_default();
            *total = total.saturating_add(time);
            if habits.pastimes.len() < MOST_PASTIMES {
                let [source, after] = lines.map(|line| Some(tables.stacks.source(line?).clone()));
                let suspect = describe(suspect, tables, names);
                let total =
                    habits.pastimes.entry(Pastime { cause, suspect, source, after }).or_default();
                *total = total.saturating_add(time);
            }
        }
        habits
    }

    /// The largest, by cause and then within that cause.
    pub fn excess_over(&self, others: &[&Self]) -> Option<Excess> {
        let beyond = |own: Nanos, of: &dyn Fn(&Self) -> Option<&Nanos>| {
            let times = others.iter().map(|other| of(other).copied().unwrap_or(0));
            own.saturating_sub(quantile(times, 0.5))
        };
        let causes = self.by_cause.iter();
        let (of_cause, cause) = causes
            .map(|(cause, &own)| (beyond(own, &|it| it.by_cause.get(cause)), *cause))
            .max()?;
        let pastimes = self.pastimes.iter().filter(|(pastime, _)| pastime.cause == cause);
        let (of_pastime, pastime) = pastimes
            .map(|(pastime, &own)| (beyond(own, &|it| it.pastimes.get(pastime)), pastime))
            .max()?;
        Some(Excess { of_cause, of_pastime, pastime: pastime.clone() })
    }
}
