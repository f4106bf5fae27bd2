//! `gpufetto record`.

mod collector;
mod previous;
mod service;
mod summary;
mod system;

use std::ffi::OsString;
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use anyhow::{Context, Result};
use gpufetto::internal::activity::{Interval, Nanos};
use gpufetto::internal::os::clock;
use gpufetto::internal::session::environment::{self, Assignment};
use gpufetto::internal::sink::file::{Origin, TraceFile};
use tempfile::TempDir;

pub use service::{Service, ftrace_problem};

use crate::child::{Child, Ending};
use crate::cli::RecordingArgs;
use crate::{injection, open};
use collector::Collector;

pub fn run(args: &RecordingArgs, command: &[OsString]) -> Result<Ending> {
    let (ending, has_trace) =
        if args.system { system::record(args, command)? } else { to_file(args, command)? };
    if args.file.open
        && has_trace
        && let Err(error) = open::run(&args.output, &args.file.viewer)
    {
        crate::say!("error: {error:#}");
    }
    Ok(ending)
}

/// Returns how the program ended, and whether there is a trace.
fn to_file(args: &RecordingArgs, command: &[OsString]) -> Result<(Ending, bool)> {
    let mut variables = injection::variables(&args.all_settings())?;
    let unwritable = || format!("cannot write {}", args.output.display());
    let mut file = TraceFile::create(&args.output, args.file.options(args.max_size))
        .with_context(unwritable)?;
    file.begin(Origin::here_and_now()).with_context(unwritable)?;

    let folder = socket_folder()?;
    let start = clock::now().saturating_add(args.delay.map_or(0, nanos));
    let window = Interval::new(
        start,
        args.duration.map_or(Nanos::MAX, |length| start.saturating_add(nanos(length))),
    );
    let assignment = Assignment { window, socket: folder.path().join("collector") };
    let collector = Collector::listen(&assignment.socket, file)
        .context("cannot listen for traced processes")?;
    variables.push((environment::COLLECTOR, assignment.to_variable()));

    let ending = Child::spawn(command, variables).and_then(|mut child| {
        let ending = child.wait()?;
        child.release_signals();
        Ok(ending)
    });
    let ended_early = clock::now() < start;
    let mut collected = collector.finish();
    let ending = ending?;
    summary::print(&mut collected, args, ended_early);
    collected.previous.settle(ending == Ending::Code(0));
    Ok((ending, collected.is_published))
}

/// A private folder whose path is short enough for a socket's.
fn socket_folder() -> Result<TempDir> {
    let folders = [std::env::temp_dir(), "/tmp".into()].into_iter();
    let mut usable = folders.filter(|folder| {
        folder.is_absolute() && folder.as_os_str().len() < 70 && folder.to_str().is_some()
    });
    let made = usable.find_map(|folder| {
        tempfile::Builder::new()
            .prefix("gpufetto-")
            .permissions(Permissions::from_mode(0o700))
            .tempdir_in(folder)
            .ok()
    });
    made.context("cannot make a temporary folder; set TMPDIR to one that you can write to")
}

pub fn nanos(duration: Duration) -> Nanos {
    duration.as_nanos().try_into().unwrap_or(Nanos::MAX)
}
