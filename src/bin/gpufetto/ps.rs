//! `gpufetto ps`.

use anyhow::Result;
use gpufetto::internal::report::aligned;
use gpufetto::internal::text;
use serde::Serialize;

use crate::process::{Process, Sockets, Standing, Table};
use crate::{say, stdout};

const COMMAND_CHARS: usize = 100;

#[derive(Serialize)]
struct Row {
    pid: u32,
    rank: Option<u32>,
    gpus: Vec<u32>,
    state: State,
    /// Why it is unreachable.
    reason: Option<String>,
    command: Vec<String>,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
enum State {
    Dormant,
    Recording,
    NotUnderGpufetto,
    Unreachable,
}

pub fn run(as_json: bool) -> Result<()> {
    let (table, mut sockets) = (Table::read()?, Sockets::default());
    let sees_all = rustix::process::geteuid().is_root();
    let visible = table.iter().filter(|process| sees_all || process.is_ours());
    let rows = Vec::from_iter(visible.filter_map(|process| Row::of(process, &mut sockets)));
    if as_json {
        let listing = serde_json::json!({ "processes": rows });
        return Ok(stdout::print(&stdout::json(&listing)?)?);
    }
    if rows.is_empty() {
        say!("no process of yours has started CUDA, HIP or Level Zero");
        return Ok(());
    }
    let header = ["PID", "RANK", "GPUS", "STATE", "COMMAND"].map(str::to_owned).into();
    let lines = [header].into_iter().chain(rows.iter().map(Row::cells));
    stdout::print(&aligned(&Vec::from_iter(lines)))?;
    for row in &rows {
        row.reason.as_ref().inspect(|why| say!("{} cannot be recorded: {why}", row.pid));
    }
    Ok(())
}

impl Row {
    fn of(process: &Process, sockets: &mut Sockets) -> Option<Self> {
        let (state, rank, reason) = match process.standing(&sockets.of(process)) {
            Standing::Answered(call) if call.greeting.is_recording => {
                (State::Recording, call.greeting.rank, None)
            }
            Standing::Answered(call) => (State::Dormant, call.greeting.rank, None),
            Standing::Unreachable(why) => (State::Unreachable, process.rank(), Some(why)),
            Standing::Untraced => (State::NotUnderGpufetto, process.rank(), None),
            Standing::Prepared | Standing::Unrelated => return None,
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
            State::Dormant => "dormant",
            State::Recording => "recording",
            State::NotUnderGpufetto => "not under gpufetto",
            State::Unreachable => "unreachable",
        };
        let command =
            text::printable(&self.command.join(" ")).chars().take(COMMAND_CHARS).collect();
        let rank = joined(self.rank.as_slice());
        vec![self.pid.to_string(), rank, joined(&self.gpus), state.to_owned(), command]
    }
}
