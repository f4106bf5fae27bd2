//! `gpufetto convert`.

use std::cmp::Reverse;

use anyhow::Result;
use gpufetto::internal::activity::Count;
use gpufetto::internal::analysis::collectives::Correction;
use gpufetto::internal::analysis::words;
use gpufetto::internal::convert::{ConvertOptions, convert};

use crate::child::Ending;
use crate::cli::ConvertArgs;
use crate::{open, say};

pub fn run(args: &ConvertArgs) -> Result<Ending> {
    let (from, to) = args.times.limits()?;
    let (layout, rows) = (args.file.layout.map(Into::into), args.file.rows.map(Into::into));
    let (ranks, align_clocks, file) =
        (args.ranks.clone(), args.align_clocks, args.file.options(None));
    let options = ConvertOptions { layout, rows, from, to, ranks, align_clocks, file };
    let converted = convert(&args.inputs, &args.output, &options)?;

    for warning in &converted.warnings {
        say!("warning: {}", words::printable(warning));
    }
    if align_clocks {
        tell_of_clocks(&converted.clocks);
    }
    let counts = &converted.counts;
    if let lacking @ 1.. = counts[Count::LaunchesWithoutWork] {
        say!(
            "warning: {} no work in the trace",
            words::count(lacking as f64, "launch has", "launches have")
        );
    }
    match converted.machines {
        0 => say!("{} events: {}", counts[Count::Written], words::counts(counts)),
        machines => say!(
            "{}; {}",
            words::count(machines as f64, "machine", "machines"),
            words::losses(counts).as_deref().unwrap_or("nothing lost")
        ),
    }
    let [read, size] = [converted.bytes_read, converted.bytes_written].map(words::size);
    say!("wrote {} ({size}) from {read}", converted.trace.display());
    if args.file.open {
        open::run(&converted.trace, &args.file.viewer)?;
    }
    Ok(Ending::Code(converted.is_misplaced.into()))
}

/// The largest corrections first.
fn tell_of_clocks(clocks: &[(String, Option<Correction>)]) {
    let name = |name: &String| words::name(name);
    let mut moved =
        Vec::from_iter(clocks.iter().filter_map(|(host, it)| Some((name(host), (*it)?))));
    moved.sort_by_key(|(_, it)| (it.samples > 0, Reverse(it.nanos.unsigned_abs())));
    match &moved[..] {
        [(reference, _), moved @ ..] if !moved.is_empty() => {
            let by = |(host, it): &(String, Correction)| {
                format!(
                    "{host} by {}{}",
                    if it.nanos > 0 { "+" } else { "" },
                    words::duration(it.nanos as f64)
                )
            };
            let moved = words::list(&Vec::from_iter(moved.iter().map(by)));
            say!("set the clocks by that of {reference}: {moved}");
        }
        _ if clocks.len() <= 1 => say!("all inputs are from one host, so no clock was moved"),
        _ => {}
    }
    let untied = Vec::from_iter(clocks.iter().filter(|it| it.1.is_none()).map(|it| name(&it.0)));
    if !untied.is_empty() {
        say!(
            "warning: no collective ties these clocks to the others, so they stay: {}",
            words::list(&untied)
        );
    }
}
