//! What the overlay's tracks and the causes of waits are called.

use super::facts::OverlayFacts;
use super::waits::ShortCause;
use crate::analysis::timeline::waste::Waste;
use crate::analysis::timeline::worker::WorkerId;
use crate::text;

pub const NO_FINDINGS: &str = "Findings";
pub const TRACER: &str = "The tracer's own cost";

/// `number` counts from 1, as the report does.
pub fn finding(number: usize, count: usize) -> String {
    format!("Finding {number} of {count}")
}

/// Makes the titles of one worker's tracks.
pub struct WorkerTitles {
    /// This tells the worker from the others, and is empty if there are none.
    suffix: String,
}

impl WorkerTitles {
    pub fn new(worker: WorkerId, facts: &OverlayFacts) -> Self {
        let is_namesake = |id: WorkerId| match worker.rank {
            Some(_) => id.rank == worker.rank,
            None => id.pid == worker.pid,
        };
        let namesakes = Vec::from_iter(facts.workers.iter().filter(|it| is_namesake(it.id)));
        let process = text::process(worker.rank, worker.pid);
        let suffix = match namesakes[..] {
            _ if facts.workers.len() == 1 => String::new(),
            [_] => format!(" ({process})"),
            _ if namesakes.iter().all(|it| it.id.pid == worker.pid) => {
                format!(" ({})", worker.name())
            }
            _ => format!(" ({}, pid {})", worker.name(), worker.pid),
        };
        Self { suffix }
    }

    pub fn steps(&self) -> String {
        format!("Steps{}", self.suffix)
    }

    pub fn long_waits(&self) -> String {
        format!("Why the GPU waited{}", self.suffix)
    }

    /// `cause` is `None` for all the causes that are too small for a track of their own.
    pub fn short_waits(&self, cause: Option<ShortCause>) -> String {
        let cause = match cause {
            Some(ShortCause::Waste(waste)) => of_waste(waste),
            Some(ShortCause::LateRank) => "late ranks",
            None => "other causes",
        };
        format!("Short waits: {cause}{}", self.suffix)
    }
}

/// Returns words that are short enough for a narrow slice.
pub fn of_waste(waste: Waste) -> &'static str {
    match waste {
        Waste::InputStall => "input",
        Waste::HostStall => "host code",
        Waste::GarbageCollection => "garbage collection",
        Waste::Gil => "GIL",
        Waste::Compilation => "compilation",
        Waste::CpuStarved => "no free CPU",
        Waste::LaunchBound => "slow launching",
        Waste::Synchronization => "synchronization",
        Waste::PageableCopy => "pageable copy",
        Waste::ExposedCopy => "copy",
        Waste::Allocation => "allocation",
        Waste::ModuleLoad => "module loading",
        Waste::ExposedCommunication => "communication",
        Waste::OtherProcess => "another process",
        Waste::HeldBack => "kernel held back",
        Waste::SlowCall => "slow driver call",
        Waste::ShortGaps => "gaps between kernels",
        Waste::UnknownLaunch => "launch not recorded",
        Waste::Tracer => "tracer",
    }
}
