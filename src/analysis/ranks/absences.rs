//! Collectives that some ranks entered and others never reached.
//!
//! Recordings do not all end at one moment, so a kernel that is missing means nothing by itself.
//! It does if the others hung in theirs.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use crate::analysis::findings::wasted_time::Moment;
use crate::analysis::ranks::matching::{Settled, Visit};
use crate::analysis::tables::call_tree::Source;
use crate::analysis::timeline::steps::quantile;
use crate::analysis::timeline::worker::WorkerId;
use crate::trace::activity::{MILLISECOND, Name, Nanos};

pub const LEAST_HANG: Nanos = 100 * MILLISECOND;
/// A kernel that ended, as when a watchdog aborts it, hung if it took this many times what is long
/// for its communicator.
const HANG_FACTOR: Nanos = 10;

#[derive(Debug, Serialize)]
pub struct Absence {
    pub communicator: Name,
    pub operation: &'static str,
    pub bytes: Option<u64>,
    pub sequence: Option<u64>,
    pub absent: Vec<Absentee>,
    /// How many ranks entered it.
    pub entered: usize,
    /// One of those, with its line and its kernel. That lasts 0 if no end was recorded.
    #[serde(flatten)]
    pub worker: WorkerId,
    pub source: Option<Source>,
    #[serde(flatten)]
    pub place: Moment,
}

#[derive(Debug, Serialize)]
pub struct Absentee {
    #[serde(flatten)]
    pub worker: WorkerId,
    pub last_call: String,
    pub source: Option<Source>,
    /// Whether it hung in another collective, and so may only be waiting itself.
    pub hangs_elsewhere: bool,
}

/// At most one for each communicator. Those come first in which an absent rank hangs nowhere itself.
pub fn absences(settled: &Settled) -> Vec<Absence> {
    // By communicator, and by member.
    let mut rosters = BTreeMap::<&Name, BTreeMap<usize, Vec<&Visit>>>::new();
    for (index, member) in settled.members.iter().enumerate() {
        let paired = member.visits.iter().filter(|visit| visit.meeting.get().is_some());
        for visit in paired.filter(|visit| !visit.kind.operation.is_point_to_point()) {
            let Some(communicator) = &visit.kind.communicator else { continue };
            rosters.entry(communicator).or_default().entry(index).or_default().push(visit);
        }
    }
    let hangs = Vec::from_iter(rosters.iter().filter_map(|(&communicator, roster)| {
        let expected = expected(settled, roster);
        let (member, visit) = first_hang(settled, roster, expected.len())?;
        Some((communicator, expected, member, visit, settled.meeting_of(visit)?))
    }));
    let hanging = hangs.iter().flat_map(|(.., meeting)| meeting.attendees().map(|it| it.0));
    let hanging = BTreeSet::from_iter(hanging);

    let mut absences = Vec::new();
    for (communicator, mut absent, member, visit, meeting) in hangs {
        meeting.attendees().for_each(|(member, _)| _ = absent.remove(&member));
        let mut absent = Vec::from_iter(absent.into_iter().map(|index| {
            let (last_call, source) = settled.members[index].last_call.clone();
            let (worker, hangs_elsewhere) = (settled.members[index].id, hanging.contains(&index));
            Absentee { worker, last_call, source, hangs_elsewhere }
        }));
        absent.sort_by_key(|it| (it.hangs_elsewhere, it.worker));
        absences.push(Absence {
            communicator: communicator.clone(),
            operation: visit.kind.operation.name(),
            bytes: visit.kind.bytes,
            sequence: meeting.sequence,
            absent,
            entered: meeting.len(),
            worker: settled.members[member].id,
            source: visit.source.as_deref().cloned(),
            place: Moment::new(visit.time),
        });
    }
    absences.retain(|it| !it.absent.is_empty());
    absences.sort_by_key(|it| it.absent[0].hangs_elsewhere);
    absences
}

/// The members that were seen on the communicator. If it is as large as the job, all ranks.
fn expected(settled: &Settled, roster: &BTreeMap<usize, Vec<&Visit>>) -> BTreeSet<usize> {
    let rank = |member: usize| settled.members[member].id.rank;
    let all =
        BTreeMap::from_iter((0..settled.members.len()).filter_map(|it| Some((rank(it)?, it))));
    let size = roster.values().flatten().find_map(|visit| visit.kind.group_size);
    let mut unseen = if size == Some(all.len() as u32) { all } else { BTreeMap::new() };
    // A rank that has several files is expected once, in its last.
    let (mut expected, mut ranks) = (BTreeSet::new(), BTreeMap::new());
    for (&member, visits) in roster {
        match rank(member) {
            Some(rank) => {
                unseen.remove(&rank);
                ranks.insert((rank, visits[0].kind.group_rank), member);
            }
            None => _ = expected.insert(member),
        }
    }
    expected.extend(ranks.into_values().chain(unseen.into_values()));
    expected
}

/// The first that hung after the last meeting to which all had come, for the member with the longest.
fn first_hang<'a>(
    settled: &Settled,
    roster: &BTreeMap<usize, Vec<&'a Visit>>,
    expected: usize,
) -> Option<(usize, &'a Visit)> {
    let is_full = |visit: &Visit| settled.meeting_of(visit).is_some_and(|it| it.len() >= expected);
    let of_member = roster.iter().filter_map(|(&member, visits)| {
        let (before, after) =
            visits.split_at(visits.iter().rposition(|it| is_full(it)).map_or(0, |it| it + 1));
        let long = quantile(before.iter().map(|visit| visit.time.duration()), 0.9);
        let hung = |visit: &&Visit| match (visit.is_finished, visit.time.duration()) {
            // Only its launch was recorded.
            (false, 0) => true,
            (false, length) => length >= LEAST_HANG,
            (true, length) => {
                length >= LEAST_HANG && !before.is_empty() && length / HANG_FACTOR > long
            }
        };
        Some((member, after.iter().copied().find(hung)?))
    });
    of_member.max_by_key(|(_, visit)| visit.time.duration())
}
