//! Reads the independent groups of a plan side by side.

use anyhow::Result;
use indicatif::ProgressBar;
use rayon::prelude::*;

use super::diagnostics::ReadDiagnostics;
use super::plan::Plan;
use super::reader::{ReadOptions, Reader};

/// Reads the groups of a plan on all cores, each with a reader of its own.
///
/// `read` makes something of one group. `take` gets those results in the order of the groups, a
/// batch at a time, so that memory holds only one group for each core. If several groups fail, the
/// error is that of the first.
pub fn read_side_by_side<T: Send>(
    plan: &Plan,
    options: ReadOptions<'_>,
    progress: &ProgressBar,
    read: impl Fn(&mut Reader<'_>, &[usize]) -> Result<T> + Sync,
    mut take: impl FnMut(Vec<T>) -> Result<()>,
) -> Result<ReadDiagnostics> {
    let mut last_reader = Reader::new(options, progress);
    for groups in plan.independent_groups.chunks(rayon::current_num_threads()) {
        let read_one = |group: &Vec<usize>| {
            let mut reader = Reader::new(options, progress);
            read(&mut reader, group).map(|result| (result, reader))
        };
        let mut batch = Vec::new();
        for outcome in groups.par_iter().map(read_one).collect::<Vec<_>>() {
            let (result, reader) = outcome?;
            last_reader.absorb(reader);
            batch.push(result);
        }
        take(batch)?;
    }
    if !plan.last_group.is_empty() {
        take(vec![read(&mut last_reader, &plan.last_group)?])?;
    }
    Ok(last_reader.diagnostics)
}
