//! `gpufetto record`.

mod helper;
mod service;
mod session;
mod summary;
mod system;

use std::ffi::OsString;
use std::fs::Permissions;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use gpufetto::internal::activity::{Interval, Nanos};
use gpufetto::internal::os::clock;
use gpufetto::internal::session::environment::{self, Assignment};
use gpufetto::internal::sink::collector::Collector;
use gpufetto::internal::sink::file::{self, Origin, Output, TraceFile};
use tempfile::TempDir;

pub use service::{ANSWER_WAIT, Frozen, Service, ftrace_problem};

use crate::child::{Child, Ending};
use crate::cli::RecordingArgs;
use crate::{injection, open, say};

pub struct Outcome {
    pub ending: Ending,
    /// Where the trace is, if there is one.
    pub trace: Option<PathBuf>,
}

pub fn run(args: &RecordingArgs, command: &[OsString]) -> Result<Outcome> {
    let outcome =
        if args.system { system::record(args, command)? } else { to_file(args, command)? };
    if args.file.open
        && let Some(trace) = &outcome.trace
        && let Err(error) = open::run(trace, &args.file.viewer)
    {
        say!("error: {error:#}");
    }
    Ok(outcome)
}

fn to_file(args: &RecordingArgs, command: &[OsString]) -> Result<Outcome> {
    let mut variables = injection::variables(&args.all_settings(), command)?;
    let output = Output::create(&args.output, args.file.mode).with_context(|| unwritable(args))?;
    let mut file = TraceFile::new(output, args.file.options(args.max_size));
    file.begin(Origin::here_and_now()).with_context(|| unwritable(args))?;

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

    let ending = Child::spawn(command, variables, program_stdout(args)).and_then(|mut child| {
        let ending = child.wait()?;
        child.release_signals();
        Ok(ending)
    });
    let ended_early = clock::now() < start;
    let mut collected = collector.finish();
    let ending = ending?;
    let outcome = match summary::print(&mut collected, args, ended_early) {
        Ok(true) => Outcome::written(ending, &collected.file.output),
        Ok(false) => Outcome { ending, trace: None },
        Err(error) => Outcome::failed(ending, &anyhow!(error).context(unwritable(args))),
    };
    collected.previous.settle(outcome.ending == Ending::Code(0));
    Ok(outcome)
}

impl Outcome {
    fn written(ending: Ending, output: &Output) -> Self {
        Self { ending: ending.failing_if(output.is_misplaced()), trace: Some(output.name().into()) }
    }

    /// For an error that comes after the program has run, and must not hide how it ended.
    fn failed(ending: Ending, error: &anyhow::Error) -> Self {
        say!("error: {error:#}");
        Self { ending: ending.failing_if(true), trace: None }
    }
}

fn unwritable(args: &RecordingArgs) -> String {
    format!("cannot write {}", args.output.display())
}

/// Where the trace takes our standard output, the program gets our standard error in its place.
fn program_stdout(args: &RecordingArgs) -> Stdio {
    if file::is_stdout(&args.output) { io::stderr().into() } else { Stdio::inherit() }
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
