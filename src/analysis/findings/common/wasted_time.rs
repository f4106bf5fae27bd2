//! One kind of waste in one phase of one worker, and the sentences that the findings about waste
//! are made of.

use super::facts::{WasteWords, WorkerFacts};
use super::finding::{Finding, paragraph};
use super::sampled_time::SampledTime;
use crate::analysis::tables::call_tree::{LineId, SourceLine, StackId};
use crate::analysis::tables::framework::Framework;
use crate::analysis::tables::meanings::Meaning;
use crate::analysis::tables::rows::{CallRow, Tables, UNKNOWN_BYTES};
use crate::analysis::tables::weights::WeightedWork;
use crate::analysis::timeline::suspect::Suspect;
use crate::analysis::timeline::waste::{Waste, WasteBreakdown};
use crate::text;
use crate::trace::activity::{CodeOwner, Nanos};

/// A kind of waste that a phase has.
pub struct WastedTime<'a, 'v> {
    pub facts: &'a WorkerFacts<'a, 'v>,
    /// The suspect to which the largest part of the time is due.
    pub suspect: Suspect,
    /// This has all the suspects with their times, the largest first.
    suspects: Vec<(Suspect, Nanos)>,
    /// This is the line behind most of the first suspect's time.
    suspects_line: Option<LineId>,
    words: &'static WasteWords,
    breakdown: &'a WasteBreakdown,
}

impl<'a, 'v> WastedTime<'a, 'v> {
    /// Returns `None` if the phase of `facts` has none of this waste.
    pub fn of(facts: &'a WorkerFacts<'a, 'v>, words: &'static WasteWords) -> Option<Self> {
        let breakdown = facts.waste.breakdown(facts.phase, words.waste)?;
        let mut suspects = breakdown.largest_first(|blame| Some(blame.suspect));
        // One function that is called from many ranges is better told as one suspect.
        if suspects.first()?.1 < breakdown.total / 3 {
            suspects = breakdown.largest_first(|blame| Some(blame.suspect.anywhere()));
        }
        let suspect = suspects.first()?.0;
        let lines = breakdown.largest_first(|blame| {
            if [blame.suspect, blame.suspect.anywhere()].contains(&suspect) {
                Some(facts.view.tables.stacks.telling_line(blame.stack))
            } else {
                None
            }
        });
        Some(Self { facts, suspect, suspects, suspects_line: lines[0].0, words, breakdown })
    }

    pub fn total(&self) -> Nanos {
        self.breakdown.total
    }

    /// Returns the length of the worst instance.
    pub fn longest(&self) -> Nanos {
        self.breakdown.longest.duration()
    }

    pub fn tables(&self) -> &'v Tables {
        self.facts.view.tables
    }

    pub fn sampled(&self) -> SampledTime<'_> {
        SampledTime { tables: self.tables(), breakdown: self.breakdown }
    }

    pub fn framework(&self) -> Framework {
        self.tables().framework
    }

    /// Returns a finding that has these sentences as its evidence, and the usual summary.
    pub fn finding<const N: usize>(&self, evidence: [String; N]) -> Finding {
        let summary = format!("The GPU waits {} {}.", self.cost_in_words(), self.words.reason);
        Finding {
            evidence: paragraph(evidence),
            source: self.blamed_line().map(|(line, _)| self.tables().stacks.source(line).clone()),
            ..self.facts.finding(
                self.words.waste.name(),
                summary,
                self.words.advice,
                self.total(),
                self.breakdown.longest,
            )
        }
        .estimated_if(self.breakdown.is_estimate)
    }

    /// Returns words such as "2.0 ms of each 9.0 ms step".
    pub fn cost_in_words(&self) -> String {
        self.facts.cost_in_words(self.words.waste)
    }

    /// Returns the share of the waste that `time` is, as in "80.0%".
    pub fn share(&self, time: Nanos) -> String {
        text::percent(time as f64, self.total() as f64)
    }

    /// Returns whether the first suspect has nearly all of the time, and so may stand for it.
    pub fn has_one_suspect(&self) -> bool {
        self.suspects[0].1 >= self.total() / 10 * 9
    }

    /// Returns the first suspect, and those after it that have a fifth of the time or more.
    pub fn main_suspects(&self) -> impl Iterator<Item = (Suspect, Nanos)> {
        let others = self.suspects[1..]
            .iter()
            .take_while(|&&(_, time)| self.breakdown.is_worth_naming(time));
        [&self.suspects[0]].into_iter().chain(others).copied()
    }

    pub fn in_words(&self, suspect: Suspect) -> String {
        suspect.name(self.tables(), self.facts.names).in_words()
    }

    /// Returns a sentence on each of the main suspects of which anything is known.
    pub fn suspect_sentence(&self) -> String {
        self.sentences_on_suspects("is due to")
    }

    fn sentences_on_suspects(&self, relation: &str) -> String {
        let sentence = |(suspect, time)| {
            let (share, words) = (self.share(time), self.in_words(suspect));
            match suspect {
                _ if words.is_empty() => None,
                Suspect::Function(_) if self.words.waste == Waste::Synchronization => {
                    Some(format!("{share} of it follows a wait {words}."))
                }
                Suspect::Range(_)
                | Suspect::Function(_)
                | Suspect::Sampled(_)
                | Suspect::Unrecorded(_) => {
                    Some(format!("For {share} of it, the host is {words}."))
                }
                Suspect::GilHolder(_) => Some(format!("For {share} of it, {words} holds the GIL.")),
                Suspect::Thread(_) => Some(format!(
                    "For {share} of it, the launching thread slept until {words} woke it."
                )),
                _ => Some(format!("{share} of it {relation} {words}.")),
            }
        };
        Vec::from_iter(self.main_suspects().filter_map(sentence)).join(" ")
    }

    /// Returns a sentence that blames a line. It is empty if the trace has no stacks.
    pub fn line_sentence(&self) -> String {
        self.sentence_on_line(|share, place| format!("The line behind {share} of it is {place}."))
    }

    /// Returns a finding about kernels that had to wait. Their line is not the cause, so the finding
    /// has no `source`.
    pub fn finding_on_waiting_kernels(&self, cause: &str) -> Finding {
        let line = self.sentence_on_line(|share, place| {
            format!("For {share} of it, the kernel was launched from {place}.")
        });
        let evidence = [cause.to_owned(), self.sentences_on_suspects("comes before"), line];
        Finding { source: None, ..self.finding(evidence) }
    }

    /// Returns whether a call is the one that most of the time is blamed on.
    pub fn blames(&self, call: &CallRow, stack: StackId) -> bool {
        let line = self.tables().stacks.telling_line(stack);
        let suspect = Suspect::of_call(call);
        [suspect, suspect.anywhere()].contains(&self.suspect) && line == self.suspects_line
    }

    /// Returns a sentence on the line that has the most of the time. `words` takes its share and its
    /// place, which includes the library's line inside it if one has most of that share.
    pub fn sentence_on_line(&self, words: impl Fn(String, String) -> String) -> String {
        let Some((line, time)) = self.blamed_line() else { return String::new() };
        let tree = &self.tables().stacks;
        let inner_lines = self.breakdown.largest_first(|blame| {
            let inner = tree.get(blame.stack).filter(|row| row.user_line == line)?.inner_line;
            inner.filter(|&inner| tree.owner(inner) == CodeOwner::Library)
        });
        let mut place = tree.source(line).in_words();
        if let Some(&(inner, _)) = inner_lines.first().filter(|&&(_, inside)| inside > time / 2) {
            place += &format!(", mostly in {}", tree.source(inner).in_words());
        }
        words(self.share(time), place)
    }

    /// Returns a sentence on the two calls between which most of the stalls that have no name lie.
    pub fn surroundings_sentence(&self) -> String {
        let tree = &self.tables().stacks;
        let places = self.breakdown.largest_first(|blame| {
            let Suspect::Unrecorded(_) = blame.suspect else { return None };
            tree.parting_lines([blame.stack_before, blame.stack])
        });
        let Some(&(lines, time)) =
            places.first().filter(|&&(_, time)| self.breakdown.is_worth_naming(time))
        else {
            return String::new();
        };
        let ([before, after], share) =
            (lines.map(|line| tree.source(line).in_words()), self.share(time));
        if lines[0] == lines[1] {
            format!("{share} of it lies between two calls from {before}.")
        } else {
            format!("{share} of it lies after a call from {before}, and before one from {after}.")
        }
    }

    /// Returns whether most of the time has this meaning, by its suspects, by its samples or by the
    /// calls on both sides of it.
    pub fn mostly_means(&self, meaning: Meaning) -> bool {
        let tables = self.tables();
        let has_it = |stack: StackId| tables.stacks.meanings(stack).has(meaning);
        let times = self.breakdown.by_blame.iter().filter(|(blame, _)| {
            blame.suspect.own_meanings(tables).has(meaning)
                || blame.sampled_stack().is_some_and(has_it)
                || (has_it(blame.stack) && has_it(blame.stack_before))
        });
        times.map(|(_, time)| time).sum::<Nanos>() > self.total() / 2
    }

    /// Returns the line of the function that most of the time was spent in, if it was in one.
    pub fn function_line(&self) -> Option<SourceLine> {
        let Suspect::Function(function) = self.suspect else { return None };
        self.tables().functions[function as usize].source.clone()
    }

    /// If the suspect is a kind of copy, returns a sentence on how much those copies move.
    pub fn copy_sentence(&self) -> String {
        let Suspect::Work { work_type, .. } = self.suspect else { return String::new() };
        let (mut bytes, mut time) = (0.0, 0.0);
        for counted @ WeightedWork { work: copy, .. } in self.facts.weighted_works() {
            if copy.work_type == work_type && copy.bytes != UNKNOWN_BYTES {
                bytes += counted.scale(copy.bytes) as f64;
                time += counted.time() as f64;
            }
        }
        if bytes == 0.0 {
            return String::new();
        }
        let name = self.facts.names.get(&self.tables().work_types[work_type as usize].name);
        let (size, rate) =
            (text::size(self.facts.per_step(bytes) as u64), bytes / f64::max(time, 1.0));
        format!("{name} moves {size}{}, at {rate:.1} GB/s.", self.facts.a_step())
    }

    fn blamed_line(&self) -> Option<(LineId, Nanos)> {
        self.breakdown
            .largest_first(|blame| self.tables().stacks.telling_line(blame.stack))
            .first()
            .copied()
    }
}
