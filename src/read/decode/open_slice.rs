//! A slice whose BEGIN has been read, and that waits for its END.

use super::shape::DecodedWork;
use crate::trace::activity::{Name, Nanos, Place, Stack};

/// The slice that the next END closes. Ranges are not among these, since they stay open while
/// other events are written, and so their tracks keep them.
pub enum OpenSlice {
    /// The file knows the work as `id`, and later arrows will know it by `key`.
    Work { decoded: DecodedWork, id: u64, key: u64 },
    /// The slice's args are in the recording's `args`, and the ids of its arrows in `launches`.
    OnHost(HostSlice),
}

/// What the BEGIN of a call or of another slice on the host says.
pub struct HostSlice {
    pub place: Place,
    pub start: Nanos,
    pub name_iid: u64,
    pub name: Name,
    pub category: Option<Name>,
    pub stack: Option<Stack>,
    pub gpu_time: Nanos,
    pub has_flows: bool,
    /// Whether its child `resumed` is open, which only carries an arrow.
    pub has_open_child: bool,
}
