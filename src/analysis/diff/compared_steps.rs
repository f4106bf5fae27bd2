//! Chooses the steps of one worker that are compared, and sorts them into groups of like steps.
//!
//! Noise is measured within each group. A step that saves a checkpoint differs from its neighbours
//! for a reason, and that difference must not hide a change.

use std::hash::Hash;

use rustc_hash::FxHashMap;

use super::noise::{GroupSums, Samples, Total};
use crate::analysis::timeline::phases::{Phase, StepKind};
use crate::analysis::timeline::step_kinds::Step;
use crate::analysis::timeline::steps::Steps;
use crate::trace::activity::Nanos;

/// Whether slow steps are compared along with the usual ones.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SlowSteps {
    LeftOut,
    Included,
}

/// A group of steps that are expected to take about the same time.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum StepGroup {
    Usual(Phase),
    /// These steps are slow, or of a kind that comes only now and then.
    Slow(Phase),
}

/// The steps of one worker that are compared. There is at least one.
pub struct ComparedSteps<'s> {
    steps: &'s Steps,
    /// This has each step's group, or `None` for a step that is left out.
    groups: Vec<Option<StepGroup>>,
    sizes: FxHashMap<StepGroup, u64>,
}

/// Returns the group of each step, or `None` for warm-up and for a step that sampling made longer.
fn sort_into_groups(steps: &Steps) -> Vec<Option<StepGroup>> {
    let accumulating = [StepKind::Plain, StepKind::WithOptimizer].map(Phase::Steps);
    let group = |step: &Step| {
        // How many steps of the other kinds a run has depends on its requests or on its length.
        let is_routine = step.kind == steps.main_phase || accumulating.contains(&step.kind);
        match step.phase {
            Phase::StartUp => None,
            _ if !step.is_timed => None,
            _ if is_routine && !step.is_slow => Some(StepGroup::Usual(step.kind)),
            _ => Some(StepGroup::Slow(step.kind)),
        }
    };
    steps.all.iter().map(group).collect()
}

impl<'s> ComparedSteps<'s> {
    pub fn new(steps: &'s Steps, slow_steps: SlowSteps) -> Self {
        let (mut groups, mut sizes) = (sort_into_groups(steps), FxHashMap::default());
        for group in &mut groups {
            group.take_if(|group| {
                matches!(group, StepGroup::Slow(_)) && slow_steps == SlowSteps::LeftOut
            });
            if let Some(group) = *group {
                *sizes.entry(group).or_default() += 1;
            }
        }
        Self { steps, groups, sizes }
    }

    /// Returns the number and the group of each step that is compared.
    pub fn iter(&self) -> impl Iterator<Item = (usize, StepGroup)> {
        self.groups.iter().enumerate().filter_map(|(step, group)| Some((step, (*group)?)))
    }

    #[inline]
    pub fn contains(&self, step: usize) -> bool {
        self.groups[step].is_some()
    }

    /// Returns the step in which a call at `time` was made, if that step is compared.
    #[inline]
    pub fn step_of_call(&self, time: Nanos) -> Option<usize> {
        self.steps.step_of_call(time).filter(|&step| self.contains(step))
    }

    /// Returns the samples of a time that each step has once.
    pub fn samples(&self, time_in: impl Fn(usize) -> Nanos) -> Samples {
        let mut sums = self.sums();
        self.iter().for_each(|(step, _)| sums.add((), step, time_in(step)));
        sums.into_samples().map(|((), samples)| samples).sum()
    }

    pub fn sums<K>(&self) -> StepSums<'_, K> {
        StepSums { compared: self, sums: FxHashMap::default() }
    }
}

/// Adds up the time of each key within each step. The times must come in the order of the steps.
pub struct StepSums<'c, K> {
    compared: &'c ComparedSteps<'c>,
    sums: FxHashMap<(K, StepGroup), RunningSum>,
}

#[derive(Default)]
struct RunningSum {
    earlier_steps: GroupSums,
    /// The latest step, with the time and the count in it so far.
    step: usize,
    time: f64,
    count: u64,
}

impl<K: Hash + Eq> StepSums<'_, K> {
    /// Does nothing if the step is not compared.
    #[inline]
    pub fn add(&mut self, key: K, step: usize, time: Nanos) {
        self.add_total(key, step, Total::once(time));
    }

    #[inline]
    pub fn add_total(&mut self, key: K, step: usize, total: Total) {
        let Some(group) = self.compared.groups[step] else { return };
        let sum = self.sums.entry((key, group)).or_default();
        if sum.step != step {
            sum.earlier_steps.add_step(sum.time, sum.count);
            (sum.step, sum.time, sum.count) = (step, 0.0, 0);
        }
        sum.time += total.time;
        sum.count += total.count;
    }

    /// A key comes once for each group of steps that has it.
    pub fn into_samples(self) -> impl Iterator<Item = (K, Samples)> {
        let sizes = &self.compared.sizes;
        self.sums.into_iter().map(move |((key, group), mut sum)| {
            sum.earlier_steps.add_step(sum.time, sum.count);
            (key, sum.earlier_steps.into_samples(sizes[&group]))
        })
    }
}
