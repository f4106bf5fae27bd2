//! Reads the samples of one GPU's kernel metrics back from its counters, and lays its work over
//! them.

use super::{METRICS, Percentages};
use crate::analysis::statistics::quantile;
use crate::analysis::tables::rows::{Tables, WorkRow};
use crate::trace::activity::{GpuCounter, Interval, Nanos};

/// More samples than this make the figures no surer, so only some of them are read.
const MAX_SAMPLES: usize = 200_000;

/// The means of the counters over some time.
#[derive(Clone, Copy)]
pub struct Sample {
    pub time: Interval,
    pub values: Percentages,
}

/// Returns the samples in order. A sample ends where the next begins, so the one before a gap has
/// no known end and is left out.
pub fn samples_of(tables: &Tables, gpu: u32) -> Vec<Sample> {
    let Some(counters) = tables.gpus.get(&gpu).map(|gpu| &gpu.counters) else { return Vec::new() };
    let series = GpuCounter::KERNEL_METRICS.map(|counter| counters.get(&counter));
    let Some(first) = series.iter().flatten().next() else { return Vec::new() };
    let times = first.0.windows(2).map(|pair| Interval::new(pair[0].0, pair[1].0));
    let usual = quantile(times.clone().map(Interval::duration), 0.5);
    let is_whole =
        |time: &Interval| (1..=usual.saturating_add(usual / 2)).contains(&time.duration());
    let sample = |time: Interval| {
        let value = |metric: usize| series[metric]?.value_at(time.start);
        Sample {
            time,
            values: std::array::from_fn::<_, METRICS, _>(|it| value(it).unwrap_or(f64::NAN)),
        }
    };
    times.step_by(first.0.len().div_ceil(MAX_SAMPLES).max(1)).filter(is_whole).map(sample).collect()
}

/// Passes each sample to `visit` with the work that runs in it or within `margin` of it. `works`
/// are in order of start, and each has something of the caller's beside it.
pub fn for_each_with_works<'a, T>(
    samples: &[Sample],
    works: impl Iterator<Item = &'a WorkRow>,
    margin: Nanos,
    mut describe: impl FnMut(&WorkRow) -> T,
    mut visit: impl FnMut(&Sample, &[(Interval, T)]),
) {
    // Hardly any program has more work running at once, and a damaged trace must not take forever.
    const MAX_CARRIED_OVER: usize = 32;
    let (mut works, mut running) = (works.peekable(), Vec::<(Interval, T)>::new());
    for sample in samples {
        let start = sample.time.start.saturating_sub(margin);
        let end = sample.time.end.saturating_add(margin);
        running.retain(|(time, _)| time.end > start);
        running.truncate(MAX_CARRIED_OVER);
        while let Some(work) = works.next_if(|work| work.time.start < end) {
            if work.time.end > start {
                running.push((work.time, describe(work)));
            }
        }
        visit(sample, &running);
    }
}
