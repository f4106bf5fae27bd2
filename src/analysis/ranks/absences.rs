//! Finds collectives that some ranks entered and others never reached.
//!
//! Recordings do not all end at the same moment, so a kernel that is missing means nothing by
//! itself. It does mean something if the other ranks hung in theirs.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::matching::Matches;
use super::rank::{MIN_HANG, RankKernel, serialize_operation};
use crate::analysis::statistics::quantile;
use crate::analysis::tables::call_tree::SourceLine;
use crate::analysis::time_span::TimeSpan;
use crate::analysis::timeline::worker::WorkerId;
use crate::trace::activity::{Name, Nanos, Operation};

/// A kernel may hang and still finish, as when a watchdog aborts it. It counts as hung if it took
/// this many times the 90th percentile of the earlier kernels on its communicator.
const HANG_FACTOR: Nanos = 10;

/// A collective in which some ranks hung. The names of the fields are keys of `--json`.
#[derive(Debug, Serialize)]
pub struct Absence {
    pub communicator: Name,
    #[serde(serialize_with = "serialize_operation")]
    pub operation: Operation,
    pub bytes: Option<u64>,
    pub sequence: Option<u64>,
    /// At least one rank is absent.
    pub absent: Vec<AbsentRank>,
    /// This many ranks entered the collective. The remaining fields describe one of them.
    pub entered: usize,
    #[serde(flatten)]
    pub worker: WorkerId,
    pub source: Option<SourceLine>,
    /// The time of that rank's kernel, which lasts 0 if its end was not recorded.
    #[serde(flatten)]
    pub span: TimeSpan,
}

/// A rank that never reached a collective.
#[derive(Debug, Serialize)]
pub struct AbsentRank {
    #[serde(flatten)]
    pub worker: WorkerId,
    pub last_call: String,
    pub source: Option<SourceLine>,
    /// This is true if the rank hung in another collective, and so may only be waiting itself.
    pub hangs_elsewhere: bool,
}

/// The kernels of one communicator, by the index of their rank.
type KernelsByRank<'a> = BTreeMap<usize, Vec<&'a RankKernel>>;

/// Returns at most one absence for each communicator. The likely causes come first: those with an
/// absent rank that does not hang anywhere itself.
pub fn find_absences(matches: &Matches) -> Vec<Absence> {
    let mut communicators = BTreeMap::<&Name, KernelsByRank<'_>>::new();
    for (index, rank) in matches.ranks.iter().enumerate() {
        for kernel in &rank.kernels {
            if let Some(communicator) = &kernel.description.communicator
                && kernel.collective.get().is_some()
                && !kernel.is_on_host
                && !kernel.description.operation.is_point_to_point()
            {
                communicators
                    .entry(communicator)
                    .or_default()
                    .entry(index)
                    .or_default()
                    .push(kernel);
            }
        }
    }
    let ranks = matches.ranks.iter().enumerate();
    let index_by_number =
        BTreeMap::from_iter(ranks.filter_map(|(index, rank)| Some((rank.id.rank?, index))));
    let hangs = Vec::from_iter(communicators.iter().filter_map(|(&communicator, kernels)| {
        let expected = expected_ranks(matches, kernels, &index_by_number);
        let (rank, kernel) = first_hang(matches, kernels, expected.len())?;
        Some((communicator, expected, rank, kernel, matches.collective_of(kernel)?))
    }));
    let hung_ranks =
        BTreeSet::from_iter(hangs.iter().flat_map(|(.., collective)| collective.rank_indexes()));

    let mut absences = Vec::new();
    for (communicator, expected, rank, kernel, collective) in hangs {
        let entered = BTreeSet::from_iter(collective.rank_indexes());
        // A rank whose kernels could not be lined up with the others' may well have entered.
        let is_aligned = |index: &&usize| !matches.unaligned.contains(&matches.ranks[**index].id);
        let absent = expected.difference(&entered).filter(is_aligned);
        let mut absent = Vec::from_iter(absent.map(|index| {
            let (call, source) = matches.ranks[*index].last_call.clone().unzip();
            AbsentRank {
                worker: matches.ranks[*index].id,
                last_call: call.map(|call| call.in_words()).unwrap_or_default(),
                source: source.flatten(),
                hangs_elsewhere: hung_ranks.contains(index),
            }
        }));
        if absent.is_empty() {
            continue;
        }
        absent.sort_by_key(|rank| (rank.hangs_elsewhere, rank.worker));
        absences.push(Absence {
            communicator: communicator.clone(),
            operation: kernel.description.operation,
            bytes: kernel.description.bytes,
            sequence: collective.sequence,
            absent,
            entered: collective.rank_count(),
            worker: matches.ranks[rank].id,
            source: kernel.source.as_deref().cloned(),
            span: TimeSpan::new(kernel.time),
        });
    }
    absences.sort_by_key(|absence| absence.absent[0].hangs_elsewhere);
    absences
}

/// Returns the indexes of the ranks that belong to a communicator. Those are the ranks that were
/// seen on it, or all ranks if it is as large as the job.
fn expected_ranks(
    matches: &Matches,
    kernels: &KernelsByRank<'_>,
    index_by_number: &BTreeMap<u32, usize>,
) -> BTreeSet<usize> {
    let size = kernels.values().flatten().find_map(|kernel| kernel.description.group_size);
    let is_whole_job = size == Some(index_by_number.len() as u32);
    let mut unseen = if is_whole_job { index_by_number.clone() } else { BTreeMap::new() };
    // A rank that has several files is expected only once, in its last.
    let (mut expected, mut last_files) = (BTreeSet::new(), BTreeMap::new());
    for (&index, kernels) in kernels {
        if let Some(number) = matches.ranks[index].id.rank {
            unseen.remove(&number);
            last_files.insert((number, kernels[0].description.group_rank), index);
        } else {
            expected.insert(index);
        }
    }
    expected.extend(last_files.into_values().chain(unseen.into_values()));
    expected
}

/// Finds the first hung collective after the last one that every rank entered. Returns the index of
/// the rank that hung in it for the longest, and that rank's kernel.
fn first_hang<'a>(
    matches: &Matches,
    kernels: &KernelsByRank<'a>,
    expected_count: usize,
) -> Option<(usize, &'a RankKernel)> {
    let had_all_ranks = |kernel: &&RankKernel| {
        matches
            .collective_of(kernel)
            .is_some_and(|collective| collective.rank_count() >= expected_count)
    };
    let hangs = kernels.iter().filter_map(|(&rank, kernels)| {
        let complete = kernels.iter().rposition(had_all_ranks).map_or(0, |last| last + 1);
        let (before, after) = kernels.split_at(complete);
        let usual_maximum = quantile(before.iter().map(|kernel| kernel.time.duration()), 0.9);
        let has_hung = |kernel: &&RankKernel| {
            let duration = kernel.time.duration();
            if kernel.is_finished {
                duration >= MIN_HANG && !before.is_empty() && duration / HANG_FACTOR > usual_maximum
            } else {
                // An unfinished kernel with no duration is one of which only the launch was
                // recorded.
                duration == 0 || duration >= MIN_HANG
            }
        };
        Some((rank, after.iter().copied().find(has_hung)?))
    });
    hangs.max_by_key(|(_, kernel)| kernel.time.duration())
}
