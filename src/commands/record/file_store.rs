//! Writes the bundles of all processes into one file as they arrive.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use super::symbolize::Symbolizer;
use crate::commands::stacks::SnapshotPackets;
use crate::os::{self, lock};
use crate::trace::proto::collector::Bundle;
use crate::trace::sink::collector::{BundleSource, BundleStore, FailureCopy};
use crate::trace::sink::file::{PreviousTrace, StopCause, TraceFile};

/// The store of a recording that goes straight to its file.
pub struct FileStore {
    /// This is `None` once [`Self::finish`] has taken it.
    output: Mutex<Option<CollectedTrace>>,
    /// A copy of [`TraceFile::wants_compression`] that can be read without the file's lock.
    wants_compression: AtomicBool,
    is_full: AtomicBool,
}

/// The file that the recordings went to.
pub struct CollectedTrace {
    pub file: TraceFile,
    /// Whether a record has arrived, at which point the file got its real name.
    pub is_published: bool,
    pub previous: PreviousTrace,
    symbolizer: Symbolizer,
}

impl FileStore {
    pub fn new(file: TraceFile) -> Self {
        let wants_compression = file.wants_compression().into();
        let output = Mutex::new(Some(CollectedTrace::new(file)));
        Self { output, wants_compression, is_full: false.into() }
    }

    /// Returns whether the file has reached its size limit.
    pub fn is_full(&self) -> bool {
        self.is_full.load(Ordering::Relaxed)
    }

    /// Writes the failures of which processes died, and returns the file. Later bundles are refused.
    pub fn finish(&self, failures: Vec<FailureCopy>) -> CollectedTrace {
        for FailureCopy { pid, bundle } in failures {
            self.store(BundleSource { pid, ..BundleSource::default() }, &bundle, &bundle.packets);
        }
        lock(&self.output).take().expect("only one call finishes the store")
    }
}

impl BundleStore for FileStore {
    fn wants_compression(&self) -> bool {
        self.wants_compression.load(Ordering::Relaxed)
    }

    /// The process should send more even after a write has failed, so that the lost records can be
    /// counted.
    fn store(&self, source: BundleSource, bundle: &Bundle, packets: &[u8]) -> bool {
        let Some(collected) = &mut *lock(&self.output) else { return false };
        let was_stopped = collected.file.stopped().is_some();
        collected.append(source.pid, bundle, packets);
        self.wants_compression.store(collected.file.wants_compression(), Ordering::Relaxed);
        if !was_stopped && let Some(StopCause::Failed(error)) = collected.file.stopped() {
            os::warn(&format!(
                "cannot write {}: {error}; the program runs on",
                collected.file.output.name().display()
            ));
        }
        // The file gets its real name with the first record or failure, in case we are killed.
        let has_failure = bundle.failure.is_some() && collected.file.stopped().is_none();
        if !collected.is_published && (collected.file.written().records > 0 || has_failure) {
            collected.publish();
        }
        let is_full = matches!(collected.file.stopped(), Some(StopCause::AtSizeLimit));
        self.is_full.store(is_full, Ordering::Relaxed);
        !is_full
    }
}

impl CollectedTrace {
    pub fn new(file: TraceFile) -> Self {
        let (previous, symbolizer) = Default::default();
        Self { file, is_published: false, previous, symbolizer }
    }

    pub fn add_snapshots(&mut self, snapshots: &[SnapshotPackets]) {
        for SnapshotPackets { pid, packets } in snapshots {
            self.append(*pid, &Bundle { packets: packets.clone(), ..Bundle::default() }, packets);
        }
    }

    /// Ends the file with the names of its native addresses.
    pub fn name_addresses(&mut self) {
        self.symbolizer.finish(&mut self.file);
    }

    fn append(&mut self, pid: u32, bundle: &Bundle, packets: &[u8]) {
        self.file.append_as_is(bundle);
        if self.file.stopped().is_none() {
            self.file.keep_room_for_names(self.symbolizer.follow(pid, packets));
        }
    }

    fn publish(&mut self) {
        self.previous = PreviousTrace::set_aside(&self.file.output);
        self.is_published = true;
        // The file is published again at the end, and a failure is reported then.
        let _ = self.file.output.publish();
    }
}
