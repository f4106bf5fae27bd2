//! Perfetto's daemons: the running ones, or private ones that end with us.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, bail};
use rustix::fs::Access;
use rustix::process::{Pid, Signal};
use tempfile::TempDir;

use crate::child::find_program;
use crate::injection::Variables;

const PRODUCER_SOCKET: &str = "PERFETTO_PRODUCER_SOCK_NAME";
const CONSUMER_SOCKET: &str = "PERFETTO_CONSUMER_SOCK_NAME";
const FTRACE: &str = "linux.ftrace";
const START_WAIT: Duration = Duration::from_secs(10);

/// A process of Perfetto's, which is asked to stop when this is dropped.
pub struct Helper(pub Child);

impl Helper {
    /// Out of the way of Ctrl-C, which is for the program, and never outliving us.
    #[allow(unsafe_code)]
    pub fn spawn(command: &mut Command) -> Result<Self> {
        let end_with_parent =
            || Ok(rustix::process::set_parent_process_death_signal(Some(Signal::TERM))?);
        // SAFETY: the closure makes one system call.
        let child = unsafe { command.process_group(0).pre_exec(end_with_parent) }.spawn();
        Ok(Self(child.with_context(|| format!("cannot run {}", command.get_program().display()))?))
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        if matches!(self.0.try_wait(), Ok(None))
            && rustix::process::kill_process(Pid::from_child(&self.0), Signal::TERM).is_ok()
        {
            let _ = self.0.wait();
        }
    }
}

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
        let mut service = Self::existing()?;
        match service.data_sources() {
            Some(sources) if sources.contains(FTRACE) => return Ok(service),
            Some(_) => bail!(
                "traced is running, but traced_probes is not; start it as root, for scheduling data"
            ),
            None => {}
        }
        let [traced, probes] = [program("traced")?, program("traced_probes")?];
        if let Some(problem) = ftrace_problem() {
            bail!("{problem}");
        }
        let folder = service.folder.insert(super::socket_folder()?).path();
        let socket = |name| folder.join(name).display().to_string();
        service.sockets.push((CONSUMER_SOCKET, socket("consumer")));
        service.sockets.extend((!for_all).then(|| (PRODUCER_SOCKET, socket("producer"))));
        let log = folder.join("log");
        for (daemon, sign) in [(traced, ""), (probes, FTRACE)] {
            let log_file = fs::File::options().create(true).append(true).open(&log)?;
            let mut helper = Helper::spawn(service.command(&daemon).stderr(log_file))?;
            let deadline = Instant::now() + START_WAIT;
            while !service.data_sources().is_some_and(|sources| sources.contains(sign)) {
                if Instant::now() > deadline || helper.0.try_wait()?.is_some() {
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

    pub fn is_private(&self) -> bool {
        self.folder.is_some()
    }

    pub fn client(&self) -> Command {
        self.command(&self.client)
    }

    /// The service's account of itself, if it answers.
    pub fn data_sources(&self) -> Option<String> {
        let output = self.client().arg("--query").stdout(Stdio::piped()).output().ok()?;
        output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into_owned())
    }

    fn command(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        command.envs(self.sockets.clone()).stdin(Stdio::null()).stdout(Stdio::null());
        command
    }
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
        [Err(rustix::io::Errno::NOENT), _] => Some(
            "ftrace is not mounted; run `sudo mount -t tracefs nodev /sys/kernel/tracing`"
                .to_owned(),
        ),
        _ => Some(
            "ftrace is not permitted; run as root, or `sudo chown -R $USER /sys/kernel/tracing`"
                .to_owned(),
        ),
    }
}
