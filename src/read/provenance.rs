//! What reading found, beside the records.

use super::correlated::Launches;
use super::workers::Sighting;
use crate::read::decode::{Contents, Header};
use crate::read::import::ReadWarning;
use crate::text;
use crate::trace::activity::{Count, Counts};

#[derive(Clone, Default)]
pub struct Provenance {
    /// What was lost on the way into the files, and what correlating them counted.
    pub counts: Counts,
    /// Of kernels, in other tools' files.
    pub launches: u64,
    /// Whether records may be missing that `counts` does not have.
    pub has_gaps: bool,
    /// Each names its file.
    pub warnings: Vec<String>,
    /// Of each Perfetto trace.
    pub headers: Vec<Header>,
    /// Of each trace of another tool's.
    pub sightings: Vec<Sighting>,
}

impl Provenance {
    pub fn extend(&mut self, other: Self) {
        self.counts += &other.counts;
        self.launches += other.launches;
        self.has_gaps |= other.has_gaps;
        self.warnings.extend(other.warnings);
        self.headers.extend(other.headers);
        self.sightings.extend(other.sightings);
    }

    pub(super) fn warn(&mut self, name: &str, remark: ReadWarning) {
        self.has_gaps |= matches!(remark, ReadWarning::MayBeIncomplete(_));
        self.warnings.push(format!("{}: {}", text::file(name), text::printable(remark.text())));
    }

    pub(super) fn add_imported(&mut self, name: &str, counts: &Counts, launches: Launches) {
        self.counts += counts;
        self.launches += launches.of_kernels;
        self.has_gaps |= counts[Count::LaunchesWithoutWork] > 0;
        if let graphs @ 1.. = launches.of_graphs_without_work {
            let graphs =
                text::count(graphs as f64, "launch of a graph has", "launches of graphs have");
            self.warn(name, ReadWarning::MayBeIncomplete(format!("{graphs} no work in the trace")));
        }
    }

    pub(super) fn add_decoded(&mut self, name: &str, contents: Contents) {
        self.counts += &contents.losses();
        for lacking in contents.ended.iter().map(|counts| counts[Count::LaunchesWithoutWork]) {
            let all = &mut self.counts[Count::LaunchesWithoutWork];
            *all = all.saturating_add(lacking);
            self.has_gaps |= lacking > 0;
        }
        let pids =
            Vec::from_iter(contents.unended.iter().map(|(process, _)| process.pid.to_string()));
        if contents.is_cut_short {
            self.warn(name, ReadWarning::cut_short());
        } else if !pids.is_empty() {
            let warning = format!(
                "the recording of pid {} has no end, so its last records may be missing: the \
                 process was killed, or the trace was cut short",
                text::list(&pids)
            );
            self.warn(name, ReadWarning::MayBeIncomplete(warning));
        }
        if let gaps @ 1.. = contents.sequence_gaps {
            let warning = format!(
                "`traced` dropped some of our packets (gaps: {gaps}); give it a larger buffer"
            );
            self.warn(name, ReadWarning::MayBeIncomplete(warning));
        }
        if contents.is_another_programs() {
            self.warn(name, ReadWarning::MayBeIncomplete(super::NOT_OURS.to_owned()));
        }
        self.headers.push(contents.header);
    }
}
