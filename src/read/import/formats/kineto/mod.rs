//! The JSON of PyTorch's profiler, Kineto.
//!
//! Many other tools imitate its categories and args, so they are looked for in every file in
//! Chrome's format.

mod collective;
pub mod collective_ranges;
pub mod events;
pub mod header;
pub mod memory;
pub mod waits;
pub mod work;
