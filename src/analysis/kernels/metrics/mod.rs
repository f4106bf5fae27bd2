//! Divides the samples of `record --kernel-metrics` among the kernels, and says what bounds each.
//!
//! A sample is the mean of a counter over a few hundred microseconds, in which many kernels may
//! have run. But each sample cuts the step at another place, so many of them together show each
//! kernel's part. `samples` reads them, `profiles` says which values are sought, and `fit` finds
//! those with `least_squares`. `sums` adds the results up by kernel and by line, and `verdict`
//! judges them.

mod fit;
mod least_squares;
mod profiles;
mod samples;
pub mod sharing;
pub mod sums;
pub mod verdict;

use crate::trace::activity::GpuCounter;

const METRICS: usize = GpuCounter::KERNEL_METRICS.len();

/// A percentage for each of [`GpuCounter::KERNEL_METRICS`]. It is NaN for one that a GPU lacks.
type Percentages = [f64; METRICS];
