//! The error with which reading a trace fails.

use std::io;

/// Why a trace could not be read. A file that is merely cut short is not an error.
#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    /// A packet is malformed, or is beyond one of the limits on a trace.
    #[error("the packet at byte {offset} cannot be read: {cause}")]
    Unreadable { offset: u64, cause: &'static str },
    #[error(transparent)]
    Io(#[from] io::Error),
}
