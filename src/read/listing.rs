//! Finds the traces among the files and folders that a command is given.

use std::fs::{self, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use flate2::CrcReader;
use rustc_hash::{FxHashMap, FxHashSet};

use super::screening::{no_trace, objection};
use super::{Provenance, Survey, outputs};
use crate::read::import::ReadWarning;
use crate::text;

const TWICE: &str = "given twice, or by a link";
const XPLANE: &str = ".xplane.pb";

pub struct Listing {
    pub files: Vec<PathBuf>,
    /// With a warning about each file that was left out.
    pub provenance: Provenance,
}

/// `given`, with each folder replaced by the traces below it. No output is among them.
pub fn list_files(given: &[PathBuf], outputs: &[&Path]) -> Result<Listing> {
    outputs.iter().try_for_each(|output| outputs::check(output, given))?;
    let outputs = outputs.iter().filter_map(|path| fs::metadata(path).ok());
    let mut search =
        Search { outputs: outputs.map(|it| identity(&it)).collect(), ..Search::default() };
    for input in given {
        match fs::metadata(input) {
            Ok(folder) if folder.is_dir() => search.given_folder(input, &folder)?,
            Ok(file) if file.is_file() && !search.is_new(input, &file) => {}
            _ => search.files.push(input.clone()),
        }
    }
    search.drop_second_forms();
    let mut provenance = Provenance::default();
    for (reason, paths) in search.skipped {
        provenance.has_gaps |= matches!(reason, ReadWarning::MayBeIncomplete(_));
        provenance.warnings.push(account_of(&reason, &paths));
    }
    Ok(Listing { files: search.files, provenance })
}

/// The same for all the names and links that a file has.
pub fn identity(file: &Metadata) -> (u64, u64) {
    (file.dev(), file.ino())
}

#[derive(Default)]
struct Search {
    outputs: Vec<(u64, u64)>,
    seen: FxHashSet<(u64, u64)>,
    by_head: FxHashMap<(u32, u64), Vec<PathBuf>>,
    files: Vec<PathBuf>,
    /// Those of `files` that were found in a folder, and that `convert` wrote.
    converted: Vec<PathBuf>,
    skipped: Vec<(ReadWarning, Vec<PathBuf>)>,
}

impl Search {
    fn given_folder(&mut self, folder: &Path, metadata: &Metadata) -> Result<()> {
        if !self.is_new(folder, metadata) {
            return Ok(());
        }
        let files_before = self.files.len();
        self.folder(folder)?;
        let others =
            self.skipped.iter().filter(|(_, paths)| paths.iter().any(|it| it.starts_with(folder)));
        let has_repeats = others.clone().any(|(why, _)| why.text() == TWICE);
        let others = others.map(|(why, paths)| format!("\n{}", account_of(why, paths)));
        ensure!(
            self.files.len() > files_before || has_repeats,
            "{} has no trace{}",
            text::file(folder),
            String::from_iter(others.take(8))
        );
        Ok(())
    }

    /// Searches in the order of rank2 before rank10.
    fn folder(&mut self, folder: &Path) -> Result<()> {
        let entries = fs::read_dir(folder).and_then(Iterator::collect::<Result<Vec<_>, _>>);
        let mut entries = entries.with_context(|| format!("cannot read {}", text::file(folder)))?;
        entries.sort_by_key(|entry| (entry.file_name().len(), entry.file_name()));
        for entry in entries {
            let path = entry.path();
            match fs::metadata(&path) {
                Ok(file) if self.outputs.contains(&identity(&file)) => {}
                _ if entry.file_name().as_encoded_bytes().starts_with(b".") => {
                    self.skip(&path, ReadWarning::Note("hidden".to_owned()));
                }
                Err(error) => self.skip(&path, ReadWarning::MayBeIncomplete(error.to_string())),
                Ok(file) if !self.is_new(&path, &file) => {}
                Ok(folder) if folder.is_dir() => self.folder(&path)?,
                Ok(file) if !file.is_file() => self.skip(&path, no_trace()),
                Ok(_) => self.file(path),
            }
        }
        Ok(())
    }

    fn file(&mut self, path: PathBuf) {
        match objection(&path) {
            Ok(None) if self.is_copy_of_ours(&path) => {
                self.skip(&path, ReadWarning::Note("a copy of another input".to_owned()));
            }
            Ok(None) => {
                if Survey::of_head(&path).is_some_and(|head| head.contents.header.is_converted()) {
                    self.converted.push(path.clone());
                }
                self.files.push(path);
            }
            Ok(Some(reason)) => self.skip(&path, reason),
            Err(error) => self.skip(&path, ReadWarning::MayBeIncomplete(error.to_string())),
        }
    }

    /// Copies of other tools' files are told as they are read.
    fn is_copy_of_ours(&mut self, path: &Path) -> bool {
        let Some(head) = checksum(path, 64 << 10) else { return false };
        let alike = self.by_head.entry(head).or_default();
        let is_copy =
            alike.iter().any(|other| checksum(other, u64::MAX) == checksum(path, u64::MAX));
        alike.push(path.to_owned());
        is_copy
    }

    fn is_new(&mut self, path: &Path, metadata: &Metadata) -> bool {
        let is_new = self.seen.insert(identity(metadata));
        if !is_new {
            self.skip(path, ReadWarning::Note(TWICE.to_owned()));
        }
        is_new
    }

    /// Leaves out what was made from other inputs, and that reading would not show to be a copy.
    fn drop_second_forms(&mut self) {
        let all = std::mem::take(&mut self.files);
        let planes = Vec::from_iter(all.iter().filter(|it| it.to_string_lossy().ends_with(XPLANE)));
        for file in &all {
            let reason = match planes.iter().any(|plane| is_export_of(file, plane)) {
                true => "XLA exported it from the .xplane.pb beside it",
                false if self.converted.len() < all.len() && self.converted.contains(file) => {
                    "an earlier output of `convert`, which is read only if it is named"
                }
                false => {
                    self.files.push(file.clone());
                    continue;
                }
            };
            self.skip(file, ReadWarning::Note(reason.to_owned()));
        }
    }

    fn skip(&mut self, path: &Path, reason: ReadWarning) {
        match self.skipped.iter_mut().find(|(other, _)| *other == reason) {
            Some((_, paths)) => paths.push(path.to_owned()),
            None => self.skipped.push((reason, vec![path.to_owned()])),
        }
    }
}

/// Of up to `limit` bytes of a Perfetto trace, with their number.
fn checksum(path: &Path, limit: u64) -> Option<(u32, u64)> {
    let mut bytes = CrcReader::new(super::open_trace(path).ok()??.take(limit));
    // A copy that is cut short differs by its length.
    let length = io::copy(&mut bytes, &mut io::sink()).unwrap_or(0);
    Some((bytes.crc().sum(), length))
}

fn account_of(reason: &ReadWarning, skipped: &[PathBuf]) -> String {
    let names = text::list(&Vec::from_iter(skipped.iter().map(text::file)));
    format!("skipped {names}: {}", reason.text())
}

/// JAX writes `HOST.trace.json.gz`, and on request `perfetto_trace.json.gz`.
fn is_export_of(file: &Path, plane: &Path) -> bool {
    let [name, plane_name] =
        [file, plane].map(|it| it.file_name().unwrap_or_default().to_string_lossy());
    let stem = name.trim_end_matches(".gz").strip_suffix("trace.json");
    file.parent() == plane.parent()
        && stem.is_some_and(|it| {
            it == "perfetto_" || it.strip_suffix('.') == plane_name.strip_suffix(XPLANE)
        })
}
