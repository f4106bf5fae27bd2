//! Other processes, as `/proc` shows them. Any of them may end at any moment.
//!
//! Names and paths in `/proc` are whatever bytes a program chose, and one that is not UTF-8 must
//! not hide its process. The `procfs` crate fails on those.

mod gpus;
mod mappings;
mod standing;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::{fs, io};

use gpufetto::internal::os;

pub use mappings::Mapping;
pub use standing::{Sockets, Standing};

/// `PF_FORKNOEXEC`.
const FORKED_WITHOUT_EXEC: u32 = 0x40;

#[derive(Clone)]
pub struct Process {
    pub pid: u32,
    parent: u32,
    state: char,
    flags: u32,
    /// Tells it from a later process with the same pid.
    start_time: u64,
}

/// All living processes at one moment.
pub struct Table(BTreeMap<u32, Process>);

impl Table {
    pub fn read() -> io::Result<Self> {
        let pids = numbered_entries("/proc".into())?;
        let living = pids.into_iter().filter_map(Process::read).filter(Process::is_alive);
        Ok(Self(living.map(|process| (process.pid, process)).collect()))
    }

    pub fn get(&self, pid: u32) -> Option<&Process> {
        self.0.get(&pid)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Process> {
        self.0.values()
    }

    /// Whether `process` is `root`, or descends from it.
    pub fn is_under(&self, process: &Process, root: &Process) -> bool {
        // Pids that are reused during the reading could make a circle.
        let line = std::iter::successors(Some(process), |child| self.get(child.parent));
        line.take(self.0.len()).any(|ancestor| ancestor.is(root))
    }
}

impl Process {
    pub fn read(pid: u32) -> Option<Self> {
        let stat = read_text(format!("/proc/{pid}/stat").into()).ok()?;
        // The name before it may have spaces and brackets of its own.
        let fields = Vec::from_iter(stat.rsplit_once(')')?.1.split_whitespace());
        Some(Self {
            pid,
            state: fields.first()?.parse().ok()?,
            parent: fields.get(1)?.parse().ok()?,
            flags: fields.get(6)?.parse().ok()?,
            start_time: fields.get(19)?.parse().ok()?,
        })
    }

    pub fn is(&self, other: &Self) -> bool {
        (self.pid, self.start_time) == (other.pid, other.start_time)
    }

    /// A process whose first thread has ended is a zombie for as long as the others run.
    fn is_alive(&self) -> bool {
        self.state != 'Z' || self.threads().len() > 1
    }

    /// Looks again.
    pub fn is_running(&self) -> bool {
        Self::read(self.pid).is_some_and(|now| now.is(self) && now.is_alive())
    }

    pub fn is_stopped(&self) -> bool {
        self.state == 'T'
    }

    fn has_forked_without_exec(&self) -> bool {
        self.flags & FORKED_WITHOUT_EXEC != 0
    }

    pub fn path(&self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.pid).into()
    }

    pub fn text(&self, name: &str) -> io::Result<String> {
        read_text(self.path(name))
    }

    pub fn threads(&self) -> Vec<u32> {
        numbered_entries(self.path("task")).unwrap_or_default()
    }

    /// The words after `key` in the `status` file.
    pub fn status(&self, key: &str) -> Vec<String> {
        let status = self.text("status").unwrap_or_default();
        let line = status.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':'));
        line.unwrap_or_default().split_whitespace().map(str::to_owned).collect()
    }

    /// The pid that it has in its own container.
    pub fn inner_pid(&self) -> u32 {
        self.status("NSpid").last().and_then(|pid| pid.parse().ok()).unwrap_or(self.pid)
    }

    pub fn is_ours(&self) -> bool {
        self.status("Uid").get(1) == Some(&rustix::process::geteuid().as_raw().to_string())
    }

    pub fn command(&self) -> Vec<String> {
        let words = self.text("cmdline").unwrap_or_default();
        words.trim_end_matches('\0').split('\0').map(str::to_owned).collect()
    }

    /// As it was when the program started.
    pub fn variable(&self, name: &str) -> Option<String> {
        let all = self.text("environ").ok()?;
        all.split('\0').find_map(|it| it.strip_prefix(name)?.strip_prefix('=')).map(str::to_owned)
    }

    pub fn rank(&self) -> Option<u32> {
        os::process::rank_in(|name| self.variable(name))
    }
}

fn read_text(path: PathBuf) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&fs::read(path)?).into_owned())
}

fn numbered_entries(folder: PathBuf) -> io::Result<Vec<u32>> {
    let entries = fs::read_dir(folder)?.flatten();
    Ok(entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect())
}
