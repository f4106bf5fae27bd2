//! Tells a real change from the noise between steps.

use serde::Serialize;

/// A change in the step's time must exceed this many standard errors.
const STEP_STANDARD_ERRORS: f64 = 2.0;
/// There are many rows, and some of them would exceed two standard errors by chance.
const ROW_STANDARD_ERRORS: f64 = 3.0;
/// Two runs differ by more than their steps do, so a change must also reach this share of a step.
const MIN_SHARE_OF_STEP: f64 = 0.01;

/// The time that one thing took in each of some steps. A step without it counts as a zero.
#[derive(Clone, Copy, Default)]
pub struct Samples {
    sum: f64,
    sum_of_squares: f64,
    /// The thing happened this many times in all the steps together.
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

/// Compares samples of two traces. In every pair, the earlier trace comes first.
pub struct Comparison {
    step_times: [Samples; 2],
}

impl Samples {
    pub fn add_step(&mut self, time: f64, count: u64) {
        self.merge(Self { sum: time, sum_of_squares: time * time, count });
    }

    pub fn merge(&mut self, other: Self) {
        self.sum += other.sum;
        self.sum_of_squares += other.sum_of_squares;
        self.count += other.count;
    }

    /// Returns the square of the standard error of the mean, which is 0 for a single step.
    fn variance_of_mean(self, steps: f64) -> f64 {
        let squared_deviations = (self.sum_of_squares - self.sum * self.sum / steps).max(0.0);
        squared_deviations / (steps - 1.0).max(1.0) / steps
    }
}

impl TimeChange {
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

    fn steps(&self, side: usize) -> f64 {
        self.step_times[side].count as f64
    }

    fn change(&self, samples: [Samples; 2], standard_errors: f64) -> TimeChange {
        let [before, after] = [0, 1].map(|side| samples[side].sum / self.steps(side));
        let variances = [0, 1].map(|side| samples[side].variance_of_mean(self.steps(side)));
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
