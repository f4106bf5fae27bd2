//! Figures that are added up over all that is in scope, whichever step it lies in.
//!
//! `gpus` and `idle` have a row for each GPU or stream, and work from one set of tables. The others
//! add up all ranks, and work from [`sums::JobSums`].

pub mod classes;
pub mod flames;
pub mod gpus;
pub mod idle;
pub mod idle_stacks;
pub mod lines;
pub mod ranges;
pub mod shapes;
pub mod sums;
pub mod syncs;
pub mod work;
