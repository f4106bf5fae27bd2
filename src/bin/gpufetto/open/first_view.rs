//! What a link tells the UI to show first. A trace itself cannot say.

use gpufetto::internal::activity::Interval;
use gpufetto::internal::read::Survey;
use serde_json::{Value, json};

use crate::report::TABLES;

/// Beyond either, working out the causes of idle time would hold the page up for many seconds.
const MAX_WORKS_TO_EXPLAIN: u64 = 30_000;
const MAX_PACKETS_TO_EXPLAIN: u64 = 500_000;
const MAX_GPUS_TO_EXPLAIN: usize = 4;
/// More rows than this push the processes off a laptop's screen.
const ROWS_ON_A_SCREEN: usize = 12;
/// What the scheduler's groups take of that, folded, and the UI's warning about its gaps.
const ROWS_FOR_SCHEDULING: usize = 8;

/// The parameters to add to the UI's address. None for a trace that is not ours.
pub fn parameters(survey: &Survey) -> Vec<(&'static str, String)> {
    if survey.contents.pids.is_empty() {
        return Vec::new();
    }
    let commands = [unfold(survey), explain_idle_time(survey), pin_what_is_far(survey)].concat();
    let mut parameters = vec![("startupCommands", Value::from(commands).to_string())];
    if let Some(view) = zoom(survey) {
        parameters.extend([("visStart", view.start.to_string()), ("visEnd", view.end.to_string())]);
    }
    parameters
}

/// The work, with a margin for its first launch. The UI ignores a view that leaves the trace.
fn zoom(survey: &Survey) -> Option<Interval> {
    let (work, bounds) = survey.work_span.zip(survey.bounds)?;
    let margin = work.duration() / 25;
    let start = work.start.saturating_sub(margin).max(bounds.start);
    Some(Interval::new(start, work.end.saturating_add(margin).min(bounds.end)))
}

fn unfold(survey: &Survey) -> Vec<Value> {
    let pids = Vec::from_iter(survey.contents.pids.iter().map(u32::to_string)).join("|");
    let ours = format!(r"^GPU( |$)|Hardware Queues|^Process counters$| ({pids})( \(|$)");
    vec![
        command("CollapseTracksByRegex", &["^CPU (Scheduling|Frequency)$", "name"]),
        command("ExpandTracksByRegex", &[&ours, "name"]),
    ]
}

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

/// Keeps both ends of the arrows in sight where the UI would list them a screen apart.
fn pin_what_is_far(survey: &Survey) -> Vec<Value> {
    let room =
        ROWS_ON_A_SCREEN - if survey.contents.has_scheduling { ROWS_FOR_SCHEDULING } else { 0 };
    let path =
        match (survey.contents.gpu_rows.len(), survey.first_launcher, survey.contents.pids.first())
        {
            (rows, Some((pid, tid)), _) if rows > room => format!(" {pid} > .* {tid}$"),
            // A process's streams come after all of its threads, and the scheduler knows of many.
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
