//! Decides when the ring is saved, so that a job that keeps going wrong cannot fill the disk.
//!
//! Each reason has limits of its own. Slow steps in a job's first hour therefore cannot use up the
//! saves that its hang will need.

use std::collections::BTreeMap;

use gpufetto::command_line::model::Nanos;
use gpufetto::command_line::recorder::SaveReason;

/// The saves that have been asked for, and those that have been made.
pub struct SaveSchedule {
    max_saves: usize,
    /// Two saves for one reason are at least this far apart. The second is put off until then.
    pause: Nanos,
    reasons: BTreeMap<SaveReason, ReasonState>,
}

#[derive(Default)]
struct ReasonState {
    due: Option<Nanos>,
    not_before: Nanos,
    saves: usize,
}

impl SaveSchedule {
    pub fn new(max_saves: usize, pause: Nanos) -> Self {
        Self { max_saves, pause, reasons: BTreeMap::new() }
    }

    pub fn has_saves_left(&self, reason: SaveReason) -> bool {
        self.reasons.get(&reason).is_none_or(|state| state.saves < self.max_saves)
    }

    /// Asks for a save at `time`. A request that is still waiting stands for later ones too.
    pub fn request(&mut self, reason: SaveReason, time: Nanos) {
        if self.has_saves_left(reason) {
            let state = self.reasons.entry(reason).or_default();
            state.due.get_or_insert(time.max(state.not_before));
        }
    }

    pub fn is_waiting(&self) -> bool {
        self.reasons.values().any(|state| state.due.is_some())
    }

    /// Returns the reasons whose time has come at `now`, and forgets their requests.
    pub fn take_due(&mut self, now: Nanos) -> Vec<SaveReason> {
        let mut due = Vec::new();
        for (&reason, state) in &mut self.reasons {
            if state.due.take_if(|time| *time <= now).is_some() {
                state.not_before = now.saturating_add(self.pause);
                due.push(reason);
            }
        }
        due
    }

    /// Counts a file that was written. A save that failed does not count.
    pub fn note_saved(&mut self, reason: SaveReason) {
        self.reasons.entry(reason).or_default().saves += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::SaveReason::{Hang, SlowStep};
    use super::*;

    #[test]
    fn a_reason_is_put_off_and_then_used_up_without_affecting_another() {
        let mut schedule = SaveSchedule::new(2, 10);
        let mut saves = Vec::new();
        for now in 0..40 {
            schedule.request(SlowStep, now);
            if now == 35 {
                schedule.request(Hang, now + 1);
            }
            for reason in schedule.take_due(now) {
                schedule.note_saved(reason);
                saves.push((now, reason));
            }
        }
        assert_eq!(saves, [(0, SlowStep), (10, SlowStep), (36, Hang)]);
        assert!(!schedule.is_waiting());
    }
}
