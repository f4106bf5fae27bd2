//! Chooses what Perfetto's UI shows first: the zoom, the unfolded groups and the pinned tracks.
//!
//! A trace has no way to say this, so it goes into the parameters of the UI's address.

use gpufetto::command_line::model::Interval;
use gpufetto::command_line::reading::TraceOverview as Survey;
use serde_json::{Value, json};

use crate::report::TABLES;

/// The track of idle causes is left out above this limit or the next, because its query would hold
/// the page up for many seconds.
const MAX_WORKS_TO_EXPLAIN: u64 = 30_000;
const MAX_PACKETS_TO_EXPLAIN: u64 = 500_000;
/// Only this many GPUs get a track of idle causes.
const MAX_GPUS_TO_EXPLAIN: usize = 4;
/// More GPU rows than this push the processes off a laptop's screen.
const ROWS_ON_A_SCREEN: usize = 12;
/// In a system trace, the scheduler's folded groups and the UI's warning about gaps in scheduling
/// take up this many of those rows.
const ROWS_FOR_SCHEDULING: usize = 8;

/// Returns the parameters to add to the UI's address. A trace that gpufetto did not write gets
/// none.
pub fn parameters(survey: &Survey) -> Vec<(&'static str, String)> {
    if survey.contents.pids.is_empty() {
        return Vec::new();
    }
    let commands = [unfold(survey), explain_idle_time(survey), pin_distant_tracks(survey)].concat();
    let mut parameters = vec![("startupCommands", Value::from(commands).to_string())];
    if let Some(view) = zoom(survey) {
        parameters.extend([("visStart", view.start.to_string()), ("visEnd", view.end.to_string())]);
    }
    parameters
}

/// Returns the time span of the GPU's work, with a margin that shows its first launch. The span
/// stays inside the trace, because the UI ignores one that does not.
fn zoom(survey: &Survey) -> Option<Interval> {
    let (work, bounds) = survey.work_span.zip(survey.bounds)?;
    let margin = work.duration() / 25;
    let start = work.start.saturating_sub(margin).max(bounds.start);
    Some(Interval::new(start, work.end.saturating_add(margin).min(bounds.end)))
}

/// Returns the commands that fold the CPUs' groups, and unfold those of GPUs and traced processes.
fn unfold(survey: &Survey) -> Vec<Value> {
    let pids = Vec::from_iter(survey.contents.pids.iter().map(u32::to_string)).join("|");
    let ours = format!(r"^GPU( |$)|Hardware Queues|^Process counters$| ({pids})( \(|$)");
    vec![
        command("CollapseTracksByRegex", &["^CPU (Scheduling|Frequency)$", "name"]),
        command("ExpandTracksByRegex", &[&ours, "name"]),
    ]
}

/// Returns the commands that add the track "Why the GPU was idle" for each GPU.
fn explain_idle_time(survey: &Survey) -> Vec<Value> {
    if !(1..=MAX_WORKS_TO_EXPLAIN).contains(&survey.works)
        || survey.contents.packets > MAX_PACKETS_TO_EXPLAIN
    {
        return Vec::new();
    }
    let tracks = survey.gpus.iter().take(MAX_GPUS_TO_EXPLAIN).map(|gpu| {
        let which = if survey.gpus.len() > 1 { format!(" (GPU {gpu})") } else { String::new() };
        let query = format!(
            "SELECT ts, dur, cause AS name FROM gpufetto_idle WHERE stream IS NULL AND gpu = {gpu}"
        );
        command("AddDebugSliceTrack", &[&query, &format!("Why the GPU was idle{which}")])
    });
    [command("RunQuery", &[TABLES])].into_iter().chain(tracks).collect()
}

/// Returns a command that pins the launching thread or the streams, if the UI would list them a
/// screen apart. That keeps both ends of the arrows in sight.
fn pin_distant_tracks(survey: &Survey) -> Vec<Value> {
    let room =
        ROWS_ON_A_SCREEN - if survey.contents.has_scheduling { ROWS_FOR_SCHEDULING } else { 0 };
    let path =
        match (survey.contents.gpu_rows.len(), survey.first_launcher, survey.contents.pids.first())
        {
            (rows, Some((pid, tid)), _) if rows > room => format!(" {pid} > .* {tid}$"),
            // In the track-event layout a process's streams come after all its threads, and a
            // system trace lists many threads.
            (0, _, Some(pid)) if survey.contents.has_scheduling => {
                format!(r" {pid} > GPU [^>]* > Stream \d+(?![^>]* ranges)")
            }
            _ => return Vec::new(),
        };
    vec![command("PinTracksByRegex", &[&path, "path"])]
}

fn command(name: &str, args: &[&str]) -> Value {
    json!({"id": format!("dev.perfetto.{name}"), "args": args})
}
