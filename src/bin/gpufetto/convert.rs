//! `gpufetto convert`.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use gpufetto::internal::activity::Count;
use gpufetto::internal::import::{Converter, Options};
use gpufetto::internal::proto::collector::{Bundle, Summary};
use gpufetto::internal::sink::Sink;
use gpufetto::internal::sink::bundle::{BundleSink, Destination, WhenFull};
use gpufetto::internal::sink::file::{Origin, Output, Stopped, TraceFile};
use indicatif::{ProgressBar, ProgressStyle};

use crate::child::Ending;
use crate::cli::ConvertArgs;
use crate::record::nanos;
use crate::{open, say, text};

const STANDARD_INPUT: &str = "-";

/// The output, which gets its real name only once every input has been read.
struct Staged(TraceFile);

impl Destination for Staged {
    type Outcome = TraceFile;

    fn deliver(&mut self, bundle: &mut Bundle) -> bool {
        self.0.append(bundle);
        self.0.stopped().is_none()
    }

    fn finish(self, _: Option<Summary>) -> TraceFile {
        self.0
    }
}

pub fn run(args: &ConvertArgs) -> Result<Ending> {
    ensure!(
        args.from.zip(args.to).is_none_or(|(from, to)| from < to),
        "--from must be before --to"
    );
    let inputs = list_inputs(args)?;
    let unwritable = || format!("cannot write {}", args.output.display());
    let output = Output::create(&args.output, args.file.mode).with_context(unwritable)?;
    let mut file = TraceFile::new(output, args.file.options(None));
    // The merged trace's clock is the wall clock.
    file.begin(Origin { time: 0, wall_time: 0, host: None }).with_context(unwritable)?;
    let (sink, written) = BundleSink::spawn(Staged(file), WhenFull::Wait)?;

    let layout = args.file.layout.map(Into::into);
    let rows = args.file.rows.map(Into::into);
    let from = args.from.map(nanos);
    let to = args.to.map(nanos);
    let mut converter = Converter::new(
        sink,
        Options { layout, rows, from, to, has_several_inputs: inputs.len() > 1 },
    );
    let total = inputs
        .iter()
        .filter_map(|path| fs::metadata(path).ok())
        .map(|metadata| metadata.len())
        .sum();
    let style = ProgressStyle::with_template("{bar:30} {bytes}/{total_bytes} {wide_msg}")?;
    let progress = ProgressBar::new(total).with_style(style);
    let added = inputs.iter().try_for_each(|path| add(&mut converter, path, &progress));
    let (mut sink, counts) = converter.finish();
    sink.close(&Summary::default());
    // Waited for even after an error, so that the staged file is gone before we are.
    let mut file = written.recv()?;
    progress.finish_and_clear();
    added?;

    if let Some(Stopped::Failed(error)) = file.stopped() {
        bail!("{}: {error}", unwritable());
    }
    let records = counts[Count::Written];
    ensure!(records > 0 || from.or(to).is_none(), "no event lies between --from and --to");
    file.output.publish().with_context(unwritable)?;
    say!("{records} events: {}", text::counts(&counts));
    let [read, size] = [progress.position(), file.written().bytes].map(text::size);
    let (trace, is_misplaced) = (file.output.name().to_owned(), file.output.is_misplaced());
    say!("wrote {} ({size}) from {read}", trace.display());
    // The name is free for the next writer, however long the viewer takes.
    drop(file);
    if args.file.open {
        open::run(&trace, &args.file.viewer)?;
    }
    Ok(Ending::Code(is_misplaced.into()))
}

fn add(converter: &mut Converter<BundleSink>, path: &Path, progress: &ProgressBar) -> Result<()> {
    let is_piped = path == Path::new(STANDARD_INPUT);
    let name = if is_piped { "standard input".to_owned() } else { path.display().to_string() };
    progress.set_message(name.clone());
    let input: Box<dyn Read> = match is_piped {
        true => Box::new(io::stdin()),
        false => Box::new(File::open(path).with_context(|| format!("cannot read {name}"))?),
    };
    let label = name.rsplit('/').next().unwrap_or(&name);
    for warning in converter.add(label, progress.wrap_read(input)).with_context(|| name.clone())? {
        progress.suspend(|| say!("warning: {name}: {warning}"));
    }
    Ok(())
}

fn list_inputs(args: &ConvertArgs) -> Result<Vec<PathBuf>> {
    let output = fs::canonicalize(&args.output).ok();
    let is_output = |path: &Path| output.is_some() && fs::canonicalize(path).ok() == output;
    let mut inputs = Vec::new();
    for input in &args.inputs {
        ensure!(!is_output(input), "{} is both an input and the output", input.display());
        if !input.is_dir() {
            inputs.push(input.clone());
            continue;
        }
        let before = inputs.len();
        find_traces(input, &mut inputs)
            .with_context(|| format!("cannot read {}", input.display()))?;
        inputs.retain(|path| !is_output(path));
        ensure!(
            inputs.len() > before,
            "{} has no .json, .json.gz or .pftrace file",
            input.display()
        );
    }
    Ok(inputs)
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
