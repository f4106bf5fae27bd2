//! The limits that keep a small file from taking much memory. docs/trace.md states them.
//!
//! Deflate packs repeated bytes a thousand to one, and two bytes of protobuf can stand for a
//! hundred bytes in memory. Each limit here lies above what the encoder writes.

use prost::Message;

use super::wire::{Damage, Decoded};
use crate::trace::activity::Name;
use crate::trace::encode::limits::{MAX_LISTED_ARGS, cut_to};

/// An event may have this many args: its own, its shared ones, and those that stand for its fields.
pub const MAX_ARGS: usize = 4096;
const _: () = assert!(MAX_ARGS > 2 * MAX_LISTED_ARGS + 32);
pub const TOO_MANY_ARGS: Damage = Damage("it is over the limit of 4,096 args for one event");

/// A slice may start this many arrows. As many of our ids would not fit in one packet.
pub const MAX_ARROWS: usize = 8 << 20;
pub const TOO_MANY_ARROWS: Damage = Damage("it is over the limit of 8 Mi arrows from one slice");

const MAX_DESCRIPTOR_BYTES: usize = 1 << 20;

/// Decodes a message that describes something, such as a track, a GPU or a set of clocks.
pub fn decode_descriptor<M: Message + Default>(bytes: &[u8]) -> Decoded<M> {
    if bytes.len() > MAX_DESCRIPTOR_BYTES {
        return Err(Damage("it is over the limit of 1 MiB for one descriptor"));
    }
    Ok(M::decode(bytes)?)
}

/// Copies a string from a trace, and cuts it as the encoder would have.
pub fn name_cut_to(bytes: &[u8], max_bytes: usize) -> Name {
    // The four bytes more keep the last character whole until the cut.
    let text = String::from_utf8_lossy(&bytes[..bytes.len().min(max_bytes + 4)]);
    cut_to(&text, max_bytes).into()
}

/// What each thing in a trace is charged, in bytes. A charge is roughly what the decoder and the
/// consumer of its records keep for that thing together, without any strings.
pub mod cost {
    use crate::trace::activity::Module;

    pub const RECORDING: usize = 8 << 10;
    pub const MACHINE: usize = 1 << 10;
    pub const GPU: usize = 1 << 10;
    pub const TRACK: usize = 512;
    pub const NOTE: usize = 256;
    /// A fact or an open range is charged only beyond the number that a sound trace has at once.
    pub const EXCESS_ENTRY: usize = 256;
    /// This is for an entry of any table, such as an interned name or a frame of a call stack.
    pub const TABLE_ENTRY: usize = 128;
    pub const ARG: usize = 48;
    pub const WORK: usize = 64;
    /// This is for one holder in a profile of memory.
    pub const HOLDER: usize = 24;
    pub const SCHEDULER_EVENT: usize = 64;

    /// A native address may be all that keeps its module alive, and its name repeats the module's.
    pub fn of_address_in(module: &Module) -> usize {
        2 * TABLE_ENTRY + 2 * module.path.len() + module.build_id.len()
    }
}

/// The memory that a file may make its reader use: a fixed amount, and more for each byte read.
///
/// A fixed number of recordings or tracks would refuse some trace that we wrote. But each of ours
/// has random ids, and so takes more of the file than it is charged for here.
#[derive(Default)]
pub struct MemoryBudget {
    bytes_read: u64,
    used: u64,
}

impl MemoryBudget {
    const FIXED_BYTES: u64 = 256 << 20;
    const BYTES_PER_BYTE_READ: u64 = 100;
    const EXCEEDED: Damage = Damage(
        "it is over the limit on memory for a trace, which is 256 MiB and 100 bytes for each byte \
         of the file",
    );

    #[inline]
    pub fn note_bytes_read(&mut self, bytes_read: u64) {
        self.bytes_read = bytes_read;
    }

    #[inline]
    pub fn charge(&mut self, bytes: usize) -> Decoded {
        self.used += bytes as u64;
        if self.used > Self::FIXED_BYTES + self.bytes_read * Self::BYTES_PER_BYTE_READ {
            return Err(Self::EXCEEDED);
        }
        Ok(())
    }

    /// Gives back what was charged for something that has been freed.
    pub fn refund(&mut self, bytes: usize) {
        self.used -= bytes as u64;
    }
}
