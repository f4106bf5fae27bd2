//! Follows the ranges of converted files. Unlike live ranges, each comes as one slice, and the file
//! already has its copies on the GPU's streams.

use super::recent::Recent;
use crate::trace::activity::{Interval, Name, Nanos, Place, Slice, ThreadId, category};

/// The annotation slices that are open on each thread.
#[derive(Default)]
pub struct Annotations {
    /// Each thread's ranges are listed from the outermost, and each ends before the one before it.
    open: Recent<ThreadId, Vec<(Interval, Name)>, 4096>,
}

impl Annotations {
    pub fn follow(&mut self, slice: &Slice) {
        if let Place::Thread(thread) = slice.place
            && slice.category.as_deref().is_some_and(category::is_annotation)
        {
            let open = self.open.get_or_default(thread);
            // An earlier range that does not outlast this one is never the innermost again.
            let end = slice.time.end.max(slice.time.start);
            while open.pop_if(|(earlier, _)| earlier.end <= end).is_some() {}
            open.push((slice.time, slice.name.clone()));
        }
    }

    /// Returns the name of the innermost range that is still open on `thread` at `time`.
    #[inline]
    pub fn innermost(&self, thread: ThreadId, time: Nanos) -> Option<&Name> {
        let open = self.open.get(&thread)?;
        let (_, name) = open[..open.partition_point(|(range, _)| time < range.end)].last()?;
        Some(name)
    }
}
