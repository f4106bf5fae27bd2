//! The time of kernels added up by their class.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use super::sums::{JobSums, WorkSum};
use crate::analysis::statistics::saturating_sum;
use crate::analysis::tables::kernel_classes::KernelClass;
use crate::trace::activity::{Nanos, WorkKind};

/// All the kernels of one class. The names of the fields are keys of `--json`.
#[derive(Debug, Serialize)]
pub struct ClassTotal {
    pub class: KernelClass,
    pub count: u64,
    pub total_ns: Nanos,
    /// This is the class's part of the time of all kernels.
    pub share: f64,
    /// This is true if the figures are scaled up from sampled replays.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_estimate: bool,
}

/// Returns the classes with the most time first.
pub fn class_totals(job: &JobSums) -> Vec<ClassTotal> {
    let mut sums = BTreeMap::<_, WorkSum>::new();
    for (key, &sum) in &job.sums.works {
        if job.work_types[key.work_type as usize].kind == WorkKind::Kernel {
            sums.entry(key.class).or_default().add(sum);
        }
    }
    let all = saturating_sum(sums.values().map(|sum| sum.time)).max(1) as f64;
    let total = |(class, WorkSum { time, count, is_estimate, .. })| ClassTotal {
        class,
        count,
        total_ns: time,
        share: time as f64 / all,
        is_estimate,
    };
    let mut totals = Vec::from_iter(sums.into_iter().map(total));
    totals.sort_by_key(|total| Reverse(total.total_ns));
    totals
}
