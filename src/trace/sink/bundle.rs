//! Gathers packets into bundles for a thread that may be slow: one that
//! compresses, or writes to a disk or a socket.

use std::collections::VecDeque;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::{io, mem};

use super::{Full, Medium, Sink};
use crate::os;
use crate::trace::proto::collector::{Bundle, Summary};

const BUNDLE_BYTES: usize = 192 << 10;
/// With the size above, the memory that a stalled destination can tie up.
pub(super) const MAX_IN_FLIGHT: usize = 48;

/// What the output thread does with the bundles.
pub trait Destination: Send + 'static {
    type Outcome: Send;

    /// Returns false if it wants no more.
    fn deliver(&mut self, bundle: &mut Bundle) -> bool;

    /// `summary` is none if the recording was abandoned or cut off.
    fn finish(self, summary: Option<Summary>) -> Self::Outcome;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WhenFull {
    Refuse,
    /// For input that can wait, as a file's does.
    Wait,
}

enum Message {
    Bundle(Bundle),
    End(Summary),
}

pub struct BundleSink {
    bundle: Bundle,
    outgoing: Sender<Message>,
    /// Emptied buffers come back, which also tells how many are still out.
    returned: Receiver<Vec<u8>>,
    spare: Vec<Vec<u8>>,
    in_flight: usize,
    limit: usize,
    when_full: WhenFull,
    closed: bool,
}

impl BundleSink {
    /// Also returns where the outcome arrives once all is delivered.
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
                    Some(Message::Bundle(bundle)) => bundle,
                    Some(Message::End(summary)) => break Some(summary),
                    None => break None,
                };
                // Only a live recording reports its queue, for which the compressor speeds up.
                if when_full == WhenFull::Refuse {
                    bundle.waiting = queue.len() as u32;
                }
                if !destination.deliver(&mut bundle) {
                    break None;
                }
                bundle.packets.clear();
                // Nobody needs the buffer or the outcome once the sink is gone.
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

    /// Sends the current bundle if there is room for it. Returns whether it went.
    fn try_send(&mut self) -> bool {
        self.collect_returns();
        if self.closed || self.in_flight >= self.limit {
            return false;
        }
        if !self.bundle.packets.is_empty() {
            let packets = self.spare.pop().unwrap_or_default();
            let next = Bundle { packets, ..Bundle::default() };
            let message = Message::Bundle(mem::replace(&mut self.bundle, next));
            self.closed = self.outgoing.send(message).is_err();
            self.in_flight += 1;
        }
        true
    }

    fn collect_returns(&mut self) {
        loop {
            let returned = match self.when_full == WhenFull::Wait && self.in_flight >= self.limit {
                true => self.returned.recv().map_err(TryRecvError::from),
                false => self.returned.try_recv(),
            };
            match returned {
                Ok(buffer) => self.spare.push(buffer),
                Err(error) => return self.closed = error == TryRecvError::Disconnected,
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
        self.closed = self.outgoing.send(Message::End(summary.clone())).is_err();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Stalls until its gate is dropped, and notes how many bundles each one says are waiting.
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
            // The first may have left before the others came.
            assert_eq!(seen.recv().unwrap()[1..], expected);
        }
    }
}
