//! Samples the threads of the job.

pub mod python;
