//! Chooses the metrics of CUPTI's that stand for our counters on one chip.

use std::ffi::CStr;

use super::cupti::{Chip, CuptiError, MetricSet, PmSampling};
use crate::trace::activity::GpuCounter;

/// Each counter has the first of its metrics that the chip can collect in one pass together with
/// those of the counters before it. Turing has no such metric for its tensor cores.
const CANDIDATES: [(GpuCounter, &[&CStr]); 5] = [
    (
        GpuCounter::TensorPipe,
        &[c"sm__pipe_tensor_cycles_active_realtime.avg.pct_of_peak_sustained_elapsed"],
    ),
    (
        GpuCounter::DramThroughput,
        &[
            c"gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed",
            c"dram__throughput.avg.pct_of_peak_sustained_elapsed",
            c"dramc__throughput.avg.pct_of_peak_sustained_elapsed",
        ],
    ),
    (GpuCounter::IssueRate, &[c"sm__inst_executed_realtime.avg.pct_of_peak_sustained_elapsed"]),
    (GpuCounter::ActiveSms, &[c"sm__cycles_active.avg.pct_of_peak_sustained_elapsed"]),
    (
        GpuCounter::Occupancy,
        &[
            c"sm__warps_active_realtime.avg.pct_of_peak_sustained_elapsed",
            c"tpc__warps_active_shader_cs_realtime.avg.pct_of_peak_sustained_elapsed",
        ],
    ),
];

/// The counters that a chip has, and the metrics that give them in the same order.
pub struct ChosenMetrics<'a> {
    pub counters: Vec<GpuCounter>,
    pub set: MetricSet<'a>,
}

/// Returns as many of the counters as the chip can sample at once. Fails if it can sample none.
pub fn choose<'a>(cupti: &'a PmSampling, chip: &Chip) -> Result<ChosenMetrics<'a>, CuptiError> {
    let try_together = |metrics: &[(GpuCounter, &'static CStr)]| {
        let set = MetricSet::new(cupti, chip, metrics.iter().map(|&(_, name)| name))?;
        Ok(ChosenMetrics { counters: metrics.iter().map(|&(counter, _)| counter).collect(), set })
    };
    // Each try is slow, and on most chips the first one fits.
    let mut best = try_together(&CANDIDATES.map(|(counter, names)| (counter, names[0])));
    if best.as_ref().is_ok_and(|all| all.set.passes == 1) {
        return best;
    }
    let mut kept = Vec::new();
    for (counter, names) in CANDIDATES {
        for &name in names {
            kept.push((counter, name));
            if let Ok(chosen) = try_together(&kept)
                && chosen.set.passes == 1
            {
                best = Ok(chosen);
                break;
            }
            kept.pop();
        }
    }
    best
}
