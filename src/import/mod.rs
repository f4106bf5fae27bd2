//! Other tools' files, and our own, into one trace.
//!
//! ```text
//! JSON ─► stream ─► kineto | rocprof ─► document ─► plan ─► translate ─► the live pipeline ─┐
//! .pftrace ─► packets ─► merge ─────────────────────────────────────────────────────────────┴─► sink
//! ```

mod document;
mod input;
mod json;
mod kineto;
mod merge;
mod numbers;
mod packets;
mod plan;
mod rocprof;
mod store;
mod stream;
mod survey;
mod translate;
mod write;

use std::io::{BufRead, Read};

pub use stream::ReadError;
pub use survey::Survey;

use crate::activity::{Counts, Nanos};
use crate::encode::{Layout, RowsBy, Style};
use crate::sink::Sink;
use document::Document;
use input::Input;
use merge::Merger;
use numbers::Numbers;
use plan::Plan;

#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    pub layout: Option<Layout>,
    pub rows: Option<RowsBy>,
    /// From the start of the earliest input.
    pub from: Option<Nanos>,
    pub to: Option<Nanos>,
    pub has_several_inputs: bool,
}

pub struct Converter<S> {
    sink: S,
    options: Options,
    numbers: Numbers,
    /// Inputs wait here only if times are to be cut, which needs the earliest of all.
    waiting: Vec<(String, Document, Plan)>,
    counts: Counts,
}

impl<S: Sink> Converter<S> {
    pub fn new(sink: S, options: Options) -> Self {
        Self {
            sink,
            options,
            numbers: Numbers::default(),
            waiting: Vec::new(),
            counts: Counts::default(),
        }
    }

    /// Adds one input. Returns what the user should know about it.
    pub fn add(&mut self, name: &str, input: impl Read) -> Result<Vec<&'static str>, ReadError> {
        let mut warnings = Vec::new();
        let is_cut = self.options.from.or(self.options.to).is_some();
        let is_cut_short = match input::open(Box::new(input))? {
            Input::Json(mut input) => {
                let (documents, is_cut_short) = input::read_json(&mut input)?;
                if self.options.has_several_inputs
                    && documents.iter().any(|document| !document.has_wall_clock)
                {
                    warnings.push("rocprofv3 records no wall clock, so it lines up only with its files from the same boot");
                }
                let planned = documents
                    .into_iter()
                    .map(|document| (name.to_owned(), Plan::new(&document), document));
                self.waiting.extend(planned.map(|(name, plan, document)| (name, document, plan)));
                is_cut_short
            }
            Input::Packets(_)
                if is_cut || self.options.layout.is_some() || self.options.rows.is_some() =>
            {
                let why = "it is a Perfetto trace, which is merged as it is: --rows, --layout, --from and --to are for JSON";
                return Err(ReadError::Unsupported(why.to_owned()));
            }
            Input::Packets(mut input) => self.merge(&mut input)?,
        };
        if is_cut_short {
            warnings.push("it is cut short; every whole event in it was kept");
        }
        if !is_cut {
            self.write_waiting();
        }
        Ok(warnings)
    }

    pub fn finish(mut self) -> (S, Counts) {
        self.write_waiting();
        (self.sink, self.counts)
    }

    fn merge(&mut self, input: &mut dyn BufRead) -> Result<bool, ReadError> {
        let mut merger = Merger::new(&mut self.sink, &mut self.numbers);
        let mut packets = 0;
        let read = packets::read_packets(input, |packet, is_foreign| {
            packets += 1;
            merger.copy(packet, is_foreign)
        });
        merger.reader.counts.iter().for_each(|counts| self.counts += counts);
        match read {
            Ok(()) => Ok(false),
            Err(ReadError::CutShort) if packets > 0 => Ok(true),
            Err(error) => Err(error),
        }
    }

    fn write_waiting(&mut self) {
        let starts = self
            .waiting
            .iter()
            .map(|(_, document, plan)| plan.span.0.saturating_add(write::shift_of(document, plan)));
        let origin = starts.min().unwrap_or(0).cast_unsigned();
        let Options { layout, rows, from, to, has_several_inputs } = self.options;
        let window = from.map_or(0, |from| origin.saturating_add(from))
            ..=origin.saturating_add(to.unwrap_or(Nanos::MAX));
        for (name, document, plan) in self.waiting.drain(..) {
            let style =
                Style { layout: layout.unwrap_or_default(), rows: rows.unwrap_or_default() };
            let label = has_several_inputs.then_some(&*name);
            let writer = write::Writer {
                document: &document,
                plan: &plan,
                style,
                window: window.clone(),
                label,
            };
            self.counts += &writer.write(&mut self.sink, &mut self.numbers);
        }
    }
}
