//! Opens the files that a command is given, and reads them with progress.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use rayon::prelude::*;

use super::detect::{self, Bytes, Format, SQLITE};
use super::{InputOptions, Inputs, Provenance};
use crate::analysis::ranks::Census;
use crate::read::import;
use crate::text;
use crate::trace::correlate::Recordings;

const STANDARD_INPUT: &str = "-";

/// A bar that shows only on a terminal, and that is cleared when it is dropped.
pub fn progress_over(files: &[PathBuf]) -> Result<ProgressBar> {
    let sizes = files.iter().filter_map(|path| fs::metadata(path).ok()).map(|file| file.len());
    let style = ProgressStyle::with_template("{bar:30} {bytes}/{total_bytes} {wide_msg}")?;
    Ok(ProgressBar::new(sizes.sum()).with_style(style).with_finish(ProgressFinish::AndClear))
}

/// Whether none of them is a pipe.
pub fn can_read_twice(files: &[PathBuf]) -> bool {
    files.iter().all(|path| path != Path::new(STANDARD_INPUT) && path.is_file())
}

/// The packets of a Perfetto trace. None for a file of another kind.
pub fn open_trace(path: &Path) -> Result<Option<Bytes<'static>>> {
    let (format, bytes) =
        detect::detect(Box::new(open(path)?)).with_context(|| text::file(path))?;
    Ok((format == Format::Packets).then_some(bytes))
}

fn open(path: &Path) -> Result<File> {
    File::open(path).with_context(|| format!("cannot read {}", text::file(path)))
}

pub fn read(
    files: &[PathBuf],
    options: InputOptions,
    progress: &ProgressBar,
    out: &mut dyn Recordings,
) -> Result<Provenance> {
    let mut inputs = Inputs::new(options, out);
    inputs.add_files(files, progress)?;
    inputs.finish()
}

/// Calls `read` with each group of files alone, on all cores. An error is that of the first.
pub fn side_by_side<T: Send>(
    groups: &[Vec<PathBuf>],
    read: impl Fn(&[PathBuf]) -> Result<T> + Send + Sync,
) -> Result<Vec<T>> {
    groups.par_iter().map(|group| read(group)).collect::<Vec<_>>().into_iter().collect()
}

pub fn each_alone(files: &[PathBuf]) -> Vec<Vec<PathBuf>> {
    files.chunks(1).map(<[_]>::to_vec).collect()
}

/// A first pass over each file, for its collectives and its extent.
pub fn census(files: &[PathBuf], progress: &ProgressBar) -> Result<Vec<(Provenance, Census)>> {
    let options = InputOptions { are_several: true, ..InputOptions::default() };
    let taken = side_by_side(&each_alone(files), |file| {
        let mut census = Census::default();
        Ok((read(file, options, progress, &mut census)?, census))
    });
    progress.reset();
    taken
}

impl Inputs<'_> {
    /// Has `nanos` added to the times of a file that is yet to be added.
    pub fn correct_clock(&mut self, path: &Path, nanos: i64) {
        self.corrections.insert(path.display().to_string(), nanos);
    }

    pub fn add_files(&mut self, files: &[PathBuf], progress: &ProgressBar) -> Result<()> {
        for path in files {
            if path == Path::new(STANDARD_INPUT) {
                self.add("standard input", Box::new(progress.wrap_read(io::stdin())))?;
                continue;
            }
            progress.set_message(text::file(path));
            let (name, file) = (path.display().to_string(), open(path)?);
            // SQLite reads a file in place, which spares a copy of it.
            let mut head = [0; SQLITE.len()];
            if file.read_exact_at(&mut head, 0).is_ok() && head == SQLITE {
                let found = import::read_database_at(path);
                self.add_imported(&name, found).with_context(|| text::file(path))?;
                progress.inc(file.metadata()?.len());
            } else {
                self.add(&name, Box::new(progress.wrap_read(file)))?;
            }
        }
        Ok(())
    }
}
