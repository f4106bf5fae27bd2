//! Finds the steps that are unlike the others of their kind: those of the warm-up, and slow ones.

use super::phases::StepKind;
use super::view::{View, WorkList};
use crate::analysis::statistics::{quantile, saturating_sum};
use crate::analysis::tables::kinds::SetupCall;
use crate::trace::activity::{Interval, Nanos};

/// With fewer steps than this, their deviation is not known.
const MIN_STEPS_TO_COMPARE: usize = 4;
/// If the steps drift, the warm-up is looked for among only this many of the first.
const STEPS_BEFORE_DRIFT: usize = 30;
/// Only this many of the first steps are warm-up merely because they load modules.
const MAX_LOADING_STEPS: usize = 3;

/// Returns those of `steps` that are longer than the median by a quarter, and by seven times the
/// median deviation. Among very few steps, one must be three times as long as any other.
pub fn slow_among(steps: &[usize], durations: &[Nanos]) -> Vec<usize> {
    if steps.len() < MIN_STEPS_TO_COMPARE {
        let is_far_longer = |&step: &usize| {
            let others = steps.iter().filter(|&&other| other != step);
            others
                .map(|&other| durations[other])
                .max()
                .is_some_and(|longest| durations[step] / 3 > longest)
        };
        return steps.iter().copied().filter(is_far_longer).collect();
    }
    let median = quantile(steps.iter().map(|&step| durations[step]), 0.5);
    let deviation = quantile(steps.iter().map(|&step| durations[step].abs_diff(median)), 0.5);
    let threshold = median.saturating_add(deviation.saturating_mul(7).max(median / 4));
    steps.iter().copied().filter(|&step| durations[step] > threshold).collect()
}

/// Returns how many of the first steps are warm-up. Their lengths show it for the main kind of step,
/// and the modules that they load show it for any kind. A step of the main kind always remains.
pub fn find_warm_up(
    view: &View<'_>,
    list: &WorkList,
    times: &[(Interval, Interval)],
    durations: &[Nanos],
    kinds: &[StepKind],
    main_kind: StepKind,
) -> usize {
    let main = Vec::from_iter((0..kinds.len()).filter(|&step| kinds[step] == main_kind));
    let count = count_warm_up(&Vec::from_iter(main.iter().map(|&step| durations[step])));
    let is_first_slow = slow_among(&main, durations).first() == Some(&main[0]);
    let by_length = count.max(is_first_slow.into()).checked_sub(1).map_or(0, |last| main[last] + 1);

    let last_main = main[main.len() - 1];
    let loads_modules =
        |step: usize| loading_time(view, list, times[step].0) > durations[step] / 20;
    // A program that loads modules in every step does not do so to warm up.
    if loads_modules(last_main) {
        return by_length;
    }
    let loading = (0..last_main.min(MAX_LOADING_STEPS)).rfind(|&step| loads_modules(step));
    by_length.max(loading.map_or(0, |last| last + 1))
}

fn loading_time(view: &View<'_>, list: &WorkList, on_host: Interval) -> Nanos {
    let tables = view.tables;
    let Some(process) = list.process.map(|process| &tables.processes[process]) else { return 0 };
    let first = process.calls.partition_point(|call| call.time.start < on_host.start);
    let calls = process.calls[first..].iter().take_while(|call| call.time.start < on_host.end);
    let calls = calls.filter(|call| tables.call_type_of(call).setup == Some(SetupCall::ModuleLoad));
    let overheads = process.overheads.iter().filter(|overhead| overhead.is_module_load);
    let times = calls.map(|call| call.time).chain(overheads.map(|overhead| overhead.time));
    saturating_sum(times.map(|time| time.intersection(on_host).duration()))
}

/// Counts the warm-up steps: the longest prefix that ends in an outlier and is mostly outliers,
/// compared with the last third of the run.
///
/// An outlier may be on either side. The first steps are slow while caches fill, and fast while a
/// queue of input empties.
fn count_warm_up(durations: &[Nanos]) -> usize {
    let (early, late) = durations.split_at(durations.len() * 2 / 3);
    let [low, median, high] =
        [0.1, 0.5, 0.9].map(|share| quantile(late.iter().copied(), share) as f64);
    let shortest = if late.len() > 1 { (median / 1.5).min(low / 1.2) } else { 0.0 };
    let usual = shortest..=(median * 1.5).max(high * 1.2);
    let (mut outliers, mut warm_up) = (0, 0);
    for (count, &duration) in (1..).zip(early) {
        if !usual.contains(&(duration as f64)) {
            outliers += 1;
            if outliers * 2 > count {
                warm_up = count;
            }
        }
    }
    // A long warm-up ends abruptly. Steps that grow or shrink little by little do so by design.
    if warm_up > STEPS_BEFORE_DRIFT {
        let around = [&durations[warm_up - 10..warm_up], &durations[warm_up..warm_up + 10]];
        let [before, after] = around.map(|steps| quantile(steps.iter().copied(), 0.5));
        if before.abs_diff(after) < before.min(after) / 4 {
            return count_warm_up(&durations[..STEPS_BEFORE_DRIFT]);
        }
    }
    warm_up
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn warm_up_is_an_unusual_start_and_no_later_hiccup() {
        assert_eq!(count_warm_up(&[900, 10, 40, 10, 10, 10, 10, 90, 10, 10, 10, 10, 10]), 3);
        assert_eq!(count_warm_up(&[50, 50, 50, 50, 50, 50, 10, 10, 10]), 6);
        assert_eq!(count_warm_up(&[900, 10, 10, 50, 50, 50, 50, 50, 50]), 3);
        assert_eq!(count_warm_up(&[10, 50].repeat(6)), 0);
        assert_eq!(count_warm_up(&[10, 50, 10]), 0);
        assert_eq!(count_warm_up(&[10, 50]), 0);
        assert_eq!(count_warm_up(&[10]), 0);
    }

    #[test]
    fn steps_that_shrink_by_design_are_no_warm_up() {
        let shrinking = [9000].into_iter().chain((60..600).rev());
        assert_eq!(count_warm_up(&Vec::from_iter(shrinking)), 1);
        assert_eq!(count_warm_up(&[[50; 100], [10; 100]].concat()), 100);
    }
}
