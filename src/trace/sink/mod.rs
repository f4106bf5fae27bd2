//! The destinations of encoded packets: a file, the collector of `gpufetto record`, or `traced`.
//!
//! The encoder writes to the [`Sink`] trait, and knows nothing else about where its packets go.

pub mod bundle;
pub mod collector;
pub mod control;
pub mod deflate;
pub mod file;
pub mod frame;
pub mod traced;

use crate::trace::proto::collector::{FailureId, Summary};

/// How a sink stores packets, which decides how the encoder has to write them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Medium {
    /// The sink keeps every packet that it accepts, and the encoder has to set the sequence ids.
    File,
    /// The sink is a buffer of `traced`, which may overwrite its oldest packets.
    Ring,
}

/// The error for a write that found no room. None of its packets was written.
#[derive(Debug)]
pub struct Full;

/// A destination for whole packets.
///
/// The sink of a live recording never waits. When it cannot keep up it refuses a write, and the
/// caller counts the loss.
pub trait Sink {
    fn medium(&self) -> Medium;

    /// Writes either all of `packets` or none. They are framed as in a trace file, and hold
    /// `records` activity records.
    fn write(&mut self, packets: &[u8], records: u64) -> Result<(), Full>;

    /// Returns whether a write would surely be refused, so that the caller can skip encoding it.
    fn is_full(&mut self) -> bool;

    /// Takes note that the latest write held a failed allocation.
    fn note_failure(&mut self, _failure: FailureId) {}

    /// Makes the next writes the preface of a new segment. Returns false if the sink cannot begin
    /// one now, or does not keep segments.
    fn begin_preface(&mut self) -> bool {
        false
    }

    /// Ends the preface, and makes the next writes its segment.
    fn begin_segment(&mut self) {}

    /// Makes what was written so far survive the death of the process. It is called on every tick.
    fn checkpoint(&mut self, _summary: &Summary) {}

    /// Makes what was written visible to readers now.
    fn flush(&mut self) {}

    /// Returns whether the other end has gone for good.
    fn is_closed(&self) -> bool {
        false
    }

    /// Returns whether the other end wants the recording to end. It may still accept the rest.
    fn wants_to_end(&self) -> bool {
        self.is_closed()
    }

    /// Tries to find room for the notes and counts that end a recording.
    fn make_room(&mut self) {}

    /// Ends the recording, whose final totals are in `summary`.
    fn close(&mut self, _summary: &Summary) {}
}

/// A vector is a trace file in memory. It keeps all that it is given.
impl Sink for Vec<u8> {
    fn medium(&self) -> Medium {
        Medium::File
    }

    fn write(&mut self, packets: &[u8], _records: u64) -> Result<(), Full> {
        self.extend(packets);
        Ok(())
    }

    fn is_full(&mut self) -> bool {
        false
    }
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

    fn note_failure(&mut self, failure: FailureId) {
        (**self).note_failure(failure);
    }

    fn begin_preface(&mut self) -> bool {
        (**self).begin_preface()
    }

    fn begin_segment(&mut self) {
        (**self).begin_segment();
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

/// An iterator over the length-delimited packets of a trace file, or of a part of one.
pub struct Packets<'a>(pub &'a [u8]);

impl<'a> Iterator for Packets<'a> {
    type Item = &'a [u8];

    /// Stops at the first bytes that are not a whole packet, and leaves them in `self.0`.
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
