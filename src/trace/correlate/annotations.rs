//! The ranges of converted files, which come whole and already have their copies on the GPU.

use super::recent::Recent;
use crate::trace::activity::{Interval, Name, Nanos, Place, Slice, ThreadId, category};

#[derive(Default)]
pub struct Annotations {
    /// In order of start.
    open: Recent<ThreadId, Vec<(Interval, Name)>, 4096>,
}

impl Annotations {
    pub fn follow(&mut self, slice: &Slice) {
        if let Place::Thread(thread) = slice.place
            && slice.category.as_deref().is_some_and(category::is_annotation)
        {
            let open = self.open.get_or_default(thread);
            while open.pop_if(|(time, _)| time.end <= slice.time.start).is_some() {}
            open.push((slice.time, slice.name.clone()));
        }
    }

    #[inline]
    pub fn innermost(&self, thread: ThreadId, time: Nanos) -> Option<&Name> {
        let (_, name) = self.open.get(&thread)?.iter().rfind(|(range, _)| time < range.end)?;
        Some(name)
    }
}
