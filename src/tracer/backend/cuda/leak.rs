//! CUPTI 13.0 to 13.3 leak 32 bytes with each kernel launch of a thread that has instantiated a
//! graph while they were attached. The leak goes on with records off and with no subscriber, for as
//! long as they stay attached. So recording has a limit, and CUPTI is finalized after it.

use std::sync::atomic::{AtomicBool, Ordering};

use super::cupti::Version;
use super::traffic::{self, GraphUser};
use crate::os::memory_limits::resident_bytes;

const BYTES_PER_LAUNCH: u64 = 32;
const DEFAULT_LIMIT: u64 = 256 << 20;
const UPGRADE: &str = "Install 13.4 or later (`pip install -U nvidia-cuda-cupti`)";

static HAS_SEEN_INSTANTIATION: AtomicBool = AtomicBool::new(false);

pub fn on_instantiation() {
    HAS_SEEN_INSTANTIATION.store(true, Ordering::Relaxed);
}

/// Whether CUPTI is leaking, or would begin to when the program next makes one of its graphs.
pub fn is_expected(version: Version) -> bool {
    let uses_graphs = HAS_SEEN_INSTANTIATION.load(Ordering::Relaxed)
        || traffic::graph_user() != GraphUser::Nobody;
    version.leaks_after_graphs() && uses_graphs
}

/// The line for the user where a leak [`is_expected`], and CUPTI stays attached all the same.
pub fn warning(version: Version) -> String {
    format!(
        "while it is attached, CUPTI {version} leaks 32 MB for every million launches of a thread \
         that has made a graph. {UPGRADE}"
    )
}

/// Adds a warning to the `line` that says that CUPTI stays, if a leak could still begin unseen.
pub fn with_later_leak_warning(line: &str, version: Version) -> String {
    if version.leaks_after_graphs() && !is_expected(version) {
        format!("{line}. CUPTI {version} will leak if the job makes a graph later. {UPGRADE}")
    } else {
        line.to_owned()
    }
}

/// The kernels whose records were decoded.
#[derive(Clone, Copy, Default)]
pub struct Kernels {
    pub launched: u64,
    pub graph_nodes: u64,
}

/// What CUPTI may have leaked in this process, over all sessions.
#[derive(Default)]
pub struct Leak {
    /// Whether CUPTI has been attached while our callbacks were off.
    may_have_missed_instantiation: bool,
    /// The process's size when the leak began. None until then.
    resident_before: Option<u64>,
    launches: u64,
}

impl Leak {
    pub fn note_unwatched_time(&mut self) {
        self.may_have_missed_instantiation = true;
    }

    pub fn add(&mut self, version: Version, kernels: Kernels) {
        let may_have_instantiated = HAS_SEEN_INSTANTIATION.load(Ordering::Relaxed)
            || self.may_have_missed_instantiation && kernels.graph_nodes > 0;
        if version.leaks_after_graphs() && may_have_instantiated {
            self.resident_before.get_or_insert_with(resident_bytes);
        }
        if self.resident_before.is_some() {
            self.launches += kernels.launched;
        }
    }

    /// The error is a line for the user. Records do not say which thread launched a kernel, so the
    /// count may be too high, and the process must also have grown by that much.
    pub fn check(&self, version: Version, setting: Option<u64>) -> Result<(), String> {
        let limit = setting.unwrap_or(DEFAULT_LIMIT);
        let Some(before) = self.resident_before else { return Ok(()) };
        if self.launches * BYTES_PER_LAUNCH < limit
            || resident_bytes().saturating_sub(before) < limit
        {
            return Ok(());
        }
        Err(format!(
            "CUPTI {version} leaks 32 MB for every million launches once a graph has been made, and \
             may have leaked {} MiB by now. {UPGRADE}, or raise the setting max_leak",
            limit >> 20
        ))
    }
}
