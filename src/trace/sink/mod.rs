//! Where whole packets go: a file, `gpufetto record`, or `traced`.

pub mod bundle;
pub mod collector;
pub mod control;
pub mod deflate;
pub mod file;
pub mod frame;
pub mod traced;

use crate::trace::proto::collector::Summary;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Medium {
    /// Keeps all that it takes, and needs sequence ids from us.
    File,
    /// A buffer of `traced`, which may overwrite its oldest packets.
    Ring,
}

/// There is no room now. None of the packets was taken.
#[derive(Debug)]
pub struct Full;

/// A live sink never waits: when it cannot keep up it refuses, and the caller counts.
pub trait Sink {
    fn medium(&self) -> Medium;

    /// Takes all of `packets`, which are in the file format, or none.
    fn write(&mut self, packets: &[u8], records: u64) -> Result<(), Full>;

    /// Whether a write would surely be refused.
    fn is_full(&mut self) -> bool;

    /// Called every tick: makes what was written survive the death of the process.
    fn checkpoint(&mut self, _summary: &Summary) {}

    /// Makes what was written visible to readers now.
    fn flush(&mut self) {}

    /// Whether the other end is gone for good.
    fn is_closed(&self) -> bool {
        false
    }

    /// Whether the other end wants the recording to end, and may still take the rest of it.
    fn wants_to_end(&self) -> bool {
        self.is_closed()
    }

    /// Tries to find room for the notes and counts that end a recording.
    fn make_room(&mut self) {}

    fn close(&mut self, _summary: &Summary) {}
}

impl<S: Sink + ?Sized> Sink for Box<S> {
    fn medium(&self) -> Medium {
        (**self).medium()
    }

    fn write(&mut self, packets: &[u8], records: u64) -> Result<(), Full> {
        (**self).write(packets, records)
    }

    fn is_full(&mut self) -> bool {
        (**self).is_full()
    }

    fn checkpoint(&mut self, summary: &Summary) {
        (**self).checkpoint(summary);
    }

    fn flush(&mut self) {
        (**self).flush();
    }

    fn is_closed(&self) -> bool {
        (**self).is_closed()
    }

    fn wants_to_end(&self) -> bool {
        (**self).wants_to_end()
    }

    fn make_room(&mut self) {
        (**self).make_room();
    }

    fn close(&mut self, summary: &Summary) {
        (**self).close(summary);
    }
}

/// The length-delimited packets of a file, or of a part of one.
pub struct Packets<'a>(pub &'a [u8]);

impl<'a> Iterator for Packets<'a> {
    type Item = &'a [u8];

    /// Stops at the first thing that is not a whole packet, which stays in `self.0`.
    #[inline]
    fn next(&mut self) -> Option<&'a [u8]> {
        const PACKET_KEY: u8 = 0x0a;
        let (len, rest) = match *self.0 {
            [PACKET_KEY, len @ 0..0x80, ref rest @ ..] => (len.into(), rest),
            [PACKET_KEY, ref rest @ ..] => {
                let mut rest = rest;
                (prost::decode_length_delimiter(&mut rest).ok()?, rest)
            }
            _ => return None,
        };
        let (packet, rest) = rest.split_at_checked(len)?;
        self.0 = rest;
        Some(packet)
    }
}
