//! A report's figures as tables of words, which the terminal and the page share.

use std::cmp::Reverse;

use super::{collectives, counters};
use crate::analysis::{LaneIdle, LineTotal, RangeTotal, Report, StepTimes};
use crate::text::{self, moment, percent};

/// Every cell is printable. The last column holds names.
pub struct Section {
    pub title: String,
    pub header: Vec<&'static str>,
    pub rows: Vec<Vec<String>>,
    /// For each row, how much of a bar to draw beside it. Empty if the table has no bars.
    pub shares: Vec<f64>,
}

impl Section {
    pub fn new<T, const N: usize>(
        title: impl Into<String>,
        header: [&'static str; N],
        items: impl IntoIterator<Item = T>,
        cells: impl Fn(T) -> [String; N],
    ) -> Self {
        let rows = items.into_iter().map(|item| cells(item).into()).collect();
        Self { title: title.into(), header: header.into(), rows, shares: Vec::new() }
    }

    pub fn with_bars(self, values: impl Iterator<Item = u64>) -> Self {
        let values = Vec::from_iter(values);
        let most = values.iter().copied().max().unwrap_or(0).max(1) as f64;
        Self { shares: values.iter().map(|&value| value as f64 / most).collect(), ..self }
    }
}

pub fn time(nanos: u64) -> String {
    text::duration(nanos as f64)
}

fn share(part: u64, whole: u64) -> String {
    percent(part as f64, whole as f64)
}

/// Those that have rows, with at most `top` processes, GPUs or streams in each.
pub fn of_report(report: &Report, top: usize) -> Vec<Section> {
    let mut sections =
        vec![steps(report, top), slow_steps(report, top), critical_path(report, top)];
    sections.extend(collectives::sections(report, top));
    sections.extend(report.gpus.iter().take(top).map(|gpu| idle(format!("GPU {}", gpu.gpu), gpu)));
    sections.extend(counters::sections(report, top));
    sections.extend([wakers(report), gaps(report), syncs(report, top)]);
    sections.extend([lines(report), ranges(report, top), operators(report), shapes(report, top)]);
    sections.extend([kernels(report), copies(report)]);
    sections.extend([communication(report, top), launch_delay(report, top)]);
    // One stream on a GPU would only repeat the GPU's figures.
    let shares_gpu =
        |it: &&LaneIdle| report.streams.iter().filter(|other| other.gpu == it.gpu).nth(1).is_some();
    sections.extend(report.streams.iter().filter(shares_gpu).take(top).map(|lane| {
        let process = text::process(lane.rank, lane.pid.unwrap_or(0));
        idle(format!("GPU {}, stream {} of {process}", lane.gpu, lane.stream.unwrap_or(0)), lane)
    }));
    sections.retain(|section| !section.rows.is_empty());
    sections
}

/// The slowest if there are too many, in their own order.
pub fn shown_steps(report: &Report, top: usize) -> Vec<&StepTimes> {
    let mut indexes = Vec::from_iter(0..report.steps.len());
    indexes.sort_by_key(|&index| Reverse(report.steps[index].median_ns));
    indexes.truncate(top);
    indexes.sort();
    indexes.into_iter().map(|index| &report.steps[index]).collect()
}

fn steps(report: &Report, top: usize) -> Section {
    let header = ["median", "p10", "p90", "longest", "steps", "warm-up", "of, and found from"];
    Section::new("Steps", header, shown_steps(report, top), |steps| {
        let warm_up = match &steps.durations_ns[..steps.warm_up] {
            [] => "none".to_owned(),
            first => format!("{} in {}", first.len(), time(first.iter().sum())),
        };
        let source = steps
            .range
            .as_ref()
            .map_or("repeating kernels".into(), |it| format!("the range {}", text::name(it)));
        let [median, p10, p90, longest] =
            [steps.median_ns, steps.p10_ns, steps.p90_ns, steps.max_ns].map(time);
        let steady = (steps.count - steps.warm_up).to_string();
        [median, p10, p90, longest, steady, warm_up, format!("{}: {source}", steps.worker.name())]
    })
}

fn slow_steps(report: &Report, top: usize) -> Section {
    let mut slow = Vec::from_iter(
        report.steps.iter().flat_map(|steps| steps.outliers.iter().map(move |it| (steps, it))),
    );
    slow.sort_by_key(|(_, outlier)| Reverse(outlier.place.duration_ns));
    Section::new(
        "Slow steps",
        ["time", "at", "step", "of"],
        slow.into_iter().take(top),
        |(steps, it)| {
            [
                time(it.place.duration_ns),
                moment(it.place.at_ns),
                it.step.to_string(),
                steps.worker.name(),
            ]
        },
    )
}

fn critical_path(report: &Report, top: usize) -> Section {
    let title =
        if report.steps.is_empty() { "Critical path" } else { "Critical path of a typical step" };
    let header = ["compute", "communication", "copies", "host", "at", "of"];
    Section::new(title, header, report.critical_path.iter().take(top), |path| {
        let part = |nanos| format!("{} ({})", time(nanos), share(nanos, path.place.duration_ns));
        let [compute, communication, copies, host] =
            [path.compute_ns, path.communication_ns, path.copies_ns, path.host_ns].map(part);
        [compute, communication, copies, host, moment(path.place.at_ns), path.worker.name()]
    })
}

fn idle(name: String, lane: &LaneIdle) -> Section {
    let (idle, span) = (lane.idle_ns, lane.span_ns);
    let title = format!(
        "{name}: no kernel ran for {} of {} ({})",
        time(idle),
        time(span),
        share(idle, span)
    );
    Section::new(title, ["time", "share", "cause"], &lane.idle, |it| {
        [time(it.ns), share(it.ns, idle), it.cause.into()]
    })
    .with_bars(lane.idle.iter().map(|it| it.ns))
}

fn wakers(report: &Report) -> Section {
    Section::new("Who woke the late host", ["idle", "GPU", "tid", "thread"], &report.wakers, |it| {
        [time(it.ns), it.gpu.to_string(), it.tid.to_string(), text::name(&it.name)]
    })
}

fn gaps(report: &Report) -> Section {
    Section::new("Longest gaps", ["time", "at", "GPU", "cause", "before"], &report.gaps, |it| {
        let (length, at) = (time(it.place.duration_ns), moment(it.place.at_ns));
        [length, at, it.gpu.to_string(), it.cause.into(), it.next_kernel.clone()]
    })
}

fn syncs(report: &Report, top: usize) -> Section {
    let mut sources = Vec::from_iter(
        report.syncs.iter().flat_map(|sync| sync.sources.iter().map(move |it| (sync, it))),
    );
    sources.sort_by_key(|(_, source)| Reverse(source.cost.idle_after_ns));
    let header = ["idle after", "blocked", "count", "call, and where"];
    Section::new("Synchronizations", header, sources.into_iter().take(top), |(sync, source)| {
        let place = match (&*source.range, &source.thread) {
            ("", None) => String::new(),
            ("", Some(thread)) => format!(" on the thread {}", text::name(thread)),
            (range, _) => format!(" in {}", text::path(range)),
        };
        let line = source.source.as_ref().map(|it| format!(" at {}", it.in_words()));
        let cost = source.cost;
        [
            time(cost.idle_after_ns),
            time(cost.blocked_ns),
            cost.count.to_string(),
            text::name(&sync.name) + &line.unwrap_or_default() + &place,
        ]
    })
}

fn lines(report: &Report) -> Section {
    const LEAST_INSIDE: f64 = 0.03;
    let weight = |it: &LineTotal| it.cost.gpu_ns as f64 + it.cost.idle_after_ns as f64;
    let least = LEAST_INSIDE * report.stacks.iter().map(weight).sum::<f64>();
    let shown = || {
        report.stacks.iter().flat_map(|line| {
            let inside = line.inside.iter().filter(move |it| weight(it) >= least);
            [("", line)].into_iter().chain(inside.map(|it| ("  in ", it)))
        })
    };
    let header = ["total", "backward", "launches", "syncs", "idle after", "line"];
    Section::new("GPU time by line", header, shown(), |(indent, LineTotal { source, cost, .. })| {
        let [total, backward, idle] = [cost.gpu_ns, cost.backward_ns, cost.idle_after_ns].map(time);
        let [launches, syncs] = [cost.launches, cost.syncs].map(|count| count.to_string());
        [total, backward, launches, syncs, idle, indent.to_owned() + &source.in_words()]
    })
    .with_bars(shown().map(|(_, line)| line.cost.gpu_ns))
}

/// A range has at least the time of any inside it, so the longest ones form a tree.
fn ranges(report: &Report, top: usize) -> Section {
    const ROWS_PER_TOP: usize = 3;
    const DEEPEST_INDENT: usize = 16;
    let mut indexes = Vec::from_iter(0..report.ranges.len());
    indexes.sort_by_key(|&index| Reverse(report.ranges[index].gpu_ns));
    indexes.truncate(top.saturating_mul(ROWS_PER_TOP));
    indexes.sort();
    let shown = || indexes.iter().map(|&index| &report.ranges[index]);
    let cells = |range: &RangeTotal| {
        let name = "  ".repeat(range.depth.min(DEEPEST_INDENT)) + &text::name(&range.name);
        [time(range.gpu_ns), time(range.self_ns), range.count.to_string(), name]
    };
    Section::new("GPU time by range", ["total", "its own", "count", "range"], shown(), cells)
        .with_bars(shown().map(|range| range.gpu_ns))
}

fn operators(report: &Report) -> Section {
    // Where no name has two places in the tree, this would only repeat it.
    let places = |name| report.ranges.iter().filter(move |it| it.name == name && it.self_ns > 0);
    let is_new = report.operators.iter().any(|it| places(it.name.clone()).nth(1).is_some());
    let operators = report.operators.iter().filter(|_| is_new);
    Section::new("Top operators", ["total", "count", "innermost range"], operators, |it| {
        [time(it.gpu_ns), it.count.to_string(), text::name(&it.name)]
    })
}

fn shapes(report: &Report, top: usize) -> Section {
    let mut shapes = Vec::from_iter(
        report
            .operators
            .iter()
            .flat_map(|operator| operator.shapes.iter().map(move |it| (operator, it))),
    );
    shapes.sort_by_key(|(_, shape)| Reverse(shape.gpu_ns));
    let header = ["total", "calls", "TFLOP/s", "operator and inputs"];
    Section::new("Operators by shape", header, shapes.into_iter().take(top), |(operator, it)| {
        let mut last_type = "";
        let inputs = it.input_types.iter().zip(&it.input_shapes).map(|(dtype, shape)| {
            let dtype = if std::mem::replace(&mut last_type, dtype) == dtype { "" } else { dtype };
            format!("{dtype}{}", shape.as_ref().map_or("[…]".into(), |sizes| format!("{sizes:?}")))
        });
        let inputs = text::name(&Vec::from_iter(inputs).join(" "));
        let rate = it.flops_per_s.map(|rate| format!("{:.1}", rate / 1e12)).unwrap_or_default();
        [
            time(it.gpu_ns),
            it.calls.to_string(),
            rate,
            format!("{} {inputs}", text::name(&operator.name)),
        ]
    })
}

fn kernels(report: &Report) -> Section {
    Section::new("Top kernels", ["total", "count", "mean", "name"], &report.kernels, |it| {
        [time(it.total_ns), it.count.to_string(), time(it.mean_ns), it.short_name.clone()]
    })
    .with_bars(report.kernels.iter().map(|it| it.total_ns))
}

fn copies(report: &Report) -> Section {
    Section::new("Copies", ["total", "count", "size", "GB/s", "direction"], &report.copies, |it| {
        let size = it.bytes.map_or("?".into(), text::size);
        let rate = it
            .bytes
            .map_or("?".into(), |bytes| format!("{:.1}", bytes as f64 / it.total_ns.max(1) as f64));
        [time(it.total_ns), it.count.to_string(), size, rate, it.direction.into()]
    })
}

fn communication(report: &Report, top: usize) -> Section {
    let header = ["total", "beside compute", "share", "GPU"];
    Section::new("Communication", header, report.communication.iter().take(top), |it| {
        let share = format!("{:.2}%", 100.0 * it.overlapped_ns as f64 / it.total_ns as f64);
        [time(it.total_ns), time(it.overlapped_ns), share, it.gpu.to_string()]
    })
}

fn launch_delay(report: &Report, top: usize) -> Section {
    let header = ["median", "p99", "longest", "GPU"];
    Section::new("From launch to start", header, report.launch_delay.iter().take(top), |it| {
        let [median, p99, longest] =
            [it.median_ns, it.p99_ns, it.max_ns].map(|ns| text::duration(ns as f64));
        [median, p99, longest, it.gpu.to_string()]
    })
}
