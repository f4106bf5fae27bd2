//! Kernels added up by name, and copies by direction. The names of the fields are keys of `--json`.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use super::sums::{JobSums, WorkSum, longest_by_name};
use crate::analysis::kernels::metrics::sums::MetricSum;
use crate::analysis::kernels::metrics::verdict::KernelMetrics;
use crate::analysis::short_names::ShortNames;
use crate::trace::activity::{Name, Nanos, WorkKind};

/// All the runs of one kernel.
#[derive(Debug, Serialize)]
pub struct KernelTotal {
    pub name: Name,
    #[serde(skip)]
    pub short_name: String,
    pub count: u64,
    pub total_ns: Nanos,
    pub mean_ns: Nanos,
    /// This is true if the figures are scaled up from sampled replays.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_estimate: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metrics: Option<KernelMetrics>,
}

/// All the copies in one direction.
#[derive(Debug, Serialize)]
pub struct CopyTotal {
    pub direction: &'static str,
    pub count: u64,
    pub bytes: Option<u64>,
    pub total_ns: Nanos,
    /// This is true if the figures are scaled up from sampled replays.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_estimate: bool,
}

/// Returns the `top` kernels with the most time.
pub fn kernel_totals(job: &JobSums, top: usize) -> Vec<KernelTotal> {
    let kernels = job.works_by_type().filter(|(work_type, _)| work_type.kind == WorkKind::Kernel);
    let kernels = longest_by_name(kernels.map(|(work_type, sum)| (&work_type.name, sum)), top);
    let names = ShortNames::new(kernels.iter().map(|&(name, _)| name));
    let total = |(name, WorkSum { time, count, is_estimate, .. }): (&Name, WorkSum)| KernelTotal {
        name: name.clone(),
        short_name: names.get(name),
        count,
        total_ns: time,
        mean_ns: time / count,
        is_estimate,
        metrics: job.sums.metrics.by_kernel.get(name).and_then(MetricSum::metrics),
    };
    kernels.into_iter().map(total).collect()
}

/// Returns the directions with the most time first.
pub fn copy_totals(job: &JobSums) -> Vec<CopyTotal> {
    let mut sums = BTreeMap::<_, WorkSum>::new();
    for (work_type, sum) in job.works_by_type() {
        if let WorkKind::Copy(direction) = work_type.kind {
            sums.entry(direction.name()).or_default().add(sum);
        }
    }
    let total = |(direction, WorkSum { time, count, bytes, is_estimate })| CopyTotal {
        direction,
        count,
        bytes,
        total_ns: time,
        is_estimate,
    };
    let mut totals = Vec::from_iter(sums.into_iter().map(total));
    totals.sort_by_key(|total| Reverse(total.total_ns));
    totals
}
