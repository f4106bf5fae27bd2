//! `convert --annotate`: adds the overlay to the new trace.
//!
//! The analysis runs on the very trace that gets the overlay, so that a report on the result agrees
//! with it. Inputs that have to be converted first are converted into memory.

use anyhow::Result;

use super::analysed::{copy_packets, is_one_system_trace, rewrite_records};
use super::in_memory::write_to_memory;
use super::options::ConvertOptions;
use super::plain::{Outcome, write_trace};
use crate::analysis::{ReportOptions, overlay_tracks};
use crate::commands::report::report_on;
use crate::read::{self, Catalog, FileKind, Plan, ReadDiagnostics};
use crate::trace::encode::overlay::OverlayWriter;
use crate::trace::sink::Sink;
use crate::trace::sink::file::TraceOrigin;

/// Writes all the packets of the new trace to `sink`. Errors of the analysis call the inputs `title`.
pub fn write_annotated(
    plan: &mut Plan,
    title: &str,
    options: &ConvertOptions,
    sink: &mut impl Sink,
) -> Result<Outcome> {
    // One of our own traces keeps its clock, and so its report stays the same to the nanosecond.
    let is_ours = plan.only_entry().is_some_and(|it| matches!(it.kind, FileKind::Perfetto { .. }));
    if is_ours && !plan.has_system_traces() && !options.changes_records() {
        let diagnostics = analyse_and_write(plan, title, sink)?;
        return Ok(Outcome {
            diagnostics,
            bytes_read: plan.total_size(),
            machines: 0,
            clocks: Vec::new(),
        });
    }
    let (converted, outcome) = write_to_memory(|memory| {
        if !plan.has_system_traces() {
            let _ = memory.write(&TraceOrigin::WALL_CLOCK.header(), 0);
        }
        write_trace(plan, options, memory)
    })?;
    analyse_and_write(&mut Plan::new(Catalog::in_memory(&[&converted])), title, sink)?;
    Ok(outcome)
}

fn analyse_and_write(
    plan: &mut Plan,
    title: &str,
    sink: &mut impl Sink,
) -> Result<ReadDiagnostics> {
    let options = ReportOptions { with_overlay: true, ..ReportOptions::default() };
    let report = report_on(plan, title, &options)?;
    let progress = &read::progress_bar(plan.total_size())?;
    // The sink waits for room. If the file has failed, that is reported at the end.
    OverlayWriter::new(|packet: &[u8]| _ = sink.write(packet, 0)).announce();
    let diagnostics = if is_one_system_trace(plan) {
        copy_packets(plan, progress, sink)?;
        ReadDiagnostics::default()
    } else {
        rewrite_records(plan, &report, None, true, progress, sink)?
    };
    let mut writer = OverlayWriter::new(|packet: &[u8]| _ = sink.write(packet, 0));
    writer.tracks(&overlay_tracks(&report), report.overlay.extent.start);
    Ok(diagnostics)
}
