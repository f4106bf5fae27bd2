//! Follows how much of a late host's delay each earlier blocking call can be blamed for.
//!
//! A healthy host runs ahead of its GPU, and that lead hides its slow moments. A call that blocks
//! for 10 ms takes that much of the lead away, so it is blamed for up to 10 ms of what follows it.
//! A call that returns at once took nothing, and leaves the blame to the one that really blocked.

use std::cmp::Reverse;
use std::collections::VecDeque;

use super::waste::Blame;
use crate::trace::activity::{Interval, Nanos};

/// Goes through one worker's blocking calls in order of time.
pub struct LostLead {
    /// These calls have not been reached yet. The earliest is last.
    coming: Vec<(Interval, Blame)>,
    /// These calls can still be blamed, each for this much lateness. The latest is last.
    debts: VecDeque<(Nanos, Blame)>,
    /// This is the sum of the debts.
    remaining: Nanos,
    /// No lead is longer than this, which is one step.
    limit: Nanos,
}

impl LostLead {
    pub fn new(mut calls: Vec<(Interval, Blame)>, limit: Nanos) -> Self {
        calls.sort_by_key(|&(time, blame)| Reverse((time.start, blame.waste)));
        Self { coming: calls, debts: VecDeque::new(), remaining: 0, limit }
    }

    /// Forgets the calls before `time`. One before a pause in the recording cannot be blamed for
    /// what happens after it, and one in start-up cannot be blamed for the steps.
    pub fn restart(&mut self, time: Nanos) {
        while self.coming.pop_if(|(call, _)| call.start < time).is_some() {}
        self.debts.clear();
        self.remaining = 0;
    }

    /// Takes in the calls that began before `time`. They push the oldest debts out.
    #[inline]
    pub fn advance(&mut self, time: Nanos) {
        while let Some((call, blame)) = self.coming.pop_if(|(call, _)| call.start < time) {
            let blocked = call.duration().min(self.limit);
            let mut excess = blocked.saturating_sub(self.limit - self.remaining);
            self.remaining += blocked - excess;
            while let Some((oldest, _)) = self.debts.front_mut()
                && excess > 0
            {
                let forgiven = excess.min(*oldest);
                (*oldest, excess) = (*oldest - forgiven, excess - forgiven);
                if *oldest == 0 {
                    self.debts.pop_front();
                }
            }
            self.debts.push_back((blocked, blame));
        }
    }

    pub fn remaining(&self) -> Nanos {
        self.remaining
    }

    /// Uses up the lead that the lateness in `time` would have taken. Calls `visit` with each part
    /// that the lead would have hidden and with its call, and returns the rest.
    #[inline]
    pub fn spend(
        &mut self,
        mut time: Interval,
        mut visit: impl FnMut(Interval, Blame),
    ) -> Interval {
        while let Some((debt, blame)) = self.debts.back_mut()
            && time.duration() > 0
        {
            let hidden = time.duration().min(*debt);
            visit(Interval::new(time.start, time.start + hidden), *blame);
            (*debt, self.remaining) = (*debt - hidden, self.remaining - hidden);
            time.start += hidden;
            if *debt == 0 {
                self.debts.pop_back();
            }
        }
        time
    }
}
