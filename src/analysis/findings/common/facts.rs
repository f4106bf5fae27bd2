//! What the check of a finding is given to look at.

use std::collections::BTreeMap;

use super::finding::Finding;
use crate::analysis::hang::diagnosis::Diagnosis;
use crate::analysis::memory::usage::MemoryUsage;
use crate::analysis::ranks::absences::Absence;
use crate::analysis::ranks::matching::Matches;
use crate::analysis::ranks::rotation::Rotation;
use crate::analysis::ranks::stragglers::Straggler;
use crate::analysis::short_names::ShortNames;
use crate::analysis::statistics::saturating_sum;
use crate::analysis::tables::rows::WorkRow;
use crate::analysis::tables::weights::WeightedWork;
use crate::analysis::time_span::TimeSpan;
use crate::analysis::timeline::counters::CounterMeans;
use crate::analysis::timeline::phases::Phase;
use crate::analysis::timeline::view::View;
use crate::analysis::timeline::waste::{Waste, WasteTotals};
use crate::analysis::timeline::worker::Worker;
use crate::text;
use crate::trace::activity::{Interval, Nanos};

/// A waste counts only if all of it together takes this long.
const MIN_TOTAL: Nanos = 20_000;
/// It must also take this share of the main kind of step, or else of the steady part of the run.
pub const MIN_SHARE: f64 = 0.05;
/// The time before and after the steps may hold anything, so there it must take more.
const MIN_SHARE_OUTSIDE_STEPS: f64 = 0.25;
/// The tracer's own cost is worth a line even where it is smaller.
const MIN_SHARE_OF_TRACER: f64 = 0.02;

/// This is the advice on anything that may be start-up.
pub const START_UP_ADVICE: &str = "This may be start-up, which is paid once. Record several steps \
                                   after a warm-up, to see whether it recurs.";

/// This is the advice on a wait for PyTorch's DataLoader.
pub const DATA_LOADER_ADVICE: &str =
    "Give the DataLoader more workers, or make its samples cheaper to load.";

/// This is the advice on checkpoints, for any framework.
pub const CHECKPOINT_ADVICE: &str =
    "Save less often, or write the files on another thread while the steps go on.";

/// All that is known about one process on one GPU, with one of its phases singled out.
#[derive(Clone, Copy)]
pub struct WorkerFacts<'a, 'v> {
    pub view: &'v View<'v>,
    pub worker: &'a Worker<'v>,
    pub waste: &'a WasteTotals,
    pub names: &'a ShortNames,
    pub glossary: &'a WasteGlossary,
    /// This has how many steps or interludes each phase has, and their time.
    pub phase_totals: &'a BTreeMap<Phase, (usize, Nanos)>,
    pub phase: Phase,
    /// Whether the trace was saved because of a slow step.
    pub is_about_slow_step: bool,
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
    pub memory: &'a [MemoryUsage],
    pub diagnosis: Option<&'a Diagnosis>,
    pub glossary: &'a WasteGlossary,
}

/// The words for one kind of waste. Other findings use them too, to name it as their cause.
pub struct WasteWords {
    pub waste: Waste,
    /// This ends a sentence that begins "The GPU waits 5 ms".
    pub reason: &'static str,
    pub advice: &'static str,
}

/// Makes the finding about one kind of waste, in the phase that it is given.
pub type WasteCheck = Box<dyn Fn(&WorkerFacts<'_, '_>) -> Option<Finding>>;

/// The words and the check for every kind of waste, so that no finding has to import another.
pub struct WasteGlossary(pub Vec<(&'static WasteWords, WasteCheck)>);

impl WasteGlossary {
    pub fn get(&self, waste: Waste) -> &'static WasteWords {
        self.entry(waste).0
    }

    fn entry(&self, waste: Waste) -> &(&'static WasteWords, WasteCheck) {
        let entry = self.0.iter().find(|(words, _)| words.waste == waste);
        entry.expect("a test checks that every kind of waste has a finding")
    }
}

impl<'v> WorkerFacts<'_, 'v> {
    pub fn in_phase(&self, phase: Phase) -> Self {
        Self { phase, ..*self }
    }

    /// Returns the finding about `waste` in this phase, however little of it there is.
    pub fn finding_about(&self, waste: Waste) -> Option<Finding> {
        let (_, check) = self.glossary.entry(waste);
        check(self)
    }

    /// Returns whether the phase is made of steps.
    pub fn has_steps(&self) -> bool {
        matches!(self.phase, Phase::Steps(_) | Phase::SlowSteps)
    }

    /// Returns whether the phase has too few steps to tell what recurs from what start-up does
    /// once.
    pub fn may_be_start_up(&self) -> bool {
        !self.has_steps() || self.step_count() == 1 && self.phase != Phase::SlowSteps
    }

    pub fn phase_time(&self) -> Nanos {
        self.phase_totals.get(&self.phase).map_or(0, |&(_, time)| time)
    }

    /// Returns what the phase's figures are divided by: its steps, its recorded windows, or 1.
    pub fn step_count(&self) -> usize {
        let count = self.phase_totals.get(&self.phase).map_or(1, |&(count, _)| count);
        if self.has_steps() || self.phase == Phase::Work { count } else { 1 }
    }

    /// Returns the share that `cost` has of this phase and the steady part of the run together.
    pub fn share_of_run(&self, cost: Nanos) -> f64 {
        use Phase::*;
        let counts = |phase| {
            phase == self.phase
                || matches!(phase, Steps(_) | SlowSteps | Work | Evaluation | Checkpoints)
        };
        let totals = self.phase_totals.iter().filter(|&(&phase, _)| counts(phase));
        cost as f64 / saturating_sum(totals.map(|(_, &(_, time))| time)).max(1) as f64
    }

    /// Returns whether the phase has enough of `waste` for a finding. Start-up happens once, a
    /// server with no request has nothing to do, and checkpoints and most slow steps have findings
    /// of their own.
    pub fn is_worth_telling(&self, waste: Waste) -> bool {
        use Phase::*;
        let cost = self.waste.total(self.phase, waste);
        let share = self.share_of_run(cost);
        cost >= MIN_TOTAL
            && match self.phase {
                Steps(_) | SlowSteps | Work | Evaluation if waste == Waste::Tracer => {
                    share >= MIN_SHARE_OF_TRACER
                }
                phase if phase == self.worker.steps.main_phase => {
                    cost as f64 >= MIN_SHARE * self.phase_time() as f64
                }
                Steps(_) | Work | Evaluation => share >= MIN_SHARE,
                SlowSteps if waste.explains_slow_steps() => share >= MIN_SHARE,
                BeforeSteps | AfterSteps => share >= MIN_SHARE_OUTSIDE_STEPS,
                StartUp | SlowSteps | Checkpoints | WaitingForRequests | BetweenRequests => false,
            }
    }

    /// Returns a finding with no evidence and no line yet. `cost` is for the whole phase.
    pub fn finding(
        &self,
        kind: &'static str,
        summary: String,
        advice: &'static str,
        cost: Nanos,
        worst: Interval,
    ) -> Finding {
        let [cost_ns, step_ns] =
            [cost, self.phase_time()].map(|time| time / self.step_count() as Nanos);
        Finding {
            kind,
            summary,
            evidence: String::new(),
            advice,
            source: None,
            phase: Some(self.phase),
            cost_ns,
            step_ns,
            share: self.share_of_run(cost),
            is_estimate: false,
            span: TimeSpan::new(worst),
            worker: self.worker.id,
        }
    }

    /// Returns words such as "2.0 ms of each 9.0 ms step" for the phase's `waste`.
    pub fn cost_in_words(&self, waste: Waste) -> String {
        let cost = self.waste.total(self.phase, waste);
        if self.phase != Phase::SlowSteps {
            return self.time_in_words(cost);
        }
        // Slow steps may be slow for different reasons.
        let has_waste = |&step: &usize| self.waste.in_slow_step(step, waste) > 0;
        let count = self.worker.steps.in_phase(self.phase).filter(has_waste).count();
        format!("{} in {}", text::nanos(cost), text::count(count as f64, "slow step", "slow steps"))
    }

    /// Returns such words for any time of the whole phase. They quote the mean step only if most
    /// steps are like it.
    pub fn time_in_words(&self, cost: Nanos) -> String {
        let (steps, count) = (&self.worker.steps, self.step_count());
        let mean = self.phase_time() / count as Nanos;
        let [cost_in_step, step] = [cost / count as Nanos, mean].map(text::nanos);
        let kind = match self.phase {
            Phase::Steps(kind) => kind,
            Phase::Work => return format!("{cost_in_step} of {step}"),
            Phase::BeforeSteps | Phase::AfterSteps => {
                return format!(
                    "{cost_in_step} of the {step} {}",
                    self.phase.title(steps.were_found())
                );
            }
            phase => {
                let [cost, time] = [cost, self.phase_time()].map(text::nanos);
                return format!("{cost} of the {time} of {}", phase.title(true));
            }
        };
        let like_mean = steps
            .in_phase(self.phase)
            .filter(|&step| steps.duration(step).abs_diff(mean) <= mean / 5);
        if count == 1 {
            format!("{cost_in_step} of the {step} {}", kind.singular())
        } else if like_mean.count() * 2 >= count {
            format!("{cost_in_step} of each {step} {}", kind.singular())
        } else {
            let share = 100.0 * cost as f64 / self.phase_time() as f64;
            format!(
                "{share:.0}% of the time in {count} uneven {} ({cost_in_step} each on average)",
                kind.plural()
            )
        }
    }

    /// Returns the work that is in scope, and was launched in the phase. Each replay of a sampled
    /// graph is one kernel.
    pub fn works(&self) -> impl Iterator<Item = &'v WorkRow> {
        let tables = self.view.tables;
        self.indexes().filter(|&it| !tables.continues_replay(it)).map(|it| tables.whole_work(it))
    }

    /// Returns the same work, with the samples of graphs scaled up to the phase's replays.
    pub fn weighted_works(&self) -> impl Iterator<Item = WeightedWork<'v>> {
        self.view.tables.weigh(self.indexes())
    }

    fn indexes(&self) -> impl Iterator<Item = u32> + Clone {
        let (tables, steps) = (self.view.tables, &self.worker.steps);
        self.view.indexes_in_scope(self.worker.list).filter(move |&index| {
            let launched = tables.launch_time(&tables.works[index as usize]);
            steps.phase_of_call(launched) == Some(self.phase)
        })
    }

    /// Turns a total for the phase into a mean for one of its steps.
    pub fn per_step(&self, total: f64) -> f64 {
        total / self.step_count() as f64
    }

    /// Returns the words that follow a figure from [`Self::per_step`].
    pub fn a_step(&self) -> &'static str {
        if self.has_steps() { " a step" } else { "" }
    }
}
