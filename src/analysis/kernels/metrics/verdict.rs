//! Says what bounds some kernels, from their metrics.

use serde::{Serialize, Serializer};

use super::{METRICS, Percentages};
use crate::trace::activity::GpuCounter;

/// A unit bounds a kernel that keeps it this busy. Below that, the kernel mostly waits for latency
/// or has too little work for the GPU. Nsight Compute draws the line at the same place.
const MIN_BOUND_PERCENT: f64 = 60.0;
/// With a larger error, a figure near that line decides nothing.
const MAX_DECIDING_ERROR: f64 = 15.0;
/// With a larger error than this, no figure says anything.
const MAX_INFORMATIVE_ERROR: f64 = 30.0;

/// What keeps a kernel from running faster. Programs rely on the names that these have in `--json`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Bound {
    TensorCores,
    Memory,
    Instructions,
    Nothing,
    /// The samples do not tell the kernel from its neighbours well enough.
    Unsure,
}

/// The units that can bound a kernel, in the order of the first metrics.
const UNITS: [Bound; 3] = [Bound::TensorCores, Bound::Memory, Bound::Instructions];

/// Each metric of some kernels, with the distance within which the truth most likely lies.
#[derive(Clone, Copy, Debug, Default)]
pub struct Figures {
    pub(super) percent: Percentages,
    pub(super) error: Percentages,
}

/// One metric. The names of the fields are keys of `--json`.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Figure {
    pub percent: f64,
    pub error: f64,
}

/// The verdict on one group of launches.
#[derive(Clone, Copy)]
pub(super) struct Judgement {
    pub bound: Bound,
    /// This is the metric of the busiest unit.
    pub busiest: Figure,
}

/// The metrics of one kernel or one line. The names of the fields are keys of `--json`.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct KernelMetrics {
    /// This is the verdict that holds for the largest share of the time, which is `share_of_time`.
    pub bound: Bound,
    pub share_of_time: f64,
    /// This says how near its peak the busiest unit is in that share. It is `None` if that is
    /// unsure.
    pub of_peak: Option<Figure>,
    /// These are the means over all the time.
    #[serde(flatten)]
    pub figures: Figures,
}

impl Figures {
    /// Returns a figure for each of [`GpuCounter::KERNEL_METRICS`] that the GPU has.
    pub fn each(&self) -> [Option<Figure>; METRICS] {
        std::array::from_fn(|metric| {
            let (percent, error) = (self.percent[metric], self.error[metric]);
            if (percent + error).is_finite() { Some(Figure::new(percent, error)) } else { None }
        })
    }
}

impl Serialize for Figures {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let keys = GpuCounter::KERNEL_METRICS.map(|it| it.key().trim_end_matches("_percent"));
        serializer.collect_map(keys.into_iter().zip(self.each()))
    }
}

impl Figure {
    /// Rounds both to a tenth of a point.
    pub(super) fn new(percent: f64, error: f64) -> Self {
        let [percent, error] = [percent, error].map(|value| (10.0 * value).round() / 10.0);
        Self { percent, error }
    }

    pub fn is_informative(self) -> bool {
        self.error <= MAX_INFORMATIVE_ERROR
    }
}

impl KernelMetrics {
    /// Returns whether both have a verdict, and some unit's figures differ by more than their
    /// errors and by enough to matter.
    pub fn differs_from(&self, other: &Self) -> bool {
        const MIN_DIFFERENCE: f64 = 5.0;
        let (ours, theirs) = (self.figures, other.figures);
        let differs = |unit: usize| {
            let errors = ours.error[unit] + theirs.error[unit];
            (ours.percent[unit] - theirs.percent[unit]).abs() > MIN_DIFFERENCE.max(errors)
        };
        self.of_peak.is_some() && other.of_peak.is_some() && (0..UNITS.len()).any(differs)
    }
}

impl Judgement {
    pub fn of(figures: &Figures) -> Self {
        // A unit that the GPU cannot sample might have any value.
        let unknown = Figure { percent: 0.0, error: 100.0 };
        let units =
            Vec::from_iter(UNITS.into_iter().zip(figures.each().map(|it| it.unwrap_or(unknown))));
        let (unit, busiest) = (units.iter().copied())
            .max_by(|(_, one), (_, other)| one.percent.total_cmp(&other.percent))
            .unwrap_or((Bound::Unsure, unknown));
        let is_decided = |figure: Figure| {
            figure.is_informative()
                && figure.error
                    <= MAX_DECIDING_ERROR.max((figure.percent - MIN_BOUND_PERCENT).abs())
        };
        let bound = if busiest.percent >= MIN_BOUND_PERCENT && is_decided(busiest) {
            unit
        } else if units.iter().all(|&(_, figure)| is_decided(figure)) {
            Bound::Nothing
        } else {
            Bound::Unsure
        };
        Self { bound, busiest }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bound([tensor, dram, issue]: [f64; 3], error: f64) -> Bound {
        Judgement::of(&Figures { percent: [tensor, dram, issue, 99.0, 12.0], error: [error; 5] })
            .bound
    }

    /// These are the metrics of four kernels on an H100.
    #[test]
    fn the_busiest_unit_bounds_a_kernel_if_it_is_busy_enough() {
        assert_eq!(bound([94.0, 24.0, 12.0], 2.0), Bound::TensorCores);
        assert_eq!(bound([0.0, 91.0, 14.0], 2.0), Bound::Memory);
        assert_eq!(bound([0.0, 4.0, 88.0], 2.0), Bound::Instructions);
        assert_eq!(bound([33.0, 4.0, 21.0], 2.0), Bound::Nothing);
    }

    #[test]
    fn a_large_error_gives_no_verdict_unless_it_cannot_change_it() {
        assert_eq!(bound([70.0, 4.0, 21.0], 20.0), Bound::Unsure);
        assert_eq!(bound([45.0, 4.0, 21.0], 20.0), Bound::Unsure);
        assert_eq!(bound([94.0, 4.0, 21.0], 20.0), Bound::TensorCores);
        assert_eq!(bound([33.0, 4.0, 21.0], 20.0), Bound::Nothing);
    }
}
