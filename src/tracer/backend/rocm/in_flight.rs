//! Counts the work that was launched and has no record yet. The SDK makes one only once the work
//! has finished, and cannot be asked what is still to come.
//!
//! A busy GPU always has work in flight, so one count would never say how far the records are
//! complete. Launches are counted by epoch instead, which their records bring back. A session
//! alternates between two epochs, and moves on when the one that it left has drained.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU8, AtomicU64};

use crate::trace::activity::Nanos;

/// Each session takes the next pair, which tells its records from late ones of the last few.
pub const EPOCHS: u8 = 16;

#[derive(Default)]
pub struct InFlight {
    epoch: AtomicU8,
    counts: [AtomicU64; EPOCHS as usize],
}

impl InFlight {
    /// Counts one piece of work, and returns its epoch.
    pub fn launch(&self) -> u8 {
        let epoch = self.epoch.load(SeqCst);
        self.count(epoch).fetch_add(1, SeqCst);
        epoch
    }

    pub fn land(&self, epoch: u8) {
        let _ = self.count(epoch).fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
    }

    /// Whether work of `epoch` was launched since the last reset.
    pub fn is_awaited(&self, epoch: u8) -> bool {
        self.current_pair().contains(&epoch)
    }

    pub fn is_empty(&self) -> bool {
        self.current_pair().into_iter().all(|epoch| self.has_drained(epoch))
    }

    /// Starts counting afresh. Returns what was in flight.
    pub fn reset(&self) -> u64 {
        let old = self.current_pair();
        let new = old.map(|epoch| (epoch + 2) % EPOCHS);
        new.into_iter().for_each(|epoch| self.count(epoch).store(0, SeqCst));
        self.epoch.store(new[0], SeqCst);
        old.into_iter().map(|epoch| self.count(epoch).load(SeqCst)).sum()
    }

    /// The epoch of new launches, then the other.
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

/// How far a session's records are complete.
#[derive(Default)]
pub struct Progress {
    epoch_began: Nanos,
    delivered: Nanos,
}

impl Progress {
    /// Returns a time such that all launches which ended before it have their records.
    pub fn advance(&mut self, in_flight: &InFlight, now: Nanos) -> Nanos {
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
        let (in_flight, mut progress) = (InFlight::default(), Progress::default());
        let mut running = in_flight.launch();
        assert_eq!(progress.advance(&in_flight, 10), 0);
        for now in [20, 30, 40] {
            let next = in_flight.launch();
            in_flight.land(std::mem::replace(&mut running, next));
            assert_eq!(progress.advance(&in_flight, now), now - 10);
        }
        assert_eq!(progress.advance(&in_flight, 50), 30);
        in_flight.land(running);
        assert_eq!(progress.advance(&in_flight, 60), 60);
    }

    #[test]
    fn a_reset_counts_what_is_left_and_disowns_it() {
        let in_flight = InFlight::default();
        for _ in 0..2 * EPOCHS {
            let early = in_flight.launch();
            Progress::default().advance(&in_flight, 1);
            let late = in_flight.launch();
            assert!(early != late && in_flight.is_awaited(early) && in_flight.is_awaited(late));
            assert_eq!(in_flight.reset(), 2);
            assert!(in_flight.is_empty());
            assert!(!in_flight.is_awaited(early) && !in_flight.is_awaited(late));
        }
    }
}
