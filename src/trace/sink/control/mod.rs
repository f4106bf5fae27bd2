//! The socket on which a running process can be asked for a recording, with no daemon in between.
//!
//! It is abstract, so it needs no folder, and goes away with its process however that ends.
//! Anyone can connect to such a socket, or take a free name, so both ends check their peer.

#[cfg(feature = "cli")]
mod caller;
mod listener;

#[cfg(feature = "cli")]
pub use caller::Call;
pub use listener::{Ordered, spawn_listener};

const MAX_FRAME: usize = 64 << 10;

/// How the names of a process's sockets begin. `pid` is the one that it knows itself by.
pub fn name_prefix(pid: u32) -> String {
    format!("gpufetto/{pid}/")
}
