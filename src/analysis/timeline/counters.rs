//! The means of a GPU's counters over one worker's steps, and what a lowered clock cost it.

use std::collections::BTreeMap;

use serde::{Serialize, Serializer};

use super::steps::Steps;
use super::view::View;
use super::worker::{Worker, WorkerId};
use crate::analysis::tables::counter_series::CounterSeries;
use crate::trace::activity::{GpuCounter, Interval, Nanos, SECOND};

/// A reason for throttling counts only if it applied for this much of the steps' time.
const MIN_THROTTLED_PERCENT: f64 = 10.0;

/// How hard a GPU worked. The names of the fields are keys of `--json`.
#[derive(Debug, Serialize)]
pub struct CounterMeans {
    #[serde(flatten)]
    pub worker: WorkerId,
    /// The energy that the whole GPU uses in a mean step, or in all the work if there are no steps.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub energy_j: Option<f64>,
    #[serde(flatten, serialize_with = "serialize_by_key")]
    pub means: BTreeMap<GpuCounter, f64>,
    #[serde(skip)]
    pub throttling: Option<Throttling>,
}

/// What kept a GPU's clock down during a worker's steps.
#[derive(Debug)]
pub struct Throttling {
    pub reason: GpuCounter,
    pub percent: f64,
    /// This is the rated clock, or the highest one that was seen.
    pub full_hertz: f64,
    /// The throttled kernels of a mean step would save at most this much at the full clock.
    pub cost_ns: Nanos,
    pub step_ns: Nanos,
    pub has_steps: bool,
    /// This is the kernel that lost most.
    pub worst: Interval,
}

impl CounterMeans {
    /// Returns `None` if no counter has a value during the worker's steps.
    pub fn of(view: &View<'_>, worker: &Worker<'_>) -> Option<Self> {
        let counters = view.tables.gpus.get(&worker.id.gpu)?.counters.iter();
        // Kernel metrics have gaps across which no value holds, and they have tables of their own.
        let counters = counters.filter(|(counter, _)| {
            !GpuCounter::KERNEL_METRICS.contains(counter) && **counter != GpuCounter::Processes
        });
        let means = BTreeMap::from_iter(
            counters.filter_map(|(&counter, series)| Some((counter, mean(series, &worker.steps)?))),
        );
        if means.is_empty() {
            return None;
        }
        let seconds = worker.steps.mean_duration() as f64 / SECOND as f64;
        let energy_j = means.get(&GpuCounter::Power).map(|watts| watts * seconds);
        let throttling = Throttling::of(view, worker, &means);
        Some(Self { worker: worker.id, energy_j, means, throttling })
    }

    /// Returns the reason for throttling that applied for the longest, with its percentage.
    pub fn main_throttle(&self) -> Option<(GpuCounter, f64)> {
        // The hardware's own slowdown accompanies both other reasons. They say more, so they win a
        // tie.
        let reasons = GpuCounter::THROTTLES.into_iter().rev();
        reasons
            .filter_map(|reason| Some((reason, *self.means.get(&reason)?)))
            .max_by(|(_, one), (_, other)| one.total_cmp(other))
    }
}

impl Throttling {
    fn of(view: &View<'_>, worker: &Worker<'_>, means: &BTreeMap<GpuCounter, f64>) -> Option<Self> {
        use GpuCounter::*;
        // A busy GPU is at its power limit anyway, so that must not hide the other reasons.
        let mut shares = [ThrottledByHeat, ThrottledByHardware, ThrottledByPower]
            .into_iter()
            .filter_map(|reason| Some((reason, *means.get(&reason)?)));
        let (reason, percent) = shares.find(|&(_, percent)| percent >= MIN_THROTTLED_PERCENT)?;
        let (tables, steps) = (view.tables, &worker.steps);
        let gpu = tables.gpus.get(&worker.id.gpu)?;
        let (throttled, clock) = (gpu.counters.get(&reason)?, gpu.counters.get(&Clock)?);
        let clocks = clock.0.iter().map(|&(_, hertz)| hertz);
        let full_hertz = clocks.fold(gpu.rated_hertz.unwrap_or(0.0), f64::max);

        let (mut total_loss, mut worst): (Nanos, _) = (0, (0, steps.steady_span()));
        for kernel in view.works_in_scope(worker.list).filter(|work| tables.is_kernel(work)) {
            if steps.counted_step_of_call(tables.launch_time(kernel)).is_some()
                && throttled.value_at(kernel.time.start).is_some_and(|percent| percent > 0.0)
                && let Some(hertz) = clock.value_at(kernel.time.start)
            {
                let loss = (kernel.time.duration() as f64 * (1.0 - hertz / full_hertz)) as Nanos;
                total_loss = total_loss.saturating_add(loss);
                worst = worst.max((loss, kernel.time));
            }
        }
        let step_ns = steps.mean_duration();
        Some(Self {
            reason,
            percent,
            full_hertz,
            cost_ns: (total_loss / steps.counted().count() as Nanos).min(step_ns),
            step_ns,
            has_steps: steps.were_found(),
            worst: worst.1,
        })
    }
}

fn serialize_by_key<S: Serializer>(
    means: &BTreeMap<GpuCounter, f64>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.collect_map(means.iter().map(|(counter, mean)| (counter.key(), mean)))
}

/// Returns the mean over the steps that count, weighted by time.
fn mean(series: &CounterSeries, steps: &Steps) -> Option<f64> {
    let (mut sum, mut covered) = (0.0, 0.0);
    for (time, value) in series.intervals() {
        steps.split(time, |step, part| {
            if steps.is_counted(step) {
                sum += value * part.duration() as f64;
                covered += part.duration() as f64;
            }
        });
    }
    Some(sum / covered).filter(|mean| mean.is_finite())
}
