//! The names of the notes that programs read. Stored traces rely on them.

/// Has all the counts of one recording.
pub const ENDED: &str = "Recording ended";
/// Has one recording's losses so far.
pub const LOST: &str = "Records lost";
/// Has the losses of all the recordings in a file.
pub const LOST_IN_ALL: &str = "Records lost in all";
/// Followed by a word that is the same for all processes of one command, in a system trace.
pub const STARTED_BY: &str = "Started by gpufetto record ";
/// In every recording of a process that gpufetto was loaded into by `record --attach`.
pub const ATTACHED: &str = "NVTX ranges are missing, NCCL's among them, and so are the names of \
    streams: NVTX accepts a tracer only as a program starts";
/// Followed by which ones, and why.
pub const COUNTERS_MISSING: &str = "GPU counters are left out: ";
