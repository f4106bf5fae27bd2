//! Reads what the args of a kernel, a copy or a fill say about it.

use super::collective;
use crate::read::import::cache::BoundedCache;
use crate::read::import::document::model::{
    Document, EventKind, FileEvent, TrackIndex, WorkDetails,
};
use crate::read::import::document::store::{SharedArgsId, Store, TextId};
use crate::trace::activity::{Collective, Direction, LaunchConfig, Queue, WorkKind};

/// The kinds of work that have a category of their own.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum WorkCategory {
    Kernel,
    Copy,
    Fill,
}

/// Reads the details of work in one document. Each distinct set of shared args is read only once.
#[derive(Default)]
pub struct WorkReader {
    known: BoundedCache<(WorkCategory, TextId, TrackIndex, SharedArgsId), SharedDetails>,
}

/// What an event's name, track and shared args say about its work.
enum SharedDetails {
    /// An ordinary kernel has no further details.
    Kernel(EventKind),
    /// Each event adds its sequence number.
    Collective(WorkDetails, Box<Collective>),
    /// Each event adds its size.
    Transfer(WorkDetails),
}

impl WorkReader {
    /// Returns the kind of an event whose category says that it is work.
    #[inline]
    pub fn read(
        &mut self,
        document: &mut Document,
        store: &Store,
        event: &FileEvent,
        category: WorkCategory,
    ) -> EventKind {
        self.read_with_size(document, store, event, category, None)
    }

    /// Returns the kind of an event that is known to be work only because a launch leads to it.
    pub fn read_linked(
        &mut self,
        document: &mut Document,
        store: &Store,
        event: &FileEvent,
    ) -> EventKind {
        let prefix = store.text(event.name).get(..6).unwrap_or_default();
        let category = if prefix.eq_ignore_ascii_case("memset") {
            WorkCategory::Fill
        } else if prefix.eq_ignore_ascii_case("memcpy")
            || store.text_arg(event.args, "direction").is_some()
        {
            WorkCategory::Copy
        } else {
            WorkCategory::Kernel
        };
        self.read_with_size(document, store, event, category, store.number_arg(event.args, "size"))
    }

    #[inline]
    fn read_with_size(
        &mut self,
        document: &mut Document,
        store: &Store,
        event: &FileEvent,
        category: WorkCategory,
        size: Option<u64>,
    ) -> EventKind {
        let key = (category, event.name, event.track, event.args.shared);
        match self.known.get_or_make(key, || shared_details(document, store, event, category)) {
            SharedDetails::Kernel(kind) => *kind,
            SharedDetails::Collective(details, shared) => {
                let collective = collective::with_sequence(shared, store, event.args);
                let collective = Some(document.add_collective(collective));
                document.add_work(WorkDetails { collective, ..*details })
            }
            SharedDetails::Transfer(details) => {
                let bytes = size.or_else(|| store.number_arg(event.args, "bytes"));
                document.add_work(WorkDetails { bytes, ..*details })
            }
        }
    }
}

fn shared_details(
    document: &mut Document,
    store: &Store,
    event: &FileEvent,
    category: WorkCategory,
) -> SharedDetails {
    let number = |name| store.number_arg(event.args, name);
    let kind = match category {
        WorkCategory::Kernel => WorkKind::Kernel,
        WorkCategory::Fill => WorkKind::Fill,
        WorkCategory::Copy => {
            let direction = store.text_arg(event.args, "direction");
            WorkKind::Copy(Direction::in_name(direction.unwrap_or(store.text(event.name))))
        }
    };
    let track = document.track(event.track);
    let device = number("device").map_or(track.gpu, |device| device as u32);
    let stream = number("stream").or_else(|| trailing_number(store.text(track.tid))).unwrap_or(0);
    let mut details = WorkDetails::new(kind, device, stream);
    details.queue = number("queue").map_or(Queue::Unknown, |queue| Queue::Compute(queue as u32));
    if kind != WorkKind::Kernel {
        return SharedDetails::Transfer(details);
    }
    let sizes = |name| serde_json::from_str::<[u32; 3]>(store.text_arg(event.args, name)?).ok();
    if let (Some(grid), Some(block)) = (sizes("grid"), sizes("block")) {
        let registers_per_thread = number("registers per thread").map(|count| count as u32);
        details.launch =
            Some(LaunchConfig { grid, block, registers_per_thread, ..LaunchConfig::default() });
    }
    match collective::from_shared_args(store, event.args) {
        Some(collective) => SharedDetails::Collective(details, Box::new(collective)),
        None => SharedDetails::Kernel(document.add_work(details)),
    }
}

/// Returns whether an event says that it ran on a stream, which is a sign that it is on a device.
pub fn names_a_stream(store: &Store, event: &FileEvent) -> bool {
    store.arg(event.args, "stream").is_some()
}

/// Returns the 7 of `7` or of `stream 7`.
pub fn trailing_number(text: &str) -> Option<u64> {
    text.trim_end().rsplit(' ').next()?.parse().ok()
}
