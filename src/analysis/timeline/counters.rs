//! The means of a GPU's counters over one worker's steps.

use std::collections::BTreeMap;

use serde::{Serialize, Serializer};

use super::steps::Steps;
use super::worker::{Worker, WorkerId};
use crate::analysis::tables::counter_series::CounterSeries;
use crate::analysis::tables::rows::Tables;
use crate::trace::activity::{GpuCounter, SECOND};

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
}

impl CounterMeans {
    /// Returns `None` if no counter has a value during the worker's steps.
    pub fn of(tables: &Tables, worker: &Worker<'_>) -> Option<Self> {
        let counters = tables.gpus.get(&worker.id.gpu)?.counters.iter();
        let means = BTreeMap::from_iter(
            counters.filter_map(|(&counter, series)| Some((counter, mean(series, &worker.steps)?))),
        );
        if means.is_empty() {
            return None;
        }
        let seconds = worker.steps.mean_duration() as f64 / SECOND as f64;
        let energy_j = means.get(&GpuCounter::Power).map(|watts| watts * seconds);
        Some(Self { worker: worker.id, energy_j, means })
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
