//! Runs the program and asks the running jobs to record, until all have sent what they have.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result};
use gpufetto::command_line::environment::ParentRequest;
use gpufetto::command_line::model::{Interval, Nanos};
use gpufetto::command_line::recorder::{
    CollectedRecordings, CollectorServer, KernelMetrics, Order,
};
use gpufetto::command_line::{environment, os};
use tempfile::TempDir;

use super::remote_sessions::RemoteSessions;
use super::settings::SplitSettings;
use super::summary::{self, RecordingContext};
use super::targets::Targets;
use super::{kernel_metrics, nanos, program_stdout, program_variables, start_sampling_counters};
use crate::child::{Child, Ending};
use crate::cli::{RecordingArgs, TargetArgs};
use crate::injection::Variables;

/// The program and the running jobs that are to be recorded.
pub struct Collection<'a> {
    args: &'a RecordingArgs,
    command: &'a [OsString],
    pub variables: Variables,
    /// The settings for the running jobs.
    pub settings: String,
    pub targets: Option<Targets>,
}

/// What a collection needs to know of the store that its bundles go to.
pub struct CollectionOptions<'a> {
    pub is_full: &'a dyn Fn() -> bool,
    pub metrics: Option<Arc<KernelMetrics>>,
    /// These two are for a ring. SIGUSR1 sets the flag, and does not reach the program.
    pub segment_length: Option<Nanos>,
    pub sigusr1_flag: Option<Arc<AtomicBool>>,
}

/// What is known once all recordings have ended.
pub struct Collected {
    /// How `record` is to end, unless it fails later.
    pub ending: Ending,
    pub recordings: CollectedRecordings,
    pub context: RecordingContext,
}

impl<'a> Collection<'a> {
    /// Checks the settings, and finds the running jobs. With `--attach` this may take a while.
    pub fn prepare(
        args: &'a RecordingArgs,
        target_args: &TargetArgs,
        command: &'a [OsString],
    ) -> Result<Self> {
        let variables = program_variables(args, command)?;
        let settings = SplitSettings::new(args, target_args, !command.is_empty())?;
        let targets = Targets::find(target_args, &settings.for_attach)?;
        Ok(Self { args, command, variables, settings: settings.for_session, targets })
    }

    /// Records until the program ends or, if there is none, until the running jobs' sessions do.
    pub fn run(
        &mut self,
        mut collector: CollectorServer,
        options: CollectionOptions<'_>,
    ) -> Result<Collected> {
        let CollectionOptions { is_full, metrics, segment_length, sigusr1_flag } = options;
        let (args, mut variables) = (self.args, self.variables.clone());
        let start = os::now().saturating_add(args.delay.map_or(0, nanos));
        let end = args.duration.map_or(Nanos::MAX, |length| start.saturating_add(nanos(length)));
        let has_program = !self.command.is_empty();
        let folder = if has_program { Some(socket_folder()?) } else { None };
        let mut trace = os::random();
        if let Some(folder) = &folder {
            let socket = folder.path().join("collector");
            collector.listen(&socket).context("cannot listen for traced processes")?;
            let request =
                ParentRequest { window: Interval::new(start, end), segment_length, socket };
            variables.push((environment::COLLECTOR, request.to_variable()));
            trace = request.trace();
        }
        start_sampling_counters(trace, metrics.clone());

        let settings = self.settings.clone();
        let order = Order { settings, trace, segment_nanos: segment_length, ..Order::default() };
        let mut remote_sessions = self
            .targets
            .as_mut()
            .map(|targets| RemoteSessions::new(targets, order, &mut collector));
        let ending =
            Child::spawn(self.command, variables, program_stdout(args)).and_then(|mut child| {
                if let Some(flag) = sigusr1_flag {
                    child.keep_sigusr1(flag);
                }
                let early_ending = match &mut remote_sessions {
                    Some(sessions) => sessions.record(args, &mut child, is_full)?,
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
        let recordings = collector.finish();
        summary::print_dropped_warnings(&recordings.summaries, printed);
        let was_refused = summary::was_refused(&summary::totals(&recordings), has_program);
        Ok(Collected { ending: ending?.failing_if(was_refused), recordings, context })
    }
}

/// Creates a private folder whose path is short enough to hold a UNIX socket.
pub fn socket_folder() -> Result<TempDir> {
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
