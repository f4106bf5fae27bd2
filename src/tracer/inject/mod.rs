//! The C symbols of the shared library: those that vendors' runtimes look for,
//! and those of `include/gpufetto.h`. No panic gets past any of them.
#![allow(unsafe_code)]

mod c_api;
mod cuda;
mod level_zero;
mod rocm;
