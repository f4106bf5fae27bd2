//! Pairs the ranks' kernels. A meeting is one collective, and a visit is one rank's kernel for it.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::analysis::ranks::step_breakdown::Habits;
use crate::analysis::tables::call_tree::Source;
use crate::analysis::tables::collectives::{Noted, Number};
use crate::analysis::tables::rows::Link;
use crate::analysis::timeline::worker::WorkerId;
use crate::trace::activity::{Collective, Interval, Name, Nanos, Operation};

/// What is kept of one process on one GPU once its tables are gone.
#[derive(Default)]
pub struct Member {
    pub id: WorkerId,
    /// Members with the same one share a clock.
    pub clock: usize,
    /// In the order of their launches.
    pub visits: Vec<Visit>,
    /// Those of `visits`, until they are paired.
    numbers: Vec<Number>,
    /// None if it is not asked about.
    pub pace: Option<Pace>,
    pub habits: Habits,
    /// Its process's last call in words, and that call's line.
    pub last_call: (String, Option<Source>),
}

#[derive(Clone, Copy)]
pub struct Pace {
    pub has_steps: bool,
    pub steps: usize,
    pub warm_up: usize,
    /// The mean of all steady steps, the slow ones too.
    pub step_ns: Nanos,
}

pub struct Visit {
    pub kind: Arc<Collective>,
    pub time: Interval,
    /// For how much of it no kernel computed.
    pub exposed: Nanos,
    /// Kept only for one that may have hung.
    pub source: Option<Box<Source>>,
    pub step: Link,
    pub meeting: Link,
    pub is_finished: bool,
    pub is_asked_about: bool,
}

#[derive(Default)]
pub struct Meeting {
    /// The indexes of a member and of its visit.
    attendees: SmallVec<[(u32, u32); 2]>,
    pub sequence: Option<u64>,
    /// Set if several ranks came, and all finished: the shortest visit, and whose it was.
    pub last: Option<(Nanos, u32)>,
}

#[derive(PartialEq, Eq, Hash)]
struct Key {
    communicator: Name,
    operation: Operation,
    /// The sender and the receiver of a message.
    ends: Option<(u32, u32)>,
    number: Number,
}

#[derive(Default)]
pub struct Meetings {
    settled: Settled,
    indexes: FxHashMap<Key, usize>,
    /// For files with no numbers: how many collectives each rank has had on each communicator.
    counts: FxHashMap<(Result<u32, usize>, Name), u64>,
}

#[derive(Default)]
pub struct Settled {
    pub members: Vec<Member>,
    pub meetings: Vec<Meeting>,
}

impl Member {
    /// Returns the visit, for the caller to say more of it.
    pub fn visit(
        &mut self,
        Noted { kind, number, is_finished }: Noted,
        time: Interval,
    ) -> &mut Visit {
        let (step, meeting) = Default::default();
        self.numbers.push(number);
        self.visits.push(Visit {
            kind,
            time,
            exposed: 0,
            source: None,
            step,
            meeting,
            is_finished,
            is_asked_about: false,
        });
        let latest = self.visits.len() - 1;
        &mut self.visits[latest]
    }
}

impl Meetings {
    pub fn add(&mut self, mut member: Member) {
        let index = self.settled.members.len();
        let (numbers, rank) = (std::mem::take(&mut member.numbers), member.id.rank.ok_or(index));
        for (place, (visit, number)) in member.visits.iter_mut().zip(numbers).enumerate() {
            let Some(key) = self.key(&visit.kind, number, rank) else { continue };
            let meetings = &mut self.settled.meetings;
            let meeting = *self.indexes.entry(key).or_insert_with(|| {
                meetings.push(Meeting { sequence: number.sequence, ..Meeting::default() });
                meetings.len() - 1
            });
            meetings[meeting].attendees.push((index as u32, place as u32));
            visit.meeting = Link::to(meeting);
        }
        member.visits.shrink_to_fit();
        self.settled.members.push(member);
    }

    /// None for a kernel that cannot be paired.
    fn key(
        &mut self,
        kind: &Collective,
        mut number: Number,
        rank: Result<u32, usize>,
    ) -> Option<Key> {
        let communicator = kind.communicator.clone()?;
        let (operation, ends) = match (kind.operation, kind.group_rank.zip(kind.peer)) {
            (operation, _) if !operation.is_point_to_point() => (operation, None),
            (Operation::Send, Some((own, peer))) => (Operation::Send, Some((own, peer))),
            (Operation::Receive, Some((own, peer))) => (Operation::Send, Some((peer, own))),
            (_, Some((own, peer))) => (Operation::Send, Some((own.min(peer), own.max(peer)))),
            (_, None) => return None,
        };
        if number.sequence.is_none() {
            // One without a size is the rest of a group that was too large for one kernel.
            kind.bytes.filter(|_| ends.is_none())?;
            let count = self.counts.entry((rank, communicator.clone())).or_default();
            number.sequence = Some(std::mem::replace(count, *count + 1));
        }
        Some(Key { communicator, operation, ends, number })
    }

    pub fn settle(self) -> Settled {
        let mut settled = self.settled;
        for index in 0..settled.meetings.len() {
            let meeting = &settled.meetings[index];
            let visits = || settled.visits(meeting);
            // With more visits than ranks, two runs have been mixed up.
            let is_sound = |(_, visit): (usize, &Visit)| {
                visit.is_finished
                    && visit.kind.group_size.is_none_or(|it| meeting.len() <= it as usize)
            };
            let shortest = visits().map(|(member, it)| (it.time.duration(), member as u32)).min();
            settled.meetings[index].last =
                shortest.filter(|_| meeting.len() > 1 && visits().all(is_sound));
        }
        settled
    }
}

impl Meeting {
    pub fn len(&self) -> usize {
        self.attendees.len()
    }

    /// The indexes of each member and of its visit.
    pub fn attendees(&self) -> impl Iterator<Item = (usize, usize)> {
        self.attendees.iter().map(|&(member, visit)| (member as usize, visit as usize))
    }
}

impl Settled {
    /// Each with the index of its member.
    pub fn visits<'a>(&'a self, meeting: &'a Meeting) -> impl Iterator<Item = (usize, &'a Visit)> {
        meeting.attendees().map(|(member, visit)| (member, &self.members[member].visits[visit]))
    }

    pub fn meeting_of(&self, visit: &Visit) -> Option<&Meeting> {
        Some(&self.meetings[visit.meeting.get()?])
    }

    /// For how long `visit` waited for the last rank, and that one's index. None if it is not paired.
    pub fn wait(&self, visit: &Visit) -> Option<(Nanos, usize)> {
        let (shortest, member) = self.meeting_of(visit)?.last?;
        Some((visit.time.duration() - shortest, member as usize))
    }
}
