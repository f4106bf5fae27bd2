//! The part of a trace that the user asks about.

use std::fmt;

use wildmatch::WildMatch;

use crate::trace::activity::{KernelPatterns, Nanos, Process};

/// The flags of `report` and `diff` that choose what is analysed. The default chooses everything.
#[derive(Clone, Debug, Default)]
pub struct Scope {
    /// Only work that reaches into this time is in scope. Both ends count from the first event.
    pub from: Option<Nanos>,
    pub to: Option<Nanos>,
    /// Only what was launched or called while a range that matches this was open is in scope.
    pub range: Option<RangePattern>,
    /// If either list has entries, only the processes that they name are in scope.
    pub ranks: Vec<u32>,
    pub pids: Vec<u32>,
    /// Each range that matches this is one step.
    pub step: Option<RangePattern>,
    /// These kernels communicate, as well as those that we know.
    pub communication: KernelPatterns,
}

/// The name of a range, in which `*` stands for any text and `?` for any one character.
#[derive(Clone, Debug)]
pub struct RangePattern(WildMatch);

impl RangePattern {
    pub(super) fn matches(&self, name: &str) -> bool {
        self.0.matches(name)
    }
}

impl From<&str> for RangePattern {
    fn from(pattern: &str) -> Self {
        Self(WildMatch::new(pattern))
    }
}

impl fmt::Display for RangePattern {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

impl Scope {
    pub fn limits_time(&self) -> bool {
        self.from.is_some() || self.to.is_some()
    }

    pub(super) fn includes_process(&self, process: &Process) -> bool {
        (self.ranks.is_empty() && self.pids.is_empty())
            || self.pids.contains(&process.pid)
            || process.rank.is_some_and(|rank| self.ranks.contains(&rank))
    }
}
