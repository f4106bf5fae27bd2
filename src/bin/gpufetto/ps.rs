//! `gpufetto ps`: lists the processes that use a GPU, and says whether each can be recorded.

use anyhow::Result;
use gpufetto::command_line::text;
use gpufetto::command_line::text::aligned;
use serde::Serialize;

use crate::process::{ControlSockets, OsProcess, ProcessTable, Reachability};
use crate::{say, stdout};

/// The table cuts a command line off after this many characters.
const COMMAND_CHARS: usize = 100;

/// One row of the table, or one element of `processes` in the JSON.
#[derive(Serialize)]
struct ListedProcess {
    pid: u32,
    rank: Option<u32>,
    gpus: Vec<u32>,
    state: ProcessState,
    /// Why the process is unreachable, if it is.
    reason: Option<String>,
    command: Vec<String>,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
enum ProcessState {
    Dormant,
    Recording,
    NotUnderGpufetto,
    Unreachable,
}

pub fn run(as_json: bool) -> Result<()> {
    let (table, mut sockets) = (ProcessTable::read()?, ControlSockets::default());
    let sees_all = rustix::process::geteuid().is_root();
    let visible = table.iter().filter(|process| sees_all || process.is_ours());
    let rows =
        Vec::from_iter(visible.filter_map(|process| ListedProcess::of(process, &mut sockets)));
    if as_json {
        let listing = serde_json::json!({ "processes": rows });
        return Ok(stdout::print(&stdout::json(&listing)?)?);
    }
    if rows.is_empty() {
        say!("no process of yours has started CUDA, HIP or Level Zero");
        return Ok(());
    }
    let header = ["PID", "RANK", "GPUS", "STATE", "COMMAND"].map(str::to_owned).into();
    let lines = [header].into_iter().chain(rows.iter().map(ListedProcess::cells));
    stdout::print(&aligned(&Vec::from_iter(lines)))?;
    for row in &rows {
        if let Some(why) = &row.reason {
            say!("{} cannot be recorded: {why}", row.pid);
        }
    }
    Ok(())
}

impl ListedProcess {
    /// Describes `process`, or returns `None` if it has started neither gpufetto nor a GPU runtime.
    fn of(process: &OsProcess, sockets: &mut ControlSockets) -> Option<Self> {
        let (state, rank, reason) = match process.reachability(&sockets.of(process)) {
            Reachability::Reachable(connection) if connection.greeting.is_recording => {
                (ProcessState::Recording, connection.greeting.rank, None)
            }
            Reachability::Reachable(connection) => {
                (ProcessState::Dormant, connection.greeting.rank, None)
            }
            Reachability::Unreachable(why) => {
                (ProcessState::Unreachable, process.rank(), Some(why))
            }
            Reachability::WithoutGpufetto => (ProcessState::NotUnderGpufetto, process.rank(), None),
            Reachability::AwaitingRuntime | Reachability::WithoutGpu => return None,
        };
        let gpus = process.gpus().into_iter().flatten().collect();
        Some(Self { pid: process.pid, rank, gpus, state, reason, command: process.command() })
    }

    fn cells(&self) -> Vec<String> {
        let joined = |numbers: &[u32]| match numbers {
            [] => "-".to_owned(),
            _ => Vec::from_iter(numbers.iter().map(u32::to_string)).join(","),
        };
        let state = match self.state {
            ProcessState::Dormant => "dormant",
            ProcessState::Recording => "recording",
            ProcessState::NotUnderGpufetto => "not under gpufetto",
            ProcessState::Unreachable => "unreachable",
        };
        let command =
            text::printable(&self.command.join(" ")).chars().take(COMMAND_CHARS).collect();
        let rank = joined(self.rank.as_slice());
        vec![self.pid.to_string(), rank, joined(&self.gpus), state.to_owned(), command]
    }
}
