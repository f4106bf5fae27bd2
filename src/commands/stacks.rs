//! `gpufetto stacks`: turns the packets with which processes have answered into a diagnosis.

use anyhow::{Context, Result};

use super::report::report_on;
use crate::analysis::{Diagnosis, ReportOptions};
use crate::os::clock;
use crate::read::{Catalog, Plan};
use crate::trace::activity::snapshot::Snapshot;
use crate::trace::activity::{Interval, Process};
use crate::trace::encode::{Style, encode_snapshot};

/// The snapshot of one process, ready to be added to a trace.
#[derive(Clone)]
pub struct SnapshotPackets {
    pub pid: u32,
    pub packets: Vec<u8>,
}

impl SnapshotPackets {
    pub fn join(snapshots: &[Self]) -> Vec<u8> {
        snapshots.iter().flat_map(|snapshot| &snapshot.packets).copied().collect()
    }

    /// Returns a snapshot which says only that `process` gave none, and why.
    pub fn of_silent(process: Process, why: &str) -> Self {
        let (pid, now) = (process.pid, clock::now());
        let (time, silence) = (Interval::new(now, now), Some(why.into()));
        let snapshot = Snapshot { time, pid, silence, ..Snapshot::default() };
        Self { pid, packets: encode_snapshot(process, &snapshot, Style::default()) }
    }
}

/// Reads `snapshots` just as `report` would from a file, so that both say the same.
pub fn diagnose(snapshots: &[SnapshotPackets]) -> Result<Diagnosis> {
    let mut plan = Plan::new(Catalog::in_memory(&[&SnapshotPackets::join(snapshots)]));
    let report = report_on(&mut plan, "the processes' stacks", &ReportOptions::default())?;
    report.hang.context("no process gave its stacks")
}
