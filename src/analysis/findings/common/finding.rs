//! One finding, as the report gives it.

use serde::Serialize;

use crate::analysis::tables::call_tree::SourceLine;
use crate::analysis::time_span::TimeSpan;
use crate::analysis::timeline::phases::Phase;
use crate::analysis::timeline::worker::WorkerId;
use crate::text;
use crate::trace::activity::Nanos;

/// A finding about memory ends its evidence with this if the trace lacks some of its events.
pub const UNCERTAIN_MEMORY: &str = "Records were lost, so these figures are uncertain.";

/// One thing that costs a job time. The names of the fields are keys of `--json`.
#[derive(Debug, Serialize)]
pub struct Finding {
    pub kind: &'static str,
    /// One sentence says what happens and what it costs.
    pub summary: String,
    /// A few sentences say what in the trace shows it.
    pub evidence: String,
    pub advice: &'static str,
    /// The user's line that most of the cost goes back to.
    pub source: Option<SourceLine>,
    /// The phase in which it was found. A finding about several ranks has none.
    pub phase: Option<Phase>,
    /// These two are means for a step. In a phase that has no steps, they are for the whole phase.
    pub cost_ns: Nanos,
    pub step_ns: Nanos,
    /// This is the cost's share of the steady part of the run.
    pub share: f64,
    /// This is true if the cost is scaled up from sampled replays.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_estimate: bool,
    /// The worst instance.
    #[serde(flatten)]
    pub span: TimeSpan,
    #[serde(flatten)]
    pub worker: WorkerId,
}

impl Finding {
    /// If `is_estimate` is set, this marks the cost as scaled up from sampled replays.
    pub(super) fn estimated_if(self, is_estimate: bool) -> Self {
        if !is_estimate {
            return self;
        }
        let note = "The cost is an estimate, from the sampled replays of graphs.".to_owned();
        Self { evidence: paragraph([self.evidence, note]), is_estimate, ..self }
    }

    /// If there are several workers, this adds to the evidence which one the finding is about, and
    /// how many of them have it too.
    pub(in crate::analysis) fn name_worker(&mut self, affected: usize, worker_count: usize) {
        if worker_count > 1 {
            let name = self.worker.name();
            self.evidence += &format!(
                " This is {name}. It is found on {affected} of {worker_count} processes or GPUs."
            );
        }
    }
}

/// Returns words such as "2.0 ms of each 9.0 ms step", or "2.0 ms of 9.0 ms" if there are no steps.
pub fn part_of_step(cost: Nanos, step: Nanos, has_steps: bool) -> String {
    let [cost, step] = [cost, step].map(text::nanos);
    if has_steps { format!("{cost} of each {step} step") } else { format!("{cost} of {step}") }
}

/// Returns the share of the run that a cost in each step has.
pub fn share_of_step(cost: Nanos, step: Nanos) -> f64 {
    cost as f64 / step.max(1) as f64
}

/// Joins sentences into a paragraph, and leaves out the empty ones.
pub fn paragraph<const N: usize>(sentences: [String; N]) -> String {
    Vec::from_iter(sentences.into_iter().filter(|sentence| !sentence.is_empty())).join(" ")
}

/// Returns "rank 3" where that names one worker. Otherwise it returns the process and the GPU.
pub fn rank_name(worker: WorkerId) -> String {
    match worker.rank {
        Some(rank) if !worker.shares_process => format!("rank {rank}"),
        _ => worker.name(),
    }
}

/// Returns " at train.py:7 (step)", or nothing if the line is not known.
pub fn at_line(source: Option<&SourceLine>) -> String {
    source.map(|line| format!(" at {}", line.in_words())).unwrap_or_default()
}
