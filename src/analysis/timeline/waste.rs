//! The kinds of wasted time, and how much of each a worker has.
//!
//! Time is wasted if the worker's GPU computed nothing in it. An idle cause says what the GPU was
//! waiting for, while a kind of waste says what a user would have to change.

use rustc_hash::FxHashMap;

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
}

/// What some wasted time is blamed on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Blame {
    pub waste: Waste,
    pub suspect: Suspect,
    /// This is the suspect's stack. Host code has none, so it gets that of the launch that ends it.
    pub stack: StackId,
}

impl Blame {
    pub fn on_call(waste: Waste, call: &CallRow) -> Self {
        Self { waste, suspect: Suspect::of_call(call), stack: call.stack }
    }

    pub fn on_work(waste: Waste, work: &WorkRow) -> Self {
        Self { waste, suspect: Suspect::of_work(work), stack: work.stack }
    }
}

/// One kind of waste, added up over the steps that count.
#[derive(Default)]
pub struct WasteBreakdown {
    pub by_suspect: FxHashMap<Suspect, Nanos>,
    pub by_stack: FxHashMap<StackId, Nanos>,
    pub longest: Interval,
}

/// All the wasted time of one worker.
pub struct WasteTotals {
    by_step: Vec<[Nanos; Waste::ALL.len()]>,
    breakdowns: [WasteBreakdown; Waste::ALL.len()],
    /// This says what was going on in all the steady steps, for comparing one rank with the others.
    /// Unlike the rest, it moves no time to the blocking call that came before it. The second part
    /// of the key is the stack of the last call before a stall. It is empty without collectives.
    pub time_by_activity: FxHashMap<(Blame, StackId), Nanos>,
    /// This has the long parts of `time_by_activity` one by one.
    pub stalls: Vec<(Interval, Blame, StackId)>,
}

impl WasteTotals {
    pub fn new(steps: &Steps) -> Self {
        Self {
            by_step: vec![Default::default(); steps.all.len()],
            breakdowns: Default::default(),
            time_by_activity: FxHashMap::default(),
            stalls: Vec::new(),
        }
    }

    pub fn in_step(&self, step: usize, waste: Waste) -> Nanos {
        self.by_step[step][waste as usize]
    }

    pub fn breakdown(&self, waste: Waste) -> &WasteBreakdown {
        &self.breakdowns[waste as usize]
    }

    /// Adds each part of `time` to the step in which it lies.
    #[inline]
    pub fn add_to_steps(&mut self, steps: &Steps, time: Interval, blame: Blame) {
        steps.split(time, |step, part| {
            self.by_step[step][blame.waste as usize] += part.duration();
            if steps.is_counted(step) {
                let breakdown = &mut self.breakdowns[blame.waste as usize];
                *breakdown.by_suspect.entry(blame.suspect).or_default() += part.duration();
                *breakdown.by_stack.entry(blame.stack).or_default() += part.duration();
                if part.duration() > breakdown.longest.duration() {
                    breakdown.longest = part;
                }
            }
        });
    }
}
