//! Estimates and limits a memory leak in CUPTI.
//!
//! CUPTI 13.0 to 13.3 leak 32 bytes with each kernel launch of a thread that has instantiated a
//! graph while they were attached. The leak goes on with records off and with no subscriber, for as
//! long as they stay attached. So a recording ends at a limit, and CUPTI is finalized afterwards.

use std::sync::atomic::{AtomicBool, Ordering};

use super::call_state::{self, GraphUser};
use super::cupti::Version;
use crate::os::memory_limits::resident_bytes;

const BYTES_PER_LAUNCH: u64 = 32;
const DEFAULT_LIMIT: u64 = 256 << 20;
const UPGRADE: &str = "Install 13.4 or later (`pip install -U nvidia-cuda-cupti`)";

static HAS_SEEN_INSTANTIATION: AtomicBool = AtomicBool::new(false);

pub fn on_instantiation() {
    HAS_SEEN_INSTANTIATION.store(true, Ordering::Relaxed);
}

fn has_seen_instantiation() -> bool {
    HAS_SEEN_INSTANTIATION.load(Ordering::Relaxed)
}

/// Returns whether CUPTI is leaking, or would begin to when the program next makes a graph.
pub fn is_expected(version: Version) -> bool {
    let uses_graphs = has_seen_instantiation() || call_state::graph_user() != GraphUser::Nobody;
    version.leaks_after_graphs() && uses_graphs
}

/// Returns the warning for a CUPTI that stays attached although a leak [`is_expected`].
pub fn warning(version: Version) -> String {
    format!(
        "while it is attached, CUPTI {version} leaks 32 MB for every million launches of a thread \
         that has made a graph. {UPGRADE}"
    )
}

/// Extends `line`, which says that CUPTI stays attached, with a warning if a leak could still begin
/// without our seeing it.
pub fn with_later_leak_warning(line: &str, version: Version) -> String {
    if version.leaks_after_graphs() && !is_expected(version) {
        format!("{line}. CUPTI {version} will leak if the job makes a graph later. {UPGRADE}")
    } else {
        line.to_owned()
    }
}

/// Counts of the decoded records that the estimate of the leak needs.
#[derive(Clone, Copy, Default)]
pub struct KernelCounts {
    /// The number of kernels that were launched on their own, outside any graph.
    pub launched: u64,
    pub graph_nodes: u64,
}

/// An estimate of what CUPTI has leaked in this process, over all sessions.
#[derive(Default)]
pub struct Leak {
    /// Whether CUPTI has been attached while our callbacks were off.
    may_have_missed_instantiation: bool,
    /// The process's resident size when the leak began. It is `None` until then.
    resident_before: Option<u64>,
    /// The number of kernel launches since the leak began.
    launches: u64,
}

impl Leak {
    /// Notes that CUPTI is or was attached without our callbacks, so a graph may be instantiated
    /// unseen.
    pub fn note_time_without_callbacks(&mut self) {
        self.may_have_missed_instantiation = true;
    }

    pub fn add(&mut self, version: Version, kernels: KernelCounts) {
        let may_have_instantiated = has_seen_instantiation()
            || self.may_have_missed_instantiation && kernels.graph_nodes > 0;
        if version.leaks_after_graphs() && may_have_instantiated {
            self.resident_before.get_or_insert_with(resident_bytes);
        }
        if self.resident_before.is_some() {
            self.launches += kernels.launched;
        }
    }

    /// Fails, with a message for the user, once the leak has reached `setting`, which is
    /// `max_leak`.
    pub fn check(&self, version: Version, setting: Option<u64>) -> Result<(), String> {
        let limit = setting.unwrap_or(DEFAULT_LIMIT);
        if !self.has_reached(limit) {
            return Ok(());
        }
        Err(format!(
            "CUPTI {version} leaks 32 MB for every million launches once a graph has been made, and \
             may have leaked {} MiB by now. {UPGRADE}, or raise the setting max_leak",
            limit >> 20
        ))
    }

    /// Returns whether the leak has reached half of `setting`.
    pub fn is_halfway(&self, setting: Option<u64>) -> bool {
        self.has_reached(setting.unwrap_or(DEFAULT_LIMIT) / 2)
    }

    /// Records do not say which thread launched a kernel, so the estimate may be too high. The
    /// process must therefore also have grown by that much.
    fn has_reached(&self, bytes: u64) -> bool {
        self.resident_before.is_some_and(|before| {
            self.launches * BYTES_PER_LAUNCH >= bytes
                && resident_bytes().saturating_sub(before) >= bytes
        })
    }
}
