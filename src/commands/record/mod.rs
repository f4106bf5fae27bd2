//! Where `gpufetto record` keeps what arrives: in one file, or in a ring from which it saves files.

pub mod excerpt;
pub mod file_store;
pub mod ring;
pub mod slow_steps;
pub mod symbolize;
