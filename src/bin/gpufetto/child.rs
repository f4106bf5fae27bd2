//! Runs the traced program so that, to a shell, gpufetto behaves as the program itself would:
//! signals reach the program, and its exit status becomes ours.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, ExitStatus, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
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

/// How a process ended: with an exit code, or killed by a signal.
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
    /// Turns success into exit code 1 if `has_failed`. A failure of the program's own is kept,
    /// since it tells the user more than ours.
    pub fn failing_if(self, has_failed: bool) -> Self {
        if has_failed && self == Self::Code(0) { Self::Code(1) } else { self }
    }

    /// Ends this process in the same way. For a signal, it raises that signal on itself.
    pub fn exit_likewise(self) -> ExitCode {
        match self {
            Self::Code(code) => code.into(),
            Self::Signal(signal) => {
                // Our core dump would overwrite the program's, so we make none. If the signal does
                // not end us, we exit with the code that a shell would report for it.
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

/// The error for a program that could not be started.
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

    /// Returns the code that a shell would give: 127 if the program was not found, and otherwise
    /// 126.
    pub fn exit_code(&self) -> ExitCode {
        ExitCode::from(if self.source.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
    }
}

pub fn command(words: &[OsString], variables: Variables) -> Command {
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).envs(variables);
    command
}

/// Returns the file that a command's first word names.
pub fn executable(word: &OsString) -> Option<PathBuf> {
    let word = word.to_str()?;
    if word.contains('/') { std::path::absolute(word).ok() } else { find_program(word) }
}

/// Looks for an executable on `PATH` and then in `/usr/sbin`, where Debian puts daemons.
pub fn find_program(name: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = env::split_paths(&path)
        .chain([PathBuf::from("/usr/sbin")])
        .filter(|folder| folder.is_absolute());
    let is_executable =
        |path: &Path| path.is_file() && rustix::fs::access(path, Access::EXEC_OK).is_ok();
    folders.map(|folder| folder.join(name)).find(|path| is_executable(path))
}

/// The program that `record` has started, and the signals that are to be passed on to it.
///
/// `record` may have no program, as with `--pid`. Waiting then ends at a signal such as Ctrl-C.
pub struct Child {
    process: Option<std::process::Child>,
    signals: SignalsInfo<WithOrigin>,
    /// If this is there, SIGUSR1 is meant for us, and only sets it.
    sigusr1_flag: Option<Arc<AtomicBool>>,
}

impl Child {
    /// Starts to catch signals, and then starts the command `words` unless it is empty.
    pub fn spawn(words: &[OsString], variables: Variables, stdout: Stdio) -> anyhow::Result<Self> {
        // Signals that we inherited as ignored stay ignored. If we caught one, `exec` would reset
        // it to the default action in the program, which would undo `nohup`.
        let ignored = ignored_signals();
        let caught = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGXFSZ];
        let signals = SignalsInfo::<WithOrigin>::new(
            caught.into_iter().filter(|signal| ignored >> (signal - 1) & 1 == 0),
        )?;
        if words.is_empty() {
            return Ok(Self { process: None, signals, sigusr1_flag: None });
        }
        let spawned = command(words, variables).stdout(stdout).spawn();
        let process = spawned.map_err(|error| NotStarted::new(words, error))?;
        Ok(Self { process: Some(process), signals, sigusr1_flag: None })
    }

    /// Has SIGUSR1 set `flag`, and neither reach the program nor end us.
    pub fn keep_sigusr1(&mut self, flag: Arc<AtomicBool>) {
        self.sigusr1_flag = Some(flag);
    }

    /// Waits until the program ends, and passes signals on meanwhile. Returns `None` if `deadline`
    /// comes first.
    pub fn wait_until(&mut self, deadline: Option<Instant>) -> io::Result<Option<Ending>> {
        loop {
            for origin in self.signals.pending().filter(|origin| origin.signal != SIGXFSZ) {
                if let (SIGUSR1, Some(flag)) = (origin.signal, &self.sigusr1_flag) {
                    flag.store(true, Ordering::Relaxed);
                    continue;
                }
                let Some(process) = &self.process else { return Ok(Some(Ending::Code(0))) };
                // A signal that no process sent came from the terminal, as Ctrl-C does, and has
                // reached the program already.
                if origin.process.is_some()
                    && let Some(signal) = Signal::from_named_raw(origin.signal)
                {
                    rustix::process::kill_process(Pid::from_child(process), signal)?;
                }
            }
            if let Some(process) = &mut self.process
                && let Some(status) = process.try_wait()?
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

    /// Returns `ending` if an earlier wait has found it, and otherwise waits for the program. With
    /// no program, it returns success at once.
    pub fn wait_unless(&mut self, ending: Option<Ending>) -> io::Result<Ending> {
        match ending {
            None if self.process.is_some() => self.wait(),
            ending => Ok(ending.unwrap_or(Ending::Code(0))),
        }
    }

    /// Lets signals end this process again, so that the user can interrupt an output that is stuck.
    /// Call it once the program has ended.
    ///
    /// It takes effect after half a second, because the signal that ended the program may still be
    /// on its way to us.
    pub fn release_signals(mut self) {
        // If no thread can be started, the user can still end a stuck output with SIGKILL.
        let _ = thread::Builder::new().spawn(move || {
            thread::sleep(Duration::from_millis(500));
            self.signals.pending().for_each(drop);
            for signal in self.signals.forever().map(|origin| origin.signal) {
                let is_kept = signal == SIGUSR1 && self.sigusr1_flag.is_some();
                if signal != SIGXFSZ && !is_kept {
                    let _ = low_level::emulate_default_handler(signal);
                }
            }
        });
    }
}

/// Returns the signals that this process ignores, with bit N - 1 set for signal N.
fn ignored_signals() -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok()).unwrap_or(0)
}
