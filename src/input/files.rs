//! The files that a command is given: finding them in folders, and reading them with progress.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::Inputs;
use super::detect::Bytes;
use crate::analysis::words;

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

impl Inputs<'_> {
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
