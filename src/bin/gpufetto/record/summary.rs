//! Prints the summary with which `record` ends: counts, losses, how busy the GPU was, and the top
//! kernels.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::io;

use gpufetto::command_line::model::{Count, Counts, GraphNames, PROFILER_API};
use gpufetto::command_line::reading::ShortNames;
use gpufetto::command_line::recorder::{CollectedRecordings, CollectedTrace, StopCause, Summary};
use gpufetto::command_line::text;
use gpufetto::command_line::text::aligned;

use crate::cli::RecordingArgs;
use crate::say;

const TOP_KERNELS: usize = 5;
/// `graphs=sampled` is not suggested for fewer graph nodes, since recording them costs only about a
/// millisecond.
const GRAPH_NODES_TO_MATTER: u64 = 2000;

/// What `record` itself knows about a recording, in addition to what the processes have sent.
#[derive(Clone, Copy)]
pub struct RecordingContext {
    pub has_program: bool,
    /// Whether the program ended before `--delay` was over.
    pub ended_before_start: bool,
    /// Whether some process that the user asked for could not be recorded.
    pub has_unrecorded_target: bool,
}

/// Finishes the file with its note on losses, and prints the summary. Returns whether there is a
/// trace.
pub fn print(
    trace: &mut CollectedTrace,
    recordings: &CollectedRecordings,
    args: &RecordingArgs,
    context: RecordingContext,
) -> io::Result<bool> {
    let is_at_limit = matches!(trace.file.stopped(), Some(StopCause::AtSizeLimit));
    let may_lack_more = print_unfinished(recordings, is_at_limit) || context.has_unrecorded_target;
    let (totals, processes) = finish(trace, recordings);
    if !trace.is_published && totals.lost() == 0 {
        say!("{}", why_no_file(recordings, args, context));
        return Ok(false);
    }
    print_counts(&totals, processes, may_lack_more);
    print_work(&recordings.summaries);
    suggest_sampling(&recordings.summaries, &totals, args);
    say!("{}", publish(trace)?);
    Ok(trace.is_published)
}

/// Does what [`print`] does in one line, for one of many windows.
pub fn print_briefly(
    trace: &mut CollectedTrace,
    recordings: &CollectedRecordings,
) -> io::Result<bool> {
    let is_at_limit = matches!(trace.file.stopped(), Some(StopCause::AtSizeLimit));
    let may_lack_more = print_unfinished(recordings, is_at_limit);
    let (totals, _) = finish(trace, recordings);
    if trace.is_published {
        let verdict =
            text::verdict(&totals, may_lack_more || totals[Count::LaunchesWithoutWork] > 0);
        say!("{}: {}; {verdict}", publish(trace)?, text::kinds(&totals));
    }
    Ok(trace.is_published)
}

/// Prints the summary of all that went into a ring, of which its files have only a part.
pub fn print_totals(recordings: &CollectedRecordings, context: RecordingContext) {
    let may_lack_more = print_unfinished(recordings, false) || context.has_unrecorded_target;
    let (totals, processes) = add_up(recordings.summaries.iter().map(Summary::totals));
    print_counts(&totals, processes, may_lack_more);
    print_work(&recordings.summaries);
}

pub fn totals(recordings: &CollectedRecordings) -> Counts {
    add_up(recordings.summaries.iter().map(Summary::totals)).0
}

pub fn why_no_file(
    recordings: &CollectedRecordings,
    args: &RecordingArgs,
    context: RecordingContext,
) -> String {
    let why = why_empty(&recordings.summaries, &totals(recordings), args, context);
    format!("nothing was recorded, so no file was written: {why}")
}

/// Names the recordings that did not end as they should, and returns whether there are any. A
/// process that we disconnected at the size limit cannot send its last summary, and is not named.
fn print_unfinished(recordings: &CollectedRecordings, is_at_limit: bool) -> bool {
    let CollectedRecordings { summaries, cut_off, has_missed_process } = recordings;
    for pid in cut_off {
        say!("{pid} did not end its recording in time, so its last records are missing");
    }
    let mut unended = Vec::new();
    for summary in summaries {
        if summary.is_running && !is_at_limit && !cut_off.contains(&summary.pid) {
            unended.push(summary.pid);
        }
    }
    print_unended(&unended);
    let has_missed_process = *has_missed_process && !is_at_limit;
    if has_missed_process {
        say!("a process began a recording, and none of it has arrived");
    }
    has_missed_process || !cut_off.is_empty() || !unended.is_empty()
}

/// Ends the file with its note on losses. Returns the totals with those losses, and how many
/// recordings have records.
fn finish(trace: &mut CollectedTrace, recordings: &CollectedRecordings) -> (Counts, usize) {
    let summaries = &recordings.summaries;
    let (mut totals, processes) = add_up(summaries.iter().map(Summary::totals));
    trace.file.finish(&mut totals, summaries.iter().filter_map(|it| it.records_end).max());
    (totals, processes)
}

/// Gives the file its name for good, and returns the line that says so.
fn publish(CollectedTrace { file, is_published, .. }: &mut CollectedTrace) -> io::Result<String> {
    if *is_published {
        file.output.publish()?;
    }
    let path = file.output.name().display();
    let size = text::size(file.written().bytes);
    Ok(match file.stopped() {
        _ if !*is_published => format!("no record could be written, so there is no new {path}"),
        None => format!("wrote {path} ({size})"),
        Some(StopCause::AtSizeLimit) => {
            format!("wrote {path} ({size}), which ends where --max-size was reached")
        }
        Some(StopCause::Failed(error)) => {
            format!("wrote {path} ({size}), which ends early: {error}")
        }
    })
}

/// Prints the warnings that processes could not print themselves, except those already `printed`.
pub fn print_dropped_warnings(summaries: &[Summary], mut printed: BTreeSet<String>) {
    for summary in summaries.iter().filter(|summary| summary.has_dropped_warning) {
        for warning in &summary.warnings {
            if printed.insert(warning.clone()) {
                say!("pid {}: {}", summary.pid, text::printable(warning));
            }
        }
    }
}

/// Warns that the recordings of the processes `pids` have no end.
pub fn print_unended(pids: &[u32]) {
    if !pids.is_empty() {
        say!(
            "the recording of pid {} has no end, so its last records may be missing: the process \
             was killed, ran another program, or was still running",
            text::list(&Vec::from_iter(pids.iter().map(u32::to_string)))
        );
    }
}

/// Returns whether `record` should fail because some process refused the session.
///
/// A gap, such as a missing vendor's library, counts only if there is no program and no work was
/// recorded. A program that ran untraced for that reason keeps its own status.
pub fn was_refused(totals: &Counts, has_program: bool) -> bool {
    totals[Count::Refusals] > 0 || !has_program && totals.works() == 0 && totals[Count::Gaps] > 0
}

/// Returns the totals of some recordings, and how many of them have records.
pub fn add_up(recordings: impl IntoIterator<Item = Counts>) -> (Counts, usize) {
    let (mut totals, mut processes) = (Counts::default(), 0);
    for counts in recordings {
        totals += &counts;
        processes += usize::from(counts[Count::Written] > 0);
    }
    (totals, processes)
}

/// Prints how busy the GPU was, the top kernels, and which counters were missing.
pub fn print_work(summaries: &[Summary]) {
    let (busy, span) = summaries.iter().fold((0.0, 0.0), |(busy, span), summary| {
        (busy + summary.busy_nanos as f64, span + summary.span_nanos as f64)
    });
    if span > 0.0 {
        let share = text::percent(busy, span);
        say!(
            "the GPU was busy {share} of the time from its first kernel to its last{}",
            top_kernels(summaries)
        );
    }
    if has_sampled_graphs(summaries) {
        say!(
            "these figures have the kernels of only some replays of graphs; `gpufetto report` \
             estimates them for all"
        );
    }
    let notices = summaries.iter().filter_map(|summary| summary.counters_missing.as_ref());
    for notice in BTreeSet::from_iter(notices) {
        say!("{}", text::printable(notice));
    }
}

fn graph_nodes(summaries: &[Summary]) -> u64 {
    summaries.iter().fold(0, |sum, summary| summary.graph_nodes.saturating_add(sum))
}

/// Returns whether the recordings have both the nodes of graphs and whole replays.
fn has_sampled_graphs(summaries: &[Summary]) -> bool {
    let mut top_kernels = summaries.iter().flat_map(|summary| &summary.top_kernels);
    graph_nodes(summaries) > 0 && top_kernels.any(|kernel| GraphNames::is_one(&kernel.name))
}

/// Suggests `graphs=sampled` if most kernels were nodes of CUDA graphs.
pub fn suggest_sampling(summaries: &[Summary], totals: &Counts, args: &RecordingArgs) {
    const SETTING: &str = "graphs=sampled";
    let nodes = graph_nodes(summaries);
    let kernels = totals[Count::Kernels].max(nodes);
    let knows_setting =
        has_sampled_graphs(summaries) || args.settings.set.iter().any(|setting| setting == SETTING);
    if nodes >= GRAPH_NODES_TO_MATTER && nodes > kernels / 2 && !knows_setting {
        say!(
            "{} of the kernels were nodes of CUDA graphs. `--set {SETTING}` costs far less, by \
             recording the nodes of only a few replays",
            text::percent(nodes as f64, kernels as f64)
        );
    }
}

pub fn print_counts(totals: &Counts, processes: usize, may_lack_more: bool) {
    let processes = if processes <= 1 { String::new() } else { format!("{processes} processes: ") };
    let lacking = totals[Count::LaunchesWithoutWork];
    let verdict = text::verdict(totals, may_lack_more || lacking > 0);
    say!("{processes}{}; {verdict}", text::kinds(totals));
    if totals[Count::Unfinished] > 0 {
        say!("{} of them had not finished when the recording ended", totals[Count::Unfinished]);
    }
    if lacking > 0 {
        say!("{} no work in the trace", text::count(lacking as f64, "launch has", "launches have"));
    }
}

/// Returns the likeliest reason for which nothing was recorded.
fn why_empty(
    summaries: &[Summary],
    totals: &Counts,
    args: &RecordingArgs,
    RecordingContext { has_program, ended_before_start, .. }: RecordingContext,
) -> String {
    match &args.capture_range {
        _ if ended_before_start && has_program => {
            "the program ended before --delay was over".to_owned()
        }
        _ if totals[Count::Refusals] > 0 => {
            "recording was refused, for the reason above".to_owned()
        }
        _ if summaries.is_empty() && !has_program => "no process joined the recording".to_owned(),
        _ if summaries.is_empty() => {
            "no process started CUDA, HIP or Level Zero while recording was on. A container \
            or sudo in the command hides it from us, and so do some builds of HIP; `gpufetto \
            doctor` checks this machine"
                .to_owned()
        }
        _ if totals[Count::VendorLossUnknown] > 0 => {
            "the vendor handed over no record, and could not say whether it lost any".to_owned()
        }
        Some(name) if name == PROFILER_API => "cudaProfilerStart was not called".to_owned(),
        Some(name) => format!("no range named `{name}` was opened"),
        None => {
            "the program started its GPU runtime, but no work was seen; any reason is given above"
                .to_owned()
        }
    }
}

/// Returns a table of the kernels that took the most time, as the end of a sentence.
fn top_kernels(summaries: &[Summary]) -> String {
    let mut by_name: BTreeMap<&str, (u64, u64)> = BTreeMap::new();
    for kernel in summaries.iter().flat_map(|summary| &summary.top_kernels) {
        let (nanos, count) = by_name.entry(&kernel.name).or_default();
        (*nanos, *count) = (nanos.saturating_add(kernel.nanos), *count + kernel.count);
    }
    let mut kernels = Vec::from_iter(by_name);
    kernels.sort_by_key(|&(_, totals)| Reverse(totals));
    kernels.truncate(TOP_KERNELS);
    let names = ShortNames::new(&Vec::from_iter(kernels.iter().map(|&(name, _)| name.into())));
    let rows = kernels.iter().map(|&(name, (nanos, count))| {
        vec![text::duration(nanos as f64), format!("{count}×"), names.get(name)]
    });
    match aligned(&Vec::from_iter(rows)).trim_end() {
        "" => String::new(),
        table => format!("; top kernels:\n{table}"),
    }
}
