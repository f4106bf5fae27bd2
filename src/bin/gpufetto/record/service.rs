//! Perfetto's daemons: the running ones, or private ones that end with us.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, anyhow, bail, ensure};
use gpufetto::internal::os::{TimeLimit, within};
use rustix::fs::Access;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use tempfile::TempDir;

use super::helper::{Capture, Helper};
use crate::child::find_program;
use crate::injection::Variables;

const PRODUCER_SOCKET: &str = "PERFETTO_PRODUCER_SOCK_NAME";
const CONSUMER_SOCKET: &str = "PERFETTO_CONSUMER_SOCK_NAME";
const FTRACE: &str = "linux.ftrace";
const PLAIN_FORM: &str = "without --system, `record -- CMD`, `record --pid N` and `record --all` \
    need neither Perfetto nor root, and lack only the scheduling";
pub const START_WAIT: TimeLimit = TimeLimit::seconds("traced_start", 10);
/// A working service answers in milliseconds.
pub const ANSWER_WAIT: TimeLimit = TimeLimit::seconds("traced_answer", 5);

#[derive(Debug, thiserror::Error)]
#[error("traced does not answer: it is stopped or stuck; resume it with SIGCONT, or restart it")]
pub struct Frozen;

pub struct Service {
    client: PathBuf,
    /// Where the sockets are, if they are not where the environment says.
    pub sockets: Variables,
    /// In the order in which to stop them.
    daemons: Vec<Helper>,
    folder: Option<TempDir>,
}

impl Service {
    /// Whatever service the environment leads to, which may not be running.
    pub fn existing() -> Result<Self> {
        Ok(Self {
            client: program("perfetto")?,
            sockets: Vec::new(),
            daemons: Vec::new(),
            folder: None,
        })
    }

    /// With `for_all`, a private service listens where dormant programs are looking for one.
    pub fn find_or_start(for_all: bool) -> Result<Self> {
        let with_plain_form = |error| anyhow!("{error}\n{PLAIN_FORM}");
        let mut service = Self::existing().map_err(with_plain_form)?;
        match service.data_sources()? {
            Some(sources) if sources.contains(FTRACE) => return Ok(service),
            Some(_) => bail!(
                "traced is running, but traced_probes is not; start it as root, for scheduling \
                 data\n{PLAIN_FORM}"
            ),
            None => {}
        }
        let traced = program("traced").map_err(with_plain_form)?;
        let probes = program("traced_probes").map_err(with_plain_form)?;
        if let Some(problem) = ftrace_problem() {
            bail!("{problem}\n{PLAIN_FORM}");
        }
        let folder = service.folder.insert(super::socket_folder()?).path();
        let socket = |name| folder.join(name).display().to_string();
        service.sockets.push((CONSUMER_SOCKET, socket("consumer")));
        service.sockets.extend((!for_all).then(|| (PRODUCER_SOCKET, socket("producer"))));
        let log = folder.join("log");
        for (daemon, sign) in [(traced, ""), (probes, FTRACE)] {
            let log_file = fs::File::options().create(true).append(true).open(&log)?;
            let mut helper = Helper::spawn(service.command(&daemon).stderr(log_file))?;
            let deadline = Instant::now() + START_WAIT.get();
            while !service.data_sources()?.is_some_and(|sources| sources.contains(sign)) {
                if Instant::now() > deadline || helper.has_ended() {
                    bail!(
                        "{} did not start: {}",
                        daemon.display(),
                        fs::read_to_string(&log)?.trim()
                    );
                }
                thread::sleep(Duration::from_millis(10));
            }
            service.daemons.insert(0, helper);
        }
        Ok(service)
    }

    /// Daemons that are killed in the middle of a session leave ftrace switched on.
    pub fn abandon(mut self) -> Result<()> {
        if self.is_private() {
            self.daemons.clear();
            let mut reset = self.command(&program("traced_probes")?);
            let mut reset =
                Helper::spawn(reset.arg("--cleanup-after-crash").stderr(Stdio::null()))?;
            ensure!(within(START_WAIT.get(), || reset.has_ended()), "traced_probes is stuck too");
        }
        Ok(())
    }

    pub fn is_private(&self) -> bool {
        self.folder.is_some()
    }

    pub fn client(&self) -> Command {
        self.command(&self.client)
    }

    /// The service's account of itself, if there is one that we can reach.
    pub fn data_sources(&self) -> Result<Option<String>> {
        let answer = Capture::new()?;
        let mut query = self.client();
        query.arg("--query").stdout(answer.0.try_clone()?).stderr(Stdio::null());
        let mut query = Helper::spawn(&mut query)?;
        ensure!(within(ANSWER_WAIT.get(), || query.has_ended()), Frozen);
        if query.0.wait()?.success() {
            return Ok(Some(answer.text()?));
        }
        // The client reports a service whose backlog is full as it does a missing one.
        ensure!(self.is_private() || knock_as_consumer() != Err(Errno::AGAIN), Frozen);
        Ok(None)
    }

    fn command(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        command.envs(self.sockets.clone()).stdin(Stdio::null()).stdout(Stdio::null());
        command
    }
}

/// Connects, without waiting, to where the client looks for the service.
fn knock_as_consumer() -> rustix::io::Result<()> {
    let default = match Path::new("/run/perfetto").exists() {
        true => "/run/perfetto/traced-consumer.sock",
        false => "/tmp/perfetto-consumer",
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
            "`{name}` is not on PATH; install Perfetto's programs with `apt install perfetto`, or from \
             https://github.com/google/perfetto/releases"
        )
    })
}

/// Why a `traced_probes` started by this user could not record scheduling.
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
