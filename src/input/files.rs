//! The files that a command is given: finding them in folders, and reading them with progress.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use rayon::prelude::*;

use super::detect::{self, Bytes, Format};
use super::{InputOptions, Inputs, Provenance};
use crate::analysis::words;
use crate::correlate::Recordings;

const STANDARD_INPUT: &str = "-";

/// `given`, with each folder replaced by the traces below it. No output is among them.
pub fn list_files(given: &[PathBuf], outputs: &[&Path]) -> Result<Vec<PathBuf>> {
    let outputs = Vec::from_iter(outputs.iter().filter_map(|path| fs::canonicalize(path).ok()));
    let is_output = |path: &Path| fs::canonicalize(path).is_ok_and(|path| outputs.contains(&path));
    let mut files = Vec::new();
    for input in given {
        ensure!(!is_output(input), "{} is both an input and the output", input.display());
        if !input.is_dir() {
            files.push(input.clone());
            continue;
        }
        let before = files.len();
        find_traces(input, &mut files)
            .with_context(|| format!("cannot read {}", input.display()))?;
        files.retain(|path| !is_output(path));
        ensure!(
            files.len() > before,
            "{} has no .json, .json.gz or .pftrace file",
            input.display()
        );
    }
    Ok(files)
}

/// Searches below `folder`, in the order of rank2 before rank10.
fn find_traces(folder: &Path, found: &mut Vec<PathBuf>) -> io::Result<()> {
    let mut entries = fs::read_dir(folder)?.collect::<io::Result<Vec<_>>>()?;
    entries.sort_by_key(|entry| (entry.file_name().len(), entry.file_name()));
    for entry in entries {
        let name = entry.file_name().to_string_lossy().to_lowercase();
        let is_trace = [".json", ".pftrace"]
            .iter()
            .any(|ending| name.trim_end_matches(".gz").ends_with(ending));
        match entry.file_type()?.is_dir() {
            _ if name.starts_with('.') => {}
            true => find_traces(&entry.path(), found)?,
            false => found.extend(is_trace.then(|| entry.path())),
        }
    }
    Ok(())
}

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
    let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(match detect::detect(Box::new(file)).with_context(|| path.display().to_string())? {
        Format::Packets(packets) => Some(packets),
        Format::Json(_) => None,
    })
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

/// Calls `read` with each file alone, on all cores. An error is that of the first bad file.
pub fn side_by_side<T: Send>(
    files: &[PathBuf],
    read: impl Fn(&[PathBuf]) -> Result<T> + Send + Sync,
) -> Result<Vec<T>> {
    files.par_chunks(1).map(read).collect::<Vec<_>>().into_iter().collect()
}

impl Inputs<'_> {
    /// Has `nanos` added to the times of a file that is yet to be added.
    pub fn correct_clock(&mut self, path: &Path, nanos: i64) {
        self.corrections.insert(path.display().to_string(), nanos);
    }

    pub fn add_files(&mut self, files: &[PathBuf], progress: &ProgressBar) -> Result<()> {
        for path in files {
            let is_piped = path == Path::new(STANDARD_INPUT);
            let name =
                if is_piped { "standard input".to_owned() } else { path.display().to_string() };
            progress.set_message(words::printable(&name));
            let bytes: Bytes<'_> = match is_piped {
                true => Box::new(io::stdin()),
                false => Box::new(File::open(path).with_context(|| format!("cannot read {name}"))?),
            };
            self.add(&name, Box::new(progress.wrap_read(bytes)))?;
        }
        Ok(())
    }
}
