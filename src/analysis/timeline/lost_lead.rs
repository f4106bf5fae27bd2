//! Follows how much of a late host's delay each earlier blocking call can be blamed for.
//!
//! A healthy host runs ahead of its GPU, and that lead hides its slow moments. A call that blocks
//! for 10 ms takes that much of the lead away, so it is blamed for up to 10 ms of what follows it.
//! A call that returns at once took nothing, and leaves the blame to the one that really blocked.
//!
//! The tracer takes some of the lead too, in every launch. An untraced host would have been that
//! much further ahead, and would have blocked for that much longer in its next wait.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::mem;

use super::tracing_cost::TracedLaunches;
use super::waste::Blame;
use crate::trace::activity::{Interval, Nanos};

/// Goes through one worker's blocking calls in order of time.
pub struct LostLead<'a> {
    /// These calls have not been reached yet. The earliest is last.
    coming: Vec<(Interval, Blame)>,
    /// These calls can still be blamed, each for this much lateness. The latest is last.
    debts: VecDeque<(Nanos, Blame)>,
    /// This is the sum of the debts.
    remaining: Nanos,
    launches: TracedLaunches<'a>,
    /// The tracer has taken this much of the lead since the latest blocking call.
    taken_by_tracer: Nanos,
    /// No lead is longer than this, which is one step.
    limit: Nanos,
}

impl<'a> LostLead<'a> {
    pub fn new(
        mut calls: Vec<(Interval, Blame)>,
        launches: TracedLaunches<'a>,
        limit: Nanos,
    ) -> Self {
        calls.sort_by_key(|&(time, blame)| Reverse((time.start, blame.waste)));
        Self {
            coming: calls,
            debts: VecDeque::new(),
            remaining: 0,
            launches,
            taken_by_tracer: 0,
            limit,
        }
    }

    /// Forgets the calls before `time`. One before a pause in the recording cannot be blamed for
    /// what happens after it, and one in start-up cannot be blamed for the steps.
    pub fn restart(&mut self, time: Nanos) {
        while self.coming.pop_if(|(call, _)| call.start < time).is_some() {}
        self.launches.advance(time, None);
        self.debts.clear();
        (self.remaining, self.taken_by_tracer) = (0, 0);
    }

    /// Takes in the calls that began before `time`. They push the oldest debts out. `launcher` is
    /// the thread that is late at that time.
    #[inline]
    pub fn advance(&mut self, time: Nanos, launcher: Option<u32>) {
        while let Some((call, blame)) = self.coming.pop_if(|(call, _)| call.start < time) {
            self.count_tracing_until(call.start, launcher);
            // The call would have blocked for longer untraced. One that hardly blocked may have had
            // nothing to wait for, so its own length bounds what is added.
            let added = mem::take(&mut self.taken_by_tracer).min(call.duration());
            let blocked = call.duration().saturating_add(added).min(self.limit);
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
        self.count_tracing_until(time, launcher);
    }

    #[inline]
    fn count_tracing_until(&mut self, time: Nanos, launcher: Option<u32>) {
        let taken = self.taken_by_tracer + self.launches.advance(time, launcher);
        self.taken_by_tracer = taken.min(self.limit);
    }

    pub fn remaining(&self) -> Nanos {
        self.remaining
    }

    /// Cuts off the start of `time` as far as the host would have been earlier untraced. Returns
    /// that part with its blame, unless it is empty.
    #[inline]
    pub fn spend_on_tracer(&mut self, time: &mut Interval) -> Option<(Interval, Blame)> {
        let hidden = time.take_until(time.start.saturating_add(self.taken_by_tracer))?;
        self.taken_by_tracer -= hidden.duration();
        Some((hidden, self.launches.blame?))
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
