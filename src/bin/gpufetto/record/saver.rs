//! Watches the recordings in a ring for the events that are worth a file, and writes those files.

use std::io;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use gpufetto::command_line::model::{Nanos, SECOND};
use gpufetto::command_line::os::log::log;
use gpufetto::command_line::reading::name_of_reason;
use gpufetto::command_line::recorder::{
    CollectorMonitor, GpufettoExcerpt, OutputFile, Ring, Save, SaveReason, SlowStepSearch,
    TraceFile,
};
use gpufetto::command_line::{os, text};

use super::save_schedule::SaveSchedule;
use super::stalled_job::StalledJob;
use super::targets::Targets;
use super::{file_names, nanos};
use crate::cli::{RecordingArgs, SaveOn, SeriesArgs};
use crate::say;

const DEFAULT_MAX_SAVES: usize = 10;
/// Saves for one reason are half the ring's length apart, but no further than this.
const LONGEST_PAUSE: Nanos = 10 * SECOND;
/// The records up to an event have reached the ring after this long.
const ARRIVAL_TIME: Nanos = SECOND;
/// Any save has the job's stacks if no GPU work has come for this long.
const STALL: Nanos = 2 * SECOND;
const NAME_IS_TAKEN: &str = "a save never replaces a file";

/// Saves one ring.
pub struct Saver<'a> {
    args: &'a RecordingArgs,
    ring: &'a Ring,
    monitor: CollectorMonitor,
    /// The processes to ask for their stacks, and the settings to ask with.
    job: (Targets, String),
    id: u64,
    schedule: SaveSchedule,
    slow_steps: Option<SlowStepSearch>,
    saves_on_failure: bool,
    hang: Option<HangWatch>,
    triggers_seen: u64,
    failure_seen: Option<Nanos>,
}

/// Notices when no GPU work has finished for a certain time.
struct HangWatch {
    length: Nanos,
    /// The time counts from here at the earliest: from when the first process began to record, or
    /// when the job was last found idle. It is `None` while no process records.
    since: Option<Nanos>,
    /// When the last work came before the hang that was saved. Each hang is saved once.
    saved: Option<Option<Nanos>>,
}

impl<'a> Saver<'a> {
    pub fn new(
        args: &'a RecordingArgs,
        series: &SeriesArgs,
        ring: &'a Ring,
        monitor: CollectorMonitor,
        job: (Targets, String),
    ) -> Self {
        let max_saves = series.max_saves.map_or(DEFAULT_MAX_SAVES, NonZeroUsize::get);
        let mut saver = Self {
            args,
            ring,
            monitor,
            job,
            id: os::random(),
            schedule: SaveSchedule::new(max_saves, LONGEST_PAUSE.min(ring.length() / 2)),
            slow_steps: None,
            saves_on_failure: false,
            hang: None,
            triggers_seen: 0,
            failure_seen: None,
        };
        for &event in &series.save_on {
            match event {
                SaveOn::SlowStep(limit) => saver.slow_steps = Some(SlowStepSearch::new(limit)),
                SaveOn::OutOfMemory => saver.saves_on_failure = true,
                SaveOn::Hang(length) => {
                    saver.hang =
                        Some(HangWatch { length: nanos(length), since: None, saved: None });
                }
            }
        }
        saver
    }

    /// Looks for new events, and makes any save whose time has come.
    pub fn save_if_due(&mut self, was_signalled: bool) {
        let running = self.monitor.running_recordings();
        if was_signalled {
            self.schedule.request(SaveReason::Signal, os::now());
        }
        self.look_for_triggers_and_failures();
        if self.slow_steps.as_ref().is_some_and(|search| search.is_due(self.ring, running)) {
            self.look_for_slow_step();
        }
        let stalled = self.look_for_hang(running > 0);
        let reasons = self.schedule.take_due(os::now());
        if !reasons.is_empty() {
            match self.save(&reasons, stalled.or_else(|| self.stacks_if_stalled())) {
                Some(Ok(_)) => reasons.into_iter().for_each(|reason| self.note_saved(reason)),
                Some(Err(error)) => {
                    say!("{error:#}; the ring is kept, and the job runs on");
                    // A hang that goes on is tried again once it has lasted as long again.
                    if let Some(watch) = &mut self.hang
                        && reasons.contains(&SaveReason::Hang)
                    {
                        (watch.since, watch.saved) = (Some(os::now()), None);
                    }
                }
                None => say!("there is nothing to save yet"),
            }
        }
        if !self.schedule.is_waiting() {
            self.ring.drop_old_segments(os::now());
        }
    }

    /// Saves the ring for the last time, for all the events that are still waiting too. Returns
    /// `None` if there is nothing to save.
    pub fn save_at_end(mut self) -> Option<Result<PathBuf>> {
        self.look_for_triggers_and_failures();
        self.look_for_slow_step();
        let reasons = [self.schedule.take_due(Nanos::MAX), vec![SaveReason::End]].concat();
        self.save(&reasons, self.stacks_if_stalled())
    }

    fn look_for_triggers_and_failures(&mut self) {
        let soon = os::now() + ARRIVAL_TIME;
        let triggers = self.monitor.triggers();
        if std::mem::replace(&mut self.triggers_seen, triggers) != triggers {
            self.schedule.request(SaveReason::Trigger, soon);
        }
        let failure = self.monitor.latest_failure();
        if std::mem::replace(&mut self.failure_seen, failure) != failure && self.saves_on_failure {
            self.schedule.request(SaveReason::OutOfMemory, soon);
        }
    }

    fn look_for_slow_step(&mut self) {
        if let Some(search) = &mut self.slow_steps
            && self.schedule.has_saves_left(SaveReason::SlowStep)
            && let Some(step) = search.search(self.ring)
        {
            let [duration, median] = [step.duration, step.median].map(text::nanos);
            say!("a step took {duration}, where the median is {median}");
            self.schedule.request(SaveReason::SlowStep, os::now());
        }
    }

    /// Returns the job's stacks if they are to be saved now.
    fn look_for_hang(&mut self, is_recording: bool) -> Option<StalledJob> {
        let watch =
            self.hang.as_mut().filter(|_| self.schedule.has_saves_left(SaveReason::Hang))?;
        watch.since = if is_recording { watch.since.or(Some(os::now())) } else { None };
        let last_work = self.ring.progress().last_work;
        let stalled_for = os::now() - watch.since?.max(last_work.unwrap_or(0));
        if stalled_for < watch.length || watch.saved == Some(last_work) {
            return None;
        }
        let stalled = StalledJob::ask(&self.job.0, &self.job.1);
        if stalled.as_ref().is_some_and(StalledJob::is_idle) {
            log!(DEBUG, "no GPU work comes, but the job is idle");
            watch.since = Some(os::now());
            return None;
        }
        say!("no GPU work has finished for {}", text::nanos(stalled_for));
        watch.saved = Some(last_work);
        self.schedule.request(SaveReason::Hang, os::now());
        stalled
    }

    fn stacks_if_stalled(&self) -> Option<StalledJob> {
        let is_stalled = self.ring.progress().last_work.is_none_or(|last| os::now() - last > STALL);
        if is_stalled { StalledJob::ask(&self.job.0, &self.job.1) } else { None }
    }

    fn note_saved(&mut self, reason: SaveReason) {
        self.schedule.note_saved(reason);
        if !self.schedule.has_saves_left(reason) {
            say!("that is the last save on {}, because of --max-saves", names_of(&[reason]));
        }
    }

    /// Returns `None` if there is nothing to save.
    fn save(&self, reasons: &[SaveReason], stalled: Option<StalledJob>) -> Option<Result<PathBuf>> {
        let (contents, failures) = (self.ring.contents(), self.monitor.failure_copies());
        if contents.recordings.is_empty()
            && failures.is_empty()
            && stalled.is_none()
            && contents.shortened_to.is_none()
        {
            return None;
        }
        stalled.iter().for_each(StalledJob::print_verdict);
        let (now, wall, shortened_to) = (os::now(), os::wall(), contents.shortened_to);
        let excerpt = GpufettoExcerpt {
            recorder: Some(self.id),
            reasons: reasons.iter().map(|&reason| reason.into()).collect(),
            start: Some(wall.saturating_sub(now - contents.start().unwrap_or(now))),
            end: Some(wall),
            is_shortened: Some(shortened_to.is_some()),
        };
        let snapshots = stalled.map(|job| job.snapshots).unwrap_or_default();
        let path = file_names::unused_name(&self.args.output, |number| format!("{number:03}"));
        let written = self.write(Save { excerpt, contents, failures, snapshots }, &path);
        Some(written.with_context(|| format!("cannot save {}", text::file(&path))).map(|file| {
            let (name, size) = (file.output.name(), text::size(file.written().bytes));
            say!("saved {} ({size}) on {}", text::file(name), names_of(reasons));
            if let Some(held) = shortened_to {
                say!(
                    "it has only about {}, because the ring is full; --max-size makes it larger",
                    text::nanos(held)
                );
            }
            name.to_owned()
        }))
    }

    /// The file gets a name only once it is whole, so a save that fails leaves nothing behind.
    fn write(&self, save: Save, path: &Path) -> io::Result<TraceFile> {
        let mut output = OutputFile::create(path, self.args.file.mode)?;
        output.hide();
        let mut file = TraceFile::new(output, self.args.file.options(None));
        save.write(&mut file)?;
        file.output.publish_beside_older(NAME_IS_TAKEN)?;
        Ok(file)
    }
}

fn names_of(reasons: &[SaveReason]) -> String {
    Vec::from_iter(reasons.iter().copied().filter_map(name_of_reason)).join(", ")
}
