//! The fixed names of tracks and rows. The decoder tells tracks apart by them, so stored
//! traces rely on each.

/// Perfetto lists a process's own tracks by name, capitals first, and takes no other order for
/// them. These two come after every "GPU".
pub const COUNTERS: &str = "Process counters";
pub const NOTES: &str = "gpufetto";

/// For ranges of no domain that cannot go on their thread's own track.
pub const RANGES: &str = "Ranges";
pub const MORE_STREAMS: &str = "More streams";
/// As the UI calls them in the `gpu` layout.
pub const GAUGES: &str = "Counters";
pub const MEMORY: &str = "Memory allocated";
pub const MEMORY_SINCE_START: &str = "Memory allocated since the trace began";
pub const COMPUTE_QUEUE: &str = "Compute queue";
pub const COPY_QUEUE: &str = "Copy queue";

/// Where a thread that launches work is listed: before the other threads.
pub const LAUNCHER_POSITION: i32 = -2;
