//! Reads files into the analysis: a few together, and many side by side.

use std::path::PathBuf;

use anyhow::Result;
use indicatif::ProgressBar;
use rayon::prelude::*;

use crate::activity::{Nanos, Numbers};
use crate::analysis::collectives::Census;
use crate::analysis::{self, Assembly, Collector, Part, Scope, Tables, Warning};
use crate::input::{self, InputOptions, Provenance};

/// Only files that are read together are seen to share a GPU. This many are one host's ranks.
const MOST_READ_TOGETHER: usize = 8;

pub fn whole(
    files: &[PathBuf],
    scope: &Scope,
    progress: &ProgressBar,
) -> Result<(Tables, Vec<Warning>)> {
    let (tables, provenance) = tables(files, files.len() > 1, scope, progress)?;
    Ok((tables, analysis::on_reading(&provenance.warnings, &provenance.counts)))
}

/// With many files, memory holds the tables of one for each core.
pub fn in_parts(
    files: &[PathBuf],
    scope: &Scope,
    top: usize,
    progress: &ProgressBar,
) -> Result<(Assembly, Vec<Warning>)> {
    let mut assembly = Assembly::default();
    if files.len() <= MOST_READ_TOGETHER || !input::can_read_twice(files) {
        let (tables, warnings) = whole(files, scope, progress)?;
        progress.set_message("analysing");
        assembly.add(&tables, Part::new(&tables, scope, top));
        return Ok((assembly, warnings));
    }
    let scope = &Scope { origin: origin(files, scope, progress)?, ..scope.clone() };
    let (mut numbers, mut all) = (Numbers::default(), Provenance::default());
    for files in files.chunks(rayon::current_num_threads()) {
        let mut batch = Vec::new();
        for (mut tables, provenance) in
            input::side_by_side(files, |file| tables(file, true, scope, progress))?
        {
            tables.renumber(&mut numbers);
            all.counts += &provenance.counts;
            all.warnings.extend(provenance.warnings);
            batch.push(tables);
        }
        let parts: Vec<_> = batch.par_iter().map(|tables| Part::new(tables, scope, top)).collect();
        batch.iter().zip(parts).for_each(|(tables, part)| assembly.add(tables, part));
    }
    Ok((assembly, analysis::on_reading(&all.warnings, &all.counts)))
}

/// The first event of all, if times are to be counted from it.
fn origin(files: &[PathBuf], scope: &Scope, progress: &ProgressBar) -> Result<Option<Nanos>> {
    if scope.from.or(scope.to).is_none() {
        return Ok(None);
    }
    let extents = input::side_by_side(files, |file| {
        let mut census = Census::default();
        input::read(
            file,
            InputOptions { are_several: true, ..Default::default() },
            progress,
            &mut census,
        )?;
        Ok(census.extent)
    })?;
    progress.reset();
    Ok(extents.into_iter().flatten().map(|extent| extent.start).min())
}

fn tables(
    files: &[PathBuf],
    are_several: bool,
    scope: &Scope,
    progress: &ProgressBar,
) -> Result<(Tables, Provenance)> {
    let mut collector = Collector::new(scope);
    // The analysis cuts times itself, since work outside them still keeps the GPU busy.
    let options = InputOptions { are_several, ..InputOptions::default() };
    let provenance = input::read(files, options, progress, &mut collector)?;
    Ok((collector.finish(), provenance))
}
