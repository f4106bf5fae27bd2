//! The tables of a report, in the order in which it shows them.

use std::cmp::Reverse;
use std::collections::HashMap;

use gpufetto::command_line::reading::{IdleTotal, RangeTotal, Report, Totals};
use gpufetto::command_line::text;
use gpufetto::command_line::text::{moment, nanos};

use super::sampling::marked;
use super::table::{Table, largest_in_order, share};
use super::{collectives, counters, idle_lines, kernels, lines, memory, run};

/// With no finding, the GPU's own work is what there is to look at.
const NO_FINDING: &str = "none";
/// A GPU at its power limit gets this table even though it has no such finding.
const THROTTLED: &str = "throttled";
/// The samples of the host get their table if they explain much, whatever the findings are.
const SAMPLED: &str = "sampled";
/// Kernel metrics were asked for when the trace was recorded, so they are always printed.
const ALWAYS: &str = "always";
/// All the findings about slow kernels bear on the same tables.
const SLOW_KERNELS: &str = "slow kernels";
const ABOUT_KERNELS: [&str; 6] = [
    "unfused_attention",
    "layout_change",
    "no_tensor_cores",
    "misaligned",
    "memory_bound",
    "underfilled",
];

/// A table, and the kinds of finding that it bears on.
type Section = (Table, &'static [&'static str]);

/// Returns the tables that have rows. Each shows at most `top` processes, GPUs or streams. Unless
/// `all` is set, those are left out that bear on none of the findings.
pub fn report_tables(report: &Report, top: usize, all: bool) -> Vec<Table> {
    const RANKS: &[&str] =
        &["exposed_communication", "straggler", "rotating_straggler", "missing_rank"];
    const STALLS: &[&str] = &["host_stall", "input_stall"];
    const UNEXPLAINED: &[&str] = &["held_back", "slow_call"];
    const MEMORY: &[&str] = &["out_of_memory", "memory_growth", "allocator_retries"];
    let totals = &report.steady;
    let [stragglers, collectives] = collectives::tables(report, top);
    let [power, activity, nvlink] = counters::tables(report, top);
    let [bounds_of_kernels, bounds_of_lines] = kernels::bounds(totals);
    let gpus = totals.gpus.iter().take(top).map(|gpu| idle_time(format!("GPU {}", gpu.gpu), gpu));
    let mut sections: Vec<Section> = vec![
        (run::slow_steps(report, top), &["slow_steps"]),
        (run::critical_path(report, top), &[]),
        (stragglers, RANKS),
        (collectives, RANKS),
    ];
    sections.extend(memory::tables(report, top).map(|table| (table, MEMORY)));
    sections.extend(gpus.map(|table| (table, &[][..])));
    sections.extend([
        (power, &[THROTTLED][..]),
        (activity, &[]),
        (nvlink, RANKS),
        (idle_lines::table(totals), &[SAMPLED]),
        (wakers(totals), STALLS),
        (gaps(totals), UNEXPLAINED),
        (syncs(totals, top), &["synchronization"]),
        (kernels::classes(totals), &[NO_FINDING, SLOW_KERNELS]),
        (kernels::throughput(report, top), &[NO_FINDING, SLOW_KERNELS]),
        (lines::table(totals), &[NO_FINDING, SLOW_KERNELS, "launch_bound"]),
        (ranges(totals, top), &[]),
        (operators(totals), &[]),
        (kernels::shapes(totals, top), &["misaligned", "no_tensor_cores"]),
        (
            kernels::top_kernels(totals),
            if totals.stacks.is_empty() {
                &[NO_FINDING, SLOW_KERNELS, "launch_bound", "short_gaps"]
            } else {
                &["short_gaps"]
            },
        ),
        (bounds_of_kernels, &[ALWAYS]),
        (bounds_of_lines, &[ALWAYS]),
        (copies(totals), &["pageable_copy", "exposed_copy"]),
        (communication(report, top), &[]),
        (launch_delay(report, top), &[]),
    ]);
    sections.extend(streams(totals, top).into_iter().map(|table| (table, &[][..])));

    let mut kinds = Vec::from_iter(report.findings.iter().map(|finding| finding.kind));
    if kinds.is_empty() {
        kinds.push(NO_FINDING);
    }
    kinds.push(ALWAYS);
    if report.findings.iter().any(|finding| ABOUT_KERNELS.contains(&finding.kind)) {
        kinds.push(SLOW_KERNELS);
    }
    if report.counters.iter().any(|counters| counters.throttling.is_some()) {
        kinds.push(THROTTLED);
    }
    if idle_lines::explains_much(totals) {
        kinds.push(SAMPLED);
    }
    sections.retain(|(_, bears_on)| all || bears_on.iter().any(|kind| kinds.contains(kind)));
    let mut tables = vec![run::steps(report, top), run::latencies(report, top, all)];
    tables.extend(sections.into_iter().map(|(table, _)| table));
    tables.retain(|table| !table.rows.is_empty());
    tables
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
fn streams(totals: &Totals, top: usize) -> Vec<Table> {
    let mut streams_by_gpu = HashMap::<u32, usize>::new();
    for stream in &totals.streams {
        *streams_by_gpu.entry(stream.gpu).or_default() += 1;
    }
    let shown = totals.streams.iter().filter(|stream| streams_by_gpu[&stream.gpu] > 1).take(top);
    let table = |total: &IdleTotal| {
        let process = text::process(total.rank, total.pid.unwrap_or(0));
        idle_time(
            format!("GPU {}, stream {} of {process}", total.gpu, total.stream.unwrap_or(0)),
            total,
        )
    };
    shown.map(table).collect()
}

fn wakers(totals: &Totals) -> Table {
    let title = "Threads that the launching thread waited for while the GPU was idle";
    Table::new(title, ["idle", "GPU", "tid", "thread"], &totals.wakers, |waker| {
        [nanos(waker.ns), waker.gpu.to_string(), waker.tid.to_string(), text::name(&waker.name)]
    })
}

fn gaps(totals: &Totals) -> Table {
    Table::new("Longest gaps", ["time", "at", "GPU", "cause", "next kernel"], &totals.gaps, |gap| {
        let (length, start) = (nanos(gap.span.duration_ns), moment(gap.span.at_ns));
        [length, start, gap.gpu.to_string(), gap.cause.into(), gap.next_kernel.clone()]
    })
}

fn syncs(totals: &Totals, top: usize) -> Table {
    let functions = totals.syncs.iter();
    let mut sources = Vec::from_iter(
        functions.flat_map(|sync| sync.sources.iter().map(move |source| (&sync.name, source))),
    );
    sources.sort_by_key(|(_, source)| Reverse(source.cost.idle_after_ns));
    let header = ["idle after", "blocked", "count", "call, and where it was made"];
    Table::new("Synchronizations", header, sources.into_iter().take(top), |(function, source)| {
        let mut call = text::name(function);
        if let Some(gpu) = source.gpu {
            call += &format!(" for GPU {gpu}");
        }
        if let Some(line) = &source.source {
            call += &format!(" at {}", line.in_words());
        }
        if !source.short_range.is_empty() {
            call += &format!(" in {}", source.short_range);
        } else if let (None, Some(thread)) = (&source.source, &source.thread) {
            call += &format!(" on the thread {}", text::name(thread));
        }
        let cost = source.cost;
        [nanos(cost.idle_after_ns), nanos(cost.blocked_ns), cost.count.to_string(), call]
    })
}

/// A range has at least the time of any range inside it, so the longest ones still form a tree.
fn ranges(totals: &Totals, top: usize) -> Table {
    const ROWS_FOR_EACH_OF_TOP: usize = 3;
    const MAX_INDENT: usize = 16;
    let shown =
        largest_in_order(&totals.ranges, top.saturating_mul(ROWS_FOR_EACH_OF_TOP), |range| {
            range.gpu_ns
        });
    let cells = |range: &&RangeTotal| {
        let name = "  ".repeat(range.depth.min(MAX_INDENT)) + &text::name(&range.name);
        let total = marked(range.is_estimate, nanos(range.gpu_ns));
        let own = marked(range.is_self_estimate, nanos(range.self_ns));
        [total, own, marked(range.is_estimate, range.count), name]
    };
    Table::new("GPU time by range", ["total", "self", "count", "range"], &shown, cells)
        .with_bars(shown.iter().map(|range| range.gpu_ns))
}

fn operators(totals: &Totals) -> Table {
    let mut places_by_name = HashMap::<&str, usize>::new();
    for range in totals.ranges.iter().filter(|range| range.self_ns > 0) {
        *places_by_name.entry(&range.name).or_default() += 1;
    }
    // Unless some operator has two places in the tree of ranges, this would only repeat that tree.
    let has_two_places = |name: &str| places_by_name.get(name).is_some_and(|&places| places > 1);
    let adds_something = totals.operators.iter().any(|operator| has_two_places(&operator.name));
    let shown = if adds_something { &totals.operators[..] } else { &[] };
    Table::new("Top operators", ["total", "count", "innermost range"], shown, |operator| {
        let total = marked(operator.is_estimate, nanos(operator.gpu_ns));
        [total, marked(operator.is_estimate, operator.count), text::name(&operator.name)]
    })
}

fn copies(totals: &Totals) -> Table {
    Table::new(
        "Copies",
        ["total", "count", "size", "GB/s", "direction"],
        &totals.copies,
        |copies| {
            let rate_of = |bytes| format!("{:.1}", bytes as f64 / copies.total_ns.max(1) as f64);
            let (size, rate) = (
                copies.bytes.map_or("?".into(), text::size),
                copies.bytes.map_or("?".into(), rate_of),
            );
            let [total, count, size] = [nanos(copies.total_ns), copies.count.to_string(), size]
                .map(|figure| marked(copies.is_estimate, figure));
            [total, count, size, rate, copies.direction.into()]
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
            let [time, overlapped, share] =
                [nanos(total.total_ns), nanos(total.overlapped_ns), share]
                    .map(|figure| marked(total.is_estimate, figure));
            [time, overlapped, share, total.gpu.to_string()]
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
