//! `gpufetto record`: traces a program, running jobs or both into one file.
//!
//! Without `--system`, this module runs a collector to which every traced process sends its
//! packets. With it, [`system`] has Perfetto's `traced` write the file instead.

mod kernel_metrics;
mod perfetto_process;
mod remote_sessions;
mod service;
mod settings;
mod summary;
mod system;
mod targets;
mod trace_config;
mod traced_session;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::Permissions;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use gpufetto::command_line::environment::ParentRequest;
use gpufetto::command_line::model::{Interval, Nanos};
use gpufetto::command_line::recorder::{
    CollectorServer, KernelMetrics, OutputFile, Symbolizer, TraceFile, TraceOrigin, is_stdout,
    serve_counters,
};
use gpufetto::command_line::{environment, os};
use tempfile::TempDir;

pub use service::{ANSWER_WAIT, TracedService, TracedUnresponsive, ftrace_problem};

use crate::child::{Child, Ending};
use crate::cli::{RecordingArgs, TargetArgs};
use crate::injection::{self, Variables};
use crate::{open, say};
use remote_sessions::RemoteSessions;
use settings::SplitSettings;
use summary::RecordingContext;
use targets::Targets;

/// The result of a recording.
pub struct RecordOutcome {
    /// How `record` itself is to end.
    pub ending: Ending,
    /// Where the trace is, if there is one.
    pub trace: Option<PathBuf>,
}

pub fn run(
    args: &RecordingArgs,
    target_args: &TargetArgs,
    command: &[OsString],
) -> Result<RecordOutcome> {
    let record = if args.system { system::record } else { record_with_collector };
    let outcome = record(args, target_args, command)?;
    if args.file.open
        && let Some(trace) = &outcome.trace
        && let Err(error) = open::run(trace, &args.file.viewer)
    {
        say!("error: {error:#}");
    }
    Ok(outcome)
}

fn record_with_collector(
    args: &RecordingArgs,
    target_args: &TargetArgs,
    command: &[OsString],
) -> Result<RecordOutcome> {
    let mut variables = program_variables(args, command)?;
    let settings = SplitSettings::new(args, target_args, !command.is_empty())?;
    // These come before the file is created: each may take a while, and Ctrl-C during it still ends
    // us at once, which would leave the file behind.
    let metrics_setup = kernel_metrics::set_up(args)?;
    let targets = Targets::find(target_args, &settings.for_attach)?;
    let output =
        OutputFile::create(&args.output, args.file.mode).with_context(|| cannot_write(args))?;
    let mut file = TraceFile::new(output, args.file.options(args.max_size));
    file.begin(TraceOrigin::here_and_now()).with_context(|| cannot_write(args))?;

    let symbolizer = Arc::new(Mutex::new(Symbolizer::default()));
    let shared = Arc::clone(&symbolizer);
    let follow = move |pid, packets: &[u8]| os::lock(&shared).follow(pid, packets);
    let mut collector = CollectorServer::new(file, Box::new(follow));
    let metrics = metrics_setup.map(|it| kernel_metrics::for_collector(it, &collector));
    let start = os::now().saturating_add(args.delay.map_or(0, nanos));
    let end = args.duration.map_or(Nanos::MAX, |length| start.saturating_add(nanos(length)));
    let has_program = !command.is_empty();
    let folder = if has_program { Some(socket_folder()?) } else { None };
    let mut trace_id = os::random();
    if let Some(folder) = &folder {
        let socket = folder.path().join("collector");
        collector.listen(&socket).context("cannot listen for traced processes")?;
        let assignment = ParentRequest { window: Interval::new(start, end), socket };
        variables.push((environment::COLLECTOR, assignment.to_variable()));
        trace_id = assignment.trace();
    }
    start_sampling_counters(trace_id, metrics.clone());

    let mut remote_sessions = targets.map(|targets| {
        RemoteSessions::new(targets, settings.for_session, trace_id, &mut collector)
    });
    let ending = Child::spawn(command, variables, program_stdout(args)).and_then(|mut child| {
        let early_ending = match &mut remote_sessions {
            Some(sessions) => sessions.record(args, &mut child)?,
            None => None,
        };
        let ending = child.wait_unless(early_ending)?;
        child.release_signals();
        Ok(ending)
    });
    let (has_unrecorded_target, printed) = match remote_sessions {
        Some(sessions) => (sessions.has_unrecorded_target, sessions.printed_messages),
        None => (false, BTreeSet::new()),
    };
    let ended_before_start = os::now() < start;
    let context = RecordingContext { has_program, ended_before_start, has_unrecorded_target };
    if let Some(metrics) = &metrics {
        kernel_metrics::finish(metrics);
    }
    let mut collected = collector.finish();
    let ending = ending?;
    os::lock(&symbolizer).finish(&mut collected.file);
    summary::print_dropped_warnings(&collected.summaries, printed);
    let (totals, _) = summary::add_up(collected.summaries.iter().map(|summary| summary.totals()));
    let ending = ending.failing_if(summary::was_refused(&totals, has_program));
    let outcome = match summary::print(&mut collected, args, context) {
        Ok(true) => RecordOutcome::written(ending, &collected.file.output),
        // With no program whose status we could pass on, recording nothing is a failure.
        Ok(false) => RecordOutcome { ending: ending.failing_if(!has_program), trace: None },
        Err(error) => RecordOutcome::failed(ending, &anyhow!(error).context(cannot_write(args))),
    };
    collected.previous.delete_or_keep(outcome.ending == Ending::Code(0));
    Ok(outcome)
}

impl RecordOutcome {
    fn written(ending: Ending, output: &OutputFile) -> Self {
        Self { ending: ending.failing_if(output.is_misplaced()), trace: Some(output.name().into()) }
    }

    /// Prints an error that came after the program had run. Returning it would hide how the program
    /// ended.
    fn failed(ending: Ending, error: &anyhow::Error) -> Self {
        say!("error: {error:#}");
        Self { ending: ending.failing_if(true), trace: None }
    }
}

/// Samples GPU counters on behalf of all the processes that record into the trace `trace_id`.
fn start_sampling_counters(trace_id: u64, metrics: Option<Arc<KernelMetrics>>) {
    if let Err(error) = serve_counters(trace_id, metrics) {
        say!("each process samples GPU counters itself, since `record` cannot: {error}");
    }
}

/// Returns the environment variables that make the program load gpufetto, if there is a program.
fn program_variables(args: &RecordingArgs, command: &[OsString]) -> Result<Variables> {
    match command {
        [] => Ok(Vec::new()),
        _ => injection::variables(&args.all_settings(), command),
    }
}

fn cannot_write(args: &RecordingArgs) -> String {
    format!("cannot write {}", args.output.display())
}

/// Returns the program's standard output. If the trace goes to ours, that is our standard error.
fn program_stdout(args: &RecordingArgs) -> Stdio {
    if is_stdout(&args.output) { io::stderr().into() } else { Stdio::inherit() }
}

/// Creates a private folder whose path is short enough to hold a UNIX socket.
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
