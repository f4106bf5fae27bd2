//! Asks a job from which no GPU work comes where it is, so that its trace can say why.

use std::io;
use std::path::Path;

use gpufetto::command_line::reading::{Diagnosis, SnapshotPackets, Verdict, diagnose};
use gpufetto::command_line::recorder::{CollectedTrace, append_packets};

use super::targets::Targets;
use crate::render::verdict_text;
use crate::say;

const SPARES_OLDER: &str = "a recording without GPU work does not replace an older file";

/// The snapshots of a job's processes, and what they show.
pub struct StalledJob {
    pub snapshots: Vec<SnapshotPackets>,
    diagnosis: Diagnosis,
}

impl StalledJob {
    /// Returns `None` if none of the targets is left to ask.
    pub fn ask(targets: &Targets, settings: &str) -> Option<Self> {
        let snapshots = targets.snapshots(settings);
        let diagnosis = diagnose(&snapshots).ok()?;
        Some(Self { snapshots, diagnosis })
    }

    pub fn is_idle(&self) -> bool {
        self.diagnosis.verdict == Verdict::Idle
    }

    pub fn is_stuck(&self) -> bool {
        self.diagnosis.is_stuck
    }

    /// Adds the snapshots to `trace`, which is then worth keeping if any process gave its stacks.
    pub fn add_to(&self, trace: &mut CollectedTrace) {
        trace.add_snapshots(&self.snapshots);
        let has_stacks = self.diagnosis.processes.iter().any(|it| it.why_no_answer.is_none());
        if has_stacks && !trace.is_published && trace.file.check().is_ok() {
            trace.is_published = true;
            // The file is published again at the end, and a failure is reported then.
            let _ = trace.file.output.publish_beside_older(SPARES_OLDER);
        }
    }

    /// Adds the snapshots to a trace that is already finished.
    pub fn append_to(&self, trace: &Path) -> io::Result<()> {
        append_packets(trace, &SnapshotPackets::join(&self.snapshots), None)
    }

    pub fn print_verdict(&self) {
        verdict_text(&self.diagnosis).lines().for_each(|line| say!("{line}"));
    }
}
