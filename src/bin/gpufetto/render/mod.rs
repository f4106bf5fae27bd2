//! Turns a report or a difference into text for a terminal, a page of HTML, or folded stacks.
//!
//! The fuzzer compiles this folder too, so it uses nothing else of the command line.

mod changes;
mod collectives;
mod counters;
mod flames;
mod hang;
mod html;
mod idle_lines;
mod kernels;
mod lines;
mod memory;
mod open_commands;
mod rank_chart;
mod run;
mod sampling;
mod sections;
mod step_timeline;
mod table;
mod terminal;
mod trend;

pub use changes::diff_text;
pub use flames::folded_stacks;
pub use hang::{diagnosis_text, verdict_text};
pub use html::report_page;
pub use open_commands::OpenCommands;
pub use terminal::report_text;
