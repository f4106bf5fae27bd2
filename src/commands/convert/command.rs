//! Runs a conversion from its paths to its finished file.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::annotate::write_annotated;
use super::options::ConvertOptions;
use super::plain::{Outcome, write_trace};
use crate::commands::outputs::check_convert_output;
use crate::read::{Catalog, Plan};
use crate::text;
use crate::trace::proto::collector::{Bundle, Summary};
use crate::trace::sink::Sink;
use crate::trace::sink::bundle::{BundleSink, Destination, WhenFull};
use crate::trace::sink::file::{FileOptions, OutputFile, StopCause, TraceFile, TraceOrigin};

/// What a conversion made.
pub struct Converted {
    pub trace: PathBuf,
    /// This is true if the trace could not get the name that was asked for.
    pub is_misplaced: bool,
    pub outcome: Outcome,
    pub bytes_written: u64,
}

/// After an error there is no output, and an older file of its name is untouched.
pub fn convert(
    given: &[PathBuf],
    output: &Path,
    file_options: FileOptions,
    options: &ConvertOptions,
) -> Result<Converted> {
    check_convert_output(output, given)?;
    let mut catalog = Catalog::new(given, &[output])?;
    // One system trace changes how all the inputs are converted, so it must be known to be ours.
    catalog.skip_other_programs_traces()?;
    let mut plan = Plan::new(catalog);

    let cannot_write = || format!("cannot write {}", text::file(output));
    let mut staged = OutputFile::create(output, file_options.mode).with_context(cannot_write)?;
    staged.hide();
    let mut file = TraceFile::new(staged, file_options);
    if !plan.has_system_traces() && !options.annotate {
        file.begin(TraceOrigin::WALL_CLOCK).with_context(cannot_write)?;
    }
    let (mut sink, written) = BundleSink::spawn(UnpublishedFile(file), WhenFull::Wait)?;
    let outcome = if options.annotate {
        write_annotated(&mut plan, &text::files(given), options, &mut sink)
    } else {
        write_trace(&plan, options, &mut sink)
    };
    sink.close(&Summary::default());
    // The writer is waited for even after an error, so that its file is gone before we exit.
    let mut file = written.recv()?;
    if let Some(StopCause::Failed(error)) = file.stopped() {
        bail!("{}: {error}", cannot_write());
    }
    let outcome = outcome?;
    file.output.publish().with_context(cannot_write)?;
    Ok(Converted {
        trace: file.output.name().to_owned(),
        is_misplaced: file.output.is_misplaced(),
        outcome,
        bytes_written: file.written().bytes,
    })
}

/// The output, which gets its real name only once every input has been read.
struct UnpublishedFile(TraceFile);

impl Destination for UnpublishedFile {
    type Outcome = TraceFile;

    fn deliver(&mut self, bundle: &mut Bundle) -> bool {
        self.0.append(bundle);
        self.0.stopped().is_none()
    }

    fn finish(self, _: Option<Summary>) -> TraceFile {
        self.0
    }
}
