//! Writes the packets of a conversion, apart from the overlay that `--annotate` adds.

use anyhow::{Result, ensure};
use indicatif::ProgressBar;

use super::inputs::ConvertInputs;
use super::last_rank::{LastRankAnnotator, LastRanks};
use super::machines;
use super::options::ConvertOptions;
use super::rank_filter::{RankFilter, check_ranks};
use super::rewriter::Rewriter;
use super::time_cut::TimeCut;
use crate::analysis::ClockCorrection;
use crate::commands::look_ahead::LookAhead;
use crate::read::{self, Plan, ReadDiagnostics, ReadOptions, Reader};
use crate::trace::activity::{Count, Interval, Nanos};
use crate::trace::correlate::Recordings;
use crate::trace::sink::Sink;

/// What a conversion found out about its inputs.
pub struct Outcome {
    pub diagnostics: ReadDiagnostics,
    pub bytes_read: u64,
    /// This many system traces were merged. Their records are not counted.
    pub machines: usize,
    /// If clocks were aligned, this names each clock and says what was added to its times.
    pub clocks: Vec<(String, Option<ClockCorrection>)>,
}

/// Writes all the packets of the new trace to `sink`.
pub fn write_trace(plan: &Plan, options: &ConvertOptions, sink: &mut impl Sink) -> Result<Outcome> {
    let progress = &read::progress_bar(plan.total_size())?;
    let is_merge = plan.has_system_traces();
    ensure!(
        !is_merge || (options.layout.is_none() && options.rows.is_none() && !options.limits_time()),
        "system traces are merged whole and as they are, so without --from, --to, --layout or --rows"
    );
    let must_look_ahead = options.limits_time() || options.align_clocks;
    let inputs = if !is_merge && (plan.entries.len() == 1 || (plan.has_pipes() && must_look_ahead))
    {
        ConvertInputs::in_memory(plan, progress)?
    } else {
        ConvertInputs::on_disk(plan)
    };
    // With `--ranks`, looking ahead finds the files that need not be converted at all, and the
    // ranks that only collectives show.
    let looks_for_ranks = !options.ranks.is_empty() && (is_merge || !plan.has_pipes());
    let mut look_ahead = None;
    let mut wanted = vec![true; plan.entries.len()];
    if must_look_ahead || looks_for_ranks {
        let found = look_ahead.insert(inputs.look_ahead()?);
        if options.align_clocks {
            found.align_clocks();
        }
        if !options.ranks.is_empty() {
            let present = (0..wanted.len()).flat_map(|index| found.ranks_of_entry(index));
            check_ranks(&options.ranks, present.collect())?;
            for (index, is_wanted) in wanted.iter_mut().enumerate() {
                *is_wanted = found.ranks_of_entry(index).any(|rank| options.ranks.contains(&rank));
            }
        }
    }

    let clock_corrections =
        &look_ahead.as_ref().map(LookAhead::corrections_by_entry).unwrap_or_default();
    let has_several_files =
        wanted.iter().filter(|&&is_wanted| is_wanted).count() > 1 && plan.has_several_files();
    let read_options = ReadOptions {
        has_several_files,
        is_for_new_trace: !is_merge,
        keeps_clock: false,
        clock_corrections,
    };
    let mut reader = Reader::new(read_options, progress);
    reader.diagnostics = plan.diagnostics.clone();
    let mut machines = 0;
    if is_merge {
        let indexes = Vec::from_iter((0..wanted.len()).filter(|&index| wanted[index]));
        machines = machines::merge(
            &plan.entries,
            &indexes,
            clock_corrections,
            &mut reader,
            progress,
            sink,
        )?;
    } else {
        rewrite(&inputs, &wanted, look_ahead.as_ref(), options, &mut reader, progress, sink)?;
    }
    let clocks = look_ahead
        .into_iter()
        .flat_map(|found| found.clock_names.into_iter().zip(found.corrections));
    Ok(Outcome {
        diagnostics: reader.diagnostics,
        bytes_read: progress.position(),
        machines,
        clocks: clocks.collect(),
    })
}

/// Encodes the records of the wanted inputs anew. `look_ahead` is set if a flag has needed it.
fn rewrite(
    inputs: &ConvertInputs<'_>,
    wanted: &[bool],
    look_ahead: Option<&LookAhead>,
    options: &ConvertOptions,
    reader: &mut Reader<'_>,
    progress: &ProgressBar,
    sink: &mut impl Sink,
) -> Result<()> {
    // Most traces have no collectives, so looking ahead for them waits until the first one comes.
    let find_last_ranks = || match look_ahead {
        Some(found) => Ok(LastRanks::new(found, &options.ranks)),
        None if inputs.can_match_ranks() => {
            Ok(LastRanks::new(&progress.suspend(|| inputs.look_ahead())?, &options.ranks))
        }
        None => Ok(LastRanks::default()),
    };
    let mut rewriter = Rewriter::new(sink, options.layout, options.rows);
    let mut annotator = LastRankAnnotator::new(find_last_ranks, &mut rewriter);
    let mut filter = RankFilter::new(&options.ranks, look_ahead, &mut annotator);
    let mut read_into = |out: &mut dyn Recordings| inputs.read(|index| wanted[index], reader, out);
    if options.limits_time() {
        let first_event = look_ahead.and_then(LookAhead::first_event).unwrap_or(0);
        let start = options.from.map_or(0, |from| first_event.saturating_add(from));
        let end = first_event.saturating_add(options.to.unwrap_or(Nanos::MAX)).max(start);
        read_into(&mut TimeCut::new(Interval::new(start, end), &mut filter))?;
    } else {
        read_into(&mut filter)?;
    }
    check_ranks(&options.ranks, filter.ranks_seen)?;
    annotator.finish()?;
    rewriter.write_symbols();

    let diagnostics = &mut reader.diagnostics;
    diagnostics.counts += &rewriter.counts;
    if diagnostics.counts[Count::Written] == 0 {
        ensure!(!options.limits_time(), "no event lies between --from and --to");
        let traces = diagnostics.perfetto_traces + diagnostics.imported_traces;
        ensure!(traces > 0, "no input has events\n{}", diagnostics.messages().join("\n"));
    }
    Ok(())
}
