//! The tables of how well the kernels use the GPU.

use std::cmp::Reverse;

use gpufetto::command_line::reading::{
    Bound, BoundChange, Figure, KernelClass, KernelMetrics, LineTotal, Report, Totals,
};
use gpufetto::command_line::text;
use gpufetto::command_line::text::nanos;

use super::lines::shown_lines;
use super::sampling::marked;
use super::table::{MISSING, Table};

/// A verdict that holds for less of the time than this says for how much it does.
const NEARLY_ALL: f64 = 0.9;

/// The table is empty if no kernel has a known class.
pub fn classes(totals: &Totals) -> Table {
    let is_any_known = totals.classes.iter().any(|it| it.class != KernelClass::Unknown);
    let shown = if is_any_known { &totals.classes[..] } else { &[] };
    let is_any_estimate = shown.iter().any(|class| class.is_estimate);
    Table::new("Kernel time by class", ["total", "share", "count", "class"], shown, |it| {
        [
            marked(it.is_estimate, nanos(it.total_ns)),
            marked(is_any_estimate, text::percent(it.share, 1.0)),
            marked(it.is_estimate, it.count),
            it.class.title().into(),
        ]
    })
    .with_bars(shown.iter().map(|class| class.total_ns))
}

pub fn top_kernels(totals: &Totals) -> Table {
    Table::new("Top kernels", ["total", "count", "mean", "name"], &totals.kernels, |kernel| {
        [
            marked(kernel.is_estimate, nanos(kernel.total_ns)),
            marked(kernel.is_estimate, kernel.count),
            marked(kernel.is_estimate, nanos(kernel.mean_ns)),
            kernel.short_name.clone(),
        ]
    })
    .with_bars(totals.kernels.iter().map(|kernel| kernel.total_ns))
}

pub fn throughput(report: &Report, top: usize) -> Table {
    let title = format!("Arithmetic{}", if report.steps.is_empty() { "" } else { " of the steps" });
    let header = ["TFLOP/s", "of peak", "products counted", "process"];
    Table::new(title, header, report.throughput.iter().take(top), |row| {
        [
            teraflops(Some(row.flops_per_s), row.is_upper_bound),
            share_of_peak(row.share_of_peak_flops, row.is_upper_bound),
            share_of_peak(Some(row.share_counted), false),
            row.worker.name(),
        ]
    })
}

pub fn shapes(totals: &Totals, top: usize) -> Table {
    let operators = totals.operators.iter();
    let mut shapes = Vec::from_iter(
        operators
            .flat_map(|operator| operator.shapes.iter().map(move |shape| (&operator.name, shape))),
    );
    shapes.sort_by_key(|(_, total)| Reverse(total.gpu_ns));
    let header = ["total", "calls", "TFLOP/s", "of peak", "of bandwidth", "operator and inputs"];
    Table::new("Operators by shape", header, shapes.into_iter().take(top), |(operator, total)| {
        // A type is written only where it differs from that of the input before.
        let mut last_type = "";
        let inputs = total.input_types.iter().zip(&total.input_shapes).map(|(data_type, shape)| {
            let is_repeated = std::mem::replace(&mut last_type, data_type) == data_type;
            let sizes = shape.as_ref().map_or("[…]".into(), |sizes| format!("{sizes:?}"));
            if is_repeated { sizes } else { format!("{data_type}{sizes}") }
        });
        let inputs = text::name(&Vec::from_iter(inputs).join(" "));
        [
            nanos(total.gpu_ns),
            total.calls.to_string(),
            teraflops(total.flops_per_s, total.is_upper_bound),
            share_of_peak(total.share_of_peak_flops, total.is_upper_bound),
            share_of_peak(total.share_of_peak_bandwidth, false),
            format!("{} {inputs}", text::name(operator)),
        ]
    })
}

/// Returns the tables of the kernel metrics, by kernel and by line.
pub fn bounds(totals: &Totals) -> [Table; 2] {
    let kernels = totals.kernels.iter();
    let kernels = kernels.filter_map(|it| {
        Some((marked(it.is_estimate, nanos(it.total_ns)), it.metrics?, it.short_name.clone()))
    });
    let line_row = |(indent, line): (&str, &LineTotal)| {
        let time = marked(line.cost.is_estimate, nanos(line.cost.gpu_ns));
        Some((time, line.metrics?, indent.to_owned() + &line.source.in_words()))
    };
    let lines = shown_lines(totals).into_iter().filter_map(line_row);
    [bounds_table("kernel", kernels), bounds_table("line", lines)]
}

fn bounds_table(
    subject: &'static str,
    rows: impl Iterator<Item = (String, KernelMetrics, String)>,
) -> Table {
    let title = format!("What bounds each {subject}, in percent of the GPU's peaks");
    let header = ["total", "tensor", "DRAM", "issue", "SMs", "occupancy", "bound by", subject];
    Table::new(title, header, rows, |(time, metrics, name)| {
        let [tensor, dram, issue, sms, occupancy] =
            metrics.figures.each().map(|figure| match figure {
                None => MISSING.to_owned(),
                Some(figure) if !figure.is_informative() => "?".to_owned(),
                Some(Figure { percent, error }) => format!("{percent:.0} ±{error:.0}"),
            });
        [time, tensor, dram, issue, sms, occupancy, verdict(&metrics), name]
    })
}

pub fn bound_changes(changes: &[BoundChange], top: usize) -> [Table; 2] {
    [("line", false), ("kernel", true)].map(|(subject, is_kernel)| {
        let rows = changes.iter().filter(|change| change.kernel.is_some() == is_kernel).take(top);
        let title = format!("Changes in what bounds a {subject}");
        Table::new(title, ["before", "after", subject], rows, |change| {
            let words = |side: Option<_>| side.as_ref().map_or("did not run".to_owned(), verdict);
            [words(change.before), words(change.after), change.short_name.clone()]
        })
    })
}

/// Returns words such as "memory 88%", or "tensor cores 91% for 60% of its time".
fn verdict(metrics: &KernelMetrics) -> String {
    let percent = metrics.of_peak.map_or(0.0, |figure| figure.percent);
    let verdict = match metrics.bound {
        Bound::TensorCores => format!("tensor cores {percent:.0}%"),
        Bound::Memory => format!("memory {percent:.0}%"),
        Bound::Instructions => format!("instructions {percent:.0}%"),
        Bound::Nothing => format!("nothing ({percent:.0}%)"),
        Bound::Unsure => return "unsure".to_owned(),
    };
    if metrics.share_of_time >= NEARLY_ALL {
        return verdict;
    }
    format!("{verdict} for {:.0}% of its time", 100.0 * metrics.share_of_time)
}

fn teraflops(rate: Option<f64>, is_upper_bound: bool) -> String {
    rate.map(|rate| format!("{}{:.1}", at_most(is_upper_bound), rate / 1e12)).unwrap_or_default()
}

fn share_of_peak(share: Option<f64>, is_upper_bound: bool) -> String {
    share.map(|it| format!("{}{:.0}%", at_most(is_upper_bound), 100.0 * it)).unwrap_or_default()
}

fn at_most(is_upper_bound: bool) -> &'static str {
    if is_upper_bound { "≤" } else { "" }
}
