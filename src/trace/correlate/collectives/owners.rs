//! Divides the launches of a group among its communicators and its ranks.
//!
//! The library launches one communicator after another. The ranks of a communicator take turns, each
//! on its own GPU and in one stream, and a rank may need several turns. Where the launches can be
//! divided in more than one way, these functions return `None` and do not guess.

use rustc_hash::FxHashMap;

use super::launch::Launch;
use crate::trace::activity::CollectiveRequest;

pub type Launches<'a> = Vec<&'a Launch>;

/// One rank's requests, and the launches that carry them out.
pub struct RankShare<'a> {
    pub requests: Vec<CollectiveRequest>,
    pub launches: Launches<'a>,
}

/// Returns the launches of each communicator. `communicators` has the requests of each, in the order
/// of their launches.
pub fn by_communicator<'a>(
    communicators: &[&[CollectiveRequest]],
    launches: &[&'a Launch],
) -> Option<Vec<Launches<'a>>> {
    // Where calls name no rank, a thread is taken to drive either one rank or all of the process's.
    let ranks_per_thread = [|_: &CollectiveRequest| 1, local_rank_count];
    let divisions = [Some(turns(launches)), grouped_by(launches, Launch::stream)];
    for division in divisions.iter().flatten() {
        for unnamed in ranks_per_thread {
            let counts = communicators.iter().map(|requests| rank_count(requests, unnamed));
            if counts.clone().sum::<usize>() == division.len() {
                let mut ranks = division.iter();
                let take = |count| ranks.by_ref().take(count).flatten().copied().collect();
                return Some(counts.map(take).collect());
            }
        }
    }
    None
}

/// Divides the requests and the launches of one communicator among its ranks.
pub fn by_rank<'a>(
    requests: &[CollectiveRequest],
    launches: &[&'a Launch],
) -> Option<Vec<RankShare<'a>>> {
    let named = named_ranks(requests);
    let unnamed = Vec::from_iter(live(requests).filter(|request| request.rank.is_none()));
    let is_one_rank = named.len() + unnamed.len() == 1;
    let lanes = if is_one_rank || launches.len() == 1 {
        vec![launches.to_vec()]
    } else {
        grouped_by(launches, |launch| Some(launch.work()?.device)).or_else(|| {
            let turns = turns(launches);
            if turns.len() == rank_count(requests, local_rank_count) { Some(turns) } else { None }
        })?
    };
    let ranks = ranks_of(&lanes, &requests[0], &named, !unnamed.is_empty())?;
    let common_share = equal_share(&unnamed, lanes.len())?;
    let shares = ranks.into_iter().zip(&lanes).map(|(rank, launches)| {
        let own = live(requests).filter(|request| rank.is_some() && request.rank == rank);
        let all = own.chain(common_share.iter().copied());
        let mut share = Vec::from_iter(all.map(|it| CollectiveRequest { rank, ..it.clone() }));
        renumber(&mut share, requests, lanes.len());
        RankShare { requests: share, launches: launches.clone() }
    });
    Some(shares.collect())
}

/// Returns the requests that the library does not discard.
pub fn live(requests: &[CollectiveRequest]) -> impl Iterator<Item = &CollectiveRequest> + Clone {
    requests.iter().filter(|request| !request.is_discarded())
}

fn named_ranks(requests: &[CollectiveRequest]) -> Vec<u32> {
    let mut ranks = Vec::from_iter(live(requests).filter_map(|request| request.rank));
    ranks.dedup();
    ranks
}

fn local_rank_count(request: &CollectiveRequest) -> usize {
    request.local_ranks.as_ref().map_or(1, |ranks| ranks.len())
}

/// Returns how many ranks made `requests`. `unnamed` gives the answer if a request names no rank.
fn rank_count(requests: &[CollectiveRequest], unnamed: fn(&CollectiveRequest) -> usize) -> usize {
    let without_rank = live(requests).find(|request| request.rank.is_none());
    without_rank.map_or(0, unnamed).max(named_ranks(requests).len())
}

/// Cuts `launches` into turns. A turn is one kernel, or the copies that follow each other on a stream.
fn turns<'a>(launches: &[&'a Launch]) -> Vec<Launches<'a>> {
    let is_same_turn = |one: &&Launch, next: &&Launch| {
        one.is_copy() && next.is_copy() && one.stream() == next.stream()
    };
    launches.chunk_by(is_same_turn).map(<[_]>::to_vec).collect()
}

/// Returns the launches that have each key, in the order of the first of each. Returns `None` if
/// some launch has no key.
fn grouped_by<'a, K: PartialEq>(
    launches: &[&'a Launch],
    key: impl Fn(&Launch) -> Option<K>,
) -> Option<Vec<Launches<'a>>> {
    let mut groups = Vec::<Launches<'a>>::new();
    for &launch in launches {
        let own_key = Some(key(launch)?);
        match groups.iter_mut().find(|group| key(group[0]) == own_key) {
            Some(group) => group.push(launch),
            None => groups.push(vec![launch]),
        }
    }
    Some(groups)
}

/// Returns the rank that each of `lanes` belongs to. Their GPUs decide if they can, and otherwise
/// their order does. `named` has the ranks that the requests name, in the order of their launches.
fn ranks_of(
    lanes: &[Launches<'_>],
    request: &CollectiveRequest,
    named: &[u32],
    has_unnamed: bool,
) -> Option<Vec<Option<u32>>> {
    let on_gpu = |lane: &Launches<'_>| request.local_rank_on(lane.first()?.work()?.device);
    let by_gpu = Vec::from_iter(lanes.iter().map(on_gpu));
    let has_called = |rank: &Option<u32>| rank.is_some_and(|it| has_unnamed || named.contains(&it));
    if named.is_empty() || by_gpu.iter().all(has_called) {
        Some(by_gpu)
    } else if named.len() == lanes.len() && (!has_unnamed || lanes.len() == 1) {
        Some(named.iter().copied().map(Some).collect())
    } else {
        None
    }
}

/// Returns what each of `rank_count` ranks asked for, if together they made `requests`. All ranks ask
/// for the same collectives, but nothing says which of them a send or a receive is from.
fn equal_share<'a>(
    requests: &[&'a CollectiveRequest],
    rank_count: usize,
) -> Option<Vec<&'a CollectiveRequest>> {
    if rank_count > 1 && requests.iter().any(|request| request.operation.is_point_to_point()) {
        return None;
    }
    let (mut share, mut repeats) = (Vec::new(), FxHashMap::<_, usize>::default());
    for &request in requests {
        let &CollectiveRequest { operation, bytes, other_rank, reduction, .. } = request;
        let earlier = repeats.entry((operation, bytes, other_rank, reduction)).or_default();
        if earlier.is_multiple_of(rank_count) {
            share.push(request);
        }
        *earlier += 1;
    }
    let is_even = repeats.values().all(|count| count.is_multiple_of(rank_count));
    if is_even { Some(share) } else { None }
}

/// Turns the numbers that count the calls of all local ranks into one rank's. That is possible only
/// if all those ranks are among the `rank_count` that made `all`.
fn renumber(share: &mut [CollectiveRequest], all: &[CollectiveRequest], rank_count: usize) {
    let local_count = all[0].local_ranks.as_ref().map_or(rank_count, |ranks| ranks.len());
    if local_count == 1 {
        return;
    }
    let is_collective = |request: &CollectiveRequest| !request.operation.is_point_to_point();
    let first = all.iter().filter(|it| is_collective(it)).filter_map(|it| it.sequence).min();
    let ranks = rank_count as u64;
    let first = first.filter(|first| local_count == rank_count && first.is_multiple_of(ranks));
    let mut numbers = first.into_iter().flat_map(|first| first / ranks..);
    for request in share.iter_mut().filter(|request| request.is_sequence_shared) {
        request.sequence = if is_collective(request) { numbers.next() } else { None };
    }
}
