//! Decodes `TracePacket`s back into correlated records. This is the reverse of `encode`, and it
//! reads the files of every release.
//!
//! ```text
//! frames ─► trace ─┬─ one of our sequences ─► track_event | render_stage | gpu_counter ─┬─► Recordings
//!                  └─ any other ────────────► file | scheduler ─────────────────────────┘
//! ```

mod anchors;
mod args;
mod compressed;
mod contents;
mod error;
mod facts;
mod file;
mod frames;
mod gpu_counter;
mod head;
mod launches;
mod legacy_titles;
#[cfg(test)]
mod limit_tests;
mod limits;
mod memory;
mod modules;
mod open_slice;
mod packet;
mod recording;
mod render_stage;
#[cfg(test)]
mod round_trip;
mod scheduler;
mod sequence;
mod shape;
mod snapshot;
mod trace;
mod track_event;
mod tracks;
mod unknown;
mod wire;

pub use contents::{Contents, Header};
pub use error::DecodeError;
pub use file::{Placement, WRITERS_SEQUENCE};
pub use frames::for_each_packet;
pub use head::{MERGE_SEQUENCE, has_compressed_packet, inspect_head, missing_head_bytes};
pub use modules::AddressScanner;
pub use packet::Packet;
pub use trace::{decode, decode_and_visit};
pub use wire::is_well_formed;
