//! Finds `traced`'s producer socket.

use std::os::unix::fs::MetadataExt;
use std::{env, fmt, io};

use rustix::fs::Access;
use rustix::net::SocketAddrUnix;

use crate::os::fd::GuardedFd;

/// The service disconnects a peer that sends a larger frame, and sends no larger one itself.
pub const MAX_FRAME: usize = 128 << 10;

const SYSTEM_FOLDER: &str = "/run/perfetto";
const FALLBACK: &str = "/tmp/perfetto-producer";

/// The name of the producer socket, or `None` for Perfetto's default.
#[derive(Clone, Debug)]
pub struct Address(Option<String>);

impl Address {
    pub fn from_environment() -> Self {
        Self(env::var("PERFETTO_PRODUCER_SOCK_NAME").ok().filter(|name| !name.is_empty()))
    }

    pub fn named(name: String) -> Self {
        Self(Some(name))
    }

    /// Returns the socket's name. The default is looked up each time, because `/run/perfetto` may
    /// appear only when `traced` starts.
    fn name(&self) -> String {
        self.0.clone().unwrap_or_else(|| match rustix::fs::access(SYSTEM_FOLDER, Access::EXEC_OK) {
            Ok(()) => format!("{SYSTEM_FOLDER}/traced-producer.sock"),
            Err(_) => FALLBACK.to_owned(),
        })
    }

    pub fn connect(&self) -> io::Result<GuardedFd> {
        let name = self.name();
        let address = match name.strip_prefix('@') {
            Some(name) => SocketAddrUnix::new_abstract_name(name.as_bytes())?,
            None if name.contains(':') && !name.starts_with('/') => {
                let why = "only UNIX sockets are supported; run traced_relay for a remote service";
                return Err(io::Error::new(io::ErrorKind::Unsupported, why));
            }
            None => SocketAddrUnix::new(&*name)?,
        };
        // Any user can put a socket in /tmp, and would then see what this process runs.
        let trusted = [0, rustix::process::geteuid().as_raw()];
        if self.0.is_none()
            && name == FALLBACK
            && !trusted.contains(&std::fs::metadata(&name)?.uid())
        {
            let why = "another user owns it; name it in PERFETTO_PRODUCER_SOCK_NAME to trust it";
            return Err(io::Error::new(io::ErrorKind::Unsupported, why));
        }
        GuardedFd::connect(&address)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name())
    }
}
