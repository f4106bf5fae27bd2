//! The phases of a run, and the kinds of step. Each moment of a worker lies in exactly one phase.

use serde::{Serialize, Serializer};

use crate::trace::activity::Interval;

/// What a worker was doing. Each phase is judged by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Phase {
    /// The program set itself up and ran its warm-up steps.
    StartUp,
    /// The recording began before the first step, but shows no sign of start-up.
    BeforeSteps,
    Steps(StepKind),
    /// These steps were slow, and too rare to be part of the job's routine.
    SlowSteps,
    /// No steps were found, so this is the time from the first work to the last.
    Work,
    Evaluation,
    Checkpoints,
    /// A range or a function says that a server had no request.
    WaitingForRequests,
    /// A server ran no step for a long time, and then began with a new request.
    BetweenRequests,
    AfterSteps,
}

/// Steps of one kind are alike, so only they can be compared with each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum StepKind {
    Plain,
    Prefill,
    Decode,
    PrefillAndDecode,
    /// In a job that accumulates gradients, only these steps run the optimizer.
    WithOptimizer,
    /// These steps are longer than the rest, and come after this many steps each time.
    Periodic(u32),
    /// These steps are longer than the rest, and run work that most steps do not.
    WithOtherWork,
}

/// A stretch of a run that is no step.
#[derive(Clone, Copy)]
pub struct Interlude {
    pub phase: Phase,
    /// The time in which its calls were made.
    pub on_host: Interval,
    /// The time that counts as its own, which lasts until its work has ended.
    pub time: Interval,
}

impl Phase {
    /// Returns the phase's name in `--json`. Programs rely on it.
    pub fn name(self) -> &'static str {
        match self {
            Self::StartUp => "start_up",
            Self::BeforeSteps => "before_steps",
            Self::Steps(StepKind::Plain) => "steps",
            Self::Steps(StepKind::Prefill) => "prefill",
            Self::Steps(StepKind::Decode) => "decode",
            Self::Steps(StepKind::PrefillAndDecode) => "prefill_and_decode",
            Self::Steps(StepKind::WithOptimizer) => "steps_with_optimizer",
            Self::Steps(StepKind::Periodic(_)) => "periodic_steps",
            Self::Steps(StepKind::WithOtherWork) => "steps_with_other_work",
            Self::SlowSteps => "slow_steps",
            Self::Work => "work",
            Self::Evaluation => "evaluation",
            Self::Checkpoints => "checkpoints",
            Self::WaitingForRequests => "waiting_for_requests",
            Self::BetweenRequests => "between_requests",
            Self::AfterSteps => "after_steps",
        }
    }

    /// Returns whether these are ordinary steps, or the work of a program that has no steps.
    pub fn is_steady(self) -> bool {
        matches!(self, Self::Steps(_) | Self::Work)
    }

    /// Returns whether these are the steps of a language model that answers requests.
    pub fn is_serving(self) -> bool {
        matches!(
            self,
            Self::Steps(StepKind::Prefill | StepKind::Decode | StepKind::PrefillAndDecode)
        )
    }

    /// Returns the words for a table. `has_steps` says whether the worker has any steps.
    pub fn title(self, has_steps: bool) -> String {
        match self {
            Self::Steps(kind) => return kind.plural(),
            Self::StartUp if has_steps => "start-up and warm-up",
            Self::StartUp => "start-up",
            Self::BeforeSteps if has_steps => "before the first step",
            Self::BeforeSteps => "before the first work",
            Self::SlowSteps => "slow steps",
            Self::Work => "from the first work to the last, with no steps found",
            Self::Evaluation => "evaluation",
            Self::Checkpoints => "checkpoints",
            Self::WaitingForRequests => "waiting for requests",
            Self::BetweenRequests => "waiting for requests, or preparing the next one",
            Self::AfterSteps if has_steps => "after the last step",
            Self::AfterSteps => "after the last work",
        }
        .to_owned()
    }
}

impl StepKind {
    /// Returns words such as "decode step".
    pub fn singular(self) -> String {
        self.around("step")
    }

    pub fn plural(self) -> String {
        self.around("steps")
    }

    fn around(self, noun: &str) -> String {
        match self {
            Self::Plain => noun.to_owned(),
            Self::Prefill => format!("prefill {noun}"),
            Self::Decode => format!("decode {noun}"),
            Self::PrefillAndDecode => format!("{noun} of both prefill and decode"),
            Self::WithOptimizer => format!("{noun} with the optimizer"),
            Self::Periodic(period) => format!("long {noun} (one in every {period})"),
            Self::WithOtherWork => format!("{noun} with other work"),
        }
    }
}

impl Serialize for Phase {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}
