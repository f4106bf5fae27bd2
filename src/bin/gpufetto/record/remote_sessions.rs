//! Records processes that were already running, by asking each through its control socket.

use std::collections::BTreeSet;
use std::io;
use std::time::{Duration, Instant};

use anyhow::Result;
use gpufetto::command_line::model::ATTACHED;
use gpufetto::command_line::recorder::{CollectorServer, Order};
use gpufetto::command_line::{os, text};

use super::nanos;
use super::targets::Targets;
use crate::child::{Child, Ending};
use crate::cli::RecordingArgs;
use crate::say;

/// How often to look for new processes, such as ranks that were restarted.
const SEARCH_PERIOD: Duration = Duration::from_millis(500);
/// How long to wait for the processes to start recording. Starting a vendor's tracing library takes
/// a moment, and may have to wait for running kernels.
const START_WAIT: Duration = Duration::from_secs(10);

/// The sessions that `record --pid` or `--all` has requested from running processes, one from each.
pub struct RemoteSessions<'a> {
    targets: &'a mut Targets,
    collector: &'a mut CollectorServer,
    /// The request that every process gets.
    order: Order,
    /// How many processes have been asked so far.
    count: usize,
    /// Whether to say that recording has begun.
    pub announces: bool,
    /// Whether to print the processes' warnings.
    pub prints_warnings: bool,
    /// Whether some process that the user asked for is not being recorded.
    pub has_unrecorded_target: bool,
    /// The messages that were printed already, so that they are not repeated for every rank.
    pub printed_messages: BTreeSet<String>,
}

impl<'a> RemoteSessions<'a> {
    pub fn new(targets: &'a mut Targets, order: Order, collector: &'a mut CollectorServer) -> Self {
        Self {
            has_unrecorded_target: targets.has_unrecorded_target,
            targets,
            collector,
            order,
            count: 0,
            announces: true,
            prints_warnings: true,
            printed_messages: BTreeSet::new(),
        }
    }

    /// Records until the time is up, `is_full` holds, the targets have ended or `child` ends. In
    /// the last case it returns how `child` ended.
    pub fn record(
        &mut self,
        args: &RecordingArgs,
        child: &mut Child,
        is_full: &dyn Fn() -> bool,
    ) -> Result<Option<Ending>> {
        let ending = self.start_and_wait(args, child, is_full);
        self.collector.stop_remote_sessions();
        self.print_new_warnings();
        ending
    }

    fn start_and_wait(
        &mut self,
        args: &RecordingArgs,
        child: &mut Child,
        is_full: &dyn Fn() -> bool,
    ) -> Result<Option<Ending>> {
        if let Some(delay) = args.delay
            && let Some(ending) = child.wait_until(Instant::now().checked_add(delay))?
        {
            return Ok(Some(ending));
        }
        self.request_from_new_processes(args.duration)?;
        os::poll_until(START_WAIT, || self.collector.have_remote_sessions_started());
        let deadline = args.duration.and_then(|length| Instant::now().checked_add(length));
        if self.announces {
            self.announce(args.duration);
        }
        self.print_new_warnings();
        child.wait_while(deadline, SEARCH_PERIOD, |time_left| {
            let have_all_gone =
                self.targets.have_ended() && self.collector.have_remote_sessions_ended();
            if have_all_gone || is_full() {
                return Ok(false);
            }
            self.request_from_new_processes(time_left)?;
            self.print_new_warnings();
            Ok(true)
        })
    }

    /// Asks each target that has not been asked yet for a recording of `duration`. The process
    /// keeps that time itself, so its recording ends on time even if we are suspended.
    fn request_from_new_processes(&mut self, duration: Option<Duration>) -> Result<()> {
        self.order.duration_nanos = duration.map(nanos);
        self.targets.connect_to_new(|pid, connection| {
            if connection.greeting.was_attached && self.printed_messages.insert(ATTACHED.to_owned())
            {
                say!("{}", ATTACHED);
            }
            let streams = if self.order.segment_nanos.is_some()
                && !connection.greeting.knows_snapshots
            {
                Err(io::Error::other("it was started with a gpufetto that is too old for --last"))
            } else {
                connection.request_recording(&self.order)
            };
            match streams.and_then(|streams| self.collector.add_remote_session(pid, streams)) {
                Ok(()) => self.count += 1,
                Err(error) => {
                    say!("{pid} cannot be recorded: {error}");
                    self.has_unrecorded_target = true;
                }
            }
        })
    }

    fn announce(&self, duration: Option<Duration>) {
        let processes = text::count(self.count as f64, "process", "processes");
        match duration {
            Some(length) => {
                say!("recording {processes} for {}", humantime::format_duration(length))
            }
            None => say!("recording {processes}; press Ctrl-C to stop"),
        }
    }

    fn print_new_warnings(&mut self) {
        for (warning, pids) in self.collector.remote_warnings() {
            let pids = Vec::from_iter(pids.iter().map(u32::to_string));
            if self.prints_warnings && self.printed_messages.insert(warning.clone()) {
                say!("pid {}: {}", text::list(&pids), text::printable(&warning));
            }
        }
    }
}
