//! Gathers packets into bundles, and passes them to an output thread.
//!
//! That thread may be slow, since it compresses or writes to a disk or a socket. The thread that
//! encodes the packets does not have to wait for it.

use std::collections::VecDeque;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::{io, mem};

use super::{Full, Medium, Sink};
use crate::os;
use crate::trace::proto::collector::bundle::Boundary;
use crate::trace::proto::collector::{Bundle, FailureId, Summary};

/// A bundle is sent once it has reached this size.
pub(super) const BUNDLE_BYTES: usize = 192 << 10;
/// At most this many bundles wait for the output thread. Together with [`BUNDLE_BYTES`], this
/// bounds the memory that a stalled destination can tie up.
pub(super) const MAX_IN_FLIGHT: usize = 48;

/// What the output thread does with the bundles.
pub trait Destination: Send + 'static {
    type Outcome: Send;

    /// Writes `bundle`, and returns false if the destination wants no more.
    fn deliver(&mut self, bundle: &mut Bundle) -> bool;

    /// Ends the output. `summary` is `None` if the recording was abandoned or cut off.
    fn finish(self, summary: Option<Summary>) -> Self::Outcome;
}

/// What a [`BundleSink`] does when the output thread has fallen too far behind.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WhenFull {
    /// It refuses the write, because a live recording must not wait.
    Refuse,
    /// It waits, which suits input that is read from a file.
    Wait,
}

/// A message to the output thread.
enum OutputMessage {
    Bundle(Bundle),
    End(Summary),
}

/// A sink that hands its packets, a bundle at a time, to a [`Destination`] on another thread.
pub struct BundleSink {
    /// The bundle that is being filled.
    bundle: Bundle,
    outgoing: Sender<OutputMessage>,
    /// The output thread returns each buffer that it has emptied, which also tells us how many
    /// bundles it still has.
    returned: Receiver<Vec<u8>>,
    spare: Vec<Vec<u8>>,
    in_flight: usize,
    /// How many bundles may be in flight. It is raised for the packets that end a recording.
    limit: usize,
    when_full: WhenFull,
    closed: bool,
}

impl BundleSink {
    /// Starts the output thread. Also returns a channel that gets the destination's outcome once
    /// everything has been delivered.
    pub fn spawn<D: Destination>(
        mut destination: D,
        when_full: WhenFull,
    ) -> io::Result<(Self, Receiver<D::Outcome>)> {
        let (outgoing, incoming) = mpsc::channel();
        let (give_back, returned) = mpsc::channel();
        let (done, outcome) = mpsc::channel();
        os::thread::spawn("gpufetto-out", move || {
            let mut queue = VecDeque::new();
            let summary = loop {
                queue.extend(incoming.try_iter());
                let mut bundle = match queue.pop_front().or_else(|| incoming.recv().ok()) {
                    Some(OutputMessage::Bundle(bundle)) => bundle,
                    Some(OutputMessage::End(summary)) => break Some(summary),
                    None => break None,
                };
                // Only a live recording reports its backlog, which makes the compressor hurry.
                if when_full == WhenFull::Refuse {
                    bundle.waiting = queue.len() as u32;
                }
                if !destination.deliver(&mut bundle) {
                    break None;
                }
                bundle.packets.clear();
                // Sending fails only if the sink has gone, and then nobody needs the buffer.
                let _ = give_back.send(bundle.packets);
            };
            drop(give_back);
            let _ = done.send(destination.finish(summary));
        })?;
        let sink = Self {
            bundle: Bundle::default(),
            outgoing,
            returned,
            spare: Vec::new(),
            in_flight: 0,
            limit: MAX_IN_FLIGHT,
            when_full,
            closed: false,
        };
        Ok((sink, outcome))
    }

    /// Has the next bundle say that GPU work was recorded.
    pub fn note_work(&mut self) {
        self.bundle.follows_work = true;
    }

    /// Sends the current bundle if there is room for it, and returns whether there was.
    fn try_send(&mut self) -> bool {
        self.collect_returns();
        if self.closed || self.in_flight >= self.limit {
            return false;
        }
        self.send();
        true
    }

    fn send(&mut self) {
        if !self.bundle.packets.is_empty() {
            let packets = self.spare.pop().unwrap_or_default();
            let next = Bundle { packets, ..Bundle::default() };
            let message = OutputMessage::Bundle(mem::replace(&mut self.bundle, next));
            self.closed = self.outgoing.send(message).is_err();
            self.in_flight += 1;
        }
    }

    fn collect_returns(&mut self) {
        loop {
            let must_wait = self.when_full == WhenFull::Wait && self.in_flight >= self.limit;
            let returned = if must_wait {
                self.returned.recv().map_err(TryRecvError::from)
            } else {
                self.returned.try_recv()
            };
            match returned {
                Ok(buffer) => self.spare.push(buffer),
                Err(error) => {
                    self.closed = error == TryRecvError::Disconnected;
                    return;
                }
            }
            self.in_flight -= 1;
        }
    }
}

impl Sink for BundleSink {
    fn medium(&self) -> Medium {
        Medium::File
    }

    #[inline]
    fn write(&mut self, packets: &[u8], records: u64) -> Result<(), Full> {
        if self.is_full() {
            return Err(Full);
        }
        self.bundle.packets.extend_from_slice(packets);
        self.bundle.records += records;
        Ok(())
    }

    #[inline]
    fn is_full(&mut self) -> bool {
        self.bundle.packets.len() >= BUNDLE_BYTES && !self.try_send()
    }

    fn note_failure(&mut self, failure: FailureId) {
        self.bundle.failure = Some(failure);
    }

    fn begin_preface(&mut self) -> bool {
        let has_room = self.try_send();
        if has_room {
            self.bundle.set_boundary(Boundary::Preface);
        }
        has_room
    }

    /// The preface is sent even beyond the limit, since no record may be taken for a part of it.
    fn begin_segment(&mut self) {
        self.send();
        self.bundle.set_boundary(Boundary::Segment);
    }

    fn checkpoint(&mut self, _summary: &Summary) {
        self.try_send();
    }

    fn is_closed(&self) -> bool {
        self.closed
    }

    fn make_room(&mut self) {
        self.limit += 1;
    }

    fn close(&mut self, summary: &Summary) {
        self.limit = usize::MAX;
        self.try_send();
        self.closed = self.outgoing.send(OutputMessage::End(summary.clone())).is_err();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A destination that stalls until its gate is dropped, and notes each bundle's `waiting`.
    struct Gated(Receiver<()>, Vec<u32>);

    impl Destination for Gated {
        type Outcome = Vec<u32>;

        fn deliver(&mut self, bundle: &mut Bundle) -> bool {
            self.1.push(bundle.waiting);
            self.0.recv().is_err()
        }

        fn finish(self, _: Option<Summary>) -> Vec<u32> {
            self.1
        }
    }

    #[test]
    fn only_a_live_recording_tells_of_its_backlog() {
        for (when_full, expected) in [(WhenFull::Refuse, [2, 1, 0]), (WhenFull::Wait, [0; 3])] {
            let (gate, stall) = mpsc::channel();
            let (mut sink, seen) = BundleSink::spawn(Gated(stall, Vec::new()), when_full).unwrap();
            for _ in 0..4 {
                sink.write(b"packets", 1).unwrap();
                sink.checkpoint(&Summary::default());
            }
            drop((sink, gate));
            // The first bundle is not checked, since it may have left before the others came.
            assert_eq!(seen.recv().unwrap()[1..], expected);
        }
    }
}
