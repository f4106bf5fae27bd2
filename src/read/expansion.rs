//! Refuses a small compressed file that unpacks to a huge one, before it has taken much time.
//!
//! No limit on the unpacked size could do that, because real traces reach many gigabytes.

use std::io::{self, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// Any file may unpack to this many bytes.
const FREE_BYTES: u64 = 80 << 20;
/// Real traces unpack to about 10 to 40 times their size.
const MAX_RATIO: u64 = 250;

/// Compares the bytes that go into a file's decompressors with the bytes that come out.
#[derive(Default)]
pub struct ExpansionLimit {
    packed_bytes: Arc<AtomicU64>,
}

impl ExpansionLimit {
    /// Wraps the file as it is stored.
    pub fn count_packed<R: Read>(&self, input: R) -> impl Read + use<R> {
        let packed_bytes = self.packed_bytes.clone();
        let on_read = move |count| {
            packed_bytes.fetch_add(count, Ordering::Relaxed);
            Ok(())
        };
        ObservedReader { input, on_read }
    }

    /// Wraps the last decompressor. Reading fails once the file has unpacked to too much.
    pub fn limit_unpacked<R: Read>(self, input: R) -> impl Read + use<R> {
        let mut unpacked_bytes = 0;
        let on_read = move |count| {
            unpacked_bytes += count;
            let packed_bytes = self.packed_bytes.load(Ordering::Relaxed);
            if unpacked_bytes > FREE_BYTES.max(packed_bytes.saturating_mul(MAX_RATIO)) {
                return Err(io::Error::other(format!(
                    "it unpacks to over {} MiB and to over {MAX_RATIO} times its size, which is \
                     the limit; if it is a real trace, unpack it first",
                    FREE_BYTES >> 20
                )));
            }
            Ok(())
        };
        ObservedReader { input, on_read }
    }
}

/// A reader that reports how many bytes each read gave.
struct ObservedReader<R, F> {
    input: R,
    on_read: F,
}

impl<R: Read, F: FnMut(u64) -> io::Result<()>> Read for ObservedReader<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(buffer)?;
        (self.on_read)(count as u64)?;
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_file_that_is_both_large_and_very_compressed_is_refused() {
        let unpack = |packed: u64, unpacked: u64| {
            let limit = ExpansionLimit::default();
            io::copy(&mut limit.count_packed(io::repeat(0).take(packed)), &mut io::sink())?;
            io::copy(&mut limit.limit_unpacked(io::repeat(0).take(unpacked)), &mut io::sink())
        };
        assert!(unpack(1, FREE_BYTES).is_ok());
        assert!(unpack(1 << 20, MAX_RATIO << 20).is_ok());
        let refusal = unpack(1 << 20, (MAX_RATIO << 20) + 1).unwrap_err();
        assert!(refusal.to_string().contains("over 250 times its size"));
    }
}
