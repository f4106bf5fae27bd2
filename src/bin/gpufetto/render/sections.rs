//! The tables of a report, in the order in which it shows them.

use std::cmp::Reverse;
use std::collections::HashMap;

use gpufetto::command_line::reading::{IdleTotal, LineTotal, RangeTotal, Report, StepTimes};
use gpufetto::command_line::text;
use gpufetto::command_line::text::{moment, nanos};

use super::table::Table;
use super::{collectives, counters};

pub const NO_FINDINGS: &str = "No findings: nothing keeps the GPU waiting for 5% of the time.";

/// Returns the tables that have rows. Each shows at most `top` processes, GPUs or streams.
pub fn report_tables(report: &Report, top: usize) -> Vec<Table> {
    let mut tables = vec![steps(report, top), slow_steps(report, top), critical_path(report, top)];
    tables.extend(collectives::tables(report, top));
    tables
        .extend(report.gpus.iter().take(top).map(|gpu| idle_time(format!("GPU {}", gpu.gpu), gpu)));
    tables.extend(counters::tables(report, top));
    tables.extend([wakers(report), gaps(report), syncs(report, top)]);
    tables.extend([lines(report), ranges(report, top), operators(report), shapes(report, top)]);
    tables.extend([kernels(report), copies(report)]);
    tables.extend([communication(report, top), launch_delay(report, top)]);
    tables.extend(streams(report, top));
    tables.retain(|table| !table.rows.is_empty());
    tables
}

/// Returns the steps of the `top` slowest workers, in the report's own order.
pub fn shown_steps(report: &Report, top: usize) -> Vec<&StepTimes> {
    largest_in_order(&report.steps, top, |steps| steps.median_ns)
}

/// Returns the `count` largest items, in the order that they have in `items`.
fn largest_in_order<T>(items: &[T], count: usize, size: impl Fn(&T) -> u64) -> Vec<&T> {
    let mut indexes = Vec::from_iter(0..items.len());
    indexes.sort_by_key(|&index| Reverse(size(&items[index])));
    indexes.truncate(count);
    indexes.sort();
    indexes.into_iter().map(|index| &items[index]).collect()
}

fn share(part: u64, whole: u64) -> String {
    text::percent(part as f64, whole as f64)
}

fn steps(report: &Report, top: usize) -> Table {
    let header = [
        "median",
        "p10",
        "p90",
        "longest",
        "steps",
        "warm-up",
        "process, and what marks its steps",
    ];
    Table::new("Steps", header, shown_steps(report, top), |steps| {
        let warm_up = match &steps.durations_ns[..steps.warm_up] {
            [] => "none".to_owned(),
            durations => format!("{} in {}", durations.len(), nanos(durations.iter().sum())),
        };
        let marker = match &steps.range {
            Some(range) => format!("the range {}", text::name(range)),
            None => "repeating kernels".to_owned(),
        };
        let [median, p10, p90, longest] =
            [steps.median_ns, steps.p10_ns, steps.p90_ns, steps.max_ns].map(nanos);
        let steady = (steps.count - steps.warm_up).to_string();
        [median, p10, p90, longest, steady, warm_up, format!("{}: {marker}", steps.worker.name())]
    })
}

fn slow_steps(report: &Report, top: usize) -> Table {
    let workers = report.steps.iter();
    let mut slow = Vec::from_iter(
        workers.flat_map(|steps| steps.outliers.iter().map(move |step| (steps.worker, step))),
    );
    slow.sort_by_key(|(_, step)| Reverse(step.span.duration_ns));
    Table::new(
        "Slow steps",
        ["time", "at", "step", "process"],
        slow.into_iter().take(top),
        |(worker, slow)| {
            [
                nanos(slow.span.duration_ns),
                moment(slow.span.at_ns),
                slow.step.to_string(),
                worker.name(),
            ]
        },
    )
}

fn critical_path(report: &Report, top: usize) -> Table {
    let title =
        if report.steps.is_empty() { "Critical path" } else { "Critical path of a typical step" };
    let header = ["compute", "communication", "copies", "host", "at", "process"];
    Table::new(title, header, report.critical_path.iter().take(top), |path| {
        let part = |time| format!("{} ({})", nanos(time), share(time, path.span.duration_ns));
        let [compute, communication, copies, host] =
            [path.compute_ns, path.communication_ns, path.copies_ns, path.host_ns].map(part);
        [compute, communication, copies, host, moment(path.span.at_ns), path.worker.name()]
    })
}

fn idle_time(name: String, total: &IdleTotal) -> Table {
    let (idle, span) = (total.idle_ns, total.span_ns);
    let title = format!(
        "{name}: no kernel ran for {} of {} ({})",
        nanos(idle),
        nanos(span),
        share(idle, span)
    );
    Table::new(title, ["time", "share", "cause"], &total.idle, |part| {
        [nanos(part.ns), share(part.ns, idle), part.cause.into()]
    })
    .with_bars(total.idle.iter().map(|part| part.ns))
}

/// A GPU's only stream would just repeat the GPU's figures, so it is left out.
fn streams(report: &Report, top: usize) -> Vec<Table> {
    let mut streams_by_gpu = HashMap::<u32, usize>::new();
    for stream in &report.streams {
        *streams_by_gpu.entry(stream.gpu).or_default() += 1;
    }
    let shown = report.streams.iter().filter(|stream| streams_by_gpu[&stream.gpu] > 1).take(top);
    let table = |total: &IdleTotal| {
        let process = text::process(total.rank, total.pid.unwrap_or(0));
        idle_time(
            format!("GPU {}, stream {} of {process}", total.gpu, total.stream.unwrap_or(0)),
            total,
        )
    };
    shown.map(table).collect()
}

fn wakers(report: &Report) -> Table {
    let title = "Threads that the launching thread waited for while the GPU was idle";
    Table::new(title, ["idle", "GPU", "tid", "thread"], &report.wakers, |waker| {
        [nanos(waker.ns), waker.gpu.to_string(), waker.tid.to_string(), text::name(&waker.name)]
    })
}

fn gaps(report: &Report) -> Table {
    Table::new("Longest gaps", ["time", "at", "GPU", "cause", "next kernel"], &report.gaps, |gap| {
        let (length, start) = (nanos(gap.span.duration_ns), moment(gap.span.at_ns));
        [length, start, gap.gpu.to_string(), gap.cause.into(), gap.next_kernel.clone()]
    })
}

fn syncs(report: &Report, top: usize) -> Table {
    let functions = report.syncs.iter();
    let mut sources = Vec::from_iter(
        functions.flat_map(|sync| sync.sources.iter().map(move |source| (&sync.name, source))),
    );
    sources.sort_by_key(|(_, source)| Reverse(source.cost.idle_after_ns));
    let header = ["idle after", "blocked", "count", "call, and where it was made"];
    Table::new("Synchronizations", header, sources.into_iter().take(top), |(function, source)| {
        let mut call = text::name(function);
        if let Some(line) = &source.source {
            call += &format!(" at {}", line.in_words());
        }
        if !source.short_range.is_empty() {
            call += &format!(" in {}", source.short_range);
        } else if let Some(thread) = &source.thread {
            call += &format!(" on the thread {}", text::name(thread));
        }
        let cost = source.cost;
        [nanos(cost.idle_after_ns), nanos(cost.blocked_ns), cost.count.to_string(), call]
    })
}

fn lines(report: &Report) -> Table {
    // A library's line is shown under the user's only if it has this share of all the lines' time.
    const MIN_INNER_SHARE: f64 = 0.03;
    let weight = |line: &LineTotal| line.cost.gpu_ns as f64 + line.cost.idle_after_ns as f64;
    let min_inner_weight = MIN_INNER_SHARE * report.stacks.iter().map(weight).sum::<f64>();
    let mut shown = Vec::new();
    for line in &report.stacks {
        shown.push(("", line));
        let inner_lines = line.inside.iter().filter(|inner| weight(inner) >= min_inner_weight);
        shown.extend(inner_lines.map(|inner| ("  in ", inner)));
    }
    let header = ["total", "backward", "launches", "syncs", "idle after", "line"];
    Table::new("GPU time by line", header, &shown, |&(indent, LineTotal { source, cost, .. })| {
        let [total, backward, idle] =
            [cost.gpu_ns, cost.backward_ns, cost.idle_after_ns].map(nanos);
        let [launches, syncs] = [cost.launches, cost.syncs].map(|count| count.to_string());
        [total, backward, launches, syncs, idle, indent.to_owned() + &source.in_words()]
    })
    .with_bars(shown.iter().map(|(_, line)| line.cost.gpu_ns))
}

/// A range has at least the time of any range inside it, so the longest ones still form a tree.
fn ranges(report: &Report, top: usize) -> Table {
    const ROWS_FOR_EACH_OF_TOP: usize = 3;
    const MAX_INDENT: usize = 16;
    let shown =
        largest_in_order(&report.ranges, top.saturating_mul(ROWS_FOR_EACH_OF_TOP), |range| {
            range.gpu_ns
        });
    let cells = |range: &&RangeTotal| {
        let name = "  ".repeat(range.depth.min(MAX_INDENT)) + &text::name(&range.name);
        [nanos(range.gpu_ns), nanos(range.self_ns), range.count.to_string(), name]
    };
    Table::new("GPU time by range", ["total", "self", "count", "range"], &shown, cells)
        .with_bars(shown.iter().map(|range| range.gpu_ns))
}

fn operators(report: &Report) -> Table {
    let mut places_by_name = HashMap::<&str, usize>::new();
    for range in report.ranges.iter().filter(|range| range.self_ns > 0) {
        *places_by_name.entry(&range.name).or_default() += 1;
    }
    // Unless some operator has two places in the tree of ranges, this would only repeat that tree.
    let has_two_places = |name: &str| places_by_name.get(name).is_some_and(|&places| places > 1);
    let adds_something = report.operators.iter().any(|operator| has_two_places(&operator.name));
    let shown = if adds_something { &report.operators[..] } else { &[] };
    Table::new("Top operators", ["total", "count", "innermost range"], shown, |operator| {
        [nanos(operator.gpu_ns), operator.count.to_string(), text::name(&operator.name)]
    })
}

fn shapes(report: &Report, top: usize) -> Table {
    let operators = report.operators.iter();
    let mut shapes = Vec::from_iter(
        operators
            .flat_map(|operator| operator.shapes.iter().map(move |shape| (&operator.name, shape))),
    );
    shapes.sort_by_key(|(_, total)| Reverse(total.gpu_ns));
    let header = ["total", "calls", "TFLOP/s", "operator and inputs"];
    Table::new("Operators by shape", header, shapes.into_iter().take(top), |(operator, total)| {
        // A type is written only where it differs from that of the input before.
        let mut last_type = "";
        let inputs = total.input_types.iter().zip(&total.input_shapes).map(|(data_type, shape)| {
            let is_repeated = std::mem::replace(&mut last_type, data_type) == data_type;
            let sizes = shape.as_ref().map_or("[…]".into(), |sizes| format!("{sizes:?}"));
            if is_repeated { sizes } else { format!("{data_type}{sizes}") }
        });
        let inputs = text::name(&Vec::from_iter(inputs).join(" "));
        let rate = total.flops_per_s.map(|rate| format!("{:.1}", rate / 1e12)).unwrap_or_default();
        [
            nanos(total.gpu_ns),
            total.calls.to_string(),
            rate,
            format!("{} {inputs}", text::name(operator)),
        ]
    })
}

fn kernels(report: &Report) -> Table {
    Table::new("Top kernels", ["total", "count", "mean", "name"], &report.kernels, |kernel| {
        [
            nanos(kernel.total_ns),
            kernel.count.to_string(),
            nanos(kernel.mean_ns),
            kernel.short_name.clone(),
        ]
    })
    .with_bars(report.kernels.iter().map(|kernel| kernel.total_ns))
}

fn copies(report: &Report) -> Table {
    Table::new(
        "Copies",
        ["total", "count", "size", "GB/s", "direction"],
        &report.copies,
        |copies| {
            let rate_of = |bytes| format!("{:.1}", bytes as f64 / copies.total_ns.max(1) as f64);
            let (size, rate) = (
                copies.bytes.map_or("?".into(), text::size),
                copies.bytes.map_or("?".into(), rate_of),
            );
            [nanos(copies.total_ns), copies.count.to_string(), size, rate, copies.direction.into()]
        },
    )
}

fn communication(report: &Report, top: usize) -> Table {
    let header = ["total", "overlapped", "share", "GPU"];
    Table::new(
        "Communication, and its overlap with compute",
        header,
        report.communication.iter().take(top),
        |total| {
            let share =
                format!("{:.2}%", 100.0 * total.overlapped_ns as f64 / total.total_ns as f64);
            [nanos(total.total_ns), nanos(total.overlapped_ns), share, total.gpu.to_string()]
        },
    )
}

fn launch_delay(report: &Report, top: usize) -> Table {
    let header = ["median", "p99", "longest", "GPU"];
    Table::new(
        "Delay from a launch to the start of its kernel",
        header,
        report.launch_delay.iter().take(top),
        |delay| {
            let [median, p99, longest] = [delay.median_ns, delay.p99_ns, delay.max_ns]
                .map(|time| text::duration(time as f64));
            [median, p99, longest, delay.gpu.to_string()]
        },
    )
}
