//! The sink through which `record` adds packets of its own to the file, beside the jobs' packets.

use std::sync::Arc;

use super::server::{BundleSource, ServerState};
use crate::trace::proto::collector::{Bundle, Summary};
use crate::trace::sink::bundle::BUNDLE_BYTES;
use crate::trace::sink::deflate::Deflater;
use crate::trace::sink::{Full, Medium, Sink};

/// Makes sinks that write to the file of one [`super::CollectorServer`].
#[derive(Clone)]
pub struct OwnSinks(pub(super) Arc<ServerState>);

/// A sink that compresses and writes on the caller's thread. Its packets count as no records, since
/// the file's records are checked against what the jobs say that they sent.
struct OwnSink {
    server: Arc<ServerState>,
    deflater: Deflater,
    bundle: Bundle,
    is_closed: bool,
}

impl OwnSinks {
    pub fn make(&self) -> Box<dyn Sink> {
        Box::new(OwnSink {
            server: self.0.clone(),
            deflater: Deflater::default(),
            bundle: Bundle::default(),
            is_closed: false,
        })
    }
}

impl Sink for OwnSink {
    fn medium(&self) -> Medium {
        Medium::File
    }

    fn write(&mut self, packets: &[u8], _records: u64) -> Result<(), Full> {
        self.bundle.packets.extend(packets);
        if self.bundle.packets.len() >= BUNDLE_BYTES {
            self.flush();
        }
        Ok(())
    }

    fn is_full(&mut self) -> bool {
        false
    }

    fn checkpoint(&mut self, _summary: &Summary) {
        self.flush();
    }

    fn flush(&mut self) {
        if !self.bundle.packets.is_empty() {
            self.server.compress(&mut self.bundle, &mut self.deflater);
            self.is_closed |= !self.server.store.store(BundleSource::default(), &self.bundle, &[]);
            self.bundle.packets.clear();
        }
    }

    fn is_closed(&self) -> bool {
        self.is_closed
    }

    fn close(&mut self, _summary: &Summary) {
        self.flush();
    }
}
