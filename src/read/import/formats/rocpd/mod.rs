//! The `rocpd` database of AMD's rocprofv3, in version 3 of its schema.
//!
//! Each run has a set of tables whose names end in the run's id, and a merged file has several
//! sets. What rocprofiler-sdk calls a correlation id is an event's `stack_id` here.

mod rows;
pub mod runs;
pub mod traces;
