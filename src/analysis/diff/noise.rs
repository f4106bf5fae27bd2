//! Tells a real change from the noise between steps.

use std::iter::Sum;
use std::ops::AddAssign;

use serde::Serialize;

use crate::trace::activity::Nanos;

/// A change in the step's time must exceed this many standard errors.
const STEP_STANDARD_ERRORS: f64 = 2.0;
/// There are many rows, and some of them would exceed two standard errors by chance.
const ROW_STANDARD_ERRORS: f64 = 3.0;
/// Two runs differ by more than their steps do, so a change must also reach this share of a step.
const MIN_SHARE_OF_STEP: f64 = 0.01;

/// The time that one thing took in each of a group of like steps.
#[derive(Clone, Copy, Default)]
pub struct GroupSums {
    sum: f64,
    sum_of_squares: f64,
    count: u64,
}

/// The time that one thing took in all the compared steps, and how much of that may be chance.
#[derive(Clone, Copy, Default)]
pub struct Samples {
    sum: f64,
    variance_of_sum: f64,
    /// The thing happened this many times in all the steps together.
    pub count: u64,
    /// This is true if some of the time is scaled up from sampled replays.
    pub is_estimate: bool,
}

/// How long and how often something happened in all the compared steps together.
#[derive(Clone, Copy, Default)]
pub struct Total {
    pub time: f64,
    pub count: u64,
}

/// One mean for a step, in both traces. The names of the fields are keys of `--json`.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct TimeChange {
    pub before_ns: i64,
    pub after_ns: i64,
    pub change_ns: i64,
    /// A change of up to this size may be chance.
    pub noise_ns: i64,
}

/// How something in the later trace compares with the earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ChangeStatus {
    New,
    Gone,
    Slower,
    Faster,
    Same,
}

/// Compares samples of two traces.
pub struct Comparison {
    step_times: [Samples; 2],
}

impl GroupSums {
    pub fn add_step(&mut self, time: f64, count: u64) {
        self.sum += time;
        self.sum_of_squares += time * time;
        self.count += count;
    }

    /// Takes the size of the group. A step that was not added counts as a zero, and a group of one
    /// step has no variance.
    pub fn into_samples(self, steps: u64) -> Samples {
        let (Self { sum, sum_of_squares, count }, steps) = (self, steps as f64);
        let squared_deviations = (sum_of_squares - sum * sum / steps).max(0.0);
        let variance_of_sum = steps * squared_deviations / (steps - 1.0).max(1.0);
        Samples { sum, variance_of_sum, count, is_estimate: false }
    }
}

impl Samples {
    /// Returns samples that add no time to others, but only the doubt that an estimate has.
    pub fn error_of_estimate(variance_of_sum: f64) -> Self {
        Self { variance_of_sum, is_estimate: true, ..Self::default() }
    }

    pub fn merge(&mut self, other: Self) {
        self.sum += other.sum;
        self.variance_of_sum += other.variance_of_sum;
        self.is_estimate |= other.is_estimate;
        self.count += other.count;
    }

    /// Returns the samples without a part of their time. The noise stays that of the whole.
    pub fn without(self, part: Total) -> Self {
        let count = self.count.saturating_sub(part.count);
        Self { sum: (self.sum - part.time).max(0.0), count, ..self }
    }

    pub fn total(self) -> Total {
        Total { time: self.sum, count: self.count }
    }
}

impl Sum for Samples {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        let mut whole = Self::default();
        parts.for_each(|part| whole.merge(part));
        whole
    }
}

impl Total {
    pub fn once(time: Nanos) -> Self {
        Self { time: time as f64, count: 1 }
    }
}

impl AddAssign for Total {
    fn add_assign(&mut self, other: Self) {
        self.time += other.time;
        self.count += other.count;
    }
}

impl TimeChange {
    /// Returns the change as a share of the earlier time.
    pub fn share(self) -> f64 {
        self.change_ns as f64 / self.before_ns.max(1) as f64
    }

    pub fn status(self) -> ChangeStatus {
        if self.change_ns > self.noise_ns {
            ChangeStatus::Slower
        } else if self.change_ns < -self.noise_ns {
            ChangeStatus::Faster
        } else {
            ChangeStatus::Same
        }
    }
}

impl Comparison {
    pub fn new(step_times: [Samples; 2]) -> Self {
        Self { step_times }
    }

    pub fn step_change(&self) -> TimeChange {
        self.change(self.step_times, STEP_STANDARD_ERRORS)
    }

    pub fn row_change(&self, samples: [Samples; 2]) -> TimeChange {
        self.change(samples, ROW_STANDARD_ERRORS)
    }

    /// Turns counts over all steps into means for one step.
    pub fn per_step(&self, counts: [u64; 2]) -> [f64; 2] {
        [0, 1].map(|side| counts[side] as f64 / self.steps(side))
    }

    pub fn steps(&self, side: usize) -> f64 {
        self.step_times[side].count as f64
    }

    fn change(&self, samples: [Samples; 2], standard_errors: f64) -> TimeChange {
        let [before, after] = [0, 1].map(|side| samples[side].sum / self.steps(side));
        let variances = [0, 1].map(|side| samples[side].variance_of_sum / self.steps(side).powi(2));
        let least_noise = MIN_SHARE_OF_STEP * self.step_times[0].sum / self.steps(0);
        let noise = (standard_errors * (variances[0] + variances[1]).sqrt()).max(least_noise);
        let [before_ns, after_ns, change_ns, noise_ns] =
            [before, after, after - before, noise].map(|nanos| nanos.round() as i64);
        TimeChange { before_ns, after_ns, change_ns, noise_ns }
    }
}

/// Returns whether two counts for a step really differ. Something that happens in under half of the
/// steps may be missing from one trace by chance.
pub fn counts_differ([before, after]: [f64; 2]) -> bool {
    (after - before).abs() >= 0.5
}
