//! One session of `traced`, held by the stock client.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::process::Stdio;

use anyhow::{Result, ensure};
use gpufetto::internal::os::{TimeLimit, within};

use super::helper::{Capture, Helper};
use super::service::{Frozen, START_WAIT, Service};
use crate::say;

/// A working service can be silent for 5 s while a producer flushes, and 5 s more while it stops.
const STOP_WAIT: TimeLimit = TimeLimit::seconds("traced_stop", 15);

pub struct Session {
    client: Helper,
    trace: File,
}

impl Session {
    /// Returns when every data source has started, or has had its time to.
    pub fn start(service: &Service, config: &str, output: &Path) -> Result<Self> {
        let (notice, log) = (Capture::new()?, Capture::new()?);
        let trace = File::options().write(true).open(output)?;
        let mut command = service.client();
        command.args(["--txt", "--config", "-", "--notify-fd", "1", "--out"]).arg(output);
        command.stdin(Stdio::piped()).stdout(notice.0.try_clone()?).stderr(log.0.try_clone()?);
        let mut client = Helper::spawn(&mut command)?;
        // A client that does not take its config has ended, and its log says why.
        let _ = client.0.stdin.take().map(|mut input| input.write_all(config.as_bytes()));
        if !within(START_WAIT.get(), || notice.first_byte() == Some(0) || client.has_ended()) {
            // A data source that is slow to start, such as a stopped process's, is no reason to
            // give up. A service that is stopped is.
            service.data_sources()?;
        }
        ensure!(!client.has_ended(), "perfetto did not start a session: {}", log.text()?.trim());
        Ok(Self { client, trace })
    }

    /// Waits for the rest of the trace for as long as it keeps coming.
    pub fn stop(mut self, service: Service) -> Result<(), Frozen> {
        let limit = STOP_WAIT.get();
        // A question lets the service notice who has exited. It would wait 5 s for their last flush.
        if service.data_sources().is_err() {
            say!("traced does not answer; waiting {limit:?} for the rest of the trace");
        }
        self.client.ask_to_stop();
        let size = || self.trace.metadata().map_or(0, |metadata| metadata.len());
        let mut last_size = None;
        while last_size.replace(size()) != last_size {
            if within(limit, || self.client.has_ended()) {
                return Ok(());
            }
        }
        if let Err(error) = service.abandon() {
            say!("ftrace may still be on: {error:#}");
        }
        Err(Frozen)
    }
}
