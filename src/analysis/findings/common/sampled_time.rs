//! What the host's samples show about some wasted time, in sentences.

use std::collections::BTreeMap;

use crate::analysis::tables::call_tree::{CallTree, LineId, SourceLine, StackId};
use crate::analysis::tables::meanings::Meaning;
use crate::analysis::tables::rows::Tables;
use crate::analysis::timeline::waste::{Blame, HostActivity, WasteBreakdown};
use crate::text;
use crate::trace::activity::{CodeOwner, Nanos, ThreadState};

/// One kind of waste in one phase, seen through its samples.
#[derive(Clone, Copy)]
pub struct SampledTime<'a> {
    pub tables: &'a Tables,
    pub breakdown: &'a WasteBreakdown,
}

impl SampledTime<'_> {
    fn tree(&self) -> &CallTree {
        &self.tables.stacks
    }

    fn share(&self, time: Nanos) -> String {
        text::percent(time as f64, self.breakdown.total as f64)
    }

    fn is_most(&self, time: Nanos) -> bool {
        time > self.breakdown.total / 2
    }

    fn is_nearly_all(&self, time: Nanos) -> bool {
        time >= self.breakdown.total / 10 * 9
    }

    /// Returns the lines that ran during the waste, with the one that ran longest first.
    fn lines(&self) -> Vec<(LineId, Nanos)> {
        self.breakdown.largest_first(|blame| self.tree().telling_line(blame.sampled_stack()?))
    }

    /// Returns the line that ran longest, if the samples say what ran during most of the waste.
    pub fn source(&self) -> Option<SourceLine> {
        let lines = self.lines();
        let is_known = self.is_most(lines.iter().map(|(_, time)| time).sum());
        if is_known { Some(self.tree().source(lines[0].0).clone()) } else { None }
    }

    /// Returns the line that ran longest outside a backward pass, if it has a fifth of the time.
    pub fn forward_source(&self) -> Option<SourceLine> {
        let tree = self.tree();
        let is_forward = |&stack: &StackId| !tree.meanings(stack).has(Meaning::Backward);
        let lines = self
            .breakdown
            .largest_first(|blame| tree.telling_line(blame.sampled_stack().filter(is_forward)?));
        let &(line, _) =
            lines.first().filter(|&&(_, time)| self.breakdown.is_worth_naming(time))?;
        Some(tree.source(line).clone())
    }

    /// Returns a sentence on the line that ran longest, and on each other that has a fifth of the
    /// time. `words` takes a line's share and its place.
    pub fn line_sentences(&self, words: impl Fn(String, String) -> String) -> String {
        let lines = self.lines().into_iter().enumerate();
        let main = lines
            .take_while(|&(rank, (_, time))| rank == 0 || self.breakdown.is_worth_naming(time));
        let sentences =
            main.map(|(_, (line, time))| words(self.share(time), self.place(line, time)));
        Vec::from_iter(sentences).join(" ")
    }

    /// Returns `line` in words, with the innermost function if one has most of the line's `time`.
    fn place(&self, line: LineId, time: Nanos) -> String {
        let tree = self.tree();
        let functions = self.breakdown.largest_first(|blame| {
            let stack =
                blame.sampled_stack().filter(|&stack| tree.telling_line(stack) == Some(line))?;
            let innermost = tree.get(stack)?.innermost;
            if innermost == line { None } else { Some(&tree.source(innermost).function) }
        });
        let place = tree.source(line).in_words();
        match functions.first() {
            Some(&(function, inside)) if inside > time / 2 => {
                format!("{place}, mostly in {}", text::name(function))
            }
            _ => place,
        }
    }

    /// Returns words such as "in tokenize, called from train.py:9 (main)", if nearly all the
    /// samples lie under one line.
    pub fn common_place(&self) -> Option<String> {
        let (tree, inclusive) = (self.tree(), self.inclusive_times());
        // A stack's id is larger than its caller's, so the last of these is the innermost.
        let (&common, _) = inclusive.iter().rfind(|&(_, &time)| self.is_nearly_all(time))?;
        let line = tree.telling_line(common).filter(|&line| !tree.is_umbrella(line))?;
        let mut callees = BTreeMap::<_, Nanos>::new();
        for (&stack, time) in &inclusive {
            if let Some(row) = tree.get(stack).filter(|row| row.caller == common)
                && tree.owner(row.innermost) == CodeOwner::User
            {
                *callees.entry(&tree.source(row.innermost).function).or_default() += time;
            }
        }
        let place = tree.source(line).in_words();
        Some(match callees.into_iter().find(|&(_, time)| self.is_nearly_all(time)) {
            Some((callee, _)) => format!("in {}, called from {place}", text::name(callee)),
            None => format!("in {place}"),
        })
    }

    /// Returns a sentence on the outermost line of the user's under which most samples lie, unless
    /// that is the line that ran.
    pub fn outermost_sentence(&self) -> String {
        let tree = self.tree();
        let outermost = self.inclusive_times().into_iter().find_map(|(stack, time)| {
            let line = tree.get(stack)?.innermost;
            let is_users = tree.owner(line) == CodeOwner::User;
            if is_users && self.is_most(time) { Some((line, time)) } else { None }
        });
        match outermost {
            Some((line, time)) if line != self.lines()[0].0 => {
                format!("{} of it lies under {}.", self.share(time), tree.source(line).in_words())
            }
            _ => String::new(),
        }
    }

    /// Returns the time of each stack, with that of all that it calls.
    fn inclusive_times(&self) -> BTreeMap<StackId, Nanos> {
        let mut own = BTreeMap::from_iter(self.breakdown.largest_first(Blame::sampled_stack));
        let mut inclusive = BTreeMap::new();
        while let Some((stack, time)) = own.pop_last() {
            if let Some(row) = self.tree().get(stack) {
                inclusive.insert(stack, time);
                *own.entry(row.caller).or_default() += time;
            }
        }
        inclusive
    }

    /// Returns the activity that has most of the waste, and its time.
    pub fn main_activity(&self) -> Option<(HostActivity, Nanos)> {
        let activities = self.breakdown.largest_first(|blame| blame.sample?.activity);
        activities.first().copied().filter(|&(_, time)| self.is_most(time))
    }

    /// Returns the state that the thread had during most of the waste.
    pub fn main_state(&self) -> Option<ThreadState> {
        let states = self.breakdown.largest_first(|blame| blame.sample?.state);
        states.first().filter(|&&(_, time)| self.is_most(time)).map(|&(state, _)| state)
    }

    /// Returns a sentence on whether the thread ran, and if not, in which system call it was.
    pub fn state_sentence(&self) -> String {
        let states = self.breakdown.largest_first(|blame| {
            let sample = blame.sample?;
            Some((sample.state?, sample.system_call))
        });
        let main = states.into_iter().take_while(|&(_, time)| self.breakdown.is_worth_naming(time));
        let clauses = Vec::from_iter(main.map(|((state, call), time)| {
            let verb = match state {
                ThreadState::Running => "runs",
                ThreadState::Runnable => "waits for a CPU",
                ThreadState::Sleeping => "sleeps",
                ThreadState::InIo => "waits for I/O",
            };
            let call = call.map(|call| &self.tables.system_calls[call as usize]);
            let call = call.map(|call| format!(" in `{}`", text::name(call))).unwrap_or_default();
            format!("{verb}{call} for {} of it", self.share(time))
        }));
        if clauses.is_empty() {
            String::new()
        } else {
            format!("The thread {}.", text::list(&clauses))
        }
    }

    /// Returns for how much of the waste the job's cgroup was throttled.
    pub fn throttled(&self) -> Nanos {
        let blames = self.breakdown.by_blame.iter();
        let throttled =
            blames.filter(|(blame, _)| blame.sample.is_some_and(|row| row.is_throttled));
        throttled.map(|(_, time)| time).sum()
    }
}
