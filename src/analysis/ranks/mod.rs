//! Collectives across ranks: which kernels belong together, and who kept whom waiting.
//!
//! All ranks leave a collective at about the same time, so the one whose kernel was shortest came
//! last, and that kernel's length is the time that the data took. This needs no common clock.
//!
//! ```text
//! notebook ─► members | census ─► meetings ─┬─► totals, blame, absences ─► findings
//!                                           └─► clocks, and verdicts for `convert`
//! ```

pub mod absences;
pub mod clocks;
pub mod from_tables;
pub mod matching;
pub mod scan;
pub mod step_breakdown;
pub mod stragglers;
pub mod totals;

pub use crate::analysis::findings::straggler::add_findings;
pub use crate::analysis::ranks::absences::{Absence, absences};
pub use crate::analysis::ranks::clocks::{Correction, corrections};
pub use crate::analysis::ranks::from_tables::members;
pub use crate::analysis::ranks::matching::{Meetings, Member, Settled};
pub use crate::analysis::ranks::scan::Census;
pub use crate::analysis::ranks::stragglers::{RankTotal, Straggler, blame};
pub use crate::analysis::ranks::totals::{CollectiveTotal, totals};
pub use crate::analysis::tables::collectives::{Notebook, Noted};
