//! One kind of waste in one worker, and the sentences that the findings about waste are made of.

use std::collections::BTreeMap;

use super::facts::{WasteWords, WorkerFacts};
use super::finding::{Finding, paragraph, part_of_step};
use crate::analysis::statistics::is_significant;
use crate::analysis::tables::call_tree::{LineId, SourceLine};
use crate::analysis::tables::rows::UNKNOWN_BYTES;
use crate::analysis::time_span::TimeSpan;
use crate::analysis::timeline::suspect::Suspect;
use crate::analysis::timeline::waste::WasteBreakdown;
use crate::text;
use crate::trace::activity::{CodeOwner, Nanos};

/// A kind of waste that takes enough of a worker's step to be a finding.
pub struct WastedTime<'a, 'v> {
    pub facts: &'a WorkerFacts<'a, 'v>,
    /// The suspect to which the largest part of the time is due.
    pub suspect: Suspect,
    /// That part, as in "80.0%".
    pub suspects_share: String,
    words: &'static WasteWords,
    cost_ns: Nanos,
    breakdown: &'a WasteBreakdown,
}

/// The user's line to which the largest part of some waste goes back.
struct BlamedLine<'a> {
    source: &'a SourceLine,
    /// This names the line, and the library's line inside it if one has most of the time.
    place: String,
    share: String,
}

impl<'a, 'v> WastedTime<'a, 'v> {
    pub fn if_significant(
        facts: &'a WorkerFacts<'a, 'v>,
        words: &'static WasteWords,
    ) -> Option<Self> {
        let cost_ns = facts.worker.steps.mean(|step| facts.waste.in_step(step, words.waste));
        if !is_significant(cost_ns, facts.step_ns) {
            return None;
        }
        let breakdown = facts.waste.breakdown(words.waste);
        let by_suspect = &breakdown.by_suspect;
        let (&suspect, &time) = by_suspect.iter().max_by_key(|&(suspect, time)| (time, suspect))?;
        let suspects_share = text::percent(time as f64, by_suspect.values().sum::<Nanos>() as f64);
        Some(Self { facts, suspect, suspects_share, words, cost_ns, breakdown })
    }

    /// Returns a finding that has these sentences as its evidence, and the usual summary.
    pub fn finding<const N: usize>(&self, evidence: [String; N]) -> Finding {
        Finding {
            kind: self.words.waste.name(),
            summary: format!("The GPU waits {} {}.", self.cost_in_words(), self.words.reason),
            evidence: paragraph(evidence),
            advice: self.words.advice,
            source: self.blamed_line().map(|line| line.source.clone()),
            cost_ns: self.cost_ns,
            step_ns: self.facts.step_ns,
            span: TimeSpan::new(self.breakdown.longest),
            worker: self.facts.worker.id,
        }
    }

    /// Returns words such as "2.0 ms of each 9.0 ms step".
    pub fn cost_in_words(&self) -> String {
        part_of_step(self.cost_ns, self.facts.step_ns, self.facts.has_steps())
    }

    pub fn suspect_in_words(&self) -> String {
        self.suspect.name(self.facts.view.tables, self.facts.names).in_words()
    }

    /// Returns a sentence that blames the suspect. It is empty if nothing is known of the suspect.
    pub fn suspect_sentence(&self) -> String {
        self.sentence_on_suspect("is due to")
    }

    /// Returns the same for a suspect that is only the kernel that had to wait.
    pub fn waiting_kernel_sentence(&self) -> String {
        self.sentence_on_suspect("comes before")
    }

    fn sentence_on_suspect(&self, relation: &str) -> String {
        let (share, suspect) = (&self.suspects_share, self.suspect_in_words());
        match self.suspect {
            _ if suspect.is_empty() => String::new(),
            Suspect::Range(_) => format!("For {share} of it, the host is {suspect}."),
            Suspect::Thread(_) | Suspect::Call { .. } | Suspect::Work { .. } => {
                format!("{share} of it {relation} {suspect}.")
            }
        }
    }

    /// Returns a sentence that blames a line. It is empty if the trace has no stacks.
    pub fn line_sentence(&self) -> String {
        let Some(BlamedLine { place, share, .. }) = self.blamed_line() else {
            return String::new();
        };
        format!("The line behind {share} of it is {place}.")
    }

    /// Returns the same for time on the host, whose own line is not known but that of the next
    /// launch is.
    pub fn next_launch_sentence(&self) -> String {
        let Some(BlamedLine { place, share, .. }) = self.blamed_line() else {
            return String::new();
        };
        format!("{share} of it ends with a launch from {place}.")
    }

    /// If the suspect is a kind of copy, returns a sentence on how much those copies move.
    pub fn copy_sentence(&self) -> String {
        let Suspect::Work { work_type, .. } = self.suspect else { return String::new() };
        let (mut bytes, mut time) = (0.0, 0.0);
        for copy in self.facts.counted_works() {
            if copy.work_type == work_type && copy.bytes != UNKNOWN_BYTES {
                bytes += copy.bytes as f64;
                time += copy.time.duration() as f64;
            }
        }
        let (size, rate) =
            (text::size(self.facts.per_step(bytes) as u64), bytes / f64::max(time, 1.0));
        format!("They move {size}{}, at {rate:.1} GB/s.", self.facts.a_step())
    }

    fn blamed_line(&self) -> Option<BlamedLine<'v>> {
        let (tree, by_stack) = (&self.facts.view.tables.stacks, &self.breakdown.by_stack);
        let stacks =
            || by_stack.iter().filter_map(|(&stack, &time)| Some((tree.get(stack)?, time)));
        let (line, time) =
            line_with_most_time(stacks().map(|(stack, time)| (stack.user_line, time)))?;
        let in_libraries =
            stacks().filter(|(stack, _)| stack.user_line == line).filter_map(|(stack, time)| {
                Some((
                    stack.inner_line.filter(|&inner| tree.owner(inner) == CodeOwner::Library)?,
                    time,
                ))
            });
        let mut place = tree.source(line).in_words();
        if let Some((inner_line, inner_time)) = line_with_most_time(in_libraries)
            && inner_time > time / 2
        {
            place += &format!(", mostly in {}", tree.source(inner_line).in_words());
        }
        let share = text::percent(time as f64, by_stack.values().sum::<Nanos>() as f64);
        Some(BlamedLine { source: tree.source(line), place, share })
    }
}

fn line_with_most_time(times: impl Iterator<Item = (LineId, Nanos)>) -> Option<(LineId, Nanos)> {
    let mut sums = BTreeMap::new();
    for (line, time) in times {
        *sums.entry(line).or_default() += time;
    }
    sums.into_iter().max_by_key(|&(_, time)| time)
}
