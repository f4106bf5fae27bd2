//! Reads what `/proc` shows of other processes. Any of them may end at any moment.
//!
//! Names and paths in `/proc` are whatever bytes a program chose, and one that is not UTF-8 must
//! not hide its process. The `procfs` crate fails on such names, so it is not used.

mod gpus;
mod mappings;
mod reachability;
mod snapshots;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::{fs, io};

use anyhow::Context;
use gpufetto::command_line::os;

pub use mappings::Mapping;
pub use reachability::{ControlSockets, Reachability};
pub use snapshots::{SnapshotRequest, take_snapshots};

/// The kernel's flag `PF_FORKNOEXEC`, which a process has from `fork` until its first `exec`.
const FORKED_WITHOUT_EXEC: u32 = 0x40;

/// A process on this machine. The fields are a snapshot of `/proc/PID/stat`, and the methods that
/// return other facts read `/proc` anew.
#[derive(Clone)]
pub struct OsProcess {
    pub pid: u32,
    parent: u32,
    state: char,
    flags: u32,
    /// The start time tells the process from a later one with the same pid.
    start_time: u64,
}

/// The processes that were alive at one moment, by pid.
pub struct ProcessTable(BTreeMap<u32, OsProcess>);

impl ProcessTable {
    pub fn read() -> io::Result<Self> {
        let pids = numbered_entries("/proc".into())?;
        let living = pids.into_iter().filter_map(OsProcess::read).filter(OsProcess::is_alive);
        Ok(Self(living.map(|process| (process.pid, process)).collect()))
    }

    pub fn get(&self, pid: u32) -> Option<&OsProcess> {
        self.0.get(&pid)
    }

    /// Returns the processes with these pids, or an error that names one that is not there.
    pub fn get_all(&self, pids: &[u32]) -> anyhow::Result<Vec<OsProcess>> {
        let get =
            |&pid| self.get(pid).cloned().with_context(|| format!("there is no process {pid}"));
        pids.iter().map(get).collect()
    }

    pub fn iter(&self) -> impl Iterator<Item = &OsProcess> {
        self.0.values()
    }

    /// Returns whether `process` is `root` or one of its descendants.
    pub fn is_under(&self, process: &OsProcess, root: &OsProcess) -> bool {
        // A pid that was reused while we read the table could form a cycle, so the walk is bounded.
        let ancestors = std::iter::successors(Some(process), |child| self.get(child.parent));
        ancestors.take(self.0.len()).any(|ancestor| ancestor.is(root))
    }
}

impl OsProcess {
    pub fn read(pid: u32) -> Option<Self> {
        let stat = read_text(format!("/proc/{pid}/stat").into()).ok()?;
        // The fields follow the program's name, which may itself contain spaces and parentheses.
        let fields = Vec::from_iter(stat.rsplit_once(')')?.1.split_whitespace());
        Some(Self {
            pid,
            state: fields.first()?.parse().ok()?,
            parent: fields.get(1)?.parse().ok()?,
            flags: fields.get(6)?.parse().ok()?,
            start_time: fields.get(19)?.parse().ok()?,
        })
    }

    /// Returns whether both are the same process, and do not merely have the same pid.
    pub fn is(&self, other: &Self) -> bool {
        (self.pid, self.start_time) == (other.pid, other.start_time)
    }

    /// Returns whether any thread was left. A process whose main thread has ended shows as a zombie
    /// even while its other threads run.
    fn is_alive(&self) -> bool {
        self.state != 'Z' || self.threads().len() > 1
    }

    /// Reads `/proc` again, and returns whether the process is still alive.
    pub fn is_running(&self) -> bool {
        Self::read(self.pid).is_some_and(|now| now.is(self) && now.is_alive())
    }

    pub fn is_stopped(&self) -> bool {
        self.state == 'T'
    }

    fn has_forked_without_exec(&self) -> bool {
        self.flags & FORKED_WITHOUT_EXEC != 0
    }

    /// Returns the path of the file `name` in the process's folder in `/proc`.
    pub fn path(&self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.pid).into()
    }

    /// Reads the file `name` in the process's folder in `/proc`.
    pub fn text(&self, name: &str) -> io::Result<String> {
        read_text(self.path(name))
    }

    pub fn threads(&self) -> Vec<u32> {
        numbered_entries(self.path("task")).unwrap_or_default()
    }

    /// Returns the words after `key` in the `status` file.
    pub fn status(&self, key: &str) -> Vec<String> {
        let status = self.text("status").unwrap_or_default();
        let line = status.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':'));
        line.unwrap_or_default().split_whitespace().map(str::to_owned).collect()
    }

    /// Returns the pid that the process has in its own pid namespace, such as a container's.
    pub fn namespace_pid(&self) -> u32 {
        self.status("NSpid").last().and_then(|pid| pid.parse().ok()).unwrap_or(self.pid)
    }

    /// Returns whether the process runs as our effective user.
    pub fn is_ours(&self) -> bool {
        self.status("Uid").get(1) == Some(&rustix::process::geteuid().as_raw().to_string())
    }

    pub fn command(&self) -> Vec<String> {
        let words = self.text("cmdline").unwrap_or_default();
        words.trim_end_matches('\0').split('\0').map(str::to_owned).collect()
    }

    /// Returns the value that an environment variable had when the program started.
    pub fn variable(&self, name: &str) -> Option<String> {
        let all = self.text("environ").ok()?;
        let value = all.split('\0').find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='));
        value.map(str::to_owned)
    }

    pub fn rank(&self) -> Option<u32> {
        os::rank_of_process(self.pid, |name| self.variable(name))
    }
}

fn read_text(path: PathBuf) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&fs::read(path)?).into_owned())
}

fn numbered_entries(folder: PathBuf) -> io::Result<Vec<u32>> {
    let entries = fs::read_dir(folder)?.flatten();
    Ok(entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect())
}
