//! The control socket, on which a running process can be asked for a recording or for its stacks,
//! without any daemon.
//!
//! The socket is abstract, so it needs no folder, and it goes away however its process ends. Anyone
//! can connect to an abstract socket or take a free name, so both ends check who their peer is.

#[cfg(feature = "cli")]
mod caller;
mod listener;
mod pending_snapshots;

#[cfg(feature = "cli")]
pub use caller::ControlConnection;
pub use listener::{ControlHandler, PidRequest, spawn_listener};
pub use pending_snapshots::SnapshotTaker;

const MAX_FRAME: usize = 64 << 10;

/// Returns how the names of a process's control sockets begin. `pid` is the pid that the process
/// has in its own namespace.
pub fn name_prefix(pid: u32) -> String {
    format!("gpufetto/{pid}/")
}
