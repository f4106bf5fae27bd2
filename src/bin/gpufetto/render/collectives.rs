//! The tables of collectives, and of the ranks that are late for them.

use gpufetto::command_line::reading::Report;
use gpufetto::command_line::text;
use gpufetto::command_line::text::nanos;

use super::sampling::marked;
use super::table::Table;

const UNKNOWN: &str = "?";

pub fn tables(report: &Report, top: usize) -> [Table; 2] {
    [stragglers(report, top), totals(report, top)]
}

fn stragglers(report: &Report, top: usize) -> Table {
    let header = ["cost", "late by", "how often", "rank and cause"];
    Table::new("Stragglers", header, report.stragglers.iter().take(top), |straggler| {
        let (cause, lines) = (straggler.cause_in_words(), straggler.lines_in_words());
        let cause = format!("{}: {cause}{lines}", straggler.worker.name());
        [nanos(straggler.cost_ns), nanos(straggler.late_ns), straggler.how_often(), cause]
    })
}

fn totals(report: &Report, top: usize) -> Table {
    let shown = || report.collectives.iter().take(top);
    let header = ["total", "count", "size", "waiting", "exposed", "GB/s", "bus GB/s", "operation"];
    Table::new("Collectives, summed over all ranks", header, shown(), |total| {
        let share = |part| text::percent(part as f64, total.total_ns as f64);
        let [rate, bus_rate] = [total.algorithm_gb_per_s, total.bus_gb_per_s]
            .map(|rate| rate.map_or(UNKNOWN.to_owned(), |rate| format!("{rate:.1}")));
        let place = if total.on_host { "on the host in" } else { "communicator" };
        let details = [
            Some(total.operation.to_owned()),
            total.data_type.as_deref().map(text::name),
            total.algorithm.as_deref().map(text::name),
            total.group_size.map(|size| text::count(size.into(), "rank", "ranks")),
            total.communicator.as_deref().map(|name| format!("{place} {}", text::name(name))),
        ];
        [
            marked(total.is_estimate, nanos(total.total_ns)),
            marked(total.is_estimate, total.count),
            total.bytes.map_or(UNKNOWN.to_owned(), text::size),
            if total.paired > 0 { share(total.wait_ns) } else { UNKNOWN.to_owned() },
            share(total.exposed_ns),
            rate,
            bus_rate,
            Vec::from_iter(details.into_iter().flatten()).join(", "),
        ]
    })
    .with_bars(shown().map(|total| total.total_ns))
}
