//! All that `gpufetto report` says. The names of the fields are the keys of `--json`.

use std::path::PathBuf;

use serde::Serialize;

use super::memory_picture::MemoryPicture;
use crate::analysis::findings::common::finding::Finding;
use crate::analysis::hang::diagnosis::Diagnosis;
use crate::analysis::kernels::throughput::Throughput;
use crate::analysis::memory::usage::MemoryUsage;
use crate::analysis::overlay::facts::OverlayFacts;
use crate::analysis::ranks::absences::Absence;
use crate::analysis::ranks::stragglers::{RankTotal, Straggler};
use crate::analysis::ranks::totals::CollectiveTotal;
use crate::analysis::timeline::counters::CounterMeans;
use crate::analysis::timeline::critical_path::CriticalPath;
use crate::analysis::timeline::graph_sampling::GraphSampling;
use crate::analysis::timeline::latencies::RangeLatency;
use crate::analysis::timeline::phase_times::PhaseTime;
use crate::analysis::timeline::step_picture::StepPicture;
use crate::analysis::timeline::step_times::StepTimes;
use crate::analysis::timeline::worker::WorkerId;
use crate::analysis::totals::classes::ClassTotal;
use crate::analysis::totals::flames::FlameBox;
use crate::analysis::totals::gpus::{CommunicationTotal, LaunchDelay};
use crate::analysis::totals::idle::{IdleTotal, LongGap, WakerTotal};
use crate::analysis::totals::idle_stacks::IdleLine;
use crate::analysis::totals::lines::LineTotal;
use crate::analysis::totals::ranges::{OperatorTotal, RangeTotal};
use crate::analysis::totals::syncs::SyncTotal;
use crate::analysis::totals::work::{CopyTotal, KernelTotal};
use crate::analysis::trend::Trend;
use crate::analysis::warnings::Warning;
use crate::text;
use crate::trace::activity::Nanos;

/// The result of analysing some inputs. The manual's page on `report` explains each list.
#[derive(Debug, Serialize)]
pub struct Report {
    pub phases: Vec<PhaseTime>,
    pub findings: Vec<Finding>,
    /// This has what the tracer itself cost, if that was much.
    pub tracer: Vec<Finding>,
    /// This has each worker that replayed graphs of which only some replays were sampled.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub graph_sampling: Vec<GraphSampling>,
    pub warnings: Vec<Warning>,
    /// This is there if the inputs have stacks, as those of `gpufetto stacks` do.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hang: Option<Diagnosis>,
    /// Why `record --last` saved the inputs, if it did.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub saved_for: Vec<&'static str>,
    /// This is there for the windows of `record --every`. The rest is then about the latest window.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trend: Option<Trend>,
    pub steps: Vec<StepTimes>,
    pub latencies: Vec<RangeLatency>,
    pub critical_path: Vec<CriticalPath>,
    pub counters: Vec<CounterMeans>,
    pub throughput: Vec<Throughput>,
    pub memory: Vec<MemoryUsage>,
    pub launch_delay: Vec<LaunchDelay>,
    pub communication: Vec<CommunicationTotal>,
    pub collectives: Vec<CollectiveTotal>,
    pub ranks: Vec<RankTotal>,
    pub stragglers: Vec<Straggler>,
    pub absences: Vec<Absence>,
    pub processes: Vec<ProcessName>,
    #[serde(flatten)]
    pub whole: Totals,
    /// These are the same totals without start-up, and the ones that are printed.
    pub steady: Totals,
    /// These five are there only if they were asked for.
    #[serde(skip)]
    pub flame_graph: Vec<FlameBox>,
    #[serde(skip)]
    pub idle_flame_graph: Vec<FlameBox>,
    #[serde(skip)]
    pub step_picture: Option<StepPicture>,
    #[serde(skip)]
    pub memory_picture: Option<MemoryPicture>,
    #[serde(skip)]
    pub overlay: OverlayFacts,
}

/// Work, idle time and synchronizations, added up in several ways.
#[derive(Debug, Serialize)]
pub struct Totals {
    pub kernels: Vec<KernelTotal>,
    pub classes: Vec<ClassTotal>,
    pub copies: Vec<CopyTotal>,
    pub gpus: Vec<IdleTotal>,
    pub streams: Vec<IdleTotal>,
    pub wakers: Vec<WakerTotal>,
    pub gaps: Vec<LongGap>,
    pub syncs: Vec<SyncTotal>,
    pub ranges: Vec<RangeTotal>,
    pub operators: Vec<OperatorTotal>,
    pub stacks: Vec<LineTotal>,
    pub idle_stacks: Vec<IdleLine>,
}

/// One process that has work in scope.
#[derive(Debug, Serialize)]
pub struct ProcessName {
    pub pid: u32,
    pub rank: Option<u32>,
    pub name: String,
}

impl Report {
    /// Returns the files that all but the trend is about, if the inputs are periodic windows.
    pub fn files_of_latest_window(&self) -> Option<Vec<PathBuf>> {
        let trend = self.trend.as_ref()?;
        Some(trend.windows[trend.reported].files.iter().map(PathBuf::from).collect())
    }

    /// Returns the worker that the report is mostly about: that of the first finding, or the busiest.
    pub fn main_worker(&self) -> Option<WorkerId> {
        let busiest =
            self.phases.iter().rev().max_by_key(|time| time.total_ns.saturating_sub(time.idle_ns));
        let of_finding = self.findings.first().map(|finding| finding.worker);
        let has_phases = |worker: &WorkerId| self.phases.iter().any(|time| time.worker == *worker);
        of_finding.filter(has_phases).or(busiest.map(|time| time.worker))
    }

    /// Returns what to say in place of findings. It says how busy the GPU is, however little.
    pub fn lack_of_findings(&self) -> String {
        let main = self.main_worker();
        let times = || {
            self.phases.iter().filter(|time| Some(time.worker) == main && time.phase.is_steady())
        };
        let (idle, total): (u64, u64) =
            (times().map(|time| time.idle_ns).sum(), times().map(|time| time.total_ns).sum());
        let has_steps = self.steps.iter().any(|steps| Some(steps.worker) == main);
        let of =
            if has_steps { "the steps' time" } else { "the time from the first work to the last" };
        format!(
            "No findings. Kernels run for {} of {of}.",
            text::percent(total.saturating_sub(idle) as f64, total as f64)
        )
    }

    /// Makes every time span count from the first event of all inputs.
    pub(super) fn count_times_from(&mut self, first_event: Nanos) {
        // Every field is named, so that a new list with spans in it cannot be forgotten here.
        let Self {
            findings,
            tracer,
            steps,
            critical_path,
            stragglers,
            absences,
            whole,
            steady,
            step_picture,
            memory,
            memory_picture,
            phases: _,
            graph_sampling: _,
            warnings: _,
            hang: _,
            saved_for: _,
            trend: _,
            latencies: _,
            counters: _,
            throughput: _,
            launch_delay: _,
            communication: _,
            collectives: _,
            ranks: _,
            processes: _,
            flame_graph: _,
            idle_flame_graph: _,
            overlay: _,
        } = self;
        let slow_steps = steps.iter_mut().flat_map(|steps| &mut steps.outliers);
        let spans = slow_steps
            .map(|step| &mut step.span)
            .chain(findings.iter_mut().chain(tracer).map(|finding| &mut finding.span))
            .chain(critical_path.iter_mut().map(|path| &mut path.span))
            .chain(stragglers.iter_mut().map(|straggler| &mut straggler.span))
            .chain(absences.iter_mut().map(|absence| &mut absence.span))
            .chain(step_picture.iter_mut().map(|picture| &mut picture.span))
            .chain(memory.iter_mut().map(|usage| &mut usage.span))
            .chain(memory_picture.iter_mut().map(|picture| &mut picture.span))
            .chain(whole.gaps.iter_mut().chain(&mut steady.gaps).map(|gap| &mut gap.span));
        for span in spans {
            span.count_from(first_event);
        }
    }
}
