//! Holds a new trace in memory, where it is analysed or served.

use anyhow::Result;
use flate2::Compression;

use crate::trace::proto::collector::{Bundle, Summary};
use crate::trace::sink::Sink;
use crate::trace::sink::bundle::{BundleSink, Destination, WhenFull};
use crate::trace::sink::deflate::Deflater;

/// Returns the trace that `write` writes, and its result.
pub fn write_to_memory<T>(
    write: impl FnOnce(&mut BundleSink) -> Result<T>,
) -> Result<(Vec<u8>, T)> {
    let (mut sink, written) = BundleSink::spawn(TraceInMemory::default(), WhenFull::Wait)?;
    let result = write(&mut sink)?;
    sink.close(&Summary::default());
    Ok((written.recv()?, result))
}

/// Somebody is waiting for this trace and nobody stores it, so it gets the fastest compression.
#[derive(Default)]
struct TraceInMemory {
    deflater: Deflater,
    bytes: Vec<u8>,
}

impl Destination for TraceInMemory {
    type Outcome = Vec<u8>;

    fn deliver(&mut self, bundle: &mut Bundle) -> bool {
        self.deflater.pack_at(Compression::fast(), bundle);
        self.bytes.extend(&bundle.packets);
        true
    }

    fn finish(self, _: Option<Summary>) -> Vec<u8> {
        self.bytes
    }
}
