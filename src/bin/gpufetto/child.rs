//! Runs the traced program so that the wrapper behaves as the program itself would.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, io, thread};

use rustix::fs::Access;
use rustix::process::{Pid, Resource, Rlimit, Signal};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGXFSZ};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithOrigin;
use signal_hook::low_level;

use crate::injection::Variables;

const POLL: Duration = Duration::from_millis(10);

/// How a process ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Code(u8),
    Signal(i32),
}

impl From<ExitStatus> for Ending {
    fn from(status: ExitStatus) -> Self {
        status.signal().map_or(Self::Code(status.code().unwrap_or(1) as u8), Self::Signal)
    }
}

impl Ending {
    /// The program's own failure says more than ours.
    pub fn failing_if(self, has_failed: bool) -> Self {
        if has_failed && self == Self::Code(0) { Self::Code(1) } else { self }
    }

    /// Ends this process the same way.
    pub fn adopt(self) -> ExitCode {
        match self {
            Self::Code(code) => code.into(),
            Self::Signal(signal) => {
                // Our core would overwrite the program's. If either fails, the shell's code is next best.
                let _ = rustix::process::setrlimit(
                    Resource::Core,
                    Rlimit { current: Some(0), maximum: Some(0) },
                );
                let _ = low_level::emulate_default_handler(signal);
                (128 + signal as u8).into()
            }
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("cannot run `{program}`")]
pub struct NotStarted {
    program: String,
    source: io::Error,
}

impl NotStarted {
    pub fn new(words: &[OsString], source: io::Error) -> Self {
        Self { program: words[0].to_string_lossy().into_owned(), source }
    }

    /// As shells have it.
    pub fn exit_code(&self) -> ExitCode {
        ExitCode::from(if self.source.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
    }
}

pub fn command(words: &[OsString], variables: Variables) -> Command {
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).envs(variables);
    command
}

/// The file that a command's first word names.
pub fn executable(word: &OsString) -> Option<PathBuf> {
    let word = word.to_str()?;
    if word.contains('/') { std::path::absolute(word).ok() } else { find_program(word) }
}

/// Looks on PATH, and where Debian puts daemons.
pub fn find_program(name: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = env::split_paths(&path)
        .chain([PathBuf::from("/usr/sbin")])
        .filter(|folder| folder.is_absolute());
    let is_executable =
        |path: &Path| path.is_file() && rustix::fs::access(path, Access::EXEC_OK).is_ok();
    folders.map(|folder| folder.join(name)).find(|path| is_executable(path))
}

/// The program, or with none the wait for Ctrl-C.
pub struct Child {
    process: Option<std::process::Child>,
    signals: SignalsInfo<WithOrigin>,
}

impl Child {
    pub fn spawn(words: &[OsString], variables: Variables, stdout: Stdio) -> anyhow::Result<Self> {
        // A handler would reach the program as the default action, and so undo `nohup`.
        let ignored = ignored_signals();
        let caught = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGXFSZ];
        let signals = SignalsInfo::<WithOrigin>::new(
            caught.into_iter().filter(|signal| ignored >> (signal - 1) & 1 == 0),
        )?;
        let process = (!words.is_empty())
            .then(|| command(words, variables).stdout(stdout).spawn())
            .transpose();
        Ok(Self { process: process.map_err(|error| NotStarted::new(words, error))?, signals })
    }

    /// Waits until the program ends or `deadline` passes, passing on signals meanwhile.
    pub fn wait_until(&mut self, deadline: Option<Instant>) -> io::Result<Option<Ending>> {
        loop {
            for origin in self.signals.pending().filter(|origin| origin.signal != SIGXFSZ) {
                let Some(process) = &self.process else { return Ok(Some(Ending::Code(0))) };
                // One from the terminal, such as Ctrl-C, has reached the program already.
                if let (Some(_), Some(signal)) =
                    (origin.process, Signal::from_named_raw(origin.signal))
                {
                    rustix::process::kill_process(Pid::from_child(process), signal)?;
                }
            }
            if let Some(status) =
                self.process.as_mut().map(std::process::Child::try_wait).transpose()?.flatten()
            {
                return Ok(Some(status.into()));
            }
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return Ok(None);
            }
            thread::sleep(POLL);
        }
    }

    /// Waits like [`Self::wait_until`], but also calls `keep_waiting` once every `period` and stops
    /// when that returns false. `keep_waiting` gets the time that is left until `deadline`.
    pub fn wait_while(
        &mut self,
        deadline: Option<Instant>,
        period: Duration,
        mut keep_waiting: impl FnMut(Option<Duration>) -> anyhow::Result<bool>,
    ) -> anyhow::Result<Option<Ending>> {
        loop {
            let next_call = Instant::now() + period;
            let wake = deadline.map_or(next_call, |deadline| deadline.min(next_call));
            let ending = self.wait_until(Some(wake))?;
            let time_left = deadline.map(|end| end.saturating_duration_since(Instant::now()));
            if ending.is_some() || time_left == Some(Duration::ZERO) || !keep_waiting(time_left)? {
                return Ok(ending);
            }
        }
    }

    pub fn wait(&mut self) -> io::Result<Ending> {
        Ok(self.wait_until(None)?.unwrap_or(Ending::Code(0)))
    }

    /// Waits for the program, if there is one and `ending` is not its own already.
    pub fn wait_unless(&mut self, ending: Option<Ending>) -> io::Result<Ending> {
        match ending {
            None if self.process.is_some() => self.wait(),
            ending => Ok(ending.unwrap_or(Ending::Code(0))),
        }
    }

    /// With the program gone, signals are ours again, in case the output is stuck.
    /// Not at once: the one that ended the program may still be on its way to us.
    pub fn release_signals(mut self) {
        // If no thread can be started, SIGKILL is left to end a stuck output.
        let _ = thread::Builder::new().spawn(move || {
            thread::sleep(Duration::from_millis(500));
            self.signals.pending().for_each(drop);
            for origin in self.signals.forever().filter(|origin| origin.signal != SIGXFSZ) {
                let _ = low_level::emulate_default_handler(origin.signal);
            }
        });
    }
}

/// One bit for each signal that this process was started ignoring.
fn ignored_signals() -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok()).unwrap_or(0)
}
