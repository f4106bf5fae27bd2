//! How hard a GPU worked during a worker's steps, and whether it was held back.

use std::collections::BTreeMap;

use serde::{Serialize, Serializer};

use crate::analysis::findings::wasted_time::{Finding, Moment, matters};
use crate::analysis::timeline::steps::FoundBy;
use crate::analysis::timeline::view::View;
use crate::analysis::timeline::worker::{Worker, WorkerId};
use crate::text::duration;
use crate::trace::activity::{GpuCounter, Interval, Nanos, SECOND};

/// The share of the steps' time from which throttling is a finding.
const LEAST_THROTTLED_PERCENT: f64 = 10.0;

/// One counter of one GPU, in order of time. Each value holds until the next.
#[derive(Default)]
pub struct Series(pub Vec<(Nanos, f64)>);

#[derive(Debug, Serialize)]
pub struct CounterMeans {
    #[serde(flatten)]
    pub worker: WorkerId,
    /// Of the whole GPU in a mean step, or in all of the work if no steps were found.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub energy_j: Option<f64>,
    #[serde(flatten, serialize_with = "by_key")]
    pub means: BTreeMap<GpuCounter, f64>,
}

impl CounterMeans {
    /// The reason that applied for the largest share of the time, with that share.
    pub fn main_throttle(&self) -> Option<(GpuCounter, f64)> {
        // The hardware's own slowdown comes with both other reasons, which say more.
        let reasons = GpuCounter::THROTTLES.into_iter().rev();
        reasons
            .filter_map(|it| Some((it, *self.means.get(&it)?)))
            .max_by(|a, b| a.1.total_cmp(&b.1))
    }
}

fn by_key<S: Serializer>(means: &BTreeMap<GpuCounter, f64>, out: S) -> Result<S::Ok, S::Error> {
    out.collect_map(means.iter().map(|(counter, mean)| (counter.key(), mean)))
}

impl Series {
    fn at(&self, time: Nanos) -> Option<f64> {
        Some(self.0[self.0.partition_point(|it| it.0 <= time).checked_sub(1)?].1)
    }

    /// Each value with its time. The last one holds for as long as the one before.
    fn stretches(&self) -> impl Iterator<Item = (Interval, f64)> {
        let last = self.0.last_chunk().map(|&[(before, _), (time, value)]| {
            (Interval::new(time, time.saturating_add(time - before)), value)
        });
        self.0.windows(2).map(|it| (Interval::new(it[0].0, it[1].0), it[0].1)).chain(last)
    }

    /// None if it has no value during the steps.
    fn mean(&self, worker: &Worker<'_>) -> Option<f64> {
        let (mut sum, mut covered) = (0.0, 0.0);
        for (time, value) in self.stretches() {
            worker.steps.split(time, |step, part| {
                let length =
                    if worker.steps.is_counted(step) { part.duration() as f64 } else { 0.0 };
                (sum, covered) = (sum + value * length, covered + length);
            });
        }
        Some(sum / covered).filter(|mean| mean.is_finite())
    }
}

pub fn means(view: &View<'_>, worker: &Worker<'_>) -> Option<CounterMeans> {
    let gauges = view.tables.gauges.get(&worker.id.gpu)?;
    let means =
        gauges.iter().filter_map(|(&counter, series)| Some((counter, series.mean(worker)?)));
    let means = BTreeMap::from_iter(means);
    let seconds = worker.steps.mean_duration() as f64 / SECOND as f64;
    let energy_j = means.get(&GpuCounter::Power).map(|watts| watts * seconds);
    (!means.is_empty()).then_some(CounterMeans { worker: worker.id, energy_j, means })
}

pub fn throttling(
    view: &View<'_>,
    worker: &Worker<'_>,
    counters: &CounterMeans,
    step_ns: Nanos,
) -> Option<Finding> {
    let (tables, steps) = (view.tables, &worker.steps);
    let (gauges, means) = (tables.gauges.get(&worker.id.gpu)?, &counters.means);
    let (reason, share) = counters.main_throttle()?;
    if share < LEAST_THROTTLED_PERCENT {
        return None;
    }
    let (throttled, clock) = (&gauges[&reason], gauges.get(&GpuCounter::Clock)?);
    let rated = tables.rated_clocks.get(&worker.id.gpu).copied().unwrap_or(0.0);
    let highest = clock.0.iter().map(|it| it.1).fold(rated, f64::max);
    let slowed = view.works_in(worker.lane).filter(|work| {
        tables.is_kernel(work)
            && steps.counted_on_host(tables.launch_time(work)).is_some()
            && throttled.at(work.time.start).is_some_and(|value| value > 0.0)
    });
    let losses = slowed.filter_map(|work| {
        let lost = work.time.duration() as f64 * (1.0 - clock.at(work.time.start)? / highest);
        Some((lost as Nanos, work.time))
    });
    let (total, worst) = losses.fold((0, (0, steps.span())), |(total, worst): (Nanos, _), loss| {
        (total.saturating_add(loss.0), worst.max(loss))
    });
    let cost_ns = (total / steps.counted().count() as Nanos).min(step_ns);
    // A healthy GPU touches its power limit whenever it is busy.
    if reason == GpuCounter::ThrottledByPower && !matters(cost_ns, step_ns) {
        return None;
    }

    let (cause, advice) = phrases(reason);
    let (cost, step) = (duration(cost_ns as f64), duration(step_ns as f64));
    let whole = if steps.found_by == FoundBy::Nothing { step } else { format!("each {step} step") };
    let (mean_clock, highest) = (means.get(&GpuCounter::Clock)? / 1e6, highest / 1e6);
    let mut evidence = format!("Its mean clock is {mean_clock:.0} MHz, of {highest:.0} MHz.");
    evidence.extend(means.get(&GpuCounter::Power).map(|watts| format!(" It draws {watts:.0} W.")));
    evidence.extend(means.get(&GpuCounter::Temperature).map(|it| format!(" It is at {it:.0} °C.")));
    Some(Finding {
        kind: "throttled",
        summary: format!(
            "The GPU is throttled by {cause} {share:.0}% of the time, which costs up to {cost} of {whole}."
        ),
        evidence,
        advice,
        source: None,
        cost_ns,
        step_ns,
        place: Moment::new(worst.1),
        worker: worker.id,
    })
}

fn phrases(reason: GpuCounter) -> (&'static str, &'static str) {
    match reason {
        GpuCounter::ThrottledByPower => (
            "its power limit",
            "Check that the limit is at its default (`nvidia-smi -q -d POWER`). Dense matrix \
             products reach even that, and then only less work or a narrower type helps.",
        ),
        GpuCounter::ThrottledByHeat => (
            "its temperature",
            "Have its cooling checked. In a job of many GPUs, all the others wait for this one.",
        ),
        _ => ("a signal from its hardware", "Have its power supply and its cooling checked."),
    }
}
