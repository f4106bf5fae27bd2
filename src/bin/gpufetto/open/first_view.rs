//! Tells Perfetto's UI what to show first: the time, the pinned rows and the unfolded groups.
//!
//! A trace has no way to say this, so it goes into the parameters of the UI's address. Rows are
//! picked by JavaScript's regular expressions, on their names or on their paths, as in
//! "GPU > Hardware Queues > Stream 7".

use gpufetto::command_line::reading::{FirstView, Measure, Row, WorkerId};
use gpufetto::command_line::text;
use serde_json::{Value, json};

/// Returns the parameters to add to the UI's address.
pub fn parameters(view: &FirstView) -> Vec<(&'static str, String)> {
    // `GPU` itself stays folded. The streams that matter are pinned, and those of the start-up would
    // push the process off the screen.
    let mut unfolded = r"Hardware Queues|^GPU \d|^Process counters$".to_owned();
    if let Some(worker) = view.worker {
        unfolded += &format!("|{}$", process(worker));
    }
    let mut commands = vec![
        command("CollapseTracksByRegex", "^CPU (Scheduling|Frequency)$", "name"),
        command("ExpandTracksByRegex", &unfolded, "name"),
    ];
    commands.extend(view.rows.iter().map(pin));
    vec![
        ("startupCommands", Value::from(commands).to_string()),
        ("visStart", view.time.start.to_string()),
        ("visEnd", view.time.end.to_string()),
    ]
}

fn pin(row: &Row) -> Value {
    let path = match *row {
        Row::Overlay(ref title) => {
            let name = format!("^{}$", title.replace('(', r"\(").replace(')', r"\)"));
            return command("PinTracksByRegex", &name, "name");
        }
        Row::Stream { worker, number, has_lanes } => stream(worker, number, has_lanes),
        // The thread's own row ends in its id. Its other rows have that id in brackets.
        Row::Thread(worker, thread) => format!("{} > [^>]* {}$", process(worker), thread.0),
        Row::Samples(worker, thread) => {
            format!(r"{} > Host samples[^>]* \({}\)$", process(worker), thread.0)
        }
        Row::Memory(worker, Measure::Pytorch) => format!("{} > Allocated by PyTorch$", gpu(worker)),
        Row::Memory(worker, Measure::Driver) => format!("{} > Memory allocated[^>]*$", gpu(worker)),
        Row::Memory(worker, Measure::Gpu) => {
            format!(r"(^GPU|{}) > Counters > (GPU {}\b.*)?Memory in use$", gpu(worker), worker.gpu)
        }
    };
    command("PinTracksByRegex", &path, "path")
}

/// Matches at most two lanes of a stream in either layout, or the rows that stand for the
/// hardware queues if the trace has those instead.
fn stream(worker: WorkerId, number: u64, has_lanes: bool) -> String {
    let lanes = if has_lanes { "(, lane +2)?" } else { "" };
    // A row has only the pid if the rank is known from the process's collectives alone.
    let owner = format!(r" \(({}|pid {})\)", text::process(worker.rank, worker.pid), worker.pid);
    let row = format!(r"Stream +{number}( .*)?{owner}|Compute queue \d+({owner})?");
    let in_gpu_layout = format!("^GPU > .*Hardware Queues[^>]* > ({row}){lanes}$");
    let group = format!("{}( > More streams)?", gpu(worker));
    let not_beside = "(?!.* (ranges|annotations|waits))";
    let on_tracks = format!("{group} > Stream {number}{not_beside}( [^,]*)?{lanes}$");
    format!("{in_gpu_layout}|{on_tracks}")
}

/// Matches the path of the worker's process. A rank is the surer sign, since a process gets a new
/// pid if another input has the same.
fn process(worker: WorkerId) -> String {
    let by_pid = format!(r"[^>]* {}( \([^>]*\))?", worker.pid);
    match worker.rank {
        Some(rank) => format!(r"^([^>]*\brank {rank}\b[^>]*|(?![^>]*\brank \d){by_pid})"),
        None => format!("^{by_pid}"),
    }
}

/// Matches the path of the worker's GPU within its process.
fn gpu(worker: WorkerId) -> String {
    format!(r"{} > GPU {}\b[^>]*", process(worker), worker.gpu)
}

/// `subject` says whether `pattern` is for a row's "name" or its "path". Older UIs know only names.
fn command(name: &str, pattern: &str, subject: &str) -> Value {
    json!({"id": format!("dev.perfetto.{name}"), "args": [pattern, subject]})
}
