//! Compares the lengths of the steps of two traces.
//!
//! Slow steps that recur can hold a change that the usual steps do not show, and can also dilute
//! one that they do show. So the steps are compared both with and without them.

use serde::Serialize;

use super::compared_steps::{ComparedSteps, SlowSteps, StepGroup};
use super::noise::{ChangeStatus, Comparison, Samples, TimeChange, Total};
use crate::analysis::timeline::worker::Worker;
use crate::text;

/// A worker's slow steps recur if it has this many.
const MIN_RECURRING_STEPS: u64 = 2;
/// However much the steps vary, a change of this share of the step is not passed over as noise.
const MAX_SHARE_EXCUSED_BY_NOISE: f64 = 0.25;
/// Noise gets a warning at this share of a step, and so does a slow step that is left out if it
/// adds this share to the time of all steps.
const SHARE_WORTH_A_WARNING: f64 = 0.1;

const ONE_STEP: &str = "a trace has only one steady step, so its noise is not known";

/// How the length of the mean step changed. The names of the fields are keys of `--json`.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct StepChange {
    #[serde(flatten)]
    pub times: TimeChange,
    pub status: ChangeStatus,
    /// This many steps were compared. Both are 0 if the whole traces were.
    pub before_steps: u64,
    pub after_steps: u64,
    /// This many of them were slow.
    pub before_slow_steps: u64,
    pub after_slow_steps: u64,
}

/// The steps on which a difference rests, and what their lengths show.
pub struct StepComparison {
    pub slow_steps: SlowSteps,
    pub comparison: Comparison,
    pub change: StepChange,
    /// If slow steps recur, this is the change with the other choice of `slow_steps`.
    pub other_change: Option<StepChange>,
    /// These say why the result may not be the whole truth.
    pub caveats: Vec<String>,
}

/// The lengths of the compared steps of all the workers of one trace.
#[derive(Default)]
struct StepLengths {
    all: Samples,
    slow: Total,
    /// One more slow step in each worker would add this much to the time of all steps.
    cost_of_a_slow_step: f64,
    slow_steps_recur: bool,
}

impl StepComparison {
    /// `has_steps` is false if whole windows stand in for steps.
    pub fn new(workers: &[Vec<Worker<'_>>; 2], has_steps: bool) -> Self {
        let [usual, all] = [SlowSteps::LeftOut, SlowSteps::Included]
            .map(|slow_steps| workers.each_ref().map(|side| StepLengths::of(side, slow_steps)));
        let mut chosen = Self::of_lengths(&usual, SlowSteps::LeftOut, has_steps);
        if all.iter().any(|lengths| lengths.slow_steps_recur) {
            let mut other = Self::of_lengths(&all, SlowSteps::Included, has_steps);
            if other.change.says_more_than(chosen.change) {
                std::mem::swap(&mut chosen, &mut other);
            }
            chosen.other_change = Some(other.change);
        } else {
            chosen.note_lone_slow_steps(&all);
        }
        chosen.note_doubts(workers);
        chosen
    }

    fn of_lengths(lengths: &[StepLengths; 2], slow_steps: SlowSteps, has_steps: bool) -> Self {
        let comparison = Comparison::new(lengths.each_ref().map(|side| side.all));
        let mut times = comparison.step_change();
        let [before, after] = lengths.each_ref().map(|side| (side.all.count, side.slow.count));
        if before != after {
            // Where a run ends decides whether it has one slow step more or less.
            let shift = |side: usize| lengths[side].cost_of_a_slow_step / comparison.steps(side);
            times.noise_ns = times.noise_ns.max(shift(0).min(shift(1)) as i64);
        }
        let change = StepChange {
            times,
            status: times.status(),
            before_steps: if has_steps { before.0 } else { 0 },
            after_steps: if has_steps { after.0 } else { 0 },
            before_slow_steps: before.1,
            after_slow_steps: after.1,
        };
        Self { slow_steps, comparison, change, other_change: None, caveats: Vec::new() }
    }

    fn note_lone_slow_steps(&mut self, lengths: &[StepLengths; 2]) {
        for (lengths, trace) in lengths.iter().zip(["earlier", "later"]) {
            if lengths.cost_of_a_slow_step > SHARE_WORTH_A_WARNING * lengths.all.total().time {
                let length = text::duration(lengths.slow.time / lengths.slow.count as f64);
                self.caveats.push(format!(
                    "the {trace} trace has a slow step of {length}, which is left out because it \
                     does not recur"
                ));
            }
        }
    }

    fn note_doubts(&mut self, workers: &[Vec<Worker<'_>>; 2]) {
        for (workers, trace) in workers.iter().zip(["earlier", "later"]) {
            let counts = workers.iter().map(|it| (it.steps.warm_up, it.steps.all.len()));
            if let Some((warm_up, all)) = counts.filter(|(warm_up, all)| warm_up * 2 > *all).max() {
                self.caveats.push(format!(
                    "{warm_up} of the {trace} trace's {all} steps are left out as warm-up"
                ));
            }
        }
        let TimeChange { before_ns, noise_ns, .. } = self.change.times;
        if (0..2).any(|side| self.comparison.steps(side) == workers[side].len() as f64) {
            self.caveats.push(ONE_STEP.to_owned());
        } else if self.change.status == ChangeStatus::Same
            && noise_ns as f64 > SHARE_WORTH_A_WARNING * before_ns as f64
        {
            let share = text::percent(noise_ns as f64, before_ns as f64);
            self.caveats.push(format!(
                "the steps vary so much that a change of up to {share} may be chance; record more \
                 of them"
            ));
        }
    }
}

impl StepChange {
    /// Returns whether the change is beyond the noise, or too large to be passed over as noise.
    pub fn may_have_changed(self) -> bool {
        self.status != ChangeStatus::Same || self.times.share().abs() > MAX_SHARE_EXCUSED_BY_NOISE
    }

    /// Returns the share by which the step is slower, unless noise excuses it.
    pub fn slowdown(self) -> Option<f64> {
        Some(self.times.share()).filter(|&share| share > 0.0 && self.may_have_changed())
    }

    /// Returns whether this is the greater slowdown, or the only change of the two.
    fn says_more_than(self, other: Self) -> bool {
        self.slowdown() > other.slowdown()
            || (self.status != ChangeStatus::Same && !other.may_have_changed())
    }
}

impl StepLengths {
    fn of(workers: &[Worker<'_>], slow_steps: SlowSteps) -> Self {
        let mut lengths = Self::default();
        for Worker { steps, .. } in workers {
            let compared = ComparedSteps::new(steps, slow_steps);
            lengths.all.merge(compared.samples(|step| steps.duration(step)));
            let mut slow = Total::default();
            for (step, _) in
                compared.iter().filter(|&(_, group)| matches!(group, StepGroup::Slow(_)))
            {
                slow += Total::once(steps.duration(step));
            }
            let mean_of_slow = slow.time / slow.count.max(1) as f64;
            lengths.cost_of_a_slow_step += (mean_of_slow - steps.median as f64).max(0.0);
            lengths.slow_steps_recur |= slow.count >= MIN_RECURRING_STEPS;
            lengths.slow += slow;
        }
        lengths
    }
}
