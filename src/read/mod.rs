//! Any files that we read, as the recordings of one trace: for `convert`, `report` and `diff`.
//!
//! ```text
//!                     ┌─ another tool's ─► import ─► workers ─► correlated ─┐
//! listing ─► detect ──┤                                                     ├─► window ─► Recordings
//!                     └─ .pftrace ───────► decode ──────────────────────────┘
//! ```

mod correlated;
pub mod decode;
mod detect;
mod files;
mod foreign;
mod import;
mod listing;
mod outputs;
mod provenance;
mod screening;
mod survey;
mod window;
mod workers;

use std::io::Read;
use std::mem;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustc_hash::FxHashMap;

pub use files::{
    can_read_twice, census, each_alone, open_trace, progress_over, read, side_by_side,
};
pub use listing::{Listing, list_files};
pub use outputs::check_report_outputs;
pub use provenance::Provenance;
pub use survey::Survey;
pub use workers::{Workers, groups};

use crate::text;
use crate::trace::activity::{Count, Counts, Interval, Nanos, Numbers};
use crate::trace::correlate::Recordings;
use correlated::Correlated;
use decode::Placement;
use detect::{Bytes, Format};
use import::{FeedOptions, ImportedFile, ImportedTrace, ReadError, ReadWarning};
use window::Window;

const NO_WALL_CLOCK: &str = "it has no wall clock, so it may not line up with the other inputs";
const NO_WORK: &str = "nothing in it was recognised as GPU work";
const NOT_OURS: &str = "it has nothing of gpufetto's; if it is another program's Perfetto trace, \
                        the UI opens it as it is, and rocprofv3 can be asked for \
                        `--output-format rocpd` or `json`";
const OTHER_DATA: &str = "it has packets that gpufetto did not write; a trace made with --system \
                          can be merged only from a file";

#[derive(Clone, Copy, Debug, Default)]
pub struct InputOptions {
    pub are_several: bool,
    /// Whether they go into a new trace, which is on the wall clock and has only our own packets.
    pub are_merged: bool,
    /// Both count from the first event of all inputs.
    pub from: Option<Nanos>,
    pub to: Option<Nanos>,
    /// The first event of any files that are left out.
    pub origin: Option<Nanos>,
}

pub struct Inputs<'a> {
    out: &'a mut dyn Recordings,
    options: InputOptions,
    numbers: Numbers,
    workers: Workers,
    /// Inputs wait here only if times are to be cut, which needs the earliest of all.
    waiting: Vec<(String, Waiting)>,
    origin: Option<Nanos>,
    /// By the input's name.
    corrections: FxHashMap<String, i64>,
    provenance: Provenance,
}

enum Waiting {
    Imported(Admitted),
    Packets(Vec<u8>),
}

/// Another tool's trace that is no copy of an earlier one.
struct Admitted {
    trace: Box<dyn ImportedTrace>,
    worker: usize,
    lost: Counts,
}

impl<'a> Inputs<'a> {
    pub fn new(options: InputOptions, out: &'a mut dyn Recordings) -> Self {
        let (numbers, workers, waiting, corrections, provenance) = Default::default();
        let origin = options.origin;
        Self { out, options, numbers, workers, waiting, origin, corrections, provenance }
    }

    pub fn add(&mut self, name: &str, input: Bytes<'_>) -> Result<()> {
        self.add_unnamed(name, input).with_context(|| text::file(name))
    }

    fn add_unnamed(&mut self, name: &str, input: Bytes<'_>) -> Result<()> {
        let (format, mut input) = detect::detect(input)?;
        match format {
            Format::Empty => bail!("it is empty"),
            Format::Foreign(foreign) => bail!(foreign.advice(name)),
            Format::Json => self.add_imported(name, import::read_json(&mut input)),
            Format::XPlane => self.add_imported(name, import::read_xplane(&mut input)),
            Format::Database => self.add_imported(name, import::read_database(&mut input)),
            Format::Packets if self.is_cut() => {
                let mut bytes = Vec::new();
                input.read_to_end(&mut bytes)?;
                let extent = Survey::of(&mut &bytes[..], self.placement(name))?.extent;
                self.hold(name, extent.map(|extent| extent.start), Waiting::Packets(bytes));
                Ok(())
            }
            Format::Packets => self.decode(name, &mut input),
        }
    }

    fn add_imported(&mut self, name: &str, found: Result<ImportedFile, ReadError>) -> Result<()> {
        let ImportedFile { traces, mut warnings, malformed } = match found {
            Err(ReadError::NothingToRead(why)) if self.options.are_several => ImportedFile {
                warnings: vec![ReadWarning::MayBeIncomplete(format!("skipped: {why}"))],
                ..ImportedFile::default()
            },
            // An error may quote the file.
            found => found.map_err(|error| anyhow!(text::printable(&error.to_string())))?,
        };
        let (mut lost, mut originals, mut admitted) = (Counts::default(), Vec::new(), Vec::new());
        lost[Count::LostMalformed] = malformed;
        for trace in traces {
            let outline = trace.summary();
            self.provenance.sightings.push((name.to_owned(), outline.clone()));
            let worker = match self.workers.admit(name, &outline) {
                Ok(worker) => worker,
                Err(original) => {
                    originals.push(text::file(original));
                    continue;
                }
            };
            let correction = self.correction(name);
            let (start, lost) =
                (outline.span.start.saturating_add_signed(correction), mem::take(&mut lost));
            admitted.push(outline);
            match self.is_cut() {
                true => self.hold(
                    name,
                    Some(start),
                    Waiting::Imported(Admitted { trace, worker, lost }),
                ),
                false => self.feed(name, Admitted { trace, worker, lost })?,
            }
        }

        originals.dedup();
        if !originals.is_empty() {
            if admitted.is_empty() {
                warnings.clear();
            }
            warnings.push(ReadWarning::Note(format!(
                "skipped what {} has too",
                text::list(&originals)
            )));
        }
        if self.options.are_several && admitted.iter().any(|outline| !outline.has_wall_clock) {
            warnings.push(ReadWarning::Note(NO_WALL_CLOCK.to_owned()));
        }
        if !admitted.is_empty() && admitted.iter().all(|outline| outline.works == 0) {
            warnings.push(ReadWarning::MayBeIncomplete(NO_WORK.to_owned()));
        }
        warnings.into_iter().for_each(|remark| self.provenance.warn(name, remark));
        Ok(())
    }

    pub fn finish(self) -> Result<Provenance> {
        let Self { out, options, numbers, workers, waiting, origin, corrections, provenance } =
            self;
        let origin = origin.unwrap_or(0);
        let start = options.from.map_or(0, |from| origin.saturating_add(from));
        let end = origin.saturating_add(options.to.unwrap_or(Nanos::MAX)).max(start);
        let mut window = Window::new(Interval::new(start, end), out);
        let mut cut = Inputs {
            numbers,
            workers,
            corrections,
            provenance,
            ..Inputs::new(options, &mut window)
        };
        for (name, input) in waiting {
            let read = match input {
                Waiting::Imported(admitted) => cut.feed(&name, admitted),
                Waiting::Packets(bytes) => cut.decode(&name, &mut &bytes[..]),
            };
            read.with_context(|| text::file(name))?;
        }
        Ok(cut.provenance)
    }

    fn is_cut(&self) -> bool {
        self.options.from.or(self.options.to).is_some()
    }

    fn hold(&mut self, name: &str, start: Option<Nanos>, input: Waiting) {
        self.origin = self.origin.into_iter().chain(start).min();
        self.waiting.push((name.to_owned(), input));
    }

    fn feed(&mut self, name: &str, Admitted { trace, worker, lost }: Admitted) -> Result<()> {
        let clock_correction = self.correction(name);
        let (own, first_name) = self.workers.numbers(worker);
        let label = first_name.rsplit('/').next().filter(|_| self.options.are_several);
        let mut receiver = Correlated::new(lost, self.out);
        self.numbers.swap_input(own);
        trace.feed(FeedOptions { label, clock_correction }, &mut self.numbers, &mut receiver)?;
        self.numbers.swap_input(own);
        let (counts, launches) = receiver.finish();
        self.provenance.add_imported(name, &counts, launches);
        Ok(())
    }

    fn decode(&mut self, name: &str, input: &mut (dyn Read + Send)) -> Result<()> {
        let contents = decode::decode(input, self.placement(name), &mut self.numbers, self.out)?;
        ensure!(contents.packets > 0, "it ends before its first whole packet");
        ensure!(!(self.options.are_merged && contents.is_another_programs()), NOT_OURS);
        ensure!(!(self.options.are_merged && contents.header.has_other_data), OTHER_DATA);
        self.provenance.add_decoded(name, contents);
        Ok(())
    }

    fn correction(&self, name: &str) -> i64 {
        self.corrections.get(name).copied().unwrap_or(0)
    }

    fn placement(&self, name: &str) -> Placement {
        match self.options.are_several || self.options.are_merged {
            true => Placement::AmongOthers { correction: self.correction(name) },
            false => Placement::AsRecorded,
        }
    }
}
