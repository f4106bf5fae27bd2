//! What the check of a finding is given to look at.

use crate::analysis::ranks::absences::Absence;
use crate::analysis::ranks::matching::Matches;
use crate::analysis::ranks::rotation::Rotation;
use crate::analysis::ranks::stragglers::Straggler;
use crate::analysis::short_names::ShortNames;
use crate::analysis::tables::rows::WorkRow;
use crate::analysis::timeline::counters::CounterMeans;
use crate::analysis::timeline::view::View;
use crate::analysis::timeline::waste::{Waste, WasteTotals};
use crate::analysis::timeline::worker::Worker;
use crate::trace::activity::Nanos;

/// All that is known about one process on one GPU.
pub struct WorkerFacts<'a, 'v> {
    pub view: &'v View<'v>,
    pub worker: &'a Worker<'v>,
    pub waste: &'a WasteTotals,
    pub names: &'a ShortNames,
    /// The mean length of the steps that count.
    pub step_ns: Nanos,
    pub glossary: &'a WasteGlossary,
}

/// What was found by comparing all the ranks.
pub struct JobFacts<'a> {
    /// The costliest straggler comes first.
    pub stragglers: &'a [Straggler],
    /// The absence that is most likely the cause of the others comes first.
    pub absences: &'a [Absence],
    pub rotation: Option<&'a Rotation>,
    pub matches: &'a Matches,
    pub counters: &'a [CounterMeans],
    pub glossary: &'a WasteGlossary,
}

/// The words for one kind of waste. Other findings use them too, to name it as their cause.
pub struct WasteWords {
    pub waste: Waste,
    /// This ends a sentence that begins "The GPU waits 5 ms".
    pub reason: &'static str,
    pub advice: &'static str,
}

/// The words for every kind of waste, so that no finding has to import another.
pub struct WasteGlossary(pub Vec<&'static WasteWords>);

impl WasteGlossary {
    pub fn get(&self, waste: Waste) -> &'static WasteWords {
        let words = self.0.iter().find(|words| words.waste == waste);
        words.expect("a test checks that every kind of waste has a finding")
    }
}

impl<'v> WorkerFacts<'_, 'v> {
    pub fn has_steps(&self) -> bool {
        self.worker.steps.were_found()
    }

    /// Returns the work that is in scope, and was launched in a step that counts.
    pub fn counted_works(&self) -> impl Iterator<Item = &'v WorkRow> {
        let (tables, steps) = (self.view.tables, &self.worker.steps);
        let works = self.view.works_in_scope(self.worker.list);
        works.filter(move |work| steps.counted_step_of_call(tables.launch_time(work)).is_some())
    }

    /// Turns a total over the steps that count into a mean for one of them.
    pub fn per_step(&self, total: f64) -> f64 {
        total / self.worker.steps.counted().count() as f64
    }

    /// Returns the words that follow a figure from [`Self::per_step`].
    pub fn a_step(&self) -> &'static str {
        if self.has_steps() { " a step" } else { "" }
    }
}
