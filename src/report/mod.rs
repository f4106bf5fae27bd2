//! `report` and `diff`: from files to an analysis, and from that to text or a page.

mod changes;
mod counters;
mod flames;
mod html;
mod sections;
mod terminal;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use indicatif::ProgressBar;

pub use flames::folded;
pub use html::page;
pub use terminal::{aligned, diff_text, report_text};

use crate::analysis::{self, Collector, Diff, Report, Scope, Side, Tables, Warning, words};
use crate::input::{self, InputOptions, Inputs};

/// On any files and folders that `convert` reads, and on traces that `traced` wrote.
/// `outputs` are where the report is to be written, which no input may be.
pub fn report(given: &[PathBuf], outputs: &[&Path], scope: &Scope, top: usize) -> Result<Report> {
    let files = input::list_files(given, outputs)?;
    let progress = input::progress_over(&files)?;
    let (tables, warnings) = read(&files, scope, &progress)?;
    progress.set_message("analysing");
    Report::new(&tables, scope, top, warnings).with_context(|| title(given))
}

pub fn diff(given: &[PathBuf; 2], scope: &Scope) -> Result<Diff> {
    let [before, after] = given.each_ref().map(std::slice::from_ref);
    let files = [input::list_files(before, &[])?, input::list_files(after, &[])?];
    let progress = input::progress_over(&files.concat())?;
    let (before_tables, before_warnings) = read(&files[0], scope, &progress)?;
    let (after_tables, after_warnings) = read(&files[1], scope, &progress)?;
    progress.set_message("comparing");
    let before = Side { name: &title(before), tables: &before_tables, warnings: before_warnings };
    let after = Side { name: &title(after), tables: &after_tables, warnings: after_warnings };
    Diff::new([before, after], scope)
}

/// What to call these inputs together.
pub fn title(given: &[PathBuf]) -> String {
    let names = given.iter().map(|path| words::printable(&path.display().to_string()));
    words::list(&Vec::from_iter(names))
}

fn read(
    files: &[PathBuf],
    scope: &Scope,
    progress: &ProgressBar,
) -> Result<(Tables, Vec<Warning>)> {
    let mut collector = Collector::new(scope);
    // The analysis cuts times itself, since work outside them still keeps the GPU busy.
    let options = InputOptions { are_several: files.len() > 1, ..InputOptions::default() };
    let mut inputs = Inputs::new(options, &mut collector);
    inputs.add_files(files, progress)?;
    let provenance = inputs.finish()?;
    Ok((collector.finish(), analysis::on_reading(&provenance.warnings, &provenance.counts)))
}
