//! The tables of GPU counters.

use gpufetto::command_line::model::{GpuCounter, Unit};
use gpufetto::command_line::reading::{CounterMeans, Report};
use gpufetto::command_line::text;

use super::table::{MISSING, Table};

const NVLINK: [GpuCounter; 2] = [GpuCounter::NvlinkSent, GpuCounter::NvlinkReceived];

pub fn tables(report: &Report, top: usize) -> [Table; 3] {
    let over = if report.steps.is_empty() { "" } else { " of a mean step" };
    let shown = || report.counters.iter().take(top);
    let header =
        ["energy", "power", "clock", "memory clock", "temperature", "throttled", "process"];
    let power = Table::new(format!("GPU power{over}"), header, shown(), |counters| {
        let [power, clock, memory_clock, temperature] = [
            GpuCounter::Power,
            GpuCounter::Clock,
            GpuCounter::MemoryClock,
            GpuCounter::Temperature,
        ]
        .map(|counter| cell(counters, counter));
        let throttled = match counters.main_throttle() {
            None => MISSING.to_owned(),
            Some((reason, percent)) if percent < 0.5 => cell(counters, reason),
            Some((reason, _)) => format!("{} {}", cell(counters, reason), reason_in_words(reason)),
        };
        let energy =
            counters.energy_j.map_or(MISSING.to_owned(), |joules| format!("{joules:.2} J"));
        [energy, power, clock, memory_clock, temperature, throttled, counters.worker.name()]
    });
    let header = ["busy", "SM", "tensor", "DRAM", "PCIe out", "PCIe in", "memory", "process"];
    let activity = Table::new(format!("GPU activity{over}"), header, shown(), |counters| {
        use GpuCounter::*;
        let [busy, sm, tensor, dram, sent, received, memory] =
            [Busy, SmActivity, TensorActivity, DramActivity, PcieSent, PcieReceived, MemoryUsed]
                .map(|counter| cell(counters, counter));
        [busy, sm, tensor, dram, sent, received, memory, counters.worker.name()]
    });
    let header = ["sent", "received", "process"];
    let is_used = |counters: &&CounterMeans| {
        NVLINK.iter().any(|rate| counters.means.get(rate).is_some_and(|&mean| mean > 0.0))
    };
    let nvlink = Table::new(format!("NVLink{over}"), header, shown().filter(is_used), |counters| {
        let [sent, received] = NVLINK.map(|counter| cell(counters, counter));
        [sent, received, counters.worker.name()]
    });
    [power, activity, nvlink]
}

fn reason_in_words(reason: GpuCounter) -> &'static str {
    match reason {
        GpuCounter::ThrottledByPower => "at power limit",
        GpuCounter::ThrottledByHeat => "by heat",
        _ => "by hardware",
    }
}

fn cell(counters: &CounterMeans, counter: GpuCounter) -> String {
    let Some(&mean) = counters.means.get(&counter) else { return MISSING.to_owned() };
    match counter.unit() {
        Unit::Watts => format!("{mean:.0} W"),
        Unit::Hertz => format!("{:.0} MHz", mean / 1e6),
        Unit::Celsius => format!("{mean:.0} °C"),
        Unit::Bytes => text::size(mean as u64),
        Unit::BytesPerSecond => text::size(mean as u64) + "/s",
        Unit::Percent => format!("{mean:.0}%"),
        Unit::Count => text::number(mean),
    }
}
