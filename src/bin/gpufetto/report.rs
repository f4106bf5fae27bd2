//! `gpufetto report` and `gpufetto diff`.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use gpufetto::command_line::reading::ReportOptions;
use gpufetto::command_line::recorder::is_stdout;
use gpufetto::command_line::{reading, text};

use crate::child::Ending;
use crate::cli::{DiffArgs, ReportArgs};
use crate::private_file::write_private;
use crate::render::{OpenCommands, diff_text, folded_stacks, report_page, report_text};
use crate::{open, say, stdout};

/// The SQL that makes our tables in Perfetto's trace processor.
const TABLES: &str = include_str!("../../../sql/gpufetto.sql");
/// `diff --fail-over` exits with this status. 1 is for errors, and 2 is for wrong flags.
const SLOWER: u8 = 3;
const NO_STACKS: &str =
    "it has no Python stacks to fold; torch.profiler needs with_stack=True for them";
const NO_SAMPLES: &str =
    "it has no samples of the host from a time in which the GPU waited for it after start-up";

pub fn run(args: &ReportArgs) -> Result<()> {
    if args.sql {
        return Ok(stdout::print(TABLES)?);
    }
    let commands = &match open::check_inputs(&args.inputs) {
        Ok(()) => OpenCommands::new(&args.inputs, args.analysis.scope.to_words()),
        Err(error) if args.open => return Err(error),
        Err(_) => OpenCommands::default(),
    };
    let outputs = [&args.html, &args.folded, &args.folded_idle];
    let outputs = Vec::from_iter(outputs.into_iter().filter_map(Option::as_deref));
    let top = args.analysis.top.get();
    let options = ReportOptions {
        scope: args.analysis.scope.scope()?,
        top,
        with_flame_graph: !outputs.is_empty(),
        with_step_picture: args.html.is_some(),
        with_overlay: args.open,
        ..ReportOptions::default()
    };
    let report = reading::report(&args.inputs, &outputs, &options)?;
    let title = text::files(&args.inputs);
    let folded = [
        (&args.folded, &report.flame_graph, NO_STACKS),
        (&args.folded_idle, &report.idle_flame_graph, NO_SAMPLES),
    ];
    for (path, flames, lack) in folded {
        ensure!(path.is_none() || !flames.is_empty(), "{title}: {lack}");
    }
    for (path, flames, _) in folded {
        if let Some(path) = path {
            write(path, &folded_stacks(flames))?;
        }
    }
    if let Some(path) = &args.html {
        write(path, &report_page(&report, &title, top, commands))?;
    }
    let output = if args.analysis.json {
        stdout::json(&report)?
    } else {
        report_text(&report, top, args.all, commands)
    };
    stdout::print(&output)?;
    if args.open {
        open::with_report(&args.inputs, &report, args.place.destination(), &args.viewer)?;
    }
    Ok(())
}

fn write(path: &Path, content: &str) -> Result<()> {
    // Opening standard output anew would empty a file that it is redirected to.
    let written = if is_stdout(path) {
        stdout::print(content).map_err(Into::into)
    } else {
        write_private(path, content)
    };
    written.with_context(|| format!("cannot write {}", text::file(path)))?;
    say!("wrote {}", text::file(path));
    Ok(())
}

pub fn diff(args: &DiffArgs) -> Result<Ending> {
    let diff =
        reading::diff(&[args.before.clone(), args.after.clone()], &args.analysis.scope.scope()?)?;
    let top = args.analysis.top.get();
    stdout::print(&if args.analysis.json { stdout::json(&diff)? } else { diff_text(&diff, top) })?;
    if let Some(limit) = args.fail_over
        && diff.is_slower_by(limit / 100.0)
    {
        say!("the step is more than {limit}% slower");
        return Ok(Ending::Code(SLOWER));
    }
    Ok(Ending::Code(0))
}
