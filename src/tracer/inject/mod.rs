//! The C symbols that `libgpufetto.so` exports: those that vendors' runtimes look for, and those of
//! `include/gpufetto.h`. None of them lets a panic unwind into the program.
//!
//! The folder `interposer` is not a module. It is the source of a second, small library, which is
//! preloaded only for Intel GPUs.
#![allow(unsafe_code)]

mod c_api;
mod cuda;
mod level_zero;
mod rocm;
