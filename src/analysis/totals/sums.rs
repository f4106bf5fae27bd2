//! Work and synchronizations added up by name, range and stack: all that the totals need.
//! Any number of files fit in one, since a job's ranks mostly do the same.

use rustc_hash::FxHashMap;

use crate::analysis::tables::call_tree::{CallTree, Site};
use crate::analysis::tables::kinds::WorkType;
use crate::analysis::tables::range_tree::{Node, RangeTree};
use crate::analysis::tables::rows::{Tables, UNKNOWN_BYTES};
use crate::analysis::timeline::view::View;
use crate::analysis::timeline::worker::Worker;
use crate::analysis::totals::shapes::Inputs;
use crate::analysis::totals::syncs::SyncCost;
use crate::trace::activity::{Name, Nanos};

#[derive(Default)]
pub struct Digest {
    pub work_types: Vec<WorkType>,
    pub ranges: RangeTree,
    pub stacks: CallTree,
    pub sums: Sums,
    type_indexes: FxHashMap<WorkType, u32>,
}

/// Its indexes are those of one set of tables, or of a digest.
#[derive(Default)]
pub struct Sums {
    pub works: FxHashMap<WorkKey, Sum>,
    /// By the operator's name. These count its calls.
    pub shapes: FxHashMap<(Name, Inputs), Sum>,
    pub syncs: FxHashMap<SyncKey, SyncCost>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct WorkKey {
    pub work_type: u32,
    pub range: Node,
    pub stack: Site,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct SyncKey {
    pub function: Name,
    pub thread: Option<Name>,
    pub range: Node,
    pub stack: Site,
}

#[derive(Clone, Copy, Default)]
pub struct Sum {
    pub time: Nanos,
    pub count: u64,
    /// Of those whose size is known.
    pub bytes: Option<u64>,
}

impl Sum {
    #[inline]
    pub fn add(&mut self, other: Self) {
        self.time = self.time.saturating_add(other.time);
        self.count += other.count;
        if let Some(bytes) = other.bytes {
            self.bytes = Some(self.bytes.unwrap_or(0).saturating_add(bytes));
        }
    }
}

impl Sums {
    pub fn of(view: &View<'_>, workers: &[Worker<'_>]) -> Self {
        let (tables, mut sums) = (view.tables, Self::default());
        for work in view.works() {
            let key = WorkKey { work_type: work.work_type, range: work.range, stack: work.stack };
            let bytes = (work.bytes != UNKNOWN_BYTES).then_some(work.bytes);
            let sum = Sum { time: work.time.duration(), count: 1, bytes };
            sums.works.entry(key).or_default().add(sum);
        }
        let mut by_index = FxHashMap::<_, Sum>::default();
        for row in &tables.operator_works {
            let work = &tables.works[row.work as usize];
            if view.has(work) {
                let sum =
                    Sum { time: work.time.duration(), count: row.is_first.into(), bytes: None };
                by_index.entry((work.range, row.inputs)).or_default().add(sum);
            }
        }
        for ((range, inputs), sum) in by_index {
            let key = (tables.ranges.name(range).clone(), tables.inputs[inputs as usize].clone());
            sums.shapes.entry(key).or_default().add(sum);
        }
        for sync in workers.iter().filter(|worker| worker.is_main).flat_map(|worker| &worker.syncs)
        {
            let key = SyncKey {
                function: tables.call_type_of(sync.call).name.clone(),
                thread: tables.threads[sync.call.thread as usize].name.clone(),
                range: sync.call.range,
                stack: sync.call.stack,
            };
            let (blocked_ns, idle_after_ns) = (sync.time.duration(), sync.idle_after);
            sums.syncs.entry(key).or_default().add(SyncCost {
                count: 1,
                blocked_ns,
                idle_after_ns,
            });
        }
        sums
    }
}

impl Digest {
    /// `sums` are those of `tables`.
    pub fn add(&mut self, tables: &Tables, sums: Sums) {
        let (ranges, stacks) =
            (self.ranges.adopt(&tables.ranges), self.stacks.adopt(&tables.stacks));
        let types = Vec::from_iter(tables.work_types.iter().map(|work_type| {
            *self.type_indexes.entry(work_type.clone()).or_insert_with(|| {
                self.work_types.push(work_type.clone());
                self.work_types.len() as u32 - 1
            })
        }));
        for (WorkKey { work_type, range, stack }, sum) in sums.works {
            let (range, stack) = (ranges[range.index()], stacks[stack.index()]);
            let key = WorkKey { work_type: types[work_type as usize], range, stack };
            self.sums.works.entry(key).or_default().add(sum);
        }
        for (key, sum) in sums.shapes {
            self.sums.shapes.entry(key).or_default().add(sum);
        }
        for (key, cost) in sums.syncs {
            let (range, stack) = (ranges[key.range.index()], stacks[key.stack.index()]);
            self.sums.syncs.entry(SyncKey { range, stack, ..key }).or_default().add(cost);
        }
    }

    /// The work's sums, as a list of `len`.
    pub fn works_by(&self, len: usize, index_of: impl Fn(&WorkKey) -> usize) -> Vec<Sum> {
        let mut sums = vec![Sum::default(); len];
        self.sums.works.iter().for_each(|(key, &sum)| sums[index_of(key)].add(sum));
        sums
    }

    pub fn by_type(&self) -> impl Iterator<Item = (&WorkType, Sum)> {
        let sums = self.works_by(self.work_types.len(), |key| key.work_type as usize);
        self.work_types.iter().zip(sums).filter(|(_, sum)| sum.count > 0)
    }
}
