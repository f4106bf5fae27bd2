//! Finds signs that a GPU's kernel metrics also hold the work of other processes.

use super::samples::{for_each_with_works, samples_of};
use crate::analysis::timeline::view::{View, WorkList};
use crate::text;
use crate::trace::activity::{GpuCounter, Nanos};

/// A sample that lies this far from all work in the trace should show an idle GPU.
const MARGIN: Nanos = 50_000;
const MIN_BUSY_PERCENT: f64 = 5.0;
/// Fewer such samples than this, or than this share of all, may be the driver's own work.
const MIN_STRAY_SAMPLES: usize = 10;
const MIN_STRAY_SHARE: f64 = 0.01;

/// Returns why the kernel metrics of `gpu` are in doubt, if it has any and they are.
pub fn sign_of_sharing(view: &View<'_>, gpu: &WorkList) -> Option<String> {
    let mut samples = samples_of(view.tables, gpu.gpu);
    if samples.is_empty() {
        return None;
    }
    let recorded = view.all_works(gpu).map(|work| work.time).reduce(|all, time| all.union(time))?;
    let counts = view.tables.gpus[&gpu.gpu].counters.get(&GpuCounter::Processes);
    let counts = counts.iter().flat_map(|series| &series.0);
    let counts = counts.filter(|(time, _)| (recorded.start..recorded.end).contains(time));
    let sign = match counts.map(|&(_, count)| count as usize).max() {
        Some(count @ 2..) => format!("{count} processes shared GPU {}", gpu.gpu),
        None if view.shared_gpu(gpu.gpu).is_some() => {
            format!("several traced processes used GPU {}", gpu.gpu)
        }
        // In a container, NVML may not count the processes outside it.
        _ => {
            samples.retain(|sample| sample.time.intersection(recorded) == sample.time);
            let mut stray = 0;
            for_each_with_works(
                &samples,
                view.all_works(gpu),
                MARGIN,
                |_| (),
                |sample, running| {
                    let [.., active_sms, _] = sample.values;
                    stray += usize::from(running.is_empty() && active_sms >= MIN_BUSY_PERCENT);
                },
            );
            if stray < MIN_STRAY_SAMPLES.max((MIN_STRAY_SHARE * samples.len() as f64) as usize) {
                return None;
            }
            let share = text::percent(stray as f64, samples.len() as f64);
            format!("in {share} of its samples, GPU {} ran work that is not in the trace", gpu.gpu)
        }
    };
    Some(format!("{sign}; kernel metrics cover a whole GPU, so they may mix in work of others"))
}
