//! Finds when the step changed, over windows that were recorded at regular times.

use serde::Serialize;

use super::statistics::quantile;
use crate::trace::activity::Nanos;

/// A step has changed only if it differs by this share.
const MIN_CHANGE: f64 = 0.05;
/// It must also differ by this many times the usual difference between two windows in a row.
const NOISE_FACTOR: Nanos = 5;
/// With fewer windows than this, a change cannot be told from that usual difference.
const MIN_WINDOWS_FOR_NOISE: usize = 5;

/// How the step went over time. The names of the fields are keys of `--json`.
#[derive(Debug, Serialize)]
pub struct Trend {
    pub windows: Vec<TrendWindow>,
    /// The step changed between each of these and the next.
    pub levels: Vec<Level>,
    /// The index of the window that the rest of the report is about.
    pub reported: usize,
}

/// What all hosts recorded at one time.
#[derive(Debug, Serialize)]
pub struct TrendWindow {
    /// The start, in nanoseconds since 1970.
    pub time_ns: Nanos,
    pub files: Vec<String>,
    /// The median step of the slowest process, if any has steps.
    pub step_ns: Option<Nanos>,
    /// The kind of the window's first finding.
    pub finding: Option<&'static str>,
}

/// A run of windows in which the step stayed the same. Windows without steps do not end it.
#[derive(Debug, Serialize)]
pub struct Level {
    /// These two are indexes of windows.
    pub first: usize,
    pub last: usize,
    pub count: usize,
    /// The median over the windows.
    pub step_ns: Nanos,
}

impl Trend {
    /// `windows` are in order of time.
    pub fn new(windows: Vec<TrendWindow>, reported: usize) -> Self {
        let steps = windows.iter().enumerate().filter_map(|(index, it)| Some((index, it.step_ns?)));
        Self { levels: levels(&Vec::from_iter(steps)), windows, reported }
    }
}

/// Each of `steps` has the index of its window.
fn levels(steps: &[(usize, Nanos)]) -> Vec<Level> {
    let median = |steps: &[(usize, Nanos)]| quantile(steps.iter().map(|&(_, step)| step), 0.5);
    let differences = steps.windows(2).map(|pair| pair[0].1.abs_diff(pair[1].1));
    let noise = if steps.len() < MIN_WINDOWS_FOR_NOISE { 0 } else { quantile(differences, 0.5) };
    let (mut levels, mut rest) = (Vec::new(), steps);
    while !rest.is_empty() {
        let differs = |&count: &usize| {
            let level = median(&rest[..count]);
            let tolerance =
                noise.saturating_mul(NOISE_FACTOR).max((level as f64 * MIN_CHANGE) as Nanos);
            rest[count].1.abs_diff(level) > tolerance
        };
        let count = (1..rest.len()).find(differs).unwrap_or(rest.len());
        let (first, last) = (rest[0].0, rest[count - 1].0);
        levels.push(Level { first, last, count, step_ns: median(&rest[..count]) });
        rest = &rest[count..];
    }
    levels
}

#[cfg(test)]
mod tests {
    use super::*;

    fn starts(steps: &[Nanos]) -> Vec<usize> {
        let levels = levels(&Vec::from_iter(steps.iter().copied().enumerate()));
        levels.iter().map(|level| level.first).collect()
    }

    #[test]
    fn a_change_that_lasts_and_one_that_does_not_are_both_found() {
        assert_eq!(starts(&[100, 101, 99, 100, 130, 131, 129, 130]), [0, 4]);
        assert_eq!(starts(&[100, 101, 99, 180, 100, 101, 100]), [0, 3, 4]);
        assert_eq!(starts(&[100, 130]), [0, 1]);
    }

    #[test]
    fn noise_is_no_change_and_a_slow_drift_becomes_one() {
        assert_eq!(starts(&[100, 112, 95, 108, 97, 110, 94]), [0]);
        assert_eq!(starts(&Vec::from_iter((0..30).map(|window| 1000 + 5 * window))), [0, 20]);
        assert!(starts(&[]).is_empty());
    }
}
