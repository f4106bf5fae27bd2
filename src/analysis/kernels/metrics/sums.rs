//! Adds kernel metrics up by kernel and by line, weighted by time, over any number of GPUs.

use std::collections::BTreeMap;
use std::hash::Hash;

use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::METRICS;
use super::fit::GpuFit;
use super::verdict::{Bound, Figure, Figures, KernelMetrics};
use crate::analysis::tables::call_tree::SourceLine;
use crate::analysis::tables::rows::Tables;
use crate::analysis::tables::weights::WeightedWork;
use crate::analysis::timeline::view::View;
use crate::trace::activity::Name;

/// A kernel or a line gets metrics only if this share of its time has had them fitted.
const MIN_FITTED_SHARE: f64 = 0.5;

/// The fit of each GPU that has kernel metrics, by its number.
pub struct FittedGpus(BTreeMap<u32, GpuFit>);

/// A line of the user's, and perhaps one of the lines that it called.
pub type LineKey = (SourceLine, Option<SourceLine>);

/// The metrics of all kernels and lines.
#[derive(Clone, Default)]
pub struct MetricSums {
    pub by_kernel: FxHashMap<Name, MetricSum>,
    pub by_line: FxHashMap<LineKey, MetricSum>,
}

/// The metrics of some work. Each figure is multiplied by the time for which it holds.
#[derive(Clone, Default)]
pub struct MetricSum {
    pub time: f64,
    fitted_time: f64,
    figures: Figures,
    /// This has the time under each verdict, with the percentage and the error of the busiest unit.
    by_bound: BTreeMap<Bound, [f64; 3]>,
}

/// The time that some work has in each profile of one GPU. `None` stands for work that has none.
type ProfileTimes = BTreeMap<Option<usize>, f64>;

impl FittedGpus {
    pub fn of(view: &View<'_>) -> Self {
        let fits = view.gpus.par_iter().filter_map(|gpu| Some((gpu.gpu, GpuFit::of(view, gpu)?)));
        Self(fits.collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Adds up the metrics of `works`. A line's copies and fills count for it too.
    pub fn sums<'a>(
        &self,
        tables: &Tables,
        works: impl Iterator<Item = WeightedWork<'a>>,
    ) -> MetricSums {
        if self.is_empty() {
            return MetricSums::default();
        }
        let (mut by_type, mut by_line) = (FxHashMap::default(), FxHashMap::default());
        for counted @ WeightedWork { work, .. } in works {
            let gpu = tables.stream_of(work).gpu;
            let Some(fit) = self.0.get(&gpu) else { continue };
            let (profile, time) = (fit.profiles.index_of(work), counted.time() as f64);
            let add = |times: &mut ProfileTimes| *times.entry(profile).or_default() += time;
            if tables.is_kernel(work) {
                add(by_type.entry((gpu, work.work_type)).or_default());
            }
            if let Some(row) = tables.stacks.with_user_line(work.stack) {
                add(by_line.entry((gpu, (row.user_line, None))).or_default());
                if row.inner_line.is_some() {
                    add(by_line.entry((gpu, (row.user_line, row.inner_line))).or_default());
                }
            }
        }
        let source = |line| tables.stacks.source(line).clone();
        MetricSums {
            by_kernel: self
                .sum_each(by_type, |index| tables.work_types[index as usize].name.clone()),
            by_line: self.sum_each(by_line, |(line, inner)| (source(line), inner.map(source))),
        }
    }

    fn sum_each<Id, Key: Eq + Hash>(
        &self,
        times: FxHashMap<(u32, Id), ProfileTimes>,
        key_of: impl Fn(Id) -> Key,
    ) -> FxHashMap<Key, MetricSum> {
        let mut sums = FxHashMap::<_, MetricSum>::default();
        for ((gpu, id), times) in times {
            sums.entry(key_of(id)).or_default().add(&MetricSum::of(&self.0[&gpu], &times));
        }
        sums
    }
}

impl MetricSums {
    pub fn add(&mut self, other: Self) {
        for (name, sum) in other.by_kernel {
            self.by_kernel.entry(name).or_default().add(&sum);
        }
        for (line, sum) in other.by_line {
            self.by_line.entry(line).or_default().add(&sum);
        }
    }
}

impl MetricSum {
    fn of(fit: &GpuFit, times: &ProfileTimes) -> Self {
        let mut sum = Self { time: times.values().sum(), ..Self::default() };
        let mut combination = Vec::new();
        for (profile, time) in times.iter().filter_map(|(&profile, &time)| Some((profile?, time))) {
            sum.fitted_time += time;
            let mean = fit.profiles.mean_of(profile).into_iter();
            combination.extend(mean.map(|(unknown, weight)| (unknown, weight * time)));
            let judgement = fit.judgements[profile];
            let Figure { percent, error } = judgement.busiest;
            sum.add_to_bound(judgement.bound, [time, percent * time, error * time]);
        }
        if sum.fitted_time > 0.0 {
            combination.iter_mut().for_each(|(_, weight)| *weight /= sum.fitted_time);
            sum.add_figures(&fit.figures(&combination), sum.fitted_time);
        }
        sum
    }

    /// The errors of different GPUs are added in full, since a fault of the model is common to all.
    fn add(&mut self, other: &Self) {
        self.time += other.time;
        self.fitted_time += other.fitted_time;
        self.add_figures(&other.figures, 1.0);
        other.by_bound.iter().for_each(|(&bound, &sums)| self.add_to_bound(bound, sums));
    }

    fn add_figures(&mut self, figures: &Figures, weight: f64) {
        for metric in 0..METRICS {
            self.figures.percent[metric] += weight * figures.percent[metric];
            self.figures.error[metric] += weight * figures.error[metric];
        }
    }

    fn add_to_bound(&mut self, bound: Bound, more: [f64; 3]) {
        let sums = self.by_bound.entry(bound).or_default();
        sums.iter_mut().zip(more).for_each(|(sum, more)| *sum += more);
    }

    /// Returns `None` if most of the work was not sampled, or was too little to be fitted.
    pub fn metrics(&self) -> Option<KernelMetrics> {
        if self.fitted_time <= MIN_FITTED_SHARE * self.time {
            return None;
        }
        let longest =
            self.by_bound.iter().max_by(|(_, one), (_, other)| one[0].total_cmp(&other[0]));
        let (&bound, &[time, percent, error]) = longest?;
        let of_peak = Figure::new(percent / time, error / time);
        let mean = |sums: [f64; METRICS]| sums.map(|sum| sum / self.fitted_time);
        Some(KernelMetrics {
            bound,
            share_of_time: time / self.time,
            of_peak: if bound == Bound::Unsure { None } else { Some(of_peak) },
            figures: Figures {
                percent: mean(self.figures.percent),
                error: mean(self.figures.error),
            },
        })
    }
}
