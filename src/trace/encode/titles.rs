//! The fixed names of tracks and rows. They are for people: the decoder goes by the kind that is
//! written beside each title, so any of them may change.

/// Perfetto lists a process's own tracks by name, capitals first, and takes no other order for
/// them. These two come after every "GPU".
pub const COUNTERS: &str = "Process counters";
pub const NOTES: &str = "gpufetto";

/// This track is for ranges of no domain that cannot go on their thread's own track.
pub const RANGES: &str = "Ranges";
pub const SAMPLES: &str = "Host samples";
pub const SNAPSHOT: &str = "Where the threads were";
pub const MORE_STREAMS: &str = "More streams";
/// This is what the UI calls the group of a GPU's counters in the `gpu` layout.
pub const GPU_COUNTERS: &str = "Counters";
pub const MEMORY: &str = "Memory allocated";
pub const MEMORY_SINCE_START: &str = "Memory allocated since the trace began";
pub const PYTORCH_ALLOCATED: &str = "Allocated by PyTorch";
pub const PYTORCH_RESERVED: &str = "Reserved by PyTorch";
pub const COMPUTE_QUEUE: &str = "Compute queue";
pub const COPY_QUEUE: &str = "Copy queue";

/// Returns the title of a thread's row, as in "python (rank 3)". A pinned row is shown apart from
/// its process, so it has to say the rank itself.
pub fn with_rank(title: &str, rank: Option<u32>) -> String {
    rank.map_or_else(|| title.to_owned(), |rank| format!("{title} (rank {rank})"))
}

/// Returns the label that shows which machine a process ran on.
pub fn host_label(host: &str) -> String {
    format!("host {host}")
}
