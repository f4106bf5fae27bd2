//! Turns the samples of a late host into blame: for what held it up, or for the code that it ran.

use super::sampled_host::SampledHost;
use super::suspect::Suspect;
use super::waste::{Blame, HostActivity, SampleEvidence, Waste};
use crate::analysis::tables::call_tree::StackId;
use crate::analysis::tables::host_samples::SampleRow;
use crate::analysis::tables::meanings::{Meaning, Meanings};
use crate::analysis::tables::range_tree::RangeNode;
use crate::analysis::tables::rows::{ProcessRow, Tables};
use crate::trace::activity::{Interval, Obstacle, ThreadState};

/// The first of these that a stack has names its activity. A checkpoint may import modules, and an
/// import reads files.
const ACTIVITIES: [(Meaning, HostActivity); 4] = [
    (Meaning::Checkpoint, HostActivity::SavingCheckpoint),
    (Meaning::Import, HostActivity::Importing),
    (Meaning::FileRead, HostActivity::ReadingFiles),
    (Meaning::Evaluation, HostActivity::Evaluating),
];

/// Explains the lateness of one process from its samples.
pub struct HostCode<'a> {
    tables: &'a Tables,
    samples: SampledHost<'a>,
    /// Most of the program runs under these meanings, as under an `import` of its own script, so
    /// they say nothing about a stall.
    everywhere: Meanings,
}

impl<'a> HostCode<'a> {
    pub fn new(tables: &'a Tables, process: &'a ProcessRow) -> Self {
        let mut everywhere = Meanings::default();
        if !process.samples.is_empty() {
            for meaning in [Meaning::Loading, Meaning::Import, Meaning::Evaluation] {
                let launches = || process.calls.iter().filter(|call| call.work.get().is_some());
                let under =
                    launches().filter(|call| tables.stacks.meanings(call.stack).has(meaning));
                if under.count() * 10 > launches().count() * 9 {
                    everywhere |= meaning.into();
                }
            }
        }
        Self { tables, samples: SampledHost::new(tables, process), everywhere }
    }

    /// Calls `visit` with each part of `time` in order, and with its blame if an obstacle held the
    /// host up then. `launcher` is the thread that was late.
    #[inline]
    pub fn split_by_obstacle(
        &self,
        time: Interval,
        launcher: Option<u32>,
        mut visit: impl FnMut(Interval, Option<Blame>),
    ) {
        // The time between obstacles is passed on whole, however many samples it has.
        let mut start = time.start;
        self.samples.split(time, launcher, |part, sample| {
            let Some((sample, obstacle)) = sample.and_then(|row| Some((row, row.obstacle?))) else {
                return;
            };
            if start < part.start {
                visit(Interval::new(start, part.start), None);
            }
            self.blame_obstacle(part, sample, obstacle, |part, blame| visit(part, Some(blame)));
            start = part.end;
        });
        if start < time.end {
            visit(Interval::new(start, time.end), None);
        }
    }

    /// A thread that waits for the GIL is not the one whose code takes the time, so the blame gets
    /// the stack of the GIL's holder.
    fn blame_obstacle(
        &self,
        time: Interval,
        sample: &SampleRow,
        obstacle: Obstacle,
        mut visit: impl FnMut(Interval, Blame),
    ) {
        let holder = sample.gil_holder.filter(|&holder| holder != sample.thread);
        let suspect = holder.map_or(Suspect::Sampled(RangeNode::ROOT), Suspect::GilHolder);
        let blame = |waste, stack| Blame {
            stack,
            sample: Some(self.evidence(sample, stack)),
            ..Blame::on_host(waste, suspect)
        };
        // A compiler's garbage and its helper threads would not be there without the compilation.
        let compiles = self.meanings(sample.stack).has(Meaning::Compilation);
        let waste = match obstacle {
            Obstacle::NoCpu => return visit(time, blame(Waste::CpuStarved, StackId::ROOT)),
            _ if compiles => {
                let suspect = Suspect::Sampled(RangeNode::ROOT);
                return visit(time, Blame { suspect, ..blame(Waste::Compilation, sample.stack) });
            }
            Obstacle::GarbageCollection if holder.is_none() => {
                return visit(time, blame(Waste::GarbageCollection, sample.stack));
            }
            Obstacle::GarbageCollection => Waste::GarbageCollection,
            Obstacle::Gil => Waste::Gil,
        };
        self.samples.split_thread(holder, time, |part, of_holder| {
            visit(part, blame(waste, of_holder.map_or(StackId::ROOT, |sample| sample.stack)));
        });
    }

    /// Calls `visit` with each part of `time`, which is a stall or a wait for input, and with
    /// `blame` made more exact by the sample of that part.
    pub fn split_by_code(
        &self,
        time: Interval,
        launcher: Option<u32>,
        blame: Blame,
        mut visit: impl FnMut(Interval, Blame),
    ) {
        self.samples.split(time, launcher, |part, sample| {
            visit(part, sample.map_or(blame, |sample| self.with_sample(blame, sample)));
        });
    }

    fn with_sample(&self, mut blame: Blame, sample: &SampleRow) -> Blame {
        // A traced call that could explain the stall is its suspect already. Any other is much
        // longer than the stall, and has no line that ran.
        if sample.is_traced_call && matches!(blame.suspect, Suspect::Unrecorded(_)) {
            return blame;
        }
        blame.sample = Some(self.evidence(sample, sample.stack));
        if sample.stack == StackId::ROOT {
            return blame;
        }
        (blame.stack, blame.stack_before) = (sample.stack, StackId::ROOT);
        if let Suspect::Unrecorded(range) = blame.suspect {
            blame.suspect = Suspect::Sampled(range);
        }
        if blame.waste == Waste::HostStall {
            blame.waste = Waste::of_stall(self.meanings(sample.stack));
        }
        blame
    }

    fn meanings(&self, stack: StackId) -> Meanings {
        self.tables.stacks.meanings(stack).without(self.everywhere)
    }

    fn evidence(&self, sample: &SampleRow, stack: StackId) -> SampleEvidence {
        let meanings = self.meanings(stack);
        let by_stack = ACTIVITIES.into_iter().find(|&(meaning, _)| meanings.has(meaning));
        let call = sample.system_call.map(|call| &*self.tables.system_calls[call as usize]);
        // A thread that merely sleeps in `read` may be reading a pipe or a socket.
        let reads_disk = sample.state == Some(ThreadState::InIo)
            && matches!(call, Some("read" | "readv" | "pread64" | "preadv"));
        let by_state = if reads_disk { Some(HostActivity::ReadingFiles) } else { None };
        SampleEvidence {
            has_stack: stack != StackId::ROOT,
            activity: by_stack.map(|(_, activity)| activity).or(by_state),
            state: sample.state,
            system_call: sample.system_call,
            is_throttled: sample.is_throttled,
        }
    }
}
