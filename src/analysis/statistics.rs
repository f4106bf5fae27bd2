//! The few statistics that all parts of the analysis share.

use crate::trace::activity::Nanos;

/// A cost under this share of a step, or under this time, is too small to report.
const MIN_SIGNIFICANT_SHARE: f64 = 0.05;
const MIN_SIGNIFICANT_COST: Nanos = 20_000;

/// Returns the smallest value that at least `share` of `values` do not exceed, or 0 if there are
/// no values.
pub fn quantile<T: Ord + Copy + Default>(values: impl Iterator<Item = T>, share: f64) -> T {
    let mut values = Vec::from_iter(values);
    if values.is_empty() {
        return T::default();
    }
    let rank = ((values.len() as f64 * share).ceil() as usize).saturating_sub(1);
    *values.select_nth_unstable(rank).1
}

/// Adds up times from a file, which may be large enough to overflow.
pub fn saturating_sum(times: impl Iterator<Item = Nanos>) -> Nanos {
    times.fold(0, Nanos::saturating_add)
}

/// Adds `time` to a running total, which stops at the largest time instead of overflowing.
pub fn add_saturating(total: &mut Nanos, time: Nanos) {
    *total = total.saturating_add(time);
}

/// Returns whether `cost` is enough of a step to be a finding.
pub fn is_significant(cost: Nanos, step: Nanos) -> bool {
    cost >= MIN_SIGNIFICANT_COST && cost as f64 >= MIN_SIGNIFICANT_SHARE * step as f64
}
