//! The tables of GPU counters.

use super::sections::Section;
use crate::analysis::{CounterMeans, Report};
use crate::text;
use crate::trace::activity::{GpuCounter, Unit};

pub fn sections(report: &Report, top: usize) -> [Section; 2] {
    let over = if report.steps.is_empty() { "" } else { " of a mean step" };
    let shown = || report.counters.iter().take(top);
    let header = ["energy", "power", "clock", "memory clock", "temperature", "throttled", "of"];
    let power = Section::new(format!("GPU power{over}"), header, shown(), |it| {
        let [power, clock, memory_clock, temperature] = [
            GpuCounter::Power,
            GpuCounter::Clock,
            GpuCounter::MemoryClock,
            GpuCounter::Temperature,
        ]
        .map(|counter| cell(it, counter));
        let throttled =
            it.main_throttle().map_or(MISSING.to_owned(), |(reason, _)| cell(it, reason));
        let energy = it.energy_j.map_or(MISSING.to_owned(), |joules| format!("{joules:.2} J"));
        [energy, power, clock, memory_clock, temperature, throttled, it.worker.name()]
    });
    let header = ["busy", "SM", "tensor", "DRAM", "PCIe out", "PCIe in", "memory", "of"];
    let activity = Section::new(format!("GPU activity{over}"), header, shown(), |it| {
        use GpuCounter::*;
        let [busy, sm, tensor, dram, sent, received, memory] =
            [Busy, SmActivity, TensorActivity, DramActivity, PcieSent, PcieReceived, MemoryUsed]
                .map(|counter| cell(it, counter));
        [busy, sm, tensor, dram, sent, received, memory, it.worker.name()]
    });
    [power, activity]
}

const MISSING: &str = "-";

fn cell(counters: &CounterMeans, counter: GpuCounter) -> String {
    let Some(&mean) = counters.means.get(&counter) else { return MISSING.to_owned() };
    match counter.unit() {
        Unit::Watts => format!("{mean:.0} W"),
        Unit::Hertz => format!("{:.0} MHz", mean / 1e6),
        Unit::Celsius => format!("{mean:.0} °C"),
        Unit::Bytes => text::size(mean as u64),
        Unit::BytesPerSecond => text::size(mean as u64) + "/s",
        Unit::Percent => format!("{mean:.0}%"),
    }
}
