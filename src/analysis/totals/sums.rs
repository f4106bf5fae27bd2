//! Work, synchronizations and sampled idle time, added up by name, range and stack. That is all
//! that the totals need.
//!
//! The sums of any number of files fit in little memory, because a job's ranks mostly do the same.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;
use serde::Serialize;

use crate::analysis::kernels::metrics::sums::{FittedGpus, MetricSums};
use crate::analysis::kernels::operator_calls::{OperatorSum, operator_works};
use crate::analysis::statistics::add_saturating;
use crate::analysis::tables::call_tree::{CallTree, StackId};
use crate::analysis::tables::host_samples::SampleRow;
use crate::analysis::tables::index::Interner;
use crate::analysis::tables::kernel_classes::KernelClass;
use crate::analysis::tables::kinds::WorkType;
use crate::analysis::tables::operator_inputs::OperatorInputs;
use crate::analysis::tables::range_tree::{RangeNode, RangeTree};
use crate::analysis::tables::rows::{Tables, UNKNOWN_BYTES, WorkRow};
use crate::analysis::tables::weights::WeightedWork;
use crate::analysis::timeline::idle::{self, GapExplainer, IdleCause};
use crate::analysis::timeline::sampled_host::SampledHost;
use crate::analysis::timeline::view::View;
use crate::analysis::timeline::worker::Worker;
use crate::trace::activity::{Name, Nanos, Obstacle, state_name};

/// The sums of all inputs, with their own copies of the names and trees that the keys refer to.
#[derive(Default)]
pub struct JobSums {
    pub work_types: Interner<WorkType>,
    pub ranges: RangeTree,
    pub stacks: CallTree,
    pub sums: Sums,
    /// These leave start-up out.
    steady_sums: Sums,
}

/// Sums whose keys are indexes into one set of tables, or into a [`JobSums`].
#[derive(Clone, Default)]
pub struct Sums {
    pub works: FxHashMap<WorkKey, WorkSum>,
    /// The key is an operator's name and inputs.
    pub operator_calls: FxHashMap<(Name, OperatorInputs), OperatorSum>,
    pub metrics: MetricSums,
    pub syncs: FxHashMap<SyncKey, SyncCost>,
    /// This has the time in which the host was late, as far as it has samples.
    pub idle: FxHashMap<IdleKey, Nanos>,
}

/// Work is summed by its type, and by the range and stack from which it was launched.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct WorkKey {
    pub work_type: u32,
    pub range: RangeNode,
    pub stack: StackId,
    /// This follows from the other three.
    pub class: KernelClass,
}

/// Synchronizations are summed by their function, and by where it was called.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct SyncKey {
    pub function: Name,
    pub thread: Option<Name>,
    pub range: RangeNode,
    pub stack: StackId,
    /// This is the GPU that they waited for, if their process has several.
    pub gpu: Option<u32>,
}

/// Idle time is summed by what the sample of the late host shows.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct IdleKey {
    pub stack: StackId,
    pub obstacle: Option<Obstacle>,
    pub state: Option<&'static str>,
    pub system_call: Option<Name>,
}

/// Some kernels, copies or fills added up.
#[derive(Clone, Copy, Default)]
pub struct WorkSum {
    pub time: Nanos,
    pub count: u64,
    /// This adds up the work whose size is known.
    pub bytes: Option<u64>,
    /// This is true if some of the work is scaled up from sampled replays.
    pub is_estimate: bool,
}

/// Some synchronizations added up. The names of the fields are keys of `--json`.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct SyncCost {
    pub count: u64,
    pub blocked_ns: Nanos,
    pub idle_after_ns: Nanos,
}

impl WorkSum {
    #[inline]
    pub fn add(&mut self, other: Self) {
        self.time = self.time.saturating_add(other.time);
        self.count += other.count;
        self.is_estimate |= other.is_estimate;
        if let Some(bytes) = other.bytes {
            self.bytes = Some(self.bytes.unwrap_or(0).saturating_add(bytes));
        }
    }
}

impl SyncCost {
    pub fn add(&mut self, other: Self) {
        self.count += other.count;
        self.blocked_ns = self.blocked_ns.saturating_add(other.blocked_ns);
        self.idle_after_ns = self.idle_after_ns.saturating_add(other.idle_after_ns);
    }
}

impl Sums {
    pub fn of(view: &View<'_>, workers: &[Worker<'_>], fits: &FittedGpus) -> Self {
        let (tables, mut sums) = (view.tables, Self::default());
        for counted in view.weighted_works() {
            let WeightedWork { work, weight: count, is_estimate, .. } = counted;
            let WorkRow { work_type, range, stack, .. } = *work;
            let key = WorkKey { work_type, range, stack, class: tables.class_of(work) };
            let bytes =
                if work.bytes == UNKNOWN_BYTES { None } else { Some(counted.scale(work.bytes)) };
            let sum = WorkSum { time: counted.time(), count, bytes, is_estimate };
            sums.works.entry(key).or_default().add(sum);
        }
        sums.metrics = fits.sums(tables, view.weighted_works());
        sums.add_operator_calls(view);
        sums.add_idle_time(view);
        let syncs = workers.iter().flat_map(|worker| {
            worker.own_syncs().filter(|sync| view.is_call_in_scope(worker.process, sync.call))
        });
        for sync in syncs {
            let key = SyncKey {
                function: tables.call_type_of(sync.call).name.clone(),
                thread: tables.thread_of(sync.call).name.clone(),
                range: sync.call.range,
                stack: sync.stack,
                gpu: sync.gpu,
            };
            let cost = SyncCost {
                count: 1,
                blocked_ns: sync.time.duration(),
                idle_after_ns: sync.idle_after,
            };
            sums.syncs.entry(key).or_default().add(cost);
        }
        sums
    }

    /// Goes through the same gaps as the totals of each GPU do, so that the two agree.
    fn add_idle_time(&mut self, view: &View<'_>) {
        let tables = view.tables;
        if tables.processes.iter().all(|process| process.samples.is_empty()) {
            return;
        }
        let hosts =
            Vec::from_iter(tables.processes.iter().map(|row| SampledHost::new(tables, row)));
        let mut add = |sample: &SampleRow, time| {
            let key = IdleKey {
                stack: sample.stack,
                obstacle: sample.obstacle,
                state: sample.state.map(state_name),
                system_call: sample
                    .system_call
                    .map(|call| tables.system_calls[call as usize].clone()),
            };
            add_saturating(self.idle.entry(key).or_default(), time);
        };
        for gpu in view.gpus.iter() {
            let explainer = GapExplainer::new(view, gpu);
            for gap in idle::gaps_between_kernels(view, gpu) {
                let Some(launch) = gap.next.and_then(|next| tables.launch_of(next)) else {
                    continue;
                };
                let host = &hosts[tables.thread_of(launch).process];
                explainer.explain(gap, |time, cause| {
                    let IdleCause::HostLate(_) = cause else { return };
                    host.split(time, Some(launch.thread), |part, sample| {
                        if let Some(sample) = sample {
                            add(sample, part.duration());
                        }
                    });
                });
            }
        }
    }

    fn add_operator_calls(&mut self, view: &View<'_>) {
        let tables = view.tables;
        // Adding up by index first spares hashing the text of the inputs for each work.
        let mut by_index = FxHashMap::<_, OperatorSum>::default();
        for (row, work, sum) in operator_works(tables) {
            if view.is_in_scope(work) {
                by_index.entry((work.range, row.inputs)).or_default().add(sum);
            }
        }
        for ((range, inputs), sum) in by_index {
            let inputs = tables.operator_inputs[inputs as usize].clone();
            self.operator_calls
                .entry((tables.ranges.name(range).clone(), inputs))
                .or_default()
                .add(sum);
        }
    }
}

impl JobSums {
    /// Adds sums whose keys are indexes into `tables`.
    pub fn add(&mut self, tables: &Tables, sums: Sums, steady_sums: Sums) {
        let ranges = self.ranges.adopt(&tables.ranges);
        let stacks = self.stacks.adopt(&tables.stacks);
        let adopt_type =
            |work_type: &WorkType| self.work_types.insert_full(work_type.clone()).0 as u32;
        let types = Vec::from_iter(tables.work_types.iter().map(adopt_type));
        for (own, sums) in [(&mut self.sums, sums), (&mut self.steady_sums, steady_sums)] {
            own.metrics.add(sums.metrics);
            for (WorkKey { work_type, range, stack, class }, sum) in sums.works {
                let (range, stack) = (ranges[range.index()], stacks[stack.index()]);
                let key = WorkKey { work_type: types[work_type as usize], range, stack, class };
                own.works.entry(key).or_default().add(sum);
            }
            for (key, sum) in sums.operator_calls {
                own.operator_calls.entry(key).or_default().add(sum);
            }
            for (key, cost) in sums.syncs {
                let (range, stack) = (ranges[key.range.index()], stacks[key.stack.index()]);
                own.syncs.entry(SyncKey { range, stack, ..key }).or_default().add(cost);
            }
            for (key, time) in sums.idle {
                let key = IdleKey { stack: stacks[key.stack.index()], ..key };
                add_saturating(own.idle.entry(key).or_default(), time);
            }
        }
    }

    /// From now on, `sums` has only what came after start-up.
    pub fn leave_out_start_up(&mut self) {
        self.sums = std::mem::take(&mut self.steady_sums);
    }

    /// Adds the work up into a list of `len` sums, each at the index that `index_of` gives its key.
    pub fn works_by(&self, len: usize, index_of: impl Fn(&WorkKey) -> usize) -> Vec<WorkSum> {
        let mut sums = vec![WorkSum::default(); len];
        for (key, &sum) in &self.sums.works {
            sums[index_of(key)].add(sum);
        }
        sums
    }

    /// Returns each type of work that is in scope, with its sum.
    pub fn works_by_type(&self) -> impl Iterator<Item = (&WorkType, WorkSum)> {
        let sums = self.works_by(self.work_types.len(), |key| key.work_type as usize);
        self.work_types.iter().zip(sums).filter(|(_, sum)| sum.count > 0)
    }
}

/// Adds up the sums that share a name, and returns the `top` names with the most time.
pub fn longest_by_name<'a>(
    sums: impl Iterator<Item = (&'a Name, WorkSum)>,
    top: usize,
) -> Vec<(&'a Name, WorkSum)> {
    let mut by_name = FxHashMap::<_, WorkSum>::default();
    for (name, sum) in sums.filter(|(_, sum)| sum.count > 0) {
        by_name.entry(name).or_default().add(sum);
    }
    let mut longest = Vec::from_iter(by_name);
    longest.sort_unstable_by_key(|&(name, sum)| (Reverse(sum.time), name));
    longest.truncate(top);
    longest
}
