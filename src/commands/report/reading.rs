//! Reads files into the analysis: a few together, and many side by side.

use std::path::PathBuf;

use anyhow::Result;
use indicatif::ProgressBar;
use rayon::prelude::*;

use crate::analysis::{self, Assembly, Collector, Part, Scope, Tables, Warning};
use crate::read::{self, InputOptions, Listing, Provenance};
use crate::trace::activity::{Nanos, Numbers};

/// Only files that are read together are seen to share a GPU. This many are one host's ranks.
const MOST_READ_TOGETHER: usize = 8;

pub fn whole(
    listing: Listing,
    scope: &Scope,
    progress: &ProgressBar,
) -> Result<(Tables, Vec<Warning>)> {
    let Listing { files, provenance: mut all } = listing;
    let mut read = tables(&files, files.len() > 1, scope, progress)?;
    // The analysis wants each worker's windows in order of time, which only reading tells.
    let groups = read::groups(&files, &read.1.sightings);
    let place = |file: &PathBuf| files.iter().position(|other| other == file);
    if groups.iter().any(|group| !group.is_sorted_by_key(place)) && read::can_read_twice(&files) {
        drop(read);
        progress.reset();
        read = tables(&groups.concat(), true, scope, progress)?;
    }
    all.extend(read.1);
    Ok((read.0, analysis::on_reading(&all.warnings, &all.counts)))
}

/// With many files, memory holds the tables of one worker for each core.
pub fn in_parts(
    listing: Listing,
    scope: &Scope,
    top: usize,
    progress: &ProgressBar,
) -> Result<(Assembly, Vec<Warning>)> {
    if listing.files.len() <= MOST_READ_TOGETHER || !read::can_read_twice(&listing.files) {
        let (tables, warnings) = whole(listing, scope, progress)?;
        progress.set_message("analysing");
        let mut assembly = Assembly::default();
        assembly.add(&tables, Part::new(&tables, scope, top));
        return Ok((assembly, warnings));
    }
    let Listing { files, provenance: mut all } = listing;
    let scope = &Scope { origin: origin(&files, scope, progress)?, ..scope.clone() };
    let mut read = assemble(&read::each_alone(&files), scope, top, progress)?;
    // Only reading tells which files are copies, or windows of one worker.
    let groups = read::groups(&files, &read.1.sightings);
    if groups.len() < files.len() {
        drop(read);
        progress.reset();
        read = assemble(&groups, scope, top, progress)?;
    }
    all.extend(read.1);
    Ok((read.0, analysis::on_reading(&all.warnings, &all.counts)))
}

fn assemble(
    groups: &[Vec<PathBuf>],
    scope: &Scope,
    top: usize,
    progress: &ProgressBar,
) -> Result<(Assembly, Provenance)> {
    let (mut assembly, mut numbers, mut all) = <(Assembly, Numbers, Provenance)>::default();
    for groups in groups.chunks(rayon::current_num_threads()) {
        let mut batch = Vec::new();
        for (mut tables, provenance) in
            read::side_by_side(groups, |group| tables(group, true, scope, progress))?
        {
            tables.renumber(&mut numbers);
            all.extend(provenance);
            batch.push(tables);
        }
        let parts: Vec<_> = batch.par_iter().map(|tables| Part::new(tables, scope, top)).collect();
        batch.iter().zip(parts).for_each(|(tables, part)| assembly.add(tables, part));
    }
    Ok((assembly, all))
}

/// The first event of all, if times are to be counted from it.
fn origin(files: &[PathBuf], scope: &Scope, progress: &ProgressBar) -> Result<Option<Nanos>> {
    if scope.from.or(scope.to).is_none() {
        return Ok(None);
    }
    let extents = read::census(files, progress)?.into_iter().filter_map(|(_, it)| it.extent);
    Ok(extents.map(|extent| extent.start).min())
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
    let provenance = read::read(files, options, progress, &mut collector)?;
    Ok((collector.finish(), provenance))
}
