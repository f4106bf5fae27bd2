//! The kinds of wasted time, and how much of each a worker has.
//!
//! Time is wasted if the worker's GPU computed nothing in it. An idle cause says what the GPU was
//! waiting for, while a kind of waste says what a user would have to change.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::phases::Phase;
use super::steps::Steps;
use super::suspect::Suspect;
use crate::analysis::tables::call_tree::StackId;
use crate::analysis::tables::rows::{CallRow, WorkRow};
use crate::trace::activity::{Interval, MILLISECOND, Nanos};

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

/// What some wasted time is blamed on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Blame {
    pub waste: Waste,
    pub suspect: Suspect,
    /// This is the suspect's stack. Host code has none, so it gets that of the call after it.
    pub stack: StackId,
    /// For a stall, this is the stack of the last call before it.
    pub stack_before: StackId,
}

impl Blame {
    pub fn on_host(waste: Waste, suspect: Suspect) -> Self {
        Self { waste, suspect, stack: StackId::ROOT, stack_before: StackId::ROOT }
    }

    pub fn on_call(waste: Waste, call: &CallRow) -> Self {
        Self { stack: call.stack, ..Self::on_host(waste, Suspect::of_call(call)) }
    }

    pub fn on_work(waste: Waste, work: &WorkRow) -> Self {
        Self { stack: work.stack, ..Self::on_host(waste, Suspect::of_work(work)) }
    }
}

/// One kind of waste, added up over one phase.
#[derive(Default)]
pub struct WasteBreakdown {
    pub total: Nanos,
    pub by_blame: FxHashMap<Blame, Nanos>,
    pub longest: Interval,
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
    /// This has each part of the waste in the watched time.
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
            let breakdown =
                &mut self.by_phase.entry(phase).or_default().breakdowns[blame.waste as usize];
            breakdown.total += part.duration();
            *breakdown.by_blame.entry(blame).or_default() += part.duration();
            if part.duration() > breakdown.longest.duration() {
                breakdown.longest = part;
            }
        });
        if time.intersection(self.watched).duration() > 0 {
            self.watched_parts.push((time, blame.waste));
        }
    }
}
