//! `gpufetto convert`.

use anyhow::Result;
use gpufetto::internal::activity::Count;
use gpufetto::internal::analysis::words;
use gpufetto::internal::convert::{ConvertOptions, convert};

use crate::child::Ending;
use crate::cli::ConvertArgs;
use crate::{open, say};

pub fn run(args: &ConvertArgs) -> Result<Ending> {
    let (from, to) = args.times.limits()?;
    let (layout, rows) = (args.file.layout.map(Into::into), args.file.rows.map(Into::into));
    let options = ConvertOptions { layout, rows, from, to, file: args.file.options(None) };
    let converted = convert(&args.inputs, &args.output, options)?;

    for warning in &converted.warnings {
        say!("warning: {}", words::printable(warning));
    }
    let counts = &converted.counts;
    if let lacking @ 1.. = counts[Count::LaunchesWithoutWork] {
        say!(
            "warning: {} no work in the trace",
            words::count(lacking as f64, "launch has", "launches have")
        );
    }
    say!("{} events: {}", counts[Count::Written], words::counts(counts));
    let [read, size] = [converted.bytes_read, converted.bytes_written].map(words::size);
    say!("wrote {} ({size}) from {read}", converted.trace.display());
    if args.file.open {
        open::run(&converted.trace, &args.file.viewer)?;
    }
    Ok(Ending::Code(converted.is_misplaced.into()))
}
