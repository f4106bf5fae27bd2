//! Works out from titles what newer traces say in fields of their own.
//!
//! This is the only code that parses text written for people, and it serves only the traces that
//! lack those fields. The titles here are the ones in those traces, so they never change.

use crate::trace::activity::GpuCounter;
use crate::trace::proto::counter_descriptor::Unit;
use crate::trace::proto::gpufetto_track::Kind;
use crate::trace::proto::{GpufettoRow, GpufettoTrack, ProcessDescriptor, TrackDescriptor};

/// The sort position that was given to a thread that launches work.
const LAUNCHER_POSITION: i32 = -2;

/// What the kind of a track's children depends on.
#[derive(Clone, Copy, Default)]
pub struct ParentTrack {
    kind: Kind,
    gpu: Option<u32>,
    tid: Option<u32>,
    /// Whether the track has a parent itself. A process has none in format 1.
    has_parent: bool,
}

impl ParentTrack {
    pub fn new(track: &TrackDescriptor, kind: &GpufettoTrack) -> Self {
        let has_parent = track.parent_uuid.is_some();
        Self { kind: kind.kind(), gpu: kind.gpu, tid: kind.tid, has_parent }
    }
}

/// Returns what a track holds, judged by its place in the tree of tracks and by its title.
pub fn track_kind(track: &TrackDescriptor, parent: ParentTrack) -> GpufettoTrack {
    let title = track.name();
    if let Some(thread) = &track.thread {
        let is_launcher = Some(track.sibling_order_rank == Some(LAUNCHER_POSITION));
        return GpufettoTrack { tid: Some(thread.tid() as u32), is_launcher, ..of(Kind::Thread) };
    }
    if let Some(process) = &track.process {
        return process_kind(process);
    }
    match parent.kind {
        Kind::Gpu => GpufettoTrack { gpu: parent.gpu, ..kind_under_gpu(track) },
        _ if track.counter.is_some() => of(Kind::Counter),
        Kind::Thread | Kind::ThreadRanges => {
            let domain = if title == "Ranges" { None } else { Some(title.to_owned()) };
            GpufettoTrack { tid: parent.tid, domain, ..of(Kind::ThreadRanges) }
        }
        Kind::Notes => of(Kind::Overhead),
        Kind::Process => {
            // A converted file can give any title to a track of slices. Since format 2, which
            // gave processes a parent, a real GPU's track also asks for its children's order.
            let may_be_gpu = track.child_ordering.is_some() || !parent.has_parent;
            match number_after("GPU ", title) {
                Some(gpu) if may_be_gpu => GpufettoTrack { gpu: Some(gpu as u32), ..of(Kind::Gpu) },
                _ if title == "gpufetto" => of(Kind::Notes),
                _ => of(Kind::ProcessSlices),
            }
        }
        _ => of(Kind::SharedNotes),
    }
}

/// Takes the rank from a name such as "python (rank 3)", and the host from the label "host NAME".
fn process_kind(process: &ProcessDescriptor) -> GpufettoTrack {
    let after_rank = process.process_name().rsplit_once("rank ");
    let rank = after_rank.and_then(|(_, rest)| rest.trim_end_matches(')').parse().ok());
    let host = process.process_labels.iter().rev().find_map(|label| label.strip_prefix("host "));
    GpufettoTrack { rank, host: host.map(str::to_owned), ..of(Kind::Process) }
}

fn kind_under_gpu(track: &TrackDescriptor) -> GpufettoTrack {
    let title = track.name();
    if let Some(counter) = &track.counter {
        if counter.unit() == Unit::SizeBytes {
            let is_since_start = Some(title == "Memory allocated since the trace began");
            return GpufettoTrack { is_since_start, ..of(Kind::GpuMemory) };
        }
        let counter = gpu_counter(title).map(|counter| counter.key().to_owned());
        return GpufettoTrack { counter, ..of(Kind::GpuCounter) };
    }
    if track.sibling_merge_behavior.is_some() {
        return of(Kind::StreamWork);
    }
    if let Some(stream) = number_after("Stream ", title) {
        let parts = title.strip_suffix(')').and_then(|title| title.rsplit_once(" ranges ("));
        let domain = parts.map(|(_, domain)| domain.to_owned());
        return GpufettoTrack { stream: Some(stream), domain, ..of(Kind::StreamRanges) };
    }
    // The groups "More streams" and "Counters" have the same children as the GPU itself.
    of(if track.child_ordering.is_some() { Kind::Gpu } else { Kind::GpuSlices })
}

/// Returns the GPU counter with this title, in either layout.
pub fn gpu_counter(title: &str) -> Option<GpuCounter> {
    GpuCounter::titled(title)
}

/// Returns the model in a GPU's name, such as the "NVIDIA H100" of "NVIDIA H100 #3".
pub fn gpu_model(name: &str, index: u32) -> String {
    name.replace(&format!(" #{index}"), "")
}

/// Returns what a row of the `gpu` layout stands for.
pub fn row_kind(title: &str) -> GpufettoRow {
    if title.starts_with("Compute queue") {
        GpufettoRow::ComputeQueue
    } else if title.starts_with("Copy queue") {
        GpufettoRow::CopyQueue
    } else {
        GpufettoRow::Streams
    }
}

fn of(kind: Kind) -> GpufettoTrack {
    GpufettoTrack { kind: Some(kind.into()), ..GpufettoTrack::default() }
}

/// Returns the 7 of "Stream 7 nccl", given the `noun` "Stream ".
fn number_after(noun: &str, title: &str) -> Option<u64> {
    title.strip_prefix(noun)?.split(' ').next()?.parse().ok()
}
