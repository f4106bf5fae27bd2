//! `gpufetto record`: traces a program, running jobs or both.
//!
//! | flag | module | what is written |
//! |---|---|---|
//! | none | [`one_file`] | one file, as the packets arrive |
//! | `--system` | [`system`] | one file, by Perfetto's `traced` |
//! | `--last` | [`flight`] | a file for each save of a ring |
//! | `--every` | [`periodic`] | a file for each window |

mod collection;
mod file_names;
mod flight;
mod kernel_metrics;
mod one_file;
mod perfetto_process;
mod periodic;
mod remote_sessions;
mod save_schedule;
mod saver;
mod service;
mod settings;
mod stalled_job;
mod summary;
mod system;
mod targets;
mod trace_config;
mod traced_session;

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use gpufetto::command_line::model::Nanos;
use gpufetto::command_line::recorder::{KernelMetrics, OutputFile, is_stdout, serve_counters};

pub use service::{ANSWER_WAIT, TracedService, TracedUnresponsive, ftrace_problem};

use crate::child::Ending;
use crate::cli::{RecordingArgs, SeriesArgs, TargetArgs};
use crate::injection::{self, Variables};
use crate::{open, say};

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
    series: &SeriesArgs,
    command: &[OsString],
) -> Result<RecordOutcome> {
    let outcome = match (series.last, series.every) {
        (Some(length), _) => flight::record(args, target_args, series, length, command)?,
        (_, Some(period)) => periodic::record(args, target_args, series, period, command)?,
        _ if args.system => system::record(args, target_args, command)?,
        _ => one_file::record(args, target_args, command)?,
    };
    if args.file.open
        && let Some(trace) = &outcome.trace
        && let Err(error) = open::new_trace(trace, &args.file.viewer)
    {
        say!("error: {error:#}");
    }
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

pub fn nanos(duration: Duration) -> Nanos {
    duration.as_nanos().try_into().unwrap_or(Nanos::MAX)
}
