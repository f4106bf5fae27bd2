//! `gpufetto diff`: reads two traces into tables, and compares them.

use std::path::PathBuf;
use std::slice;

use anyhow::{Result, ensure};
use indicatif::ProgressBar;

use crate::analysis::{Diff, DiffInput, Scope, TableBuilder, Tables, Warning};
use crate::read::{self, Catalog, Plan, ReadOptions, Reader};
use crate::text;

/// Kernels are compared by name, which takes about 10 µs and 500 bytes for each name.
const MAX_KERNEL_NAMES: usize = 100_000;

/// Compares an earlier file or folder with a later one.
pub fn diff(given: &[PathBuf; 2], scope: &Scope) -> Result<Diff> {
    let [before, after] = given.each_ref().map(|path| Catalog::new(slice::from_ref(path), &[]));
    diff_of([Plan::new(before?), Plan::new(after?)], given.each_ref().map(text::file), scope)
}

/// Messages call the two traces by `names`.
pub fn diff_of(plans: [Plan; 2], names: [String; 2], scope: &Scope) -> Result<Diff> {
    let progress = read::progress_bar(plans.iter().map(Plan::total_size).sum())?;
    let (before, warnings_before) = read_tables(&plans[0], &names[0], scope, &progress)?;
    let (after, warnings_after) = read_tables(&plans[1], &names[1], scope, &progress)?;
    progress.set_message("comparing");
    Diff::new(
        DiffInput { name: &names[0], tables: &before, warnings: warnings_before },
        DiffInput { name: &names[1], tables: &after, warnings: warnings_after },
        scope,
    )
}

fn read_tables(
    plan: &Plan,
    name: &str,
    scope: &Scope,
    progress: &ProgressBar,
) -> Result<(Tables, Vec<Warning>)> {
    let options =
        ReadOptions { has_several_files: plan.has_several_files(), ..ReadOptions::default() };
    let mut reader = Reader::new(options, progress);
    let mut builder = TableBuilder::new(scope).with_work_type_limit(MAX_KERNEL_NAMES);
    reader.diagnostics = plan.diagnostics.clone();
    reader.read_plan(plan, &mut builder)?;
    let tables = builder.finish();
    ensure!(
        tables.work_types.len() <= MAX_KERNEL_NAMES,
        "{name}: it has more than {MAX_KERNEL_NAMES} different kernel names, the limit for `diff`"
    );
    let warnings =
        Warning::from_reading(&reader.diagnostics.messages(), &reader.diagnostics.counts);
    Ok((tables, warnings))
}
