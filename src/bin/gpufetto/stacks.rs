//! `gpufetto stacks`: says where a running job's threads are, and whether the job is stuck.

use std::io;

use anyhow::{Context, Result, ensure};
use gpufetto::command_line::reading::{SnapshotPackets, diagnose};
use gpufetto::command_line::recorder::{
    CollectedTrace, FileOptions, OutputFile, TraceFile, TraceOrigin, is_stdout,
};
use gpufetto::command_line::text;

use crate::cli::StacksArgs;
use crate::process::{ControlSockets, OsProcess, ProcessTable, SnapshotRequest, take_snapshots};
use crate::render::diagnosis_text;
use crate::{say, stdout};

const NO_PROCESS: &str = "no such process has started CUDA, HIP or Level Zero under gpufetto; start \
                          jobs with `gpufetto run -- CMD`, and see `gpufetto ps`";

pub fn run(args: &StacksArgs) -> Result<()> {
    let table = ProcessTable::read().context("cannot list processes")?;
    let (roots, mut sockets) = (table.get_all(&args.pid)?, ControlSockets::default());
    let cannot_write = || format!("cannot write {}", text::files(args.output.as_slice()));
    let is_written_to_stdout = args.output.as_deref().is_some_and(is_stdout);
    ensure!(!(args.json && is_written_to_stdout), "the trace and the JSON cannot both be printed");
    let output = args.output.as_deref().map(|path| {
        let mut output = OutputFile::create(path, FileOptions::default().mode)?;
        output.hide();
        io::Result::Ok(output)
    });
    let output = output.transpose().with_context(cannot_write)?;

    let is_wanted = |process: &&OsProcess| {
        roots.iter().any(|root| table.is_under(process, root))
            || args.all && process.is_ours() && !sockets.of(process).is_empty()
    };
    let request = SnapshotRequest { watch: args.wait, settings: "stacks=on".to_owned() };
    let snapshots = take_snapshots(&table, table.iter().filter(is_wanted), &request)?;
    ensure!(!snapshots.is_empty(), NO_PROCESS);
    let has_output = output.is_some();
    if let Some(output) = output {
        write(output, &snapshots).with_context(cannot_write)?;
    }
    // One host's verdict could mislead, so `-o` leaves that to `report`, which sees all hosts.
    if args.json {
        stdout::print(&stdout::json(&diagnose(&snapshots)?)?)?;
    } else if !has_output {
        stdout::print(&diagnosis_text(&diagnose(&snapshots)?, args.top.get()))?;
    }
    Ok(())
}

fn write(output: OutputFile, snapshots: &[SnapshotPackets]) -> io::Result<()> {
    let mut file = TraceFile::new(output, FileOptions::default());
    file.begin(TraceOrigin::here_and_now())?;
    let mut trace = CollectedTrace::new(file);
    trace.add_snapshots(snapshots);
    trace.name_addresses();
    trace.file.check()?;
    trace.file.output.publish()?;
    let processes = text::count(snapshots.len() as f64, "process", "processes");
    let name = text::file(trace.file.output.name());
    say!("wrote the stacks of {processes} to {name}; `gpufetto report` reads it");
    Ok(())
}
