//! Whether a process can be asked for a recording.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::{io, thread};

use gpufetto::internal::session::environment;
use gpufetto::internal::sink::control::{Call, name_prefix};
use gpufetto::internal::text;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::Process;

pub enum Standing {
    Answered(Call),
    /// It has gpufetto, but cannot be asked, for this reason.
    Unreachable(String),
    /// It uses a GPU without gpufetto.
    Untraced,
    /// It will load gpufetto if it ever starts a GPU runtime.
    Prepared,
    Unrelated,
}

/// The names of abstract sockets, read once for each network namespace.
#[derive(Default)]
pub struct Sockets(HashMap<PathBuf, BTreeSet<String>>);

impl Sockets {
    /// Those that claim to be the process's. Another container's process may have the same pid.
    pub fn of(&mut self, process: &Process) -> Vec<String> {
        let namespace = fs::read_link(process.path("ns/net")).unwrap_or(process.path("ns/net"));
        let names = self.0.entry(namespace).or_insert_with(|| {
            let table = process.text("net/unix").unwrap_or_default();
            table.lines().filter_map(|line| Some(line.split_once(" @")?.1.to_owned())).collect()
        });
        let prefix = name_prefix(process.inner_pid());
        names.iter().filter(|name| name.starts_with(&prefix)).cloned().collect()
    }
}

impl Process {
    /// `sockets` are those that [`Sockets::of`] gave.
    pub fn standing(&self, sockets: &[String]) -> Standing {
        if !sockets.is_empty() && self.is_stopped() {
            return Standing::Unreachable("it is stopped".to_owned());
        }
        match sockets.iter().find_map(|name| self.call(name).transpose()) {
            Some(Ok(call)) => match &call.greeting.refusal {
                Some(why) => Standing::Unreachable(text::printable(why)),
                None => Standing::Answered(call),
            },
            Some(Err(error)) if error.kind() == io::ErrorKind::WouldBlock => {
                Standing::Unreachable("it does not answer".to_owned())
            }
            Some(Err(error)) => Standing::Unreachable(error.to_string()),
            None => self.standing_without_socket(),
        }
    }

    fn standing_without_socket(&self) -> Standing {
        if self.gpus().is_none() {
            let is_prepared = self.variable(environment::LIBRARY).is_some();
            return if is_prepared { Standing::Prepared } else { Standing::Unrelated };
        }
        let name_of = |thread| self.text(&format!("task/{thread}/comm")).unwrap_or_default();
        if self.threads().into_iter().any(|thread| name_of(thread) == "gpufetto\n") {
            let why = "its gpufetto has the setting listen=off, or is too old to listen";
            return Standing::Unreachable(why.to_owned());
        }
        Standing::Untraced
    }

    /// Abstract sockets can only be reached from their own network namespace.
    fn call(&self, name: &str) -> io::Result<Option<Call>> {
        let call = || Call::make(name.as_bytes(), self.pid);
        let ours = fs::read_link("/proc/self/ns/net").ok();
        if fs::read_link(self.path("ns/net")).ok().is_none_or(|theirs| Some(theirs) == ours) {
            return call();
        }
        let from_inside = || {
            let namespace = File::open(self.path("ns/net"))?;
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))
                .map_err(|_| {
                    io::Error::other("it has a network of its own; run gpufetto in its container")
                })?;
            call()
        };
        thread::scope(|scope| scope.spawn(from_inside).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}
