//! `gpufetto convert`.

use std::cmp::Reverse;
use std::io::{self, IsTerminal};
use std::path::Path;

use anyhow::{Result, ensure};
use gpufetto::internal::activity::Count;
use gpufetto::internal::analysis::ranks::Correction;
use gpufetto::internal::convert::{ConvertOptions, convert};
use gpufetto::internal::read::Provenance;
use gpufetto::internal::text;

use crate::child::Ending;
use crate::cli::ConvertArgs;
use crate::{open, say};

pub fn run(args: &ConvertArgs) -> Result<Ending> {
    let (from, to) = args.times.limits()?;
    let (layout, rows) = (args.file.layout.map(Into::into), args.file.rows.map(Into::into));
    let (ranks, align_clocks, file) =
        (args.ranks.clone(), args.align_clocks, args.file.options(None));
    let options = ConvertOptions { layout, rows, from, to, ranks, align_clocks, file };
    let is_piped = args.output == Path::new("-");
    ensure!(!(is_piped && args.file.open), "--open needs a file, not `-o -`");
    ensure!(
        !(is_piped && io::stdout().is_terminal()),
        "a trace is not for a terminal; send standard output to a file or a pipe"
    );
    let output = if is_piped { Path::new("/dev/stdout") } else { &args.output };
    let converted = convert(&args.inputs, output, &options)?;

    let Provenance { counts, warnings, launches, has_gaps, headers, .. } = &converted.provenance;
    for warning in warnings {
        say!("warning: {}", text::printable(warning));
    }
    if align_clocks {
        tell_of_clocks(&converted.clocks);
    }
    if let lacking @ 1.. = counts[Count::LaunchesWithoutWork] {
        // Our own files do not say how many launches they have.
        let lacking = match headers.is_empty() {
            true => format!("{lacking} of {launches} launches have"),
            false => text::count(lacking as f64, "launch has", "launches have"),
        };
        say!("warning: {lacking} no work in the trace");
    }
    let losses = text::verdict(counts, *has_gaps);
    match converted.machines {
        0 => say!("{} events: {}; {losses}", counts[Count::Written], text::kinds(counts)),
        machines => say!("{}; {losses}", text::count(machines as f64, "machine", "machines")),
    }
    let [read, size] = [converted.bytes_read, converted.bytes_written].map(text::size);
    let trace = if is_piped { "standard output".to_owned() } else { text::file(&converted.trace) };
    say!("wrote {trace} ({size}) from {read}");
    if args.file.open {
        open::run(&converted.trace, &args.file.viewer)?;
    }
    Ok(Ending::Code(converted.is_misplaced.into()))
}

/// The largest corrections first.
fn tell_of_clocks(clocks: &[(String, Option<Correction>)]) {
    let name = |name: &String| text::name(name);
    let mut moved =
        Vec::from_iter(clocks.iter().filter_map(|(host, it)| Some((name(host), (*it)?))));
    moved.sort_by_key(|(_, it)| (it.samples > 0, Reverse(it.nanos.unsigned_abs())));
    match &moved[..] {
        [(reference, _), moved @ ..] if !moved.is_empty() => {
            let by = |(host, it): &(String, Correction)| {
                format!(
                    "{host} by {}{}",
                    if it.nanos > 0 { "+" } else { "" },
                    text::duration(it.nanos as f64)
                )
            };
            let moved = text::list(&Vec::from_iter(moved.iter().map(by)));
            say!("set the clocks by that of {reference}: {moved}");
        }
        _ if clocks.len() <= 1 => say!("all inputs are from one host, so no clock was moved"),
        _ => {}
    }
    let untied = Vec::from_iter(clocks.iter().filter(|it| it.1.is_none()).map(|it| name(&it.0)));
    if !untied.is_empty() {
        say!(
            "warning: no collective ties these clocks to the others, so they stay: {}",
            text::list(&untied)
        );
    }
}
