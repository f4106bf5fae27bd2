//! The kinds of wasted time, and how much of each a worker has.
//!
//! Time is wasted if the worker's GPU computed nothing for the program in it. An idle cause says
//! what the GPU was waiting for, while a kind of waste says what a user would have to change.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::phases::Phase;
use super::steps::Steps;
use super::suspect::Suspect;
use crate::analysis::statistics::add_saturating;
use crate::analysis::tables::call_tree::StackId;
use crate::analysis::tables::meanings::{Meaning, Meanings};
use crate::analysis::tables::rows::{CallRow, Tables, WorkRow};
use crate::trace::activity::{Interval, MILLISECOND, Nanos, ThreadState};

/// A host that is later than this has stalled, and was not merely preparing its next launch.
pub const MIN_STALL: Nanos = MILLISECOND;

macro_rules! kinds_of_waste {
    ($($variant:ident = $name:literal,)*) => {
        /// A kind of wasted time. The file of the same name under `findings` explains each.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum Waste { $($variant,)* }

        impl Waste {
            pub const ALL: [Self; [$($name),*].len()] = [$(Self::$variant),*];

            /// Returns the `kind` of the finding about this waste. Programs rely on it.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }
        }
    };
}

kinds_of_waste! {
    InputStall = "input_stall",
    HostStall = "host_stall",
    GarbageCollection = "garbage_collection",
    Gil = "gil",
    Compilation = "compilation",
    CpuStarved = "cpu_starved",
    LaunchBound = "launch_bound",
    Synchronization = "synchronization",
    PageableCopy = "pageable_copy",
    ExposedCopy = "exposed_copy",
    Allocation = "allocation",
    ModuleLoad = "module_load",
    ExposedCommunication = "exposed_communication",
    OtherProcess = "other_process",
    HeldBack = "held_back",
    SlowCall = "slow_call",
    ShortGaps = "short_gaps",
    UnknownLaunch = "unknown_launch",
    Tracer = "tracer",
}

impl Waste {
    /// Returns the kind of a stall that lies in code with these meanings.
    pub fn of_stall(meanings: Meanings) -> Self {
        if meanings.has(Meaning::GarbageCollection) {
            Self::GarbageCollection
        } else if meanings.has(Meaning::Compilation) {
            Self::Compilation
        } else if meanings.has(Meaning::Loading) {
            Self::InputStall
        } else {
            Self::HostStall
        }
    }

    /// Returns whether this waste mostly comes in a few slow steps, and is a cause in itself. Its
    /// own finding then tells of those steps, in place of `slow_steps`.
    pub fn explains_slow_steps(self) -> bool {
        matches!(self, Self::GarbageCollection | Self::Gil | Self::Compilation | Self::CpuStarved)
    }
}

/// What some wasted time is blamed on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Blame {
    pub waste: Waste,
    pub suspect: Suspect,
    /// This is the suspect's stack. Host code that was not sampled has none, so it gets that of the
    /// call after it.
    pub stack: StackId,
    /// For a stall, this is the stack of the last call before it.
    pub stack_before: StackId,
    pub sample: Option<SampleEvidence>,
}

/// What a sample of the host says about some wasted time.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct SampleEvidence {
    /// This is true if the blame's stack is the one that ran during the waste.
    pub has_stack: bool,
    pub activity: Option<HostActivity>,
    pub state: Option<ThreadState>,
    /// This is an index into the tables' names of system calls.
    pub system_call: Option<u32>,
    pub is_throttled: bool,
}

/// Something that programs commonly do in a stall, and that their stacks give away.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum HostActivity {
    SavingCheckpoint,
    Importing,
    ReadingFiles,
    Evaluating,
}

impl HostActivity {
    /// Returns words that can follow "the host is".
    pub fn in_words(self) -> &'static str {
        match self {
            Self::SavingCheckpoint => "saving a checkpoint",
            Self::Importing => "importing modules",
            Self::ReadingFiles => "reading files",
            Self::Evaluating => "evaluating",
        }
    }
}

impl Blame {
    pub fn on_host(waste: Waste, suspect: Suspect) -> Self {
        Self { waste, suspect, stack: StackId::ROOT, stack_before: StackId::ROOT, sample: None }
    }

    /// Returns the stack that ran during the waste, if a sample shows it.
    pub fn sampled_stack(&self) -> Option<StackId> {
        if self.sample?.has_stack { Some(self.stack) } else { None }
    }

    pub fn on_call(waste: Waste, call: &CallRow) -> Self {
        Self { stack: call.stack, ..Self::on_host(waste, Suspect::of_call(call)) }
    }

    pub fn on_work(waste: Waste, work: &WorkRow) -> Self {
        Self { stack: work.stack, ..Self::on_host(waste, Suspect::of_work(work)) }
    }

    pub fn on_large_copy(tables: &Tables, copy: &WorkRow) -> Self {
        let is_pageable = tables.type_of(copy).is_pageable();
        Self::on_work(if is_pageable { Waste::PageableCopy } else { Waste::ExposedCopy }, copy)
    }
}

/// One kind of waste, added up over one phase.
#[derive(Default)]
pub struct WasteBreakdown {
    pub total: Nanos,
    pub by_blame: FxHashMap<Blame, Nanos>,
    pub longest: Interval,
    /// This is true if some of the total is scaled up from sampled replays.
    pub is_estimate: bool,
    /// This is the latest instance, which the next part may continue.
    latest: Interval,
}

impl WasteBreakdown {
    /// Returns whether a line or a suspect with this `time` has enough of the waste to be named in
    /// a finding. That takes a fifth.
    pub fn is_worth_naming(&self, time: Nanos) -> bool {
        time >= self.total / 5
    }

    /// Adds the waste up by the key that `key_of` gives each blame, if it gives one.
    pub fn largest_first<K: Ord + Copy>(
        &self,
        key_of: impl Fn(&Blame) -> Option<K>,
    ) -> Vec<(K, Nanos)> {
        let mut sums = BTreeMap::<K, Nanos>::new();
        for (blame, &time) in &self.by_blame {
            if let Some(key) = key_of(blame) {
                *sums.entry(key).or_default() += time;
            }
        }
        let mut sums = Vec::from_iter(sums);
        sums.sort_by_key(|&(_, time)| Reverse(time));
        sums
    }

    #[inline]
    fn add(&mut self, part: Interval, blame: Blame, count: u64) {
        let time = part.duration().saturating_mul(count);
        add_saturating(&mut self.total, time);
        add_saturating(self.by_blame.entry(blame).or_default(), time);
        // Samples cut one instance into many parts.
        let goes_on = blame.sample.is_some() && part.start == self.latest.end;
        self.latest = if goes_on { self.latest.union(part) } else { part };
        if self.latest.duration() > self.longest.duration() {
            self.longest = self.latest;
        }
    }
}

/// All the wasted time of one phase.
#[derive(Default)]
struct PhaseWaste {
    idle: Nanos,
    breakdowns: [WasteBreakdown; Waste::ALL.len()],
}

/// All the wasted time of one worker.
pub struct WasteTotals {
    /// This has only the steps that are slow.
    by_slow_step: FxHashMap<usize, [Nanos; Waste::ALL.len()]>,
    by_phase: BTreeMap<Phase, PhaseWaste>,
    /// This says what was going on in all the steady steps, for comparing one rank with the others.
    /// Unlike the rest, it moves no time to the blocking call that came before it. It is empty
    /// without collectives.
    pub time_by_activity: FxHashMap<Blame, Nanos>,
    /// This has the long parts of `time_by_activity` one by one.
    pub stalls: Vec<(Interval, Blame)>,
    watched: Interval,
    /// This has each part of the waste in the watched time. None spans two steps or interludes.
    pub watched_parts: Vec<(Interval, Waste)>,
}

impl WasteTotals {
    pub fn new(watched: Option<Interval>) -> Self {
        Self {
            by_slow_step: FxHashMap::default(),
            by_phase: BTreeMap::new(),
            time_by_activity: FxHashMap::default(),
            stalls: Vec::new(),
            watched: watched.unwrap_or_default(),
            watched_parts: Vec::new(),
        }
    }

    pub fn in_slow_step(&self, step: usize, waste: Waste) -> Nanos {
        self.by_slow_step.get(&step).map_or(0, |times| times[waste as usize])
    }

    pub fn breakdown(&self, phase: Phase, waste: Waste) -> Option<&WasteBreakdown> {
        Some(&self.by_phase.get(&phase)?.breakdowns[waste as usize])
    }

    pub fn total(&self, phase: Phase, waste: Waste) -> Nanos {
        self.breakdown(phase, waste).map_or(0, |breakdown| breakdown.total)
    }

    /// Returns for how much of `phase` no kernel ran.
    pub fn idle_time(&self, phase: Phase) -> Nanos {
        self.by_phase.get(&phase).map_or(0, |of_phase| of_phase.idle)
    }

    #[inline]
    pub fn add_idle_time(&mut self, steps: &Steps, time: Interval) {
        steps.split_by_phase(time, |phase, _, part| {
            self.by_phase.entry(phase).or_default().idle += part.duration();
        });
    }

    /// Adds `part` of a sample to `phase`, once for each of `count` replays that it stands in for.
    pub fn add_estimate(&mut self, phase: Phase, part: Interval, blame: Blame, count: u64) {
        let of_phase = self.by_phase.entry(phase).or_default();
        let breakdown = &mut of_phase.breakdowns[blame.waste as usize];
        breakdown.add(part, blame, count);
        breakdown.is_estimate = true;
    }

    /// Adds each part of `time` to the phase in which it lies.
    #[inline]
    pub fn add(&mut self, steps: &Steps, time: Interval, blame: Blame) {
        if time.duration() == 0 {
            return;
        }
        steps.split_by_phase(time, |phase, step, part| {
            if let Some(step) = step.filter(|&step| steps.all[step].is_slow) {
                self.by_slow_step.entry(step).or_default()[blame.waste as usize] += part.duration();
            }
            self.by_phase.entry(phase).or_default().breakdowns[blame.waste as usize]
                .add(part, blame, 1);
            if part.intersection(self.watched).duration() > 0 {
                self.watched_parts.push((part, blame.waste));
            }
        });
    }
}
