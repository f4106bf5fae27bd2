//! What reading found out beside the records: what was lost, skipped or suspect.

use std::path::{Path, PathBuf};

use indexmap::IndexMap;

use super::correlated::LaunchCounts;
use super::decode::Contents;
use super::import::ReadWarning;
use crate::text;
use crate::trace::activity::{Count, Counts};

pub(super) const NOT_OURS: &str = "it has nothing of gpufetto's; if it is another program's Perfetto trace, the UI opens it as it \
     is, and rocprofv3 can be asked for `--output-format rocpd` or `json`";

const SHORTENED: &str = "it covers less time than `--last` asked for, because the ring was full; a \
                         larger `--max-size` keeps more";

/// The diagnostics of any number of inputs.
#[derive(Clone, Default)]
pub struct ReadDiagnostics {
    /// This counts what was lost on the way into the files, and what correlating them counted.
    pub counts: Counts,
    /// This is true if records may be missing that `counts` does not have.
    pub may_be_incomplete: bool,
    pub perfetto_traces: usize,
    pub imported_traces: usize,
    /// This counts the launches of kernels in the imported traces.
    pub kernel_launches: u64,
    /// The key is the reason for which the files were skipped.
    skipped: IndexMap<String, Vec<PathBuf>>,
    warnings: Vec<String>,
}

impl ReadDiagnostics {
    pub fn extend(&mut self, other: Self) {
        self.counts += &other.counts;
        self.may_be_incomplete |= other.may_be_incomplete;
        self.perfetto_traces += other.perfetto_traces;
        self.imported_traces += other.imported_traces;
        self.kernel_launches += other.kernel_launches;
        for (reason, paths) in other.skipped {
            self.skipped.entry(reason).or_default().extend(paths);
        }
        self.warnings.extend(other.warnings);
    }

    /// Returns all the warnings. Each of them names its files.
    pub fn messages(&self) -> Vec<String> {
        let skipped = self.skipped.iter().map(|(reason, paths)| skip_message(reason, paths.iter()));
        skipped.chain(self.warnings.iter().cloned()).collect()
    }

    /// Returns the warnings about the files that were skipped in one folder.
    pub(super) fn skipped_in(&self, folder: &Path) -> impl Iterator<Item = String> {
        self.skipped.iter().filter_map(move |(reason, paths)| {
            let mut paths = paths.iter().filter(|path| path.starts_with(folder)).peekable();
            paths.peek()?;
            Some(skip_message(reason, paths))
        })
    }

    pub(super) fn skip(&mut self, path: &Path, reason: ReadWarning) {
        self.may_be_incomplete |= matches!(reason, ReadWarning::MayBeIncomplete(_));
        self.skipped.entry(reason.text().to_owned()).or_default().push(path.to_owned());
    }

    pub(super) fn warn(&mut self, path: &Path, warning: &ReadWarning) {
        self.may_be_incomplete |= matches!(warning, ReadWarning::MayBeIncomplete(_));
        self.warnings.push(format!("{}: {}", text::file(path), text::printable(warning.text())));
    }

    fn warn_of_missing_records(&mut self, path: &Path, warning: String) {
        self.warn(path, &ReadWarning::MayBeIncomplete(warning));
    }

    pub(super) fn add_imported(&mut self, path: &Path, counts: &Counts, launches: LaunchCounts) {
        self.imported_traces += 1;
        self.counts += counts;
        self.kernel_launches += launches.of_kernels;
        self.may_be_incomplete |= counts[Count::LaunchesWithoutWork] > 0;
        if launches.of_graphs_without_work > 0 {
            let count = launches.of_graphs_without_work as f64;
            let graphs = text::count(count, "launch of a graph has", "launches of graphs have");
            self.warn_of_missing_records(path, format!("{graphs} no work in the trace"));
        }
    }

    pub(super) fn add_decoded(&mut self, path: &Path, contents: &Contents) {
        self.perfetto_traces += 1;
        self.counts += &contents.losses();
        for ended in &contents.ended {
            let total = &mut self.counts[Count::DroppedKernelMetrics];
            *total = total.saturating_add(ended[Count::DroppedKernelMetrics]);
        }
        for without_work in contents.ended.iter().map(|counts| counts[Count::LaunchesWithoutWork]) {
            let total = &mut self.counts[Count::LaunchesWithoutWork];
            *total = total.saturating_add(without_work);
            self.may_be_incomplete |= without_work > 0;
        }
        if contents.is_cut_short {
            self.warn(path, &ReadWarning::cut_short());
        } else if !contents.unended.is_empty() && !contents.header.was_saved_midway() {
            let pids =
                Vec::from_iter(contents.unended.iter().map(|(process, _)| process.pid.to_string()));
            let warning = format!(
                "the recording of pid {} has no end, so its last records may be missing: the \
                 process was killed, or the trace was cut short",
                text::list(&pids)
            );
            self.warn_of_missing_records(path, warning);
        }
        if contents.header.excerpt.as_ref().is_some_and(|excerpt| excerpt.is_shortened()) {
            self.warn(path, &ReadWarning::Note(SHORTENED.to_owned()));
        }
        if contents.sequence_gaps > 0 {
            let gaps = contents.sequence_gaps;
            let warning = format!(
                "`traced` dropped some of our packets (gaps: {gaps}); give it a larger buffer"
            );
            self.warn_of_missing_records(path, warning);
        }
        if contents.unknown.possibly_ours > 0 {
            self.warn_of_missing_records(path, contents.unknown.to_string());
        }
        if contents.is_another_programs() {
            self.warn_of_missing_records(path, NOT_OURS.to_owned());
        }
    }
}

/// Returns why a Perfetto trace is to be skipped, if it only lies in a folder.
pub(super) fn reason_to_skip_trace(contents: &Contents) -> Option<ReadWarning> {
    if contents.may_hide_recordings() {
        Some(ReadWarning::MayBeIncomplete(contents.unknown.to_string()))
    } else if contents.is_another_programs() {
        Some(ReadWarning::Note(NOT_OURS.to_owned()))
    } else {
        None
    }
}

fn skip_message<'a>(reason: &str, paths: impl Iterator<Item = &'a PathBuf>) -> String {
    format!("skipped {}: {reason}", text::list(&Vec::from_iter(paths.map(text::file))))
}
