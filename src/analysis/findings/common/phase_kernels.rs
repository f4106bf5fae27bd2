//! The kernels of one phase of one worker, among which the findings about slow kernels look.
//!
//! A kernel is blamed on only one finding, the first in the list that takes it. The products of an
//! unfused attention may well run in plain fp32 too, and fusing it mends both.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::facts::{MIN_SHARE, WorkerFacts};
use super::finding::{Finding, paragraph};
use crate::analysis::statistics::{add_saturating, saturating_sum};
use crate::analysis::tables::call_tree::LineId;
use crate::analysis::tables::gpu_model::GpuModel;
use crate::analysis::tables::kernel_classes::{Hint, KernelClass};
use crate::analysis::tables::rows::{Tables, WorkRow};
use crate::analysis::tables::weights::WeightedWork;
use crate::analysis::timeline::waste::Waste;
use crate::text;
use crate::trace::activity::Nanos;

/// A shorter kernel takes about as long to launch as to run, however well it is written.
const MIN_LENGTH: Nanos = 10_000;
/// If the GPU waits for launches for this share of a phase, faster kernels would only wait longer.
const LAUNCH_BOUND_SHARE: f64 = 1.0 / 3.0;
/// Nearly every program has some kernels that could be fused or be wider, so those findings need
/// this share, where the others need [`MIN_SHARE`].
pub const MIN_SHARE_OF_COMMON_FAULT: f64 = 2.0 * MIN_SHARE;

/// One run of a kernel.
#[derive(Clone, Copy)]
pub struct PhaseKernel<'v> {
    /// This is the kernel's index among the tables' work.
    pub index: u32,
    pub work: &'v WorkRow,
    /// The run counts this many times. That is more than once only for the node of a sample.
    pub weight: u64,
    is_estimate: bool,
    pub class: KernelClass,
    pub hint: Option<Hint>,
    is_blamed: bool,
}

/// The kernels that were launched in one phase, in order of start.
pub struct PhaseKernels<'a, 'v> {
    pub facts: WorkerFacts<'a, 'v>,
    pub all: Vec<PhaseKernel<'v>>,
}

/// The kernels that a finding is about, and the sentences that such findings share.
pub struct SlowKernels<'a, 'v> {
    facts: WorkerFacts<'a, 'v>,
    kernels: Vec<PhaseKernel<'v>>,
    pub time: Nanos,
    saving: Nanos,
}

impl PhaseKernel<'_> {
    pub fn length(&self) -> Nanos {
        self.work.time.duration()
    }

    /// Returns the time of all the runs that this one counts for.
    pub fn total(&self) -> Nanos {
        self.length().saturating_mul(self.weight)
    }

    /// Returns whether the kernel is long enough to be made faster, and no finding has it yet.
    pub fn may_be_blamed(&self) -> bool {
        !self.is_blamed && self.length() >= MIN_LENGTH
    }
}

impl<'a, 'v> PhaseKernels<'a, 'v> {
    /// Returns `None` for a phase whose length does not depend on its kernels.
    pub fn of(facts: WorkerFacts<'a, 'v>) -> Option<Self> {
        let waits =
            [Waste::LaunchBound, Waste::Tracer].map(|it| facts.waste.total(facts.phase, it));
        if saturating_sum(waits.into_iter()) as f64 > LAUNCH_BOUND_SHARE * facts.phase_time() as f64
        {
            return None;
        }
        let tables = facts.view.tables;
        // Where launches are recorded, a kernel without one is left over from an earlier step.
        let has_launch = |work: &WorkRow| work.launch.get().is_some();
        let has_launches = facts.view.all_works(facts.worker.list).any(has_launch);
        let kernels = facts
            .weighted_works()
            .filter(|it| tables.is_kernel(it.work) && has_launch(it.work) == has_launches);
        let describe = |WeightedWork { index, work, weight, is_estimate }| {
            let (class, hint) = (tables.class_of(work), tables.kind_of(work).hint);
            PhaseKernel { index, work, weight, is_estimate, class, hint, is_blamed: false }
        };
        let mut all = Vec::from_iter(kernels.map(describe));
        if all.last().is_some_and(|kernel| kernel.is_estimate) {
            // A sample's node goes among its neighbours in time, and only once.
            all.sort_by_key(|kernel| (kernel.work.time.start, kernel.index));
            all.dedup_by(|copy, kept| {
                if copy.index == kept.index {
                    (kept.weight, kept.is_estimate) = (kept.weight + copy.weight, true);
                }
                copy.index == kept.index
            });
        }
        Some(Self { facts, all })
    }

    pub fn tables(&self) -> &'v Tables {
        self.facts.view.tables
    }

    pub fn gpu(&self) -> Option<&'v GpuModel> {
        Some(&self.tables().gpus.get(&self.facts.worker.id.gpu)?.model)
    }

    /// Returns the positions in `all` of the kernels with `hint` that may be blamed.
    pub fn with_hint(&self, hint: Hint) -> Vec<usize> {
        let has_hint =
            |kernel: &PhaseKernel<'_>| kernel.hint == Some(hint) && kernel.may_be_blamed();
        (0..self.all.len()).filter(|&at| has_hint(&self.all[at])).collect()
    }

    /// Returns the positions in `all` of each stream's kernels.
    pub fn by_stream(&self) -> impl Iterator<Item = Vec<usize>> + use<> {
        let mut streams = BTreeMap::<u32, Vec<usize>>::new();
        for (at, kernel) in self.all.iter().enumerate() {
            streams.entry(kernel.work.stream).or_default().push(at);
        }
        streams.into_values()
    }

    /// Returns the innermost line of a kernel's stack that is not the framework's.
    pub fn line_of(&self, at: usize) -> Option<LineId> {
        self.tables().stacks.model_line(self.all[at].work.stack)
    }

    /// Returns whether two kernels come from one function. If they have no stacks, that is assumed.
    pub fn share_a_function(&self, one: usize, other: usize) -> bool {
        self.are_in_one_function([one, other].map(|at| self.line_of(at)))
    }

    /// This is stricter, since it tells apart the framework's own modules under one line.
    pub fn share_a_module(&self, one: usize, other: usize) -> bool {
        let stack = |at: usize| self.tables().stacks.get(self.all[at].work.stack);
        self.are_in_one_function([one, other].map(|at| Some(stack(at)?.module_line)))
    }

    fn are_in_one_function(&self, [one, other]: [Option<LineId>; 2]) -> bool {
        let function = |line| {
            let source = self.tables().stacks.source(line);
            (&source.file, &source.function)
        };
        one == other || one.map(function) == other.map(function)
    }

    pub fn time_of(&self, positions: &[usize]) -> Nanos {
        saturating_sum(positions.iter().map(|&at| self.all[at].total()))
    }

    /// Returns how many runs the kernels at `positions` count for.
    pub fn count_of(&self, positions: impl IntoIterator<Item = usize>) -> f64 {
        positions.into_iter().map(|at| self.all[at].weight as f64).sum()
    }

    /// Blames the kernels at `positions` if their whole time is enough for a finding.
    pub fn blame(&mut self, positions: &[usize]) -> Option<SlowKernels<'a, 'v>> {
        self.blame_for(positions, self.time_of(positions), MIN_SHARE)
    }

    /// Blames the kernels at `positions` if `saving` is `min_share` of the main kind of step, or in
    /// another kind of step that share of the run.
    pub fn blame_for(
        &mut self,
        positions: &[usize],
        saving: Nanos,
        min_share: f64,
    ) -> Option<SlowKernels<'a, 'v>> {
        let facts = self.facts;
        let share = if facts.phase == facts.worker.steps.main_phase {
            saving as f64 / facts.phase_time().max(1) as f64
        } else {
            facts.share_of_run(saving)
        };
        if share < min_share {
            return None;
        }
        self.set_aside(positions);
        let kernels = positions.iter().map(|&at| self.all[at]).collect();
        // Kernels on several streams can add up to more than the phase.
        let [time, saving] = [self.time_of(positions), saving].map(|it| it.min(facts.phase_time()));
        Some(SlowKernels { facts, kernels, time, saving })
    }

    /// Keeps the later findings from blaming the kernels at `positions`.
    pub fn set_aside(&mut self, positions: &[usize]) {
        positions.iter().for_each(|&at| self.all[at].is_blamed = true);
    }
}

impl<'v> SlowKernels<'_, 'v> {
    /// Returns words such as "2.0 ms of each 9.0 ms step".
    pub fn time_in_words(&self) -> String {
        self.facts.time_in_words(self.time)
    }

    /// Returns words such as "2.0 ms a step", for any time of the whole phase.
    pub fn in_a_step(&self, time: Nanos) -> String {
        format!("{}{}", text::duration(self.facts.per_step(time as f64)), self.facts.a_step())
    }

    /// Returns the longest run of the kernel that has the most time.
    pub fn main_kernel(&self) -> Option<&'v WorkRow> {
        let (work_type, _) = *self.largest_first(|work| Some(work.work_type)).first()?;
        let alike = self.kernels.iter().filter(|kernel| kernel.work.work_type == work_type);
        Some(alike.max_by_key(|kernel| kernel.length())?.work)
    }

    /// Returns the sentence that names the kernel with the most time.
    pub fn name_main_kernel(&self) -> String {
        let name = |work| self.facts.names.get(&self.facts.view.tables.type_of(work).name);
        let sentence = |work| format!("The kernel with most of that time is `{}`.", name(work));
        self.main_kernel().map(sentence).unwrap_or_default()
    }

    /// Returns the sentence that says that the saving is no more than a bound.
    pub fn bound_saving(&self) -> String {
        format!("The saving is at most {}.", self.in_a_step(self.saving))
    }

    /// The evidence begins with the lines that launch the kernels, and goes on with `evidence`.
    pub fn finding<const N: usize>(
        &self,
        kind: &'static str,
        summary: String,
        evidence: [String; N],
        advice: &'static str,
    ) -> Finding {
        let stacks = &self.facts.view.tables.stacks;
        let lines = self.largest_first(|work| stacks.model_line(work.stack));
        let main_line = lines.first().map(|&(line, _)| line);
        let sources = self.largest_first(|work| {
            stacks.telling_line(work.stack).filter(|_| stacks.model_line(work.stack) == main_line)
        });
        let longest = self.kernels.iter().map(|it| it.work.time).max_by_key(|it| it.duration());
        Finding {
            evidence: paragraph([self.name_lines(&lines), paragraph(evidence)]),
            source: sources.first().map(|&(line, _)| stacks.source(line).clone()),
            ..self.facts.finding(kind, summary, advice, self.saving, longest.unwrap_or_default())
        }
        .estimated_if(self.kernels.iter().any(|kernel| kernel.is_estimate))
    }

    /// Names the first line, and up to two more that have a tenth of the time.
    fn name_lines(&self, lines: &[(LineId, Nanos)]) -> String {
        let stacks = &self.facts.view.tables.stacks;
        let all = saturating_sum(self.kernels.iter().map(PhaseKernel::total));
        let named =
            lines.iter().take(3).enumerate().filter(|&(at, it)| at == 0 || it.1 >= all / 10);
        let named = Vec::from_iter(named.map(|(_, &(line, time))| {
            let share = text::percent(time as f64, all as f64);
            format!("{} ({share})", stacks.source(line).in_words())
        }));
        if named.is_empty() {
            String::new()
        } else {
            format!("They come from {}.", text::list(&named))
        }
    }

    /// Adds the time up by `key_of`, and returns the keys with the most time first.
    fn largest_first<K: Ord + Copy>(
        &self,
        key_of: impl Fn(&WorkRow) -> Option<K>,
    ) -> Vec<(K, Nanos)> {
        largest_first(self.kernels.iter().filter_map(|it| Some((key_of(it.work)?, it.total()))))
    }
}

/// Adds up the lengths that have the same key, and returns the keys with the most time first.
pub fn largest_first<K: Ord>(times: impl Iterator<Item = (K, Nanos)>) -> Vec<(K, Nanos)> {
    let mut totals = BTreeMap::new();
    for (key, time) in times {
        add_saturating(totals.entry(key).or_default(), time);
    }
    let mut totals = Vec::from_iter(totals);
    totals.sort_by_key(|&(_, time)| Reverse(time));
    totals
}
