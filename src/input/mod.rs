//! Any files that we read, as the recordings of one trace: for `convert`, `report` and `diff`.
//!
//! ```text
//!           ┌─ JSON ─────► import ─► correlated ─┐
//! detect ───┤                                    ├─► window ─► Recordings
//!           └─ .pftrace ─► decode ───────────────┘
//! ```

mod correlated;
mod detect;
mod files;
mod survey;
mod window;

use std::io::Read;

use anyhow::{Context, Result, ensure};
use rustc_hash::FxHashMap;

pub use files::{can_read_twice, list_files, open_trace, progress_over, read, side_by_side};
pub use survey::Survey;

use crate::activity::{Counts, Interval, Nanos, Numbers};
use crate::correlate::Recordings;
use crate::decode::{self, Contents, Header, Placement};
use crate::import::{self, Imported};
use correlated::Correlated;
use detect::{Bytes, Format};
use window::Window;

const CUT_SHORT: &str = "it is cut short; every whole event in it was kept";
const NO_WALL_CLOCK: &str =
    "rocprofv3 records no wall clock, so it lines up only with its files from the same boot";
const OTHER_DATA: &str = "it has packets that gpufetto did not write; a trace made with --system \
                          can be merged only from a file, and no other program's at all";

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

/// What reading found, beside the records.
#[derive(Default)]
pub struct Provenance {
    /// What was lost on the way into the files, and what correlating them counted.
    pub counts: Counts,
    /// Each starts with the name of its file.
    pub warnings: Vec<String>,
    /// Of each Perfetto trace.
    pub headers: Vec<Header>,
}

pub struct Inputs<'a> {
    out: &'a mut dyn Recordings,
    options: InputOptions,
    numbers: Numbers,
    /// Inputs wait here only if times are to be cut, which needs the earliest of all.
    waiting: Vec<(String, Waiting)>,
    origin: Option<Nanos>,
    /// By the input's name.
    corrections: FxHashMap<String, i64>,
    provenance: Provenance,
}

enum Waiting {
    Imported(Box<Imported>),
    Packets(Vec<u8>),
}

impl<'a> Inputs<'a> {
    pub fn new(options: InputOptions, out: &'a mut dyn Recordings) -> Self {
        let (numbers, waiting, corrections, provenance) = Default::default();
        Self { out, options, numbers, waiting, origin: options.origin, corrections, provenance }
    }

    pub fn add(&mut self, name: &str, input: Bytes<'_>) -> Result<()> {
        self.add_unnamed(name, input).with_context(|| name.to_owned())
    }

    fn add_unnamed(&mut self, name: &str, input: Bytes<'_>) -> Result<()> {
        let is_cut = self.options.from.or(self.options.to).is_some();
        match detect::detect(input)? {
            Format::Json(mut input) => {
                let (documents, is_cut_short) = import::read_json(&mut input)?;
                if self.options.are_several && !documents.iter().all(Imported::has_wall_clock) {
                    self.warn(name, NO_WALL_CLOCK);
                }
                if is_cut_short {
                    self.warn(name, CUT_SHORT);
                }
                for mut document in documents {
                    document.correct_clock(self.correction(name));
                    match is_cut {
                        true => self.hold(
                            name,
                            Some(document.start()),
                            Waiting::Imported(document.into()),
                        ),
                        false => self.feed(name, &document),
                    }
                }
            }
            Format::Packets(mut input) if is_cut => {
                let mut bytes = Vec::new();
                input.read_to_end(&mut bytes)?;
                let extent = Survey::of(&mut &bytes[..], self.placement(name))?.extent;
                self.hold(name, extent.map(|extent| extent.start), Waiting::Packets(bytes));
            }
            Format::Packets(mut input) => self.decode(name, &mut input)?,
        }
        Ok(())
    }

    pub fn finish(self) -> Result<Provenance> {
        let Self { out, options, numbers, waiting, origin, corrections, provenance } = self;
        let origin = origin.unwrap_or(0);
        let start = options.from.map_or(0, |from| origin.saturating_add(from));
        let end = origin.saturating_add(options.to.unwrap_or(Nanos::MAX)).max(start);
        let mut window = Window::new(Interval::new(start, end), out);
        let mut cut =
            Inputs { numbers, corrections, provenance, ..Inputs::new(options, &mut window) };
        for (name, input) in waiting {
            match input {
                Waiting::Imported(document) => cut.feed(&name, &document),
                Waiting::Packets(bytes) => cut.decode(&name, &mut &bytes[..]).context(name)?,
            }
        }
        Ok(cut.provenance)
    }

    fn hold(&mut self, name: &str, start: Option<Nanos>, input: Waiting) {
        self.origin = self.origin.into_iter().chain(start).min();
        self.waiting.push((name.to_owned(), input));
    }

    fn feed(&mut self, name: &str, document: &Imported) {
        let label = name.rsplit('/').next().filter(|_| self.options.are_several);
        self.numbers.next_input();
        for process in document.processes() {
            let described = document.describe(process, label, &mut self.numbers);
            let mut receiver = Correlated::open(described, self.out);
            let untimed = document.feed(process, &mut self.numbers, &mut receiver);
            self.provenance.counts += &receiver.close(document.end(), untimed);
        }
    }

    fn decode(&mut self, name: &str, input: &mut (dyn Read + Send)) -> Result<()> {
        let contents = decode::decode(input, self.placement(name), &mut self.numbers, self.out)?;
        ensure!(contents.packets > 0, "it ends before its first whole packet");
        ensure!(!(self.options.are_merged && contents.header.has_other_data), OTHER_DATA);
        self.provenance.counts += &contents.losses();
        for warning in warnings_on(&contents) {
            self.warn(name, &warning);
        }
        self.provenance.headers.push(contents.header);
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

    fn warn(&mut self, name: &str, warning: &str) {
        self.provenance.warnings.push(format!("{name}: {warning}"));
    }
}

fn warnings_on(contents: &Contents) -> Vec<String> {
    let mut warnings = Vec::new();
    let pids = Vec::from_iter(contents.unended.iter().map(|(process, _)| process.pid.to_string()));
    if contents.is_cut_short {
        warnings.push(CUT_SHORT.to_owned());
    } else if !pids.is_empty() {
        warnings.push(format!(
            "the recording of pid {} has no end, so its last records may be missing: the process \
             was killed, or the trace was cut short",
            pids.join(", ")
        ));
    }
    if contents.sequence_gaps > 0 {
        let gaps = contents.sequence_gaps;
        warnings.push(format!(
            "`traced` dropped some of our packets (gaps: {gaps}); give it a larger buffer"
        ));
    }
    warnings
}
