//! Looks into the buffers that CUPTI holds back, to find which launch is the first unfinished one.
//!
//! One unfinished kernel keeps its whole buffer from being delivered, with the records of the
//! finished kernels before it. But the buffer is our memory. CUPTI clears it, gives a record its
//! kind only in the first flush after its work has finished, and stops iterating at a record that
//! has none. This was measured with CUPTI 13.0.

use super::buffers::LENDER;
use super::cupti::Cupti;
use super::decode::correlation;
use super::graph_sampling::{self, Marker};
use super::layout::{RecordField, WHOLE_RECORDS, kind};
use crate::os::memory_copier::MemoryCopier;
use crate::trace::activity::CorrelationId;

const KINDS_OF_WORK: [u32; 5] =
    [kind::KERNEL, kind::COPY, kind::PEER_COPY, kind::FILL, kind::WHOLE_GRAPH];

/// Returns the launches whose records lie before the first unfinished one of each held buffer.
pub fn finished_launches(cupti: &Cupti) -> Vec<CorrelationId> {
    let (Some(lender), Ok(mut copier)) = (LENDER.get(), MemoryCopier::new()) else {
        return Vec::new();
    };
    let (mut finished, mut unfinished_graphs, mut copy) = (Vec::new(), Vec::new(), Vec::new());
    // CUPTI may write to a buffer or return it at any moment, so the kernel does the reading.
    for buffer in lender.outstanding_addresses() {
        if copier.copy([buffer], &mut copy).is_err() {
            continue;
        }
        let mut offsets = Vec::new();
        cupti.record_offsets(&mut copy, &mut offsets);
        let launches = Vec::from_iter(offsets.iter().filter_map(|&at| launch_of(&copy[at..])));
        // All the nodes of a graph have one launch, and the unfinished record may be the next node.
        if let Some(&(launch, true)) = launches.last() {
            unfinished_graphs.push(launch);
        }
        finished.extend(launches.into_iter().map(|(launch, _)| launch));
    }
    finished.retain(|launch| !unfinished_graphs.contains(launch));
    finished
}

/// Returns the launch of finished work, and whether more work of that launch may follow it.
fn launch_of(record: &[u8]) -> Option<(CorrelationId, bool)> {
    let (kind, record) = WHOLE_RECORDS.open(record).ok()?;
    if !KINDS_OF_WORK.contains(&kind) || record.u64(RecordField::End).ok()? == 0 {
        return None;
    }
    if let (kind::FILL, Some(sampling)) = (kind, graph_sampling::get())
        && let Some((marker, launch)) =
            sampling.replays().marker_with(record.u32(RecordField::FillValue).ok()?)
    {
        return Some((correlation(launch), marker == Marker::Start));
    }
    let is_node = kind != kind::WHOLE_GRAPH && record.u32(RecordField::Graph).ok()? != 0;
    Some((correlation(record.u32(RecordField::Correlation).ok()?), is_node))
}
