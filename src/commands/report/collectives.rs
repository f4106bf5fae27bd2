//! The tables of collectives, and of the ranks that are late for them.

use super::sections::{Section, time};
use crate::analysis::Report;
use crate::text::{self, percent};

pub fn sections(report: &Report, top: usize) -> [Section; 2] {
    [stragglers(report, top), totals(report, top)]
}

fn stragglers(report: &Report, top: usize) -> Section {
    let header = ["cost", "late by", "how often", "who, and why"];
    Section::new("Stragglers", header, report.stragglers.iter().take(top), |it| {
        let line = it.source.as_ref().map(|line| format!(", {}", line.in_words()));
        let who =
            format!("{}: {}{}", it.worker.name(), it.doing_in_words(), line.unwrap_or_default());
        [time(it.cost_ns), time(it.late_ns), it.how_often(), who]
    })
}

fn totals(report: &Report, top: usize) -> Section {
    let shown = || report.collectives.iter().take(top);
    let header = ["total", "count", "size", "waiting", "exposed", "GB/s", "bus GB/s", "operation"];
    Section::new("Collectives, of all ranks together", header, shown(), |it| {
        let known = |cell: Option<String>| cell.unwrap_or_else(|| "?".to_owned());
        let share = |part| percent(part as f64, it.total_ns as f64);
        let [rate, bus_rate] = [it.algorithm_gb_per_s, it.bus_gb_per_s]
            .map(|it| known(it.map(|rate| format!("{rate:.1}"))));
        let details = [
            Some(it.operation.to_owned()),
            it.data_type.as_deref().map(text::name),
            it.algorithm.as_deref().map(text::name),
            it.group_size.map(|size| text::count(size.into(), "rank", "ranks")),
            it.communicator.as_deref().map(|name| format!("communicator {}", text::name(name))),
        ];
        [
            time(it.total_ns),
            it.count.to_string(),
            known(it.bytes.map(text::size)),
            known((it.paired > 0).then(|| share(it.wait_ns))),
            share(it.exposed_ns),
            rate,
            bus_rate,
            Vec::from_iter(details.into_iter().flatten()).join(", "),
        ]
    })
    .with_bars(shown().map(|it| it.total_ns))
}
