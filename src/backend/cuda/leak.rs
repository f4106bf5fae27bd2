//! CUPTI 13.0 to 13.3 leak 32 bytes with each kernel launch of a thread that has instantiated a
//! graph while they were attached. No setting of CUPTI's prevents that, so the user is told.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering};

use super::cupti::Version;
use super::traffic;

/// Short recordings leak too little to be worth a warning.
const LAUNCHES_TO_MATTER: u32 = 1_000_000;

static HAS_MATTERED: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// The watch in which the thread last instantiated a graph.
    static INSTANTIATED_IN: Cell<u32> = const { Cell::new(0) };
    static LAUNCHES_SINCE: Cell<u32> = const { Cell::new(0) };
}

pub fn on_instantiation() {
    INSTANTIATED_IN.set(traffic::watch());
}

#[inline]
pub fn on_launch() {
    if INSTANTIATED_IN.get() == traffic::watch()
        && LAUNCHES_SINCE.replace(LAUNCHES_SINCE.get().saturating_add(1)) == LAUNCHES_TO_MATTER
    {
        HAS_MATTERED.store(true, Ordering::Relaxed);
    }
}

pub fn take_warning(version: Version) -> Option<String> {
    (version.leaks_after_graphs() && HAS_MATTERED.swap(false, Ordering::Relaxed)).then(|| {
        format!(
            "CUPTI {version} leaks 32 MB for every million launches, since a graph was made while \
             it was attached. Install 13.4 or later (`pip install -U nvidia-cuda-cupti`), or \
             start recording once the graphs are made"
        )
    })
}
