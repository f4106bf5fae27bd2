//! Starts and stops one session of `traced`, through Perfetto's own client, `perfetto`.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::process::Stdio;

use anyhow::{Result, ensure};
use gpufetto::command_line::os::{TimeLimit, poll_until};

use super::perfetto_process::{CapturedOutput, PerfettoProcess};
use super::service::{START_WAIT, TracedService, TracedUnresponsive};
use crate::say;

/// How long the trace may stop growing before we give up on `traced`. A healthy one can be silent
/// for 5 s while a producer flushes, and for 5 s more while that producer stops.
const STOP_WAIT: TimeLimit = TimeLimit::seconds("traced_stop", 15);

/// A running session. It lasts for as long as its client process does.
pub struct TracedSession {
    client: PerfettoProcess,
    /// The file that `traced` writes. We only watch its size.
    trace: File,
}

impl TracedSession {
    /// Starts a session that writes to `output`. Returns once every data source has started, or the
    /// time for that has run out.
    pub fn start(service: &TracedService, config: &str, output: &Path) -> Result<Self> {
        let (notice, log) = (CapturedOutput::new()?, CapturedOutput::new()?);
        let trace = File::options().write(true).open(output)?;
        let mut command = service.client();
        command.args(["--txt", "--config", "-", "--notify-fd", "1", "--out"]).arg(output);
        command.stdin(Stdio::piped()).stdout(notice.0.try_clone()?).stderr(log.0.try_clone()?);
        let mut client = PerfettoProcess::spawn(&mut command)?;
        // The write fails only if the client has ended, which is reported below with its log.
        let _ = client.0.stdin.take().map(|mut input| input.write_all(config.as_bytes()));
        if !poll_until(START_WAIT.get(), || notice.first_byte() == Some(0) || client.has_ended()) {
            // A data source that is slow to start, such as that of a stopped process, is no reason
            // to give up. So this fails only if `traced` itself does not answer.
            service.data_sources()?;
        }
        ensure!(!client.has_ended(), "perfetto did not start a session: {}", log.text()?.trim());
        Ok(Self { client, trace })
    }

    /// Stops the session, and waits for the rest of the trace for as long as the file keeps
    /// growing.
    pub fn stop(mut self, service: TracedService) -> Result<(), TracedUnresponsive> {
        let limit = STOP_WAIT.get();
        // A query makes `traced` notice the producers that have exited. Otherwise it would wait 5 s
        // for their last flush.
        if service.data_sources().is_err() {
            say!("traced does not answer; waiting {limit:?} for the rest of the trace");
        }
        self.client.ask_to_stop();
        let size = || self.trace.metadata().map_or(0, |metadata| metadata.len());
        let mut last_size = None;
        while last_size.replace(size()) != last_size {
            if poll_until(limit, || self.client.has_ended()) {
                return Ok(());
            }
        }
        if let Err(error) = service.abandon() {
            say!("ftrace may still be on: {error:#}");
        }
        Err(TracedUnresponsive)
    }
}
