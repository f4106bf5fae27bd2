//! The names of the notes that programs read. Stored traces rely on them.

/// This note has all the counts of one recording.
pub const ENDED: &str = "Recording ended";
/// This note has one recording's losses so far.
pub const LOST: &str = "Records lost";
/// This note has the losses of all the recordings in a file.
pub const LOST_IN_ALL: &str = "Records lost in all";
/// In a system trace, this is followed by a word that is the same for all processes of one command.
pub const STARTED_BY: &str = "Started by gpufetto record ";
/// This note is in every recording of a process that `record --attach` loaded gpufetto into.
pub const ATTACHED: &str = "NVTX ranges are missing, NCCL's among them, and so are the names of \
    streams: NVTX accepts a tracer only as a program starts";
/// This is followed by which counters are missing, and why.
pub const COUNTERS_MISSING: &str = "GPU counters are left out: ";
