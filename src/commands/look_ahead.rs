//! An extra pass over all inputs, for what no single record can say: when the first event was,
//! which file has which ranks, who came last to each collective, and how far apart the hosts'
//! clocks are.
//!
//! It keeps only the collectives in memory, and runs only when one of those answers is needed.

use anyhow::Result;
use indexmap::IndexSet;
use indicatif::ProgressBar;

use crate::analysis::{ClockCorrection, CollectiveScan, Matcher, Matches, clock_corrections};
use crate::read::{self, LoadedFile, Plan, ReadOptions, Reader};
use crate::trace::activity::{Interval, Nanos, Process};
use crate::trace::correlate::{Anchor, Item, RecordingId, Recordings};

/// Times are compared across files, so all are on the wall clock, as they are in a new trace.
const OPTIONS: ReadOptions<'_> = ReadOptions {
    has_several_files: true,
    is_for_new_trace: false,
    keeps_clock: false,
    clock_corrections: &[],
};

/// What the pass found.
pub struct LookAhead {
    /// There is an item for each entry of the plan.
    files: Vec<FileFacts>,
    /// Each clock is named after its host, or after its file if that names no single host.
    pub clock_names: Vec<String>,
    /// This is empty until the clocks have been aligned, and then has an item for each clock.
    pub corrections: Vec<Option<ClockCorrection>>,
    pub matches: Matches,
}

#[derive(Clone, Default)]
struct FileFacts {
    processes: Vec<Process>,
    extent: Option<Interval>,
    clock: usize,
}

/// Takes the records of one group of files.
#[derive(Default)]
struct GroupScan {
    /// This is the index of the entry that is being read.
    entry: usize,
    /// This has the index of the entry from which each recording came.
    entry_of_recording: Vec<usize>,
    /// This has the time that each recording covers so far.
    extents: Vec<Option<Interval>>,
    collectives: CollectiveScan,
}

impl LookAhead {
    /// Reads every file of the plan, none of which may be a pipe.
    pub fn from_disk(plan: &Plan) -> Result<Self> {
        let scan_group = |reader: &mut Reader<'_>, group: &[usize]| {
            let mut scan = GroupScan::default();
            reader.read_group(&plan.entries, group, &mut scan)?;
            Ok(scan)
        };
        let mut scans = Vec::new();
        let keep = |batch: Vec<GroupScan>| {
            scans.extend(batch);
            Ok(())
        };
        read::read_side_by_side(
            plan,
            OPTIONS,
            &read::progress_bar(plan.total_size())?,
            scan_group,
            keep,
        )?;
        Ok(Self::new(plan, scans))
    }

    /// Goes through the groups of the plan, whose files are all held in memory.
    pub fn from_memory(plan: &Plan, groups: &[Vec<LoadedFile<'_>>]) -> Result<Self> {
        let (progress, mut scan) = (ProgressBar::hidden(), GroupScan::default());
        let mut reader = Reader::new(OPTIONS, &progress);
        for group in groups {
            reader.read_loaded(group.iter().map(Ok), &mut scan)?;
        }
        Ok(Self::new(plan, vec![scan]))
    }

    fn new(plan: &Plan, mut scans: Vec<GroupScan>) -> Self {
        let mut files = vec![FileFacts::default(); plan.entries.len()];
        for scan in &mut scans {
            let processes = scan.collectives.correct_ranks(&scan.extents);
            for (recording, process) in processes.iter().enumerate() {
                let file = &mut files[scan.entry_of_recording[recording]];
                file.processes.push(process.clone());
                if let Some(extent) = scan.extents[recording] {
                    extent.widen(&mut file.extent);
                }
            }
        }
        let mut clock_names = IndexSet::new();
        for (file, entry) in files.iter_mut().zip(&plan.entries) {
            // A file that was skipped as a copy has no processes, and needs no clock.
            if !file.processes.is_empty() {
                let host = single_host(&file.processes).map(|host| format!("host {host}"));
                file.clock = clock_names
                    .insert_full(host.unwrap_or_else(|| entry.path().display().to_string()))
                    .0;
            }
        }
        let mut matcher = Matcher::default();
        for scan in scans {
            let mut ranks = Vec::from_iter(scan.collectives.into_ranks());
            // The windows of a rank may have been read in any order.
            ranks.sort_by_key(|(_, rank)| {
                (rank.id.rank, rank.kernels.first().map(|kernel| kernel.time.start))
            });
            for (recording, mut rank) in ranks {
                rank.clock = files[scan.entry_of_recording[recording.0]].clock;
                matcher.add(rank);
            }
        }
        Self {
            files,
            clock_names: clock_names.into_iter().collect(),
            corrections: Vec::new(),
            matches: matcher.finish(),
        }
    }

    pub fn align_clocks(&mut self) {
        self.corrections = clock_corrections(&self.matches, self.clock_names.len());
    }

    /// Returns the nanoseconds that are to be added to the times of a clock.
    pub fn correction_of_clock(&self, clock: usize) -> i64 {
        self.corrections.get(clock).copied().flatten().map_or(0, |correction| correction.nanos)
    }

    /// Returns the same for each entry of the plan.
    pub fn corrections_by_entry(&self) -> Vec<i64> {
        self.files.iter().map(|file| self.correction_of_clock(file.clock)).collect()
    }

    /// Returns the process of each of an entry's recordings in order, with its rank corrected.
    pub fn processes_of_entry(&self, index: usize) -> &[Process] {
        &self.files[index].processes
    }

    pub fn ranks_of_entry(&self, index: usize) -> impl Iterator<Item = u32> {
        self.processes_of_entry(index).iter().filter_map(|process| process.rank)
    }

    /// Returns the corrected time of the first event of all files.
    pub fn first_event(&self) -> Option<Nanos> {
        let start = |file: &FileFacts| {
            Some(file.extent?.start.saturating_add_signed(self.correction_of_clock(file.clock)))
        };
        self.files.iter().filter_map(start).min()
    }
}

/// Returns the host that some processes name, unless they name several.
fn single_host(processes: &[Process]) -> Option<&str> {
    let mut hosts = processes.iter().filter_map(|process| process.host.as_deref());
    let first = hosts.next()?;
    if hosts.all(|host| host == first) { Some(first) } else { None }
}

impl Recordings for GroupScan {
    fn begin_input(&mut self, index: usize) {
        self.entry = index;
    }

    fn open(&mut self, process: Process) -> RecordingId {
        self.entry_of_recording.push(self.entry);
        self.extents.push(None);
        self.collectives.open(process)
    }

    fn emit(&mut self, recording: RecordingId, item: Item<'_>) -> Option<Anchor> {
        if item.is_program_activity() {
            item.time().widen(&mut self.extents[recording.0]);
        }
        self.collectives.emit(recording, item)
    }
}
