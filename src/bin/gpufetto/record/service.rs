//! Finds Perfetto's daemons, `traced` and `traced_probes`, or starts private ones that end with us.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, anyhow, bail, ensure};
use gpufetto::command_line::os::{TimeLimit, poll_until};
use gpufetto::command_line::recorder::Address;
use rustix::fs::Access;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use tempfile::TempDir;

use super::perfetto_process::{CapturedOutput, PerfettoProcess};
use crate::child::find_program;
use crate::injection::Variables;

const PRODUCER_SOCKET: &str = "PERFETTO_PRODUCER_SOCK_NAME";
const CONSUMER_SOCKET: &str = "PERFETTO_CONSUMER_SOCK_NAME";
const FTRACE: &str = "linux.ftrace";
const WITHOUT_SYSTEM_HINT: &str = "without --system, `record -- CMD`, `record --pid N` and \
    `record --all` need neither Perfetto nor root, and lack only the scheduling";
pub const START_WAIT: TimeLimit = TimeLimit::seconds("traced_start", 10);
/// How long to wait for the answer to a query. A healthy `traced` answers in milliseconds.
pub const ANSWER_WAIT: TimeLimit = TimeLimit::seconds("traced_answer", 5);

/// The error for a `traced` that is there but does not answer.
#[derive(Debug, thiserror::Error)]
#[error("traced does not answer: it is stopped or stuck; resume it with SIGCONT, or restart it")]
pub struct TracedUnresponsive;

/// A `traced` to record with, and the means to reach it.
pub struct TracedService {
    /// The path of the `perfetto` program.
    client: PathBuf,
    /// The environment variables that name the sockets of a private `traced`.
    pub sockets: Variables,
    /// The daemons that we started, in the order in which to stop them.
    daemons: Vec<PerfettoProcess>,
    /// The folder that holds the sockets and the log of a private `traced`.
    folder: Option<TempDir>,
}

impl TracedService {
    /// Returns the service that the environment points to, without checking that it is running.
    pub fn existing() -> Result<Self> {
        Ok(Self {
            client: program("perfetto")?,
            sockets: Vec::new(),
            daemons: Vec::new(),
            folder: None,
        })
    }

    /// Returns the running service, or starts a private one. With `wants_dormant_jobs`, a private
    /// one takes producers on the usual socket, where dormant programs look for it.
    pub fn find_or_start(wants_dormant_jobs: bool) -> Result<Self> {
        let with_hint = |error| anyhow!("{error}\n{WITHOUT_SYSTEM_HINT}");
        let mut service = Self::existing().map_err(with_hint)?;
        match service.data_sources()? {
            Some(sources) if sources.contains(FTRACE) => return Ok(service),
            Some(_) => bail!(
                "traced is running, but traced_probes is not; start it as root, for scheduling \
                 data\n{WITHOUT_SYSTEM_HINT}"
            ),
            None => {}
        }
        let traced = program("traced").map_err(with_hint)?;
        let probes = program("traced_probes").map_err(with_hint)?;
        if let Some(problem) = ftrace_problem() {
            bail!("{problem}\n{WITHOUT_SYSTEM_HINT}");
        }
        let folder = service.folder.insert(super::collection::socket_folder()?).path();
        let socket = |name| folder.join(name).display().to_string();
        service.sockets.push((CONSUMER_SOCKET, socket("consumer")));
        if !wants_dormant_jobs {
            service.sockets.push((PRODUCER_SOCKET, socket("producer")));
        }
        let log = folder.join("log");
        for (daemon, expected_source) in [(traced, ""), (probes, FTRACE)] {
            let log_file = fs::File::options().create(true).append(true).open(&log)?;
            let mut process = PerfettoProcess::spawn(service.command(&daemon).stderr(log_file))?;
            let deadline = Instant::now() + START_WAIT.get();
            while !service.data_sources()?.is_some_and(|sources| sources.contains(expected_source))
            {
                if Instant::now() > deadline || process.has_ended() {
                    bail!(
                        "{} did not start: {}",
                        daemon.display(),
                        fs::read_to_string(&log)?.trim()
                    );
                }
                thread::sleep(Duration::from_millis(10));
            }
            service.daemons.insert(0, process);
        }
        Ok(service)
    }

    /// Gives up on a service that does not answer. Private daemons are killed, and ftrace is then
    /// reset, because daemons that are killed during a session leave it switched on.
    pub fn abandon(mut self) -> Result<()> {
        if self.is_private() {
            self.daemons.clear();
            let mut reset = self.command(&program("traced_probes")?);
            let mut reset =
                PerfettoProcess::spawn(reset.arg("--cleanup-after-crash").stderr(Stdio::null()))?;
            ensure!(
                poll_until(START_WAIT.get(), || reset.has_ended()),
                "traced_probes is stuck too"
            );
        }
        Ok(())
    }

    pub fn is_private(&self) -> bool {
        self.folder.is_some()
    }

    pub fn producer_address(&self) -> Address {
        match self.sockets.iter().find(|&&(variable, _)| variable == PRODUCER_SOCKET) {
            Some((_, socket)) => Address::named(socket.clone()),
            None => Address::from_environment(),
        }
    }

    /// Returns a command that runs `perfetto` against this service.
    pub fn client(&self) -> Command {
        self.command(&self.client)
    }

    /// Returns what `perfetto --query` prints, which lists the data sources, or `None` if no
    /// service is running. Fails with [`TracedUnresponsive`] if one is running and does not answer.
    pub fn data_sources(&self) -> Result<Option<String>> {
        let answer = CapturedOutput::new()?;
        let mut query = self.client();
        query.arg("--query").stdout(answer.0.try_clone()?).stderr(Stdio::null());
        let mut query = PerfettoProcess::spawn(&mut query)?;
        ensure!(poll_until(ANSWER_WAIT.get(), || query.has_ended()), TracedUnresponsive);
        if query.0.wait()?.success() {
            return Ok(Some(answer.text()?));
        }
        // The client fails in the same way for a missing service and for one that has stopped
        // accepting connections. Only the second makes our own attempt fail with `EAGAIN`.
        ensure!(
            self.is_private() || try_consumer_socket() != Err(Errno::AGAIN),
            TracedUnresponsive
        );
        Ok(None)
    }

    fn command(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        command.envs(self.sockets.clone()).stdin(Stdio::null()).stdout(Stdio::null());
        command
    }
}

/// Connects, without waiting, to the socket on which `perfetto` looks for the service.
fn try_consumer_socket() -> rustix::io::Result<()> {
    let default = if Path::new("/run/perfetto").exists() {
        "/run/perfetto/traced-consumer.sock"
    } else {
        "/tmp/perfetto-consumer"
    };
    let address = match env::var_os(CONSUMER_SOCKET).unwrap_or(default.into()).as_bytes() {
        [b'@', name @ ..] => SocketAddrUnix::new_abstract_name(name)?,
        path => SocketAddrUnix::new(path)?,
    };
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    rustix::net::connect(socket, &address)
}

fn program(name: &str) -> Result<PathBuf> {
    find_program(name).with_context(|| {
        format!(
            "`{name}` is not on PATH; install Perfetto's programs with `apt install perfetto`, \
             or from https://github.com/google/perfetto/releases"
        )
    })
}

/// Returns why a `traced_probes` that this user started could not record scheduling, if it could
/// not.
pub fn ftrace_problem() -> Option<String> {
    let switches = ["/sys/kernel/tracing", "/sys/kernel/debug/tracing"]
        .map(|root| Path::new(root).join("tracing_on"));
    let results = switches.map(|switch| rustix::fs::access(switch, Access::WRITE_OK));
    match results {
        [Ok(()), _] | [_, Ok(())] => None,
        [Err(Errno::NOENT), _] => Some(
            "ftrace is not mounted; run `sudo mount -t tracefs nodev /sys/kernel/tracing`"
                .to_owned(),
        ),
        _ => Some(
            "ftrace is not permitted; run as root, or `sudo chown -R $USER /sys/kernel/tracing`"
                .to_owned(),
        ),
    }
}
