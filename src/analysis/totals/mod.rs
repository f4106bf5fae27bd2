//! Figures that are added up over a whole trace.

pub mod flames;
pub mod idle;
pub mod lines;
pub mod shapes;
pub mod sums;
pub mod syncs;
pub mod work;
