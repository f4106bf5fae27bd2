//! Reads the groups of a plan, and hands their records on as those of one trace.

use std::borrow::Borrow;
use std::io::Read;
use std::mem;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use flate2::CrcReader;
use indicatif::ProgressBar;
use rustc_hash::FxHashMap;

use super::copies::{Checksum, SeenTraces, are_windows_of_one_process};
use super::correlated::CorrelatingReceiver;
use super::decode::{self, Contents, Packet, Placement};
use super::diagnostics::{NOT_OURS, ReadDiagnostics, reason_to_skip_trace};
use super::entry::Entry;
use super::format;
use super::import::{FeedOptions, ImportedFile, ReadWarning, TraceSummary};
use super::load::{Content, LoadedFile};
use super::plan::Plan;
use super::symbols::{self, ModuleFinder};
use crate::text;
use crate::trace::activity::{Count, Counts, Numbers, OwnNumbers};
use crate::trace::correlate::{Discard, Recordings};

const NO_WALL_CLOCK: &str = "it has no wall clock, so it may not line up with the other inputs";
const NO_WORK: &str = "nothing in it was recognised as GPU work";
const OTHER_DATA: &str = "it has packets that gpufetto did not write; a trace made with --system \
                          can be merged only from a file";

/// How the inputs are to be placed.
#[derive(Clone, Copy, Default)]
pub struct ReadOptions<'a> {
    /// Several files are put on the wall clock, and their processes are labelled to tell them
    /// apart.
    pub has_several_files: bool,
    /// A new trace is on the wall clock too, and cannot keep the packets of other programs.
    pub is_for_new_trace: bool,
    /// This leaves a single file on its own clock, even for a new trace.
    pub keeps_clock: bool,
    /// These nanoseconds are added to the times of each entry. The list may be empty.
    pub clock_corrections: &'a [i64],
}

/// Reads files one after the other. It skips copies, joins the windows of a process, and keeps
/// equal pids and GPU numbers of different files apart.
pub struct Reader<'a> {
    options: ReadOptions<'a>,
    progress: &'a ProgressBar,
    numbers: Numbers,
    seen: SeenTraces,
    /// These are the imported processes of the current group, by the pid that their files give
    /// them.
    processes: FxHashMap<String, Vec<ImportedProcess>>,
    pub diagnostics: ReadDiagnostics,
}

/// A process of which another tool has recorded one or more windows.
struct ImportedProcess {
    /// The name of its first file.
    label: String,
    windows: Vec<TraceSummary>,
    /// All its windows get the same numbers for their pids, threads and GPUs.
    numbers: OwnNumbers,
}

impl<'a> Reader<'a> {
    pub fn new(options: ReadOptions<'a>, progress: &'a ProgressBar) -> Self {
        Self {
            options,
            progress,
            numbers: Numbers::default(),
            seen: SeenTraces::default(),
            processes: FxHashMap::default(),
            diagnostics: ReadDiagnostics::default(),
        }
    }

    /// Reads all the groups of a plan into one consumer.
    pub fn read_plan(&mut self, plan: &Plan, out: &mut dyn Recordings) -> Result<()> {
        plan.groups().try_for_each(|group| self.read_group(&plan.entries, group, out))
    }

    /// Reads one group. Only one of its files is in memory at a time, unless some are cut short.
    pub fn read_group(
        &mut self,
        entries: &[Entry],
        group: &[usize],
        out: &mut dyn Recordings,
    ) -> Result<()> {
        let progress = self.progress;
        self.read_loaded(group.iter().map(|&index| LoadedFile::load(entries, index, progress)), out)
    }

    /// Reads the files of one group as `files` yields them.
    pub fn read_loaded<'e>(
        &mut self,
        files: impl Iterator<Item = Result<impl Borrow<LoadedFile<'e>>>>,
        out: &mut dyn Recordings,
    ) -> Result<()> {
        self.processes.clear();
        // A file that is cut short waits until the end, since a whole copy of it may still come.
        let mut cut_short = Vec::new();
        for file in files {
            let file = file?;
            let summaries = summarize(file.borrow());
            if summaries.iter().any(|summary| summary.is_cut_short) {
                cut_short.push((file, summaries));
            } else {
                self.read_file(file.borrow(), summaries, out)?;
            }
        }
        cut_short
            .into_iter()
            .try_for_each(|(file, summaries)| self.read_file(file.borrow(), summaries, out))
    }

    /// Takes over what `other` has read, so that this reader knows copies of it.
    pub(super) fn absorb(&mut self, other: Self) {
        self.seen.extend(other.seen);
        self.diagnostics.extend(other.diagnostics);
    }

    /// Shows each packet of a Perfetto trace to `visit`, while checking the trace as usual. Returns
    /// `None` if the file is skipped as a copy.
    pub fn visit_packets(
        &mut self,
        file: &LoadedFile<'_>,
        visit: &mut dyn FnMut(&[u8], &Packet<'_>),
    ) -> Result<Option<Contents>> {
        let Content::Packets(packets) = &file.content else {
            bail!("convert it to a trace first, to merge it with system traces");
        };
        self.read_packets(file, &mut *packets.borrow_mut(), &mut Discard, visit)
    }

    fn read_file(
        &mut self,
        file: &LoadedFile<'_>,
        summaries: Vec<TraceSummary>,
        out: &mut dyn Recordings,
    ) -> Result<()> {
        let (path, ignore) = (file.entry.path(), &mut |_: &[u8], _: &Packet<'_>| {});
        out.begin_input(file.index);
        let result = match &file.content {
            Content::Imported(imported) => self.read_imported(file, imported, summaries, out),
            Content::Packets(packets) => {
                self.read_packets(file, &mut *packets.borrow_mut(), out, ignore).map(drop)
            }
            Content::PacketsInMemory(packets) => {
                self.read_packets(file, &mut &packets[..], out, ignore).map(drop)
            }
            Content::Empty(reason) if self.options.has_several_files => {
                self.diagnostics
                    .warn(path, &ReadWarning::MayBeIncomplete(format!("skipped: {reason}")));
                Ok(())
            }
            Content::Empty(reason) => Err(anyhow::Error::msg(reason.clone())),
        };
        result.with_context(|| text::file(path))
    }

    fn read_packets(
        &mut self,
        file: &LoadedFile<'_>,
        packets: &mut (dyn Read + Send),
        out: &mut dyn Recordings,
        visit: &mut dyn FnMut(&[u8], &Packet<'_>),
    ) -> Result<Option<Contents>> {
        let (entry, mut reopened) = (file.entry, None);
        if let Some(head_hash) = entry.head_hash
            && let originals @ [_, ..] = self.seen.perfetto_with_head(head_hash)
            && !entry.is_named
        {
            if originals.contains(&Checksum::of_all(&mut *packets)) {
                self.diagnostics
                    .skip(entry.path(), ReadWarning::Note("a copy of another input".to_owned()));
                return Ok(None);
            }
            // It begins as another trace does and then differs, as after joining files with `cat`.
            reopened = Some(format::unpack(entry.source.open(&ProgressBar::hidden())?)?.1);
        }
        let mut packets = CrcReader::new(match &mut reopened {
            Some(reopened) => reopened as &mut (dyn Read + Send),
            None => packets,
        });

        let ReadOptions { has_several_files, is_for_new_trace, keeps_clock, .. } = self.options;
        let placement = if has_several_files || (is_for_new_trace && !keeps_clock) {
            Placement::AmongOthers { correction: self.clock_correction(file) }
        } else {
            Placement::AsRecorded
        };
        let mut contents =
            decode::decode_and_visit(&mut packets, placement, &mut self.numbers, out, visit)?;
        ensure!(contents.packets > 0, "it ends before its first whole packet");
        if let Some(head_hash) = entry.head_hash {
            self.seen.add_perfetto(head_hash, Checksum::so_far(&packets));
        }
        // The head of a file in a folder may not have shown that it is none of ours.
        if !entry.is_named
            && let Some(reason) = reason_to_skip_trace(&contents)
        {
            self.diagnostics.skip(entry.path(), reason);
            return Ok(None);
        }
        ensure!(!contents.may_hide_recordings(), "{}", contents.unknown);
        if is_for_new_trace {
            ensure!(!contents.is_another_programs(), NOT_OURS);
            ensure!(!contents.header.has_other_data, OTHER_DATA);
        }
        contents.local_symbols =
            symbols::look_up(&contents.symbols, |module| ModuleFinder::default().open(module));
        out.name_addresses(&contents.symbols);
        out.name_addresses(&contents.local_symbols);
        self.diagnostics.add_decoded(entry.path(), &contents);
        Ok(Some(contents))
    }

    fn read_imported(
        &mut self,
        file: &LoadedFile<'_>,
        imported: &ImportedFile,
        summaries: Vec<TraceSummary>,
        out: &mut dyn Recordings,
    ) -> Result<()> {
        let (path, has_several_files) = (file.entry.path(), self.options.has_several_files);
        let clock_correction = self.clock_correction(file);
        let mut lost_in_file = Counts::default();
        lost_in_file[Count::LostMalformed] = imported.malformed;
        let (mut originals, mut has_new_traces, mut has_work, mut lacks_wall_clock) =
            (Vec::new(), false, false, false);
        for (trace, summary) in imported.traces.iter().zip(summaries) {
            if let Some(original) = self.seen.original_of(&summary) {
                originals.push(text::file(original));
                continue;
            }
            has_new_traces = true;
            has_work |= summary.works > 0;
            lacks_wall_clock |= !summary.has_wall_clock;
            self.seen.add_imported(path, summary.clone());

            let process =
                add_window(self.processes.entry(summary.pid.clone()).or_default(), summary, path);
            let label = if has_several_files { Some(&*process.label) } else { None };
            let mut receiver = CorrelatingReceiver::new(mem::take(&mut lost_in_file), out);
            self.numbers.swap_input(&mut process.numbers);
            trace.feed(
                FeedOptions { label, clock_correction },
                &mut self.numbers,
                &mut receiver,
            )?;
            self.numbers.swap_input(&mut process.numbers);
            let (counts, launches) = receiver.finish();
            self.diagnostics.add_imported(path, &counts, launches);
        }

        // What is wrong with a mere copy does not matter.
        if has_new_traces || originals.is_empty() {
            imported.warnings.iter().for_each(|warning| self.diagnostics.warn(path, warning));
        }
        if !originals.is_empty() {
            originals.dedup();
            let warning = format!("skipped what {} has too", text::list(&originals));
            self.diagnostics.warn(path, &ReadWarning::Note(warning));
        }
        if has_several_files && lacks_wall_clock {
            self.diagnostics.warn(path, &ReadWarning::Note(NO_WALL_CLOCK.to_owned()));
        }
        if has_new_traces && !has_work {
            self.diagnostics.warn(path, &ReadWarning::MayBeIncomplete(NO_WORK.to_owned()));
        }
        Ok(())
    }

    fn clock_correction(&self, file: &LoadedFile<'_>) -> i64 {
        self.options.clock_corrections.get(file.index).copied().unwrap_or(0)
    }
}

/// Returns a summary of each trace in another tool's file, and none for a Perfetto trace.
fn summarize(file: &LoadedFile<'_>) -> Vec<TraceSummary> {
    match &file.content {
        Content::Imported(imported) => {
            imported.traces.iter().map(|trace| trace.summary()).collect()
        }
        Content::Empty(_) | Content::Packets(_) | Content::PacketsInMemory(_) => Vec::new(),
    }
}

/// Adds a trace to the process of which it is another window, or else to a new one.
fn add_window<'p>(
    processes: &'p mut Vec<ImportedProcess>,
    trace: TraceSummary,
    path: &Path,
) -> &'p mut ImportedProcess {
    let is_continued = |process: &ImportedProcess| {
        process.windows.iter().all(|window| are_windows_of_one_process(&trace, window))
    };
    let index = processes.iter().position(is_continued).unwrap_or_else(|| {
        let label = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        processes.push(ImportedProcess {
            label,
            windows: Vec::new(),
            numbers: OwnNumbers::default(),
        });
        processes.len() - 1
    });
    processes[index].windows.push(trace);
    &mut processes[index]
}
