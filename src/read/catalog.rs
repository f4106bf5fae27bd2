//! Lists the inputs among the files and folders that a command is given.

use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use indicatif::ProgressBar;
use rayon::prelude::*;
use rustc_hash::FxHashSet;
use walkdir::WalkDir;

use super::decode::{self, Placement};
use super::diagnostics::{ReadDiagnostics, reason_to_skip_trace};
use super::entry::{Entry, FileKind, NOT_A_TRACE};
use super::format;
use super::import::ReadWarning;
use super::source::Source;
use crate::text;
use crate::trace::activity::Numbers;
use crate::trace::correlate::Discard;

/// The inputs that are worth reading, in the order in which they were given or found.
#[derive(Default)]
pub struct Catalog {
    pub entries: Vec<Entry>,
    /// This says why each other file was left out.
    pub diagnostics: ReadDiagnostics,
}

/// This is the same for all the names and links that one file has.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct FileId(u64, u64);

impl FileId {
    pub fn of(file: &Metadata) -> Self {
        Self(file.dev(), file.ino())
    }
}

impl Catalog {
    /// Searches each folder among `given` for traces, and passes over any of `outputs` in it.
    /// Fails if a folder has no trace.
    pub fn new(given: &[PathBuf], outputs: &[&Path]) -> Result<Self> {
        let outputs = outputs.iter().filter_map(|path| fs::metadata(path).ok());
        let mut search = Search {
            outputs: outputs.map(|file| FileId::of(&file)).collect(),
            ..Search::default()
        };
        for path in given {
            search.add(path)?;
        }
        // The heads are what takes time, so they are read side by side.
        let Search { sources, folders, diagnostics, .. } = search;
        let entries =
            sources.into_par_iter().map(|(source, is_named)| Entry::new(source, is_named));
        let mut catalog = Self { entries: entries.collect(), diagnostics };
        catalog.skip(|entry| Ok(entry.skip_reason()))?;
        for folder in folders {
            if !catalog.entries.iter().any(|entry| entry.path().starts_with(&folder)) {
                let reasons = catalog.diagnostics.skipped_in(&folder).take(8);
                let reasons = String::from_iter(reasons.map(|reason| format!("\n{reason}")));
                bail!("{} has no trace{reasons}", text::file(&folder));
            }
        }
        Ok(catalog)
    }

    /// Takes files that are in memory already.
    pub fn in_memory(files: &[&[u8]]) -> Self {
        let source = |(index, bytes): (usize, &&[u8])| {
            Source::in_memory(format!("input{index}").into(), bytes.to_vec())
        };
        let entries = files.iter().enumerate().map(|file| Entry::new(source(file), true));
        Self { entries: entries.collect(), ..Self::default() }
    }

    /// Leaves out the Perfetto traces in folders that have nothing of ours. That takes reading
    /// those whose heads do not show it, so it is only for a caller that cannot find out as it
    /// goes.
    pub fn skip_other_programs_traces(&mut self) -> Result<()> {
        self.skip(|entry| {
            if entry.is_named
                || !matches!(entry.kind, FileKind::Perfetto { has_recordings: false, .. })
            {
                return Ok(None);
            }
            let (_, mut packets) = format::unpack(entry.source.open(&ProgressBar::hidden())?)?;
            let contents = decode::decode(
                &mut packets,
                Placement::AsRecorded,
                &mut Numbers::default(),
                &mut Discard,
            );
            Ok(match contents {
                Ok(contents) => reason_to_skip_trace(&contents),
                Err(error) => Some(ReadWarning::MayBeIncomplete(error.to_string())),
            })
        })
    }

    fn skip(
        &mut self,
        reason_to_skip: impl Fn(&Entry) -> Result<Option<ReadWarning>>,
    ) -> Result<()> {
        for entry in std::mem::take(&mut self.entries) {
            match reason_to_skip(&entry)? {
                Some(reason) => self.diagnostics.skip(entry.path(), reason),
                None => self.entries.push(entry),
            }
        }
        Ok(())
    }
}

/// Finds files, without opening any.
#[derive(Default)]
struct Search {
    outputs: Vec<FileId>,
    seen: FxHashSet<FileId>,
    /// Each source is listed with whether the user named it.
    sources: Vec<(Source, bool)>,
    /// Each of these folders must turn out to have a trace.
    folders: Vec<PathBuf>,
    repeats: usize,
    diagnostics: ReadDiagnostics,
}

impl Search {
    fn add(&mut self, path: &Path) -> Result<()> {
        if path == Path::new("-") {
            self.sources.push((Source::standard_input(), true));
            return Ok(());
        }
        let metadata =
            fs::metadata(path).with_context(|| format!("cannot read {}", text::file(path)))?;
        if !metadata.is_dir() && !metadata.is_file() {
            self.sources.push((Source::pipe(path.to_owned()), true));
        } else if !self.seen.insert(FileId::of(&metadata)) {
            self.skip_repeat(path);
        } else if metadata.is_file() {
            self.sources.push((Source::file(path.to_owned(), metadata.len()), true));
        } else {
            let repeats_before = self.repeats;
            self.walk(path)?;
            // The traces of a folder may all have been found under other names already.
            if self.repeats == repeats_before {
                self.folders.push(path.to_owned());
            }
        }
        Ok(())
    }

    fn walk(&mut self, folder: &Path) -> Result<()> {
        // This order puts rank2 before rank10.
        let mut walk = WalkDir::new(folder)
            .min_depth(1)
            .follow_links(true)
            .sort_by(|one, other| {
                alphanumeric_sort::compare_os_str(one.file_name(), other.file_name())
            })
            .into_iter();
        while let Some(found) = walk.next() {
            match found.and_then(|found| Ok((found.metadata()?, found.into_path()))) {
                Ok((metadata, path)) => {
                    if !self.add_found(path, &metadata) && metadata.is_dir() {
                        walk.skip_current_dir();
                    }
                }
                Err(error) => {
                    let path = error.path().unwrap_or(folder);
                    match error.io_error() {
                        Some(error) if path == folder => {
                            bail!("cannot read {}: {error}", text::file(folder))
                        }
                        Some(error) => self
                            .diagnostics
                            .skip(path, ReadWarning::MayBeIncomplete(error.to_string())),
                        // The only other error is a link to a folder that the walk is inside.
                        None => self.skip_repeat(path),
                    }
                }
            }
        }
        Ok(())
    }

    /// Returns false if the file or folder is left out.
    fn add_found(&mut self, path: PathBuf, metadata: &Metadata) -> bool {
        let id = FileId::of(metadata);
        if self.outputs.contains(&id) {
            return false;
        }
        if path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b".")) {
            self.diagnostics.skip(&path, ReadWarning::Note("hidden".to_owned()));
            return false;
        }
        if !self.seen.insert(id) {
            self.skip_repeat(&path);
            return false;
        }
        if metadata.is_file() {
            self.sources.push((Source::file(path, metadata.len()), false));
        } else if !metadata.is_dir() {
            self.diagnostics.skip(&path, ReadWarning::Note(NOT_A_TRACE.to_owned()));
        }
        true
    }

    fn skip_repeat(&mut self, path: &Path) {
        self.repeats += 1;
        self.diagnostics.skip(path, ReadWarning::Note("given twice, or by a link".to_owned()));
    }
}
