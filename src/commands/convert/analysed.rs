//! Writes inputs that have been analysed as one trace, with the times that the report gave them, so
//! that the report's overlay fits it. Any overlay that they had is left out.

use anyhow::Result;
use indicatif::ProgressBar;
use prost::encoding::bytes;

use super::rewriter::Rewriter;
use super::time_cut::TimeCut;
use crate::analysis::Report;
use crate::commands::record::excerpt::excerpt_packet;
use crate::read::{FileKind, LoadedFile, Plan, ReadDiagnostics, ReadOptions, Reader};
use crate::trace::activity::Interval;
use crate::trace::encode::overlay::OVERLAY_SEQUENCE;
use crate::trace::proto::field::trace;
use crate::trace::sink::Sink;
use crate::trace::sink::file::TraceOrigin;

/// Returns whether the plan has just one trace, and that has other programs' packets too. Only a
/// copy keeps those.
pub fn is_one_system_trace(plan: &Plan) -> bool {
    plan.only_entry().is_some() && plan.has_system_traces()
}

/// Copies the packets of the plan's only trace.
pub fn copy_packets(plan: &Plan, progress: &ProgressBar, sink: &mut impl Sink) -> Result<()> {
    let (file, mut frame) = (LoadedFile::load(&plan.entries, 0, progress)?, Vec::new());
    Reader::new(ReadOptions::default(), progress).visit_packets(
        &file,
        &mut |encoded, packet| {
            if packet.sequence != OVERLAY_SEQUENCE && !packet.ends_a_read_of_buffers() {
                frame.clear();
                bytes::encode(trace::PACKET, &encoded.to_vec(), &mut frame);
                // The sink waits for room. If the file has failed, that is reported at the end.
                let _ = sink.write(&frame, 0);
            }
        },
    )?;
    Ok(())
}

/// Encodes our records anew, with the source lines that `report` found. Only those that reach into
/// `window` are kept, if one is given. Other programs' packets are an error if `is_for_new_trace`
/// is set, and are left out otherwise.
pub fn rewrite_records(
    plan: &Plan,
    report: &Report,
    window: Option<Interval>,
    is_for_new_trace: bool,
    progress: &ProgressBar,
    sink: &mut impl Sink,
) -> Result<ReadDiagnostics> {
    let _ = sink.write(&header_of(plan), 0);
    let has_several_files = plan.has_several_files();
    let options = ReadOptions {
        has_several_files,
        is_for_new_trace,
        keeps_clock: true,
        clock_corrections: &[],
    };
    let mut reader = Reader::new(options, progress);
    reader.diagnostics = plan.diagnostics.clone();
    let mut rewriter = Rewriter::new(sink, None, None);
    rewriter.missing_lines = Some(&report.overlay.missing_lines);
    match window {
        Some(window) => reader.read_plan(plan, &mut TimeCut::new(window, &mut rewriter))?,
        None => reader.read_plan(plan, &mut rewriter)?,
    }
    rewriter.write_symbols();
    reader.diagnostics.counts += &rewriter.counts;
    Ok(reader.diagnostics)
}

/// A single trace keeps its own header. All other inputs are on the wall clock.
fn header_of(plan: &Plan) -> Vec<u8> {
    let first = plan.planned_entries().next().filter(|_| !plan.has_several_files());
    let Some(FileKind::Perfetto { header, .. }) = first.map(|entry| &entry.kind) else {
        return TraceOrigin::WALL_CLOCK.header();
    };
    let origin = header.clocks.map(|(time, wall_time)| TraceOrigin {
        time,
        wall_time,
        host: header.host.clone(),
    });
    let packets = origin.map(TraceOrigin::header).into_iter();
    packets.chain(header.excerpt.clone().map(excerpt_packet)).flatten().collect()
}
