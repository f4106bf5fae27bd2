//! Counts the work that was launched and has no record yet. The SDK makes a record only once the
//! work has finished, and cannot be asked what is still to come.
//!
//! A busy GPU always has work in flight, so a single count would never reach zero, and we would
//! never know up to what time the records are complete. Instead each launch is counted in an epoch,
//! whose number comes back in its record. A session alternates between two epochs. It switches when
//! all the work of the other epoch has been recorded.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU8, AtomicU64};

use crate::trace::activity::Nanos;

/// The number of epochs. Each session takes the next pair, so that it can recognize and ignore late
/// records of the last few sessions.
pub const EPOCHS: u8 = 16;

/// The amount of work in flight in each epoch, and the epoch that new launches are counted in.
#[derive(Default)]
pub struct InFlightCounts {
    epoch: AtomicU8,
    counts: [AtomicU64; EPOCHS as usize],
}

impl InFlightCounts {
    /// Counts one piece of work, and returns its epoch.
    pub fn launch(&self) -> u8 {
        let epoch = self.epoch.load(SeqCst);
        self.count(epoch).fetch_add(1, SeqCst);
        epoch
    }

    /// Notes that the record of one piece of work of `epoch` has been delivered.
    pub fn finish(&self, epoch: u8) {
        let _ = self.count(epoch).fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
    }

    /// Returns whether work of `epoch` was launched since the last reset.
    pub fn is_current(&self, epoch: u8) -> bool {
        self.current_pair().contains(&epoch)
    }

    pub fn is_empty(&self) -> bool {
        self.current_pair().into_iter().all(|epoch| self.has_drained(epoch))
    }

    /// Moves to the next pair of epochs. Returns how much work was in flight in the old pair.
    pub fn reset(&self) -> u64 {
        let old = self.current_pair();
        let new = old.map(|epoch| (epoch + 2) % EPOCHS);
        for epoch in new {
            self.count(epoch).store(0, SeqCst);
        }
        self.epoch.store(new[0], SeqCst);
        old.into_iter().map(|epoch| self.count(epoch).load(SeqCst)).sum()
    }

    /// Returns the epoch of new launches, and then the session's other epoch.
    fn current_pair(&self) -> [u8; 2] {
        let epoch = self.epoch.load(SeqCst);
        [epoch, epoch ^ 1]
    }

    fn has_drained(&self, epoch: u8) -> bool {
        self.count(epoch).load(SeqCst) == 0
    }

    fn count(&self, epoch: u8) -> &AtomicU64 {
        &self.counts[usize::from(epoch)]
    }
}

/// Tracks the time up to which a session's records are complete.
#[derive(Default)]
pub struct DeliveryProgress {
    epoch_began: Nanos,
    delivered: Nanos,
}

impl DeliveryProgress {
    /// Returns a time such that all launches which ended before it have their records.
    pub fn advance(&mut self, in_flight: &InFlightCounts, now: Nanos) -> Nanos {
        let [current, previous] = in_flight.current_pair();
        if in_flight.has_drained(previous) {
            in_flight.epoch.store(previous, SeqCst);
            self.delivered = if in_flight.has_drained(current) { now } else { self.epoch_began };
            self.epoch_began = now;
        }
        self.delivered
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn progress_follows_a_gpu_that_is_never_idle() {
        let in_flight = InFlightCounts::default();
        let mut progress = DeliveryProgress::default();
        let mut running = in_flight.launch();
        assert_eq!(progress.advance(&in_flight, 10), 0);
        for now in [20, 30, 40] {
            let next = in_flight.launch();
            in_flight.finish(std::mem::replace(&mut running, next));
            assert_eq!(progress.advance(&in_flight, now), now - 10);
        }
        assert_eq!(progress.advance(&in_flight, 50), 30);
        in_flight.finish(running);
        assert_eq!(progress.advance(&in_flight, 60), 60);
    }

    #[test]
    fn a_reset_counts_what_is_left_and_ignores_its_records() {
        let in_flight = InFlightCounts::default();
        for _ in 0..2 * EPOCHS {
            let early = in_flight.launch();
            DeliveryProgress::default().advance(&in_flight, 1);
            let late = in_flight.launch();
            assert!(early != late && in_flight.is_current(early) && in_flight.is_current(late));
            assert_eq!(in_flight.reset(), 2);
            assert!(in_flight.is_empty());
            assert!(!in_flight.is_current(early) && !in_flight.is_current(late));
        }
    }
}
