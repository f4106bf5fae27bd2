//! `report` and `diff`: from files to an analysis, and from that to text or a page.

mod changes;
mod collectives;
mod counters;
mod files;
mod flames;
mod html;
mod rank_chart;
mod reading;
mod sections;
mod terminal;

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};

pub use files::write_private;
pub use flames::folded;
pub use html::page;
pub use terminal::{aligned, diff_text, report_text};

use crate::analysis::{Diff, Report, Scope, Side};
use crate::read;
use crate::text;

/// On any files and folders that `convert` reads, and on traces that `traced` wrote.
/// `outputs` are where the report is to be written, and none of them may be a trace.
pub fn report(given: &[PathBuf], outputs: &[&Path], scope: &Scope, top: usize) -> Result<Report> {
    read::check_report_outputs(outputs, given)?;
    let listing = read::list_files(given, outputs)?;
    let progress = read::progress_over(&listing.files)?;
    let (assembly, warnings) = reading::in_parts(listing, scope, top, &progress)?;
    // With no report to carry them, they may be what explains the error.
    let said = String::from_iter(warnings.iter().take(8).map(|it| format!("\n{}", it.message)));
    assembly
        .finish(scope, top, warnings)
        .map_err(|error| anyhow!("{}: {error:#}{said}", title(given)))
}

pub fn diff(given: &[PathBuf; 2], scope: &Scope) -> Result<Diff> {
    let [before, after] = given.each_ref().map(std::slice::from_ref);
    let [earlier, later] = [read::list_files(before, &[])?, read::list_files(after, &[])?];
    let progress = read::progress_over(&[&earlier.files[..], &later.files].concat())?;
    let (before_tables, before_warnings) = reading::whole(earlier, scope, &progress)?;
    let (after_tables, after_warnings) = reading::whole(later, scope, &progress)?;
    progress.set_message("comparing");
    let before = Side { name: &title(before), tables: &before_tables, warnings: before_warnings };
    let after = Side { name: &title(after), tables: &after_tables, warnings: after_warnings };
    Diff::new([before, after], scope)
}

/// What to call these inputs together.
pub fn title(given: &[PathBuf]) -> String {
    text::list(&Vec::from_iter(given.iter().map(text::file)))
}
