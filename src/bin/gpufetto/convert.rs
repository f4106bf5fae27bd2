//! `gpufetto convert`.

use std::cmp::Reverse;
use std::io::{self, IsTerminal};
use std::path::Path;

use anyhow::{Result, ensure};
use gpufetto::command_line::model::Count;
use gpufetto::command_line::reading::{ClockCorrection, ConvertOptions, ReadDiagnostics, convert};
use gpufetto::command_line::text;

use crate::child::Ending;
use crate::cli::ConvertArgs;
use crate::{open, say};

pub fn run(args: &ConvertArgs) -> Result<Ending> {
    let (from, to) = args.times.limits()?;
    let options = ConvertOptions {
        layout: args.file.layout.map(Into::into),
        rows: args.file.rows.map(Into::into),
        from,
        to,
        ranks: args.ranks.clone(),
        align_clocks: args.align_clocks,
        annotate: args.annotate,
    };
    let is_piped = args.output == Path::new("-");
    ensure!(!(is_piped && args.file.open), "--open needs a file, not `-o -`");
    ensure!(
        !(is_piped && io::stdout().is_terminal()),
        "a trace is not for a terminal; send standard output to a file or a pipe"
    );
    let output = if is_piped { Path::new("/dev/stdout") } else { &args.output };
    let converted = convert(&args.inputs, output, args.file.options(None), &options)?;

    let diagnostics = &converted.outcome.diagnostics;
    for warning in diagnostics.messages() {
        say!("warning: {}", text::printable(&warning));
    }
    if args.align_clocks {
        print_clock_corrections(&converted.outcome.clocks);
    }
    print_counts(diagnostics, converted.outcome.machines);
    let [read, written] = [converted.outcome.bytes_read, converted.bytes_written].map(text::size);
    let trace = if is_piped { "standard output".to_owned() } else { text::file(&converted.trace) };
    say!("wrote {trace} ({written}) from {read}");
    if args.file.open {
        open::new_trace(&converted.trace, &args.file.viewer)?;
    }
    Ok(Ending::Code(converted.is_misplaced.into()))
}

fn print_counts(diagnostics: &ReadDiagnostics, machines: usize) {
    let counts = &diagnostics.counts;
    let without_work = counts[Count::LaunchesWithoutWork];
    if without_work > 0 {
        // Our own files do not say how many launches they have in all.
        let launches = if diagnostics.perfetto_traces == 0 {
            format!("{without_work} of {} launches have", diagnostics.kernel_launches)
        } else {
            text::count(without_work as f64, "launch has", "launches have")
        };
        say!("warning: {launches} no work in the trace");
    }
    let losses = text::verdict(counts, diagnostics.may_be_incomplete);
    if machines == 0 {
        say!("{} events: {}; {losses}", counts[Count::Written], text::kinds(counts));
    } else {
        say!("{}; {losses}", text::count(machines as f64, "machine", "machines"));
    }
}

fn print_clock_corrections(clocks: &[(String, Option<ClockCorrection>)]) {
    let (mut corrected, mut untied) = (Vec::new(), Vec::new());
    for (name, correction) in clocks {
        match correction {
            Some(correction) => corrected.push((text::name(name), correction)),
            None => untied.push(text::name(name)),
        }
    }
    // The reference clock comes first, and then the largest corrections.
    corrected.sort_by_key(|(_, correction)| {
        (correction.samples > 0, Reverse(correction.nanos.unsigned_abs()))
    });
    if let [(reference, _), moved @ ..] = &corrected[..]
        && !moved.is_empty()
    {
        let moved = moved.iter().map(|(name, correction)| {
            format!("{name} by {}", text::signed_duration(correction.nanos))
        });
        say!("set the clocks by that of {reference}: {}", text::list(&Vec::from_iter(moved)));
    } else if clocks.len() <= 1 {
        say!("all inputs are from one host, so no clock was moved");
    }
    if !untied.is_empty() {
        say!(
            "warning: no collective ties these clocks to the others, so they stay: {}",
            text::list(&untied)
        );
    }
}
