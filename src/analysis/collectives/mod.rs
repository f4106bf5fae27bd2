//! Collectives across ranks: which kernels belong together, and who kept whom waiting.
//!
//! All ranks leave a collective at about the same time, so the one whose kernel was shortest came
//! last, and that kernel's length is the time that the data took. This needs no common clock.
//!
//! ```text
//! notebook ─► members | census ─► meetings ─┬─► totals, blame, absences ─► findings
//!                                           └─► clocks, and verdicts for `convert`
//! ```

mod absences;
mod blame;
mod census;
mod clocks;
mod findings;
mod habits;
mod meetings;
mod members;
mod notebook;
mod totals;

pub use absences::{Absence, absences};
pub use blame::{RankTotal, Straggler, blame};
pub use census::Census;
pub use clocks::{Correction, corrections};
pub use findings::add_findings;
pub use meetings::{Meetings, Member, Settled};
pub use members::members;
pub use notebook::{Notebook, Noted};
pub use totals::{CollectiveTotal, totals};
