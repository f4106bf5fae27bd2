//! Finds the metrics of each group of launches on one GPU, and how sure they are.

use super::least_squares::{Combination, EXPECTED_RESIDUAL, Equations, Solution};
use super::profiles::Profiles;
use super::samples::{Sample, for_each_with_works, samples_of};
use super::verdict::{Figures, Judgement};
use super::{METRICS, Percentages};
use crate::analysis::timeline::view::{View, WorkList};
use crate::trace::activity::{Interval, Nanos};

/// The clock of the samples agrees with that of the kernels to about this much.
const CLOCK_ERROR: Nanos = 2_000;
/// No figure is surer than this many points, since launches that we take to be alike differ.
const MIN_ERROR: f64 = 1.0;
/// A kernel's middle is not truly even, and so misses the model alike in every step. More steps do
/// not average that out. This much of the residual is taken to be of that kind, which fits the
/// differences between kernels that ran alone and the same kernels between others.
const REPEATING_SHARE: f64 = 0.5;

/// The metrics of one GPU's work.
pub struct GpuFit {
    pub profiles: Profiles,
    solution: Solution,
    /// This is the solution if the kernels' clock is off by [`CLOCK_ERROR`].
    shifted: Solution,
    /// The samples miss the solution by this much, as a root mean square.
    residuals: Percentages,
    /// This is how often the samples have covered each moment of a step.
    sampled_repetitions: f64,
    /// This has what bounds each profile.
    pub judgements: Vec<Judgement>,
}

impl GpuFit {
    /// Returns `None` if the GPU has no kernel metrics.
    pub fn of(view: &View<'_>, gpu: &WorkList) -> Option<Self> {
        let samples = samples_of(view.tables, gpu.gpu);
        let sampled = samples.first()?.time.union(samples.last()?.time);
        let works =
            view.all_works(gpu).filter(|work| work.time.intersection(sampled).duration() > 0);
        let profiles = Profiles::of(works);
        let solve = |shift| {
            let mut equations = Equations::new(&profiles.priors);
            for_each_mixture(view, gpu, &samples, &profiles, shift, |mixture, values| {
                equations.add(mixture, values);
            });
            equations.solve()
        };
        let (solution, shifted) = (solve(0), solve(CLOCK_ERROR));
        let (mut squares, mut count) = ([0.0; METRICS], 0.0);
        for_each_mixture(view, gpu, &samples, &profiles, 0, |mixture, values| {
            let expected = solution.value_of(mixture);
            (0..METRICS).for_each(|it| squares[it] += (values[it] - expected[it]).powi(2));
            count += 1.0;
        });
        let residuals = squares.map(|sum| (sum / count).sqrt());
        let covered: f64 = samples.iter().map(|sample| sample.time.duration() as f64).sum();
        let sampled_repetitions = profiles.repetitions as f64 * covered / sampled.duration() as f64;
        let mut fit = Self {
            profiles,
            solution,
            shifted,
            residuals,
            sampled_repetitions,
            judgements: Vec::new(),
        };
        let judge = |profile| Judgement::of(&fit.figures(&fit.profiles.mean_of(profile)));
        fit.judgements = (0..fit.profiles.all.len()).map(judge).collect();
        Some(fit)
    }

    pub fn figures(&self, combination: &Combination) -> Figures {
        let [values, shifted] = [&self.solution, &self.shifted].map(|it| it.value_of(combination));
        let spread = self.solution.spread_of(combination);
        let percent = values.map(|value| value.clamp(0.0, 100.0));
        let error = std::array::from_fn(|metric| {
            let residual = self.residuals[metric];
            // Many unknowns can meet few samples exactly, so a small residual is not believed.
            let by_chance = 2.0 * spread * residual.max(EXPECTED_RESIDUAL);
            let by_model = REPEATING_SHARE * residual * spread * self.sampled_repetitions.sqrt();
            let by_clock = values[metric] - shifted[metric];
            let out_of_range = values[metric] - percent[metric];
            [by_chance, by_model, by_clock, out_of_range].into_iter().fold(MIN_ERROR, f64::hypot)
        });
        Figures { percent, error }
    }
}

/// Passes each sample in which some work ran to `visit`, as the unknowns that it mixes and its
/// values. The other samples say nothing about kernels. The work is taken to be `shift` later.
fn for_each_mixture(
    view: &View<'_>,
    gpu: &WorkList,
    samples: &[Sample],
    profiles: &Profiles,
    shift: Nanos,
    mut visit: impl FnMut(&Combination, Percentages),
) {
    let mut mixture = Vec::new();
    let profile_of = |work: &_| profiles.index_of(work);
    for_each_with_works(samples, view.all_works(gpu), shift, profile_of, |sample, running| {
        let Interval { start, end } = sample.time;
        let time = Interval::new(start.saturating_sub(shift), end.saturating_sub(shift));
        mixture.clear();
        for &(launch, profile) in running {
            profiles.weigh(profile, launch, time, &mut mixture);
        }
        mixture.sort_unstable_by_key(|&(unknown, _)| unknown);
        mixture.dedup_by(|(unknown, weight), (kept, sum)| {
            *sum += if unknown == kept { *weight } else { 0.0 };
            unknown == kept
        });
        if !mixture.is_empty() {
            visit(&mixture, sample.values);
        }
    });
}
