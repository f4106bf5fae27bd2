//! Describes the collectives of older files, whose kernels have no args that say what they do.
//!
//! PyTorch opens a range such as `nccl:all_reduce` around each launch, with the shape of the input.
//! Nothing names the process group, but each group has a stream of its own.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::collective::data_type_in_cpp;
use crate::read::import::document::model::{Document, EventKind, FileEvent, WorkDetails};
use crate::read::import::document::store::Store;
use crate::trace::activity::{Collective, Operation};

const PREFIX: &str = "nccl:";
/// This names the group of a rank whose collectives all ran on one stream.
const WHOLE_JOB: &str = "world";

/// A kernel of NCCL or RCCL, with the range in which it was launched.
struct KernelInRange {
    index: usize,
    details: WorkDetails,
    range: FileEvent,
}

/// Gives a collective to the first kernel of each range, unless the file describes them itself.
pub fn describe_kernels(document: &mut Document, store: &Store) {
    let kernels = kernels_in_ranges(document, store);
    let streams = BTreeSet::from_iter(kernels.iter().map(|kernel| kernel.details.stream));
    let (rank, world_size) = (document.header.rank, document.header.world_size);
    for KernelInRange { index, details, range } in kernels {
        let name = &store.text(range.name)[PREFIX.len()..];
        let mut collective = Collective::named(name);
        if collective.operation == Operation::Other {
            continue;
        }
        if collective.operation.is_point_to_point() {
            // The name counts within the group. That is of use only if the job counts alike.
            if let Some((own, peer)) = ends_of_message(name).filter(|&(own, _)| Some(own) == rank) {
                (collective.group_rank, collective.peer) = (Some(own), Some(peer));
                collective.communicator = Some(WHOLE_JOB.into());
            }
        } else if streams.len() == 1 {
            (collective.communicator, collective.group_size) = (Some(WHOLE_JOB.into()), world_size);
        } else {
            collective.communicator = Some(format!("stream {}", details.stream).into());
        }
        add_size(&mut collective, store, &range);
        let collective = Some(document.add_collective(collective));
        document.events[index].kind = document.add_work(WorkDetails { collective, ..details });
    }
}

/// Returns nothing if any kernel has the args of a collective.
fn kernels_in_ranges(document: &Document, store: &Store) -> Vec<KernelInRange> {
    let is_range =
        |event: &&FileEvent| event.is_slice() && store.text(event.name).starts_with(PREFIX);
    let mut ranges = Vec::from_iter(document.events.iter().filter(is_range));
    if ranges.is_empty() {
        return Vec::new();
    }
    ranges.sort_by_key(|range| (range.track, range.start));
    let range_around = |call: &FileEvent| {
        let place = (call.track, call.start);
        let index = ranges.partition_point(|range| (range.track, range.start) <= place);
        let index = index.checked_sub(1)?;
        if ranges[index].track != call.track || ranges[index].end() < call.start {
            return None;
        }
        Some((call.correlation?, index))
    };
    let calls = document.events.iter().filter(|event| event.is_call());
    let range_of_launch = FxHashMap::from_iter(calls.filter_map(range_around));

    let mut found = Vec::new();
    for (index, event) in document.events.iter().enumerate() {
        let EventKind::Work(work) = event.kind else { continue };
        let details = *document.work(work);
        if details.collective.is_some() {
            return Vec::new();
        }
        // A range may also hold kernels that only put the input together.
        if let Some(&range) = event.correlation.and_then(|id| range_of_launch.get(&id))
            && ["nccl", "rccl"].iter().any(|library| store.text(event.name).contains(library))
        {
            found.push((
                range,
                event.start,
                KernelInRange { index, details, range: *ranges[range] },
            ));
        }
    }
    found.sort_by_key(|&(range, start, _)| (range, start));
    found.dedup_by_key(|&mut (range, ..)| range);
    found.into_iter().map(|(.., kernel)| kernel).collect()
}

/// Returns the own rank and the peer from a name such as `send 0->1` or `recv 1<-0`.
fn ends_of_message(name: &str) -> Option<(u32, u32)> {
    let (_, ends) = name.split_once(' ')?;
    let (own, peer) = ends.split_once("->").or_else(|| ends.split_once("<-"))?;
    own.parse().ok().zip(peer.parse().ok())
}

/// The range has the shape of its input only if the profiler ran with `record_shapes=True`.
fn add_size(collective: &mut Collective, store: &Store, range: &FileEvent) {
    let Some((data_type, bytes)) = input_of(store, range) else { return };
    collective.data_type = Some(data_type.into());
    match (collective.operation, collective.group_size) {
        (Operation::AllGather | Operation::Gather, None) => collective.bytes_per_rank = Some(bytes),
        (Operation::AllGather | Operation::Gather, Some(ranks)) => {
            collective.bytes = Some(bytes.saturating_mul(ranks.into()));
        }
        _ => collective.bytes = Some(bytes),
    }
}

/// Returns the type of a range's only input, and its size in bytes.
fn input_of(store: &Store, range: &FileEvent) -> Option<(&'static str, u64)> {
    let text = |name| store.text_arg(range.args, name);
    let [shape]: [Vec<u64>; 1] =
        serde_json::from_str(text("Input Dims").or_else(|| text("Input dims"))?).ok()?;
    let [data_type]: [String; 1] = serde_json::from_str(text("Input type")?).ok()?;
    let (name, size) = data_type_in_cpp(&data_type)?;
    Some((name, shape.into_iter().fold(size, u64::saturating_mul)))
}
