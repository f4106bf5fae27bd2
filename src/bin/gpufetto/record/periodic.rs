//! `gpufetto record --every`: records a short window at regular times, and keeps the newest files.

use std::collections::{BTreeSet, VecDeque};
use std::ffi::OsString;
use std::fs;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use gpufetto::command_line::model::Nanos;
use gpufetto::command_line::recorder::{
    CollectedRecordings, CollectedTrace, CollectorServer, FileStore, GpufettoExcerpt, Order,
    OutputFile, SaveReason, TraceFile, begin_excerpt,
};
use gpufetto::command_line::{os, text};

use super::collection::Collection;
use super::remote_sessions::RemoteSessions;
use super::stalled_job::StalledJob;
use super::targets::Targets;
use super::{RecordOutcome, file_names, nanos, program_stdout, start_sampling_counters, summary};
use crate::child::{Child, Ending};
use crate::cli::{RecordingArgs, SeriesArgs, TargetArgs};
use crate::say;

const DEFAULT_KEEP: usize = 200;
/// How often to check, between windows, whether the running jobs have ended.
const TARGET_POLL: Duration = Duration::from_millis(500);

/// The state that lasts from one window to the next.
struct PeriodicRecorder<'a> {
    args: &'a RecordingArgs,
    targets: Targets,
    /// Whether there are targets beside our own command, which prints its warnings itself.
    has_running_jobs: bool,
    order: Order,
    printed_messages: BTreeSet<String>,
    /// The files that we have written and not deleted, from the oldest. No other is ever deleted.
    files: VecDeque<PathBuf>,
    keep: usize,
}

pub fn record(
    args: &RecordingArgs,
    target_args: &TargetArgs,
    series: &SeriesArgs,
    period: Duration,
    command: &[OsString],
) -> Result<RecordOutcome> {
    ensure!(period >= Duration::from_secs(1), "--every has to be 1s or more");
    ensure!(args.duration < Some(period), "--duration has to be shorter than --every");
    file_names::check_folder(args)?;
    // The program gets no collector's address, so it starts dormant.
    let Collection { variables, settings, targets, .. } =
        Collection::prepare(args, target_args, command)?;
    let mut recorder = PeriodicRecorder {
        args,
        has_running_jobs: targets.is_some(),
        targets: Targets::with_own_command(targets),
        order: Order { settings, trace: os::random(), ..Order::default() },
        printed_messages: BTreeSet::new(),
        files: VecDeque::new(),
        keep: series.keep.map_or(DEFAULT_KEEP, NonZeroUsize::get),
    };
    start_sampling_counters(recorder.order.trace, None);
    let mut child = Child::spawn(command, variables, program_stdout(args))?;
    let early_ending = recorder.record_windows(nanos(period), &mut child)?;
    let ending = child.wait_unless(early_ending)?;
    if recorder.files.is_empty() {
        say!("no window had any GPU work, so no file was written");
    }
    let ending = ending.failing_if(recorder.files.is_empty() && command.is_empty());
    Ok(RecordOutcome { ending, trace: recorder.files.pop_back() })
}

impl PeriodicRecorder<'_> {
    /// Returns how `child` ended, or `None` if the running jobs ended first.
    fn record_windows(&mut self, period: Nanos, child: &mut Child) -> Result<Option<Ending>> {
        let mut start = 0;
        loop {
            // The wall clock may be a little behind the one that we sleep by.
            let now = os::wall();
            start = (now.max(start) / period + 1).saturating_mul(period);
            let deadline = Instant::now().checked_add(Duration::from_nanos(start - now));
            let ending =
                child.wait_while(deadline, TARGET_POLL, |_| Ok(!self.targets.have_ended()))?;
            if ending.is_some() || self.targets.have_ended() {
                return Ok(ending);
            }
            let mut ending = None;
            if let Err(error) = self.record_window(start, child, &mut ending) {
                say!("{error:#}; the job runs on");
            }
            if ending.is_some() {
                return Ok(ending);
            }
        }
    }

    /// Records the window that is due at `start` on the wall clock. Sets `ending` if `child` ends.
    fn record_window(
        &mut self,
        start: Nanos,
        child: &mut Child,
        ending: &mut Option<Ending>,
    ) -> Result<()> {
        let time = time_in_name(start);
        let path = file_names::unused_name(&self.args.output, |number| match number {
            1 => time.clone(),
            _ => format!("{time}.{number}"),
        });
        let cannot_write = || format!("cannot write {}", text::file(&path));
        let output = OutputFile::create(&path, self.args.file.mode).with_context(cannot_write)?;
        let mut file = TraceFile::new(output, self.args.file.options(self.args.max_size));
        let excerpt = GpufettoExcerpt {
            recorder: Some(self.order.trace),
            reasons: vec![SaveReason::Schedule.into()],
            start: Some(start),
            end: Some(start.saturating_add(self.args.duration.map_or(0, nanos))),
            is_shortened: None,
        };
        begin_excerpt(&mut file, excerpt).with_context(cannot_write)?;

        let store = Arc::new(FileStore::new(file));
        let mut collector = CollectorServer::new(store.clone());
        let monitor = collector.monitor();
        self.targets.forget_connections();
        let mut sessions =
            RemoteSessions::new(&mut self.targets, self.order.clone(), &mut collector);
        sessions.announces = false;
        sessions.prints_warnings = self.has_running_jobs;
        sessions.printed_messages = std::mem::take(&mut self.printed_messages);
        let outcome = sessions.record(self.args, child, &|| store.is_full());
        self.printed_messages = sessions.printed_messages;
        let recordings = collector.finish();
        let trace = store.finish(monitor.failure_copies());
        *ending = outcome?;
        self.finish_window(trace, &recordings).with_context(cannot_write)
    }

    fn finish_window(
        &mut self,
        mut trace: CollectedTrace,
        recordings: &CollectedRecordings,
    ) -> Result<()> {
        if summary::totals(recordings).works() == 0
            && let Some(job) = StalledJob::ask(&self.targets, &self.order.settings)
            && job.is_stuck()
        {
            job.add_to(&mut trace);
            job.print_verdict();
        }
        trace.name_addresses();
        if summary::print_briefly(&mut trace, recordings)? {
            self.files.push_back(trace.file.output.name().to_owned());
        }
        // A window that the disk had no room for must not cost an earlier one its place.
        trace.file.check()?;
        for old in self.files.drain(..self.files.len().saturating_sub(self.keep)) {
            // The user may have moved the file away, to keep it.
            let _ = fs::remove_file(old);
        }
        Ok(())
    }
}

/// Formats a time on the wall clock as in 20270102T140000Z, which sorts as time does.
fn time_in_name(time: Nanos) -> String {
    let time = SystemTime::UNIX_EPOCH + Duration::from_nanos(time);
    humantime::format_rfc3339_seconds(time).to_string().replace(['-', ':'], "")
}
