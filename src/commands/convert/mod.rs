//! Any inputs into one new trace file.

mod machines;
mod overview;
mod ranks;
mod rewriter;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use indicatif::ProgressBar;

pub use rewriter::Rewriter;

use crate::analysis::ranks::Correction;
use crate::read::{self, InputOptions, Inputs, Listing, Provenance};
use crate::text;
use crate::trace::activity::{Count, Nanos};
use crate::trace::encode::{Layout, RowsBy};
use crate::trace::proto::collector::{Bundle, Summary};
use crate::trace::sink::Sink;
use crate::trace::sink::bundle::{BundleSink, Destination, WhenFull};
use crate::trace::sink::file::{FileOptions, Origin, Output, Stopped, TraceFile};
use overview::{Overview, Overviewed};
use ranks::Ranks;

pub struct ConvertOptions {
    pub layout: Option<Layout>,
    pub rows: Option<RowsBy>,
    /// Both count from the first event of all inputs.
    pub from: Option<Nanos>,
    pub to: Option<Nanos>,
    /// All, if it is empty.
    pub ranks: Vec<u32>,
    pub align_clocks: bool,
    pub file: FileOptions,
}

pub struct Converted {
    pub trace: PathBuf,
    /// Whether the trace could not get the name that was asked for.
    pub is_misplaced: bool,
    pub provenance: Provenance,
    /// How many system traces were merged. Their records are not counted.
    pub machines: usize,
    /// Each host or file with what was added to its times, if clocks were to be aligned.
    pub clocks: Vec<(String, Option<Correction>)>,
    pub bytes_read: u64,
    pub bytes_written: u64,
}

/// The output, which gets its real name only once every input has been read.
struct Staged(TraceFile);

impl Destination for Staged {
    type Outcome = TraceFile;

    fn deliver(&mut self, bundle: &mut Bundle) -> bool {
        self.0.append(bundle);
        self.0.stopped().is_none()
    }

    fn finish(self, _: Option<Summary>) -> TraceFile {
        self.0
    }
}

/// After an error there is no output, and an older file of its name is untouched.
pub fn convert(given: &[PathBuf], output: &Path, options: &ConvertOptions) -> Result<Converted> {
    let Listing { files, mut provenance } = read::list_files(given, &[output])?;
    let unwritable = || format!("cannot write {}", text::file(output));
    let staged = Output::create(output, options.file.mode).with_context(unwritable)?;
    staged.hide();
    let mut file = TraceFile::new(staged, options.file.clone());
    let progress = read::progress_over(&files)?;
    let overview = overview(&files, options, &progress)?;
    let is_wanted = |it: &&Overviewed| {
        options.ranks.is_empty() || it.ranks.iter().any(|rank| options.ranks.contains(rank))
    };
    let wanted = Vec::from_iter(overview.files.iter().filter(is_wanted));
    let as_machines = wanted.iter().any(|it| it.is_system_trace());
    if !as_machines {
        // The merged trace's clock is the wall clock.
        file.begin(Origin { time: 0, wall_time: 0, host: None }).with_context(unwritable)?;
    }
    let (mut sink, written) = BundleSink::spawn(Staged(file), WhenFull::Wait)?;
    let files = match overview.files.is_empty() {
        true => files,
        false => wanted.iter().map(|it| it.path.clone()).collect(),
    };
    let read = match as_machines {
        true => copy(&wanted, &overview, options, &progress, &mut sink),
        false => rewrite(&files, &overview, options, &progress, &mut sink),
    };
    sink.close(&Summary::default());
    // Waited for even after an error, so that the staged file is gone before we are.
    let mut file = written.recv()?;
    provenance.extend(read?);

    if let Some(Stopped::Failed(error)) = file.stopped() {
        bail!("{}: {error}", unwritable());
    }
    if provenance.counts[Count::Written] == 0 && !as_machines {
        ensure!(options.from.or(options.to).is_none(), "no event lies between --from and --to");
        let was_read = !(provenance.headers.is_empty() && provenance.sightings.is_empty());
        ensure!(was_read, "no input has events\n{}", provenance.warnings.join("\n"));
    }
    file.output.publish().with_context(unwritable)?;
    Ok(Converted {
        trace: file.output.name().to_owned(),
        is_misplaced: file.output.is_misplaced(),
        provenance,
        machines: if as_machines { wanted.len() } else { 0 },
        clocks: overview.clocks.iter().cloned().zip(overview.corrections.iter().copied()).collect(),
        bytes_read: progress.position(),
        bytes_written: file.written().bytes,
    })
}

/// Empty for a pipe, and for one file of another tool's, which seldom has several ranks.
fn overview(
    files: &[PathBuf],
    options: &ConvertOptions,
    progress: &ProgressBar,
) -> Result<Overview> {
    if !read::can_read_twice(files) {
        ensure!(
            !options.align_clocks,
            "--align-clocks reads its inputs twice, so they must be files"
        );
        return Ok(Overview::default());
    }
    if files.len() == 1 && read::open_trace(&files[0])?.is_none() {
        return Ok(Overview::default());
    }
    let mut overview = Overview::of(files, progress)?;
    check_ranks(
        &options.ranks,
        overview.files.iter().flat_map(|it| it.ranks.iter().copied()).collect(),
    )?;
    if options.align_clocks {
        overview.align_clocks();
    }
    Ok(overview)
}

fn check_ranks(wanted: &[u32], mut present: Vec<u32>) -> Result<()> {
    let Some(missing) = wanted.iter().find(|rank| !present.contains(rank)) else { return Ok(()) };
    present.sort();
    present.dedup();
    match text::list(&Vec::from_iter(present.iter().map(u32::to_string))) {
        list if list.is_empty() => bail!("there is no rank {missing}: no input says its rank"),
        list => bail!("there is no rank {missing}, only {list}"),
    }
}

fn rewrite(
    files: &[PathBuf],
    overview: &Overview,
    options: &ConvertOptions,
    progress: &ProgressBar,
    sink: &mut impl Sink,
) -> Result<Provenance> {
    let &ConvertOptions { layout, rows, from, to, .. } = options;
    let mut rewriter = Rewriter::new(sink, layout, rows);
    let mut ranks = Ranks::new(&options.ranks, overview, &mut rewriter);
    let (are_several, origin) = (files.len() > 1, overview.origin());
    let mut inputs =
        Inputs::new(InputOptions { are_several, are_merged: true, from, to, origin }, &mut ranks);
    for file in &overview.files {
        inputs.correct_clock(&file.path, overview.correction(file));
    }
    inputs.add_files(files, progress)?;
    let mut provenance = inputs.finish()?;
    check_ranks(&options.ranks, ranks.seen)?;
    provenance.counts += &rewriter.counts;
    Ok(provenance)
}

fn copy(
    files: &[&Overviewed],
    overview: &Overview,
    options: &ConvertOptions,
    progress: &ProgressBar,
    sink: &mut impl Sink,
) -> Result<Provenance> {
    let ConvertOptions { layout, rows, from, to, .. } = options;
    ensure!(
        layout.is_none() && rows.is_none() && from.or(*to).is_none(),
        "system traces are merged whole and as they are, so without --from, --to, --layout or --rows"
    );
    machines::merge(files, overview, sink)?;
    let mut provenance = Provenance::default();
    for file in files {
        progress.inc(file.path.metadata().map_or(0, |it| it.len()));
        provenance.extend(file.provenance.clone());
    }
    Ok(provenance)
}
