//! The names of the notes that carry a recording's counts. Stored traces rely on them.

/// Has all the counts of one recording.
pub const ENDED: &str = "Recording ended";
/// Has one recording's losses so far.
pub const LOST: &str = "Records lost";
/// Has the losses of all the recordings in a file.
pub const LOST_IN_ALL: &str = "Records lost in all";
