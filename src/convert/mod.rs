//! Any inputs into one new trace file.

mod rewriter;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

pub use rewriter::Rewriter;

use crate::activity::{Count, Counts, Nanos};
use crate::encode::{Layout, RowsBy};
use crate::input::{self, InputOptions, Inputs, Provenance};
use crate::proto::collector::{Bundle, Summary};
use crate::sink::Sink;
use crate::sink::bundle::{BundleSink, Destination, WhenFull};
use crate::sink::file::{FileOptions, Origin, Output, Stopped, TraceFile};

pub struct ConvertOptions {
    pub layout: Option<Layout>,
    pub rows: Option<RowsBy>,
    /// Both count from the first event of all inputs.
    pub from: Option<Nanos>,
    pub to: Option<Nanos>,
    pub file: FileOptions,
}

pub struct Converted {
    pub trace: PathBuf,
    /// Whether the trace could not get the name that was asked for.
    pub is_misplaced: bool,
    pub counts: Counts,
    pub warnings: Vec<String>,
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
pub fn convert(given: &[PathBuf], output: &Path, options: ConvertOptions) -> Result<Converted> {
    let ConvertOptions { layout, rows, from, to, file } = options;
    let files = input::list_files(given, &[output])?;
    let unwritable = || format!("cannot write {}", output.display());
    let mut file =
        TraceFile::new(Output::create(output, file.mode).with_context(unwritable)?, file);
    // The merged trace's clock is the wall clock.
    file.begin(Origin { time: 0, wall_time: 0, host: None }).with_context(unwritable)?;
    let progress = input::progress_over(&files)?;
    let (mut sink, written) = BundleSink::spawn(Staged(file), WhenFull::Wait)?;

    let mut rewriter = Rewriter::new(&mut sink, layout, rows);
    let options = InputOptions { are_several: files.len() > 1, are_merged: true, from, to };
    let mut inputs = Inputs::new(options, &mut rewriter);
    let read = inputs.add_files(&files, &progress).and_then(|()| inputs.finish());
    let drawn = rewriter.counts.clone();
    drop(rewriter);
    sink.close(&Summary::default());
    // Waited for even after an error, so that the staged file is gone before we are.
    let mut file = written.recv()?;
    let Provenance { mut counts, warnings } = read?;
    counts += &drawn;

    if let Some(Stopped::Failed(error)) = file.stopped() {
        bail!("{}: {error}", unwritable());
    }
    ensure!(
        counts[Count::Written] > 0 || from.or(to).is_none(),
        "no event lies between --from and --to"
    );
    file.output.publish().with_context(unwritable)?;
    Ok(Converted {
        trace: file.output.name().to_owned(),
        is_misplaced: file.output.is_misplaced(),
        counts,
        warnings,
        bytes_read: progress.position(),
        bytes_written: file.written().bytes,
    })
}
