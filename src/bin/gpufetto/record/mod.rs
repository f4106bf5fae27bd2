//! `gpufetto record`.

mod guests;
mod helper;
mod service;
mod session;
mod settings;
mod summary;
mod system;
mod targets;
mod trace_config;

use std::ffi::OsString;
use std::fs::Permissions;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use gpufetto::internal::activity::{Interval, Nanos};
use gpufetto::internal::counters;
use gpufetto::internal::os::{self, clock};
use gpufetto::internal::session::environment::{self, Assignment};
use gpufetto::internal::sink::collector::Collector;
use gpufetto::internal::sink::file::{self, Origin, Output, TraceFile};
use tempfile::TempDir;

pub use service::{ANSWER_WAIT, Frozen, Service, ftrace_problem};

use crate::child::{Child, Ending};
use crate::cli::{RecordingArgs, TargetArgs};
use crate::injection::{self, Variables};
use crate::{open, say};
use guests::Guests;
use settings::SplitSettings;
use summary::Circumstances;
use targets::Targets;

pub struct Outcome {
    pub ending: Ending,
    /// Where the trace is, if there is one.
    pub trace: Option<PathBuf>,
}

pub fn run(args: &RecordingArgs, others: &TargetArgs, command: &[OsString]) -> Result<Outcome> {
    let record = if args.system { system::record } else { to_file };
    let outcome = record(args, others, command)?;
    if args.file.open
        && let Some(trace) = &outcome.trace
        && let Err(error) = open::run(trace, &args.file.viewer)
    {
        say!("error: {error:#}");
    }
    Ok(outcome)
}

fn to_file(args: &RecordingArgs, others: &TargetArgs, command: &[OsString]) -> Result<Outcome> {
    let mut variables = program_variables(args, command)?;
    let settings = SplitSettings::new(args, others, !command.is_empty())?;
    // Before there is a file, since Ctrl-C still ends us at once and attaching may take a while.
    let targets = Targets::find(others, &settings.for_attach)?;
    let output = Output::create(&args.output, args.file.mode).with_context(|| unwritable(args))?;
    let mut file = TraceFile::new(output, args.file.options(args.max_size));
    file.begin(Origin::here_and_now()).with_context(|| unwritable(args))?;

    let start = clock::now().saturating_add(args.delay.map_or(0, nanos));
    let end = args.duration.map_or(Nanos::MAX, |length| start.saturating_add(nanos(length)));
    let mut collector = Collector::new(file);
    let folder = (!command.is_empty()).then(socket_folder).transpose()?;
    let mut trace = os::random();
    if let Some(socket) = folder.as_ref().map(|folder| folder.path().join("collector")) {
        collector.listen(&socket).context("cannot listen for traced processes")?;
        let assignment = Assignment { window: Interval::new(start, end), socket };
        variables.push((environment::COLLECTOR, assignment.to_variable()));
        trace = assignment.trace();
    }
    serve_counters(trace);

    let mut guests = targets.map(|targets| Guests::new(targets, settings.for_session, trace, &mut collector));
    let ending = Child::spawn(command, variables, program_stdout(args)).and_then(|mut child| {
        let ending = guests.as_mut().map(|it| it.record(args, &mut child)).transpose()?.flatten();
        let ending = child.wait_unless(ending)?;
        child.release_signals();
        Ok(ending)
    });
    let (has_left_out, said) = guests.map(|it| (it.has_left_out, it.said)).unwrap_or_default();
    let has_program = !command.is_empty();
    let circumstances =
        Circumstances { has_program, ended_early: clock::now() < start, has_left_out };
    let mut collected = collector.finish();
    let ending = ending?;
    summary::print_dropped_warnings(&collected.summaries, said);
    let (totals, _) = summary::add_up(collected.summaries.iter().map(|it| it.totals()));
    let ending = ending.failing_if(summary::was_refused(&totals, has_program));
    let outcome = match summary::print(&mut collected, args, circumstances) {
        Ok(true) => Outcome::written(ending, &collected.file.output),
        // With no program, the trace is all that there is to succeed in.
        Ok(false) => Outcome { ending: ending.failing_if(!has_program), trace: None },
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

fn serve_counters(recorder: u64) {
    if let Err(error) = counters::serve(recorder) {
        say!("each process samples GPU counters itself, since `record` cannot: {error}");
    }
}

fn program_variables(args: &RecordingArgs, command: &[OsString]) -> Result<Variables> {
    match command {
        [] => Ok(Vec::new()),
        _ => injection::variables(&args.all_settings(), command),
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
