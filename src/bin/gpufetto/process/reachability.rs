//! Finds out whether a process can be asked for a recording, by connecting to its control socket.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::Duration;
use std::{io, thread};

use gpufetto::command_line::recorder::{ControlConnection, name_prefix};
use gpufetto::command_line::{environment, text};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::OsProcess;

/// How long to wait for the greeting. A process that is running answers in microseconds.
const ANSWER_WAIT: Duration = Duration::from_secs(5);

/// Whether a process can be asked for a recording and, if not, why.
pub enum Reachability {
    /// The process answered, and waits for a request on this connection.
    Reachable(ControlConnection),
    /// The process has loaded gpufetto, but cannot be asked for the given reason.
    Unreachable(String),
    /// The process uses a GPU, and has not loaded gpufetto.
    WithoutGpufetto,
    /// The process has gpufetto's variables, so it will load gpufetto if it starts a GPU runtime.
    AwaitingRuntime,
    /// The process neither uses a GPU nor has gpufetto's variables.
    WithoutGpu,
}

/// A cache of the names of abstract sockets, which are read once for each network namespace.
#[derive(Default)]
pub struct ControlSockets(HashMap<PathBuf, BTreeSet<String>>);

impl ControlSockets {
    /// Returns the names of the control sockets that carry the pid of `process`. Some may belong to
    /// a process that has the same pid in another container.
    pub fn of(&mut self, process: &OsProcess) -> Vec<String> {
        let namespace = fs::read_link(process.path("ns/net")).unwrap_or(process.path("ns/net"));
        let names = self.0.entry(namespace).or_insert_with(|| {
            let table = process.text("net/unix").unwrap_or_default();
            table.lines().filter_map(|line| Some(line.split_once(" @")?.1.to_owned())).collect()
        });
        let prefix = name_prefix(process.namespace_pid());
        names.iter().filter(|name| name.starts_with(&prefix)).cloned().collect()
    }
}

impl OsProcess {
    /// Tries to connect to each of `sockets`, which come from [`ControlSockets::of`].
    pub fn reachability(&self, sockets: &[String]) -> Reachability {
        self.reachability_within(sockets, ANSWER_WAIT)
    }

    /// Does the same, and waits for a greeting for as long as `patience`.
    pub fn reachability_within(&self, sockets: &[String], patience: Duration) -> Reachability {
        if !sockets.is_empty() && self.is_stopped() {
            return Reachability::Unreachable("it is stopped".to_owned());
        }
        match sockets.iter().find_map(|name| self.connect(name, patience).transpose()) {
            Some(Ok(connection)) => match &connection.greeting.refusal {
                Some(why) => Reachability::Unreachable(text::printable(why)),
                None => Reachability::Reachable(connection),
            },
            Some(Err(error)) if error.kind() == io::ErrorKind::WouldBlock => {
                Reachability::Unreachable("it does not answer".to_owned())
            }
            Some(Err(error)) => Reachability::Unreachable(error.to_string()),
            None => self.reachability_without_socket(),
        }
    }

    fn reachability_without_socket(&self) -> Reachability {
        if self.gpus().is_none() {
            let has_variables = self.variable(environment::LIBRARY).is_some();
            return if has_variables {
                Reachability::AwaitingRuntime
            } else {
                Reachability::WithoutGpu
            };
        }
        let name_of = |thread| self.text(&format!("task/{thread}/comm")).unwrap_or_default();
        if self.threads().into_iter().any(|thread| name_of(thread) == "gpufetto\n") {
            let why = "its gpufetto has the setting listen=off, or is too old to listen";
            return Reachability::Unreachable(why.to_owned());
        }
        Reachability::WithoutGpufetto
    }

    /// Connects to the control socket `name`. An abstract socket can be reached only from its own
    /// network namespace, so a temporary thread enters the process's namespace if it is not ours.
    fn connect(&self, name: &str, patience: Duration) -> io::Result<Option<ControlConnection>> {
        let connect = || ControlConnection::connect(name.as_bytes(), self.pid, patience);
        let ours = fs::read_link("/proc/self/ns/net").ok();
        if fs::read_link(self.path("ns/net")).ok().is_none_or(|theirs| Some(theirs) == ours) {
            return connect();
        }
        let from_inside = || {
            let namespace = File::open(self.path("ns/net"))?;
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))
                .map_err(|_| {
                    io::Error::other("it has a network of its own; run gpufetto in its container")
                })?;
            connect()
        };
        thread::scope(|scope| scope.spawn(from_inside).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}
