//! `gpufetto open`: makes the trace that the browser gets, from the inputs and their report.
//!
//! A trace of this release is served as it is, behind the overlay. Any other inputs are converted in
//! memory, and so is a window of a trace that is too large.

use std::path::PathBuf;

use anyhow::Result;

use super::convert::analysed::{copy_packets, is_one_system_trace, rewrite_records};
use super::convert::in_memory::write_to_memory;
use crate::analysis::{Destination, FirstView, Report, overlay_tracks};
use crate::read::{self, Catalog, Entry, FileKind, Plan};
use crate::trace::activity::Interval;
use crate::trace::encode::overlay::OverlayWriter;

/// A trace for the browser, and what to show of it first.
pub struct Presentation {
    pub trace: ServedTrace,
    pub view: FirstView,
    /// This is set if only a part of the inputs is served. It counts from their first event.
    pub window: Option<Interval>,
    /// This is true if what other programs wrote into the inputs is left out.
    pub lacks_system_data: bool,
}

/// The bytes of a trace: some that are in memory, and then those of a file.
pub struct ServedTrace {
    pub head: Vec<u8>,
    pub file: Option<PathBuf>,
}

/// `report` must be about `given`, and have been made with its overlay.
pub fn present(
    given: &[PathBuf],
    report: &Report,
    destination: Destination,
    max_events: u64,
) -> Result<Presentation> {
    let mut view = FirstView::of(report, destination)?;
    let plan = &Plan::new(Catalog::new(
        &report.files_of_latest_window().unwrap_or_else(|| given.to_vec()),
        &[],
    )?);
    let window = report.overlay.density.window_around(view.time, max_events);
    view.time = window.map_or(view.time, |window| view.time.intersection(window));

    // The overlay comes first, since Perfetto discards what comes too late in a long trace, and
    // since a file may end in the middle of a packet.
    let mut trace = ServedTrace { head: encode_overlay(report, window), file: None };
    let keeps_packets = window.is_none() && is_one_system_trace(plan);
    let as_it_is = plan.only_entry().filter(|entry| {
        window.is_none()
            && can_follow_overlay(entry)
            && (keeps_packets || is_up_to_date(entry, report))
    });
    if let Some(entry) = as_it_is {
        trace.file = Some(entry.path().to_owned());
    } else {
        let progress = &read::progress_bar(plan.total_size())?;
        let (records, ()) = write_to_memory(|sink| {
            if keeps_packets {
                copy_packets(plan, progress, sink)
            } else {
                rewrite_records(plan, report, window, false, progress, sink).map(drop)
            }
        })?;
        trace.head.extend(records);
    }

    let extent = report.overlay.extent;
    let window = window.map(|window| window.intersection(extent));
    Ok(Presentation {
        trace,
        view,
        window: window.map(|it| Interval::new(it.start - extent.start, it.end - extent.start)),
        lacks_system_data: plan.has_system_traces() && !keeps_packets,
    })
}

fn can_follow_overlay(entry: &Entry) -> bool {
    entry.is_plain_perfetto_file()
        && matches!(&entry.kind, FileKind::Perfetto { header, .. } if !header.has_overlay)
}

/// Returns whether the trace's kernels have their short names and their source lines.
fn is_up_to_date(entry: &Entry, report: &Report) -> bool {
    matches!(entry.kind, FileKind::Perfetto { is_of_earlier_release: false, .. })
        && report.overlay.missing_lines.is_empty()
}

fn encode_overlay(report: &Report, window: Option<Interval>) -> Vec<u8> {
    let (facts, mut tracks, mut packets) = (&report.overlay, overlay_tracks(report), Vec::new());
    if let Some(window) = window {
        tracks.iter_mut().for_each(|track| track.cut_to(window));
    }
    let mut writer = OverlayWriter::new(|packet: &[u8]| packets.extend(packet));
    writer.tracks(&tracks, facts.extent.start);
    let served = window.unwrap_or(Interval::new(0, u64::MAX));
    if facts.has_memory_profiles {
        writer.keep_heap_profiles_closed(served.start.max(facts.extent.start));
    }
    if let Some(&last) = facts.sample_times.iter().filter(|&&time| time <= served.end).max() {
        writer.keep_samples_closed(last.max(served.start));
    }
    packets
}
