//! `gpufetto open`: analyses some inputs, and shows them in Perfetto's UI at the answer.

mod first_view;
mod peer;
mod requests;
mod routes;
mod server;

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use gpufetto::command_line::reading::{
    self, Destination, Presentation, Report, ReportOptions, Scope, ServedTrace,
};
use gpufetto::command_line::text;

use crate::cli::{OpenArgs, ViewerArgs};
use crate::say;

pub fn run(args: &OpenArgs) -> Result<()> {
    analyse_and_show(&args.inputs, args.scope.scope()?, args.place.destination(), &args.viewer)
}

/// Shows the trace that another command has just written.
pub fn new_trace(file: &Path, viewer: &ViewerArgs) -> Result<()> {
    analyse_and_show(&[file.to_owned()], Scope::default(), Destination::Answer, viewer)
}

/// Fails unless each input can be read twice: once for the analysis, and once for the browser.
pub fn check_inputs(inputs: &[PathBuf]) -> Result<()> {
    for input in inputs {
        let name = text::file(input);
        ensure!(input != Path::new("-"), "standard input cannot be shown; save it to a file first");
        let metadata = fs::metadata(input).with_context(|| format!("cannot read {name}"))?;
        ensure!(metadata.is_file() || metadata.is_dir(), "{name} is not a file or a folder");
    }
    Ok(())
}

fn analyse_and_show(
    inputs: &[PathBuf],
    scope: Scope,
    destination: Destination,
    viewer: &ViewerArgs,
) -> Result<()> {
    check_inputs(inputs)?;
    let options = ReportOptions { scope, with_overlay: true, ..ReportOptions::default() };
    // The global pool would panic on a machine that lets us start no thread.
    let pool = rayon::ThreadPoolBuilder::new().build().context("cannot start a thread");
    match (pool.and_then(|pool| pool.install(|| reading::report(inputs, &[], &options))), inputs) {
        (Ok(report), _) => {
            for warning in &report.warnings {
                say!("warning: {}", warning.message);
            }
            with_report(inputs, &report, destination, viewer)
        }
        // The UI reads more than we do, and a trace needs no GPU work to be worth a look.
        (Err(error), [file]) if file.is_file() && destination == Destination::Answer => {
            File::open(file).with_context(|| format!("cannot read {}", text::file(file)))?;
            let cause = format!("{error:#}");
            say!(
                "showing the file without steps or findings: {}",
                text::printable(cause.lines().next().unwrap_or_default())
            );
            server::serve(
                ServedTrace { head: Vec::new(), file: Some(file.clone()) },
                file,
                &[],
                viewer,
            )
        }
        (Err(error), _) => Err(error),
    }
}

/// `report` must be about `inputs`, and have been made with its overlay.
pub fn with_report(
    inputs: &[PathBuf],
    report: &Report,
    destination: Destination,
    viewer: &ViewerArgs,
) -> Result<()> {
    let Presentation { trace, view, window, lacks_system_data } =
        reading::present(inputs, report, destination, viewer.max_events)?;
    if let Some(window) = window {
        say!(
            "the trace has {} events, which is too many for a browser, so only {} to {} is shown; \
             --at or --finding moves that window, and --max-events widens it",
            text::thousands(report.overlay.density.count),
            text::moment(window.start),
            text::moment(window.end)
        );
    }
    if lacks_system_data {
        say!("only gpufetto's own records are shown, without those of the system");
    }
    server::serve(trace, &inputs[0], &first_view::parameters(&view), viewer)
}
