//! `gpufetto report`: reads each group of inputs into tables, and analyses the groups side by side.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use rayon::prelude::*;

use super::look_ahead::LookAhead;
use super::outputs::check_report_outputs;
use super::trend;
use crate::analysis::{
    PartialReport, Report, ReportBuilder, ReportOptions, TableBuilder, Tables, Warning,
};
use crate::read::{self, Catalog, Plan, ReadOptions, Reader};
use crate::text;
use crate::trace::activity::Numbers;
use crate::trace::proto::gpufetto_excerpt::Reason;

/// Reports on any files and folders. `outputs` are where the caller will write the report, and none
/// of them may be a trace.
pub fn report(given: &[PathBuf], outputs: &[&Path], options: &ReportOptions) -> Result<Report> {
    check_report_outputs(outputs, given)?;
    let catalog = Catalog::new(given, outputs)?;
    let report_on_catalog =
        |catalog, title: &str| report_on(&mut Plan::new(catalog), title, options);
    if trend::is_series(&catalog) {
        return trend::report_on_series(catalog, report_on_catalog);
    }
    report_on_catalog(catalog, &text::files(given))
}

/// Errors about the inputs as a whole call them `title`.
pub fn report_on(plan: &mut Plan, title: &str, options: &ReportOptions) -> Result<Report> {
    let excerpts = plan.planned_entries().filter_map(|entry| entry.excerpt());
    let reasons = BTreeSet::from_iter(excerpts.flat_map(|excerpt| excerpt.reasons()));
    let is_about_slow_step = reasons.contains(&Reason::SlowStep);
    let options = &ReportOptions { is_about_slow_step, ..options.clone() };

    // `--from` and `--to` count from the first event of all groups. Finding that takes a pass of
    // its own, unless there is only one group. A pipe cannot be read twice, so then there must be.
    let mut first_event = None;
    if options.scope.limits_time() && plan.groups().count() > 1 {
        if plan.has_pipes() {
            plan.join_groups();
        } else {
            first_event = LookAhead::from_disk(plan)?.first_event();
        }
    }

    let progress = read::progress_bar(plan.total_size())?;
    let read_options =
        ReadOptions { has_several_files: plan.has_several_files(), ..ReadOptions::default() };
    let read_tables = |reader: &mut Reader<'_>, group: &[usize]| {
        let mut builder = TableBuilder::new(&options.scope);
        reader.read_group(&plan.entries, group, &mut builder)?;
        Ok(builder.finish())
    };
    let (mut builder, mut numbers) = (ReportBuilder::new(options), Numbers::default());
    let analyse = |mut batch: Vec<Tables>| {
        batch.iter_mut().for_each(|tables| tables.renumber(&mut numbers));
        let parts = batch.par_iter().map(|tables| PartialReport::of(tables, options, first_event));
        for (tables, part) in batch.iter().zip(parts.collect::<Vec<_>>()) {
            builder.add(tables, part.map_err(|error| error.context(title.to_owned()))?);
        }
        Ok(())
    };
    let mut diagnostics = plan.diagnostics.clone();
    diagnostics.extend(read::read_side_by_side(
        plan,
        read_options,
        &progress,
        read_tables,
        analyse,
    )?);

    let warnings = Warning::from_reading(&diagnostics.messages(), &diagnostics.counts);
    // After an error there is no report to carry the warnings, and they may be what explains it.
    let hints =
        String::from_iter(warnings.iter().take(8).map(|warning| format!("\n{}", warning.message)));
    let report = builder.finish(warnings).map_err(|error| anyhow!("{title}: {error:#}{hints}"))?;
    Ok(Report { saved_for: reasons.into_iter().filter_map(name_of_reason).collect(), ..report })
}

/// Returns what a reason for saving a ring is called. Programs rely on these names.
pub fn name_of_reason(reason: Reason) -> Option<&'static str> {
    Some(match reason {
        Reason::Unknown | Reason::Schedule => return None,
        Reason::End => "end",
        Reason::Signal => "signal",
        Reason::Trigger => "trigger",
        Reason::SlowStep => "slow-step",
        Reason::OutOfMemory => "oom",
        Reason::Hang => "hang",
    })
}
