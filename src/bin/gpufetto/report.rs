//! `gpufetto report` and `gpufetto diff`.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use gpufetto::internal::report::{self, diff_text, folded, page, report_text};
use gpufetto::internal::sink::file::is_stdout;
use gpufetto::internal::text;

use crate::child::Ending;
use crate::cli::{DiffArgs, ReportArgs};
use crate::{say, stdout};

pub const TABLES: &str = include_str!("../../../sql/gpufetto.sql");
/// 1 is for errors, and 2 for wrong flags.
const SLOWER: u8 = 3;
const NO_STACKS: &str =
    "it has no Python stacks to fold; torch.profiler needs with_stack=True for them";

pub fn run(args: &ReportArgs) -> Result<()> {
    if args.sql {
        return Ok(stdout::print(TABLES)?);
    }
    let top = args.question.top.get();
    let outputs =
        Vec::from_iter([&args.html, &args.folded].into_iter().filter_map(Option::as_deref));
    let report = report::report(&args.inputs, &outputs, &args.question.scope()?, top)?;
    if let Some(path) = &args.folded {
        ensure!(!report.flames.is_empty(), "{}: {NO_STACKS}", report::title(&args.inputs));
        write(path, &folded(&report.flames))?;
    }
    if let Some(path) = &args.html {
        write(path, &page(&report, &report::title(&args.inputs), top))?;
    }
    Ok(stdout::print(&match args.question.json {
        true => stdout::json(&report)?,
        false => report_text(&report, top),
    })?)
}

fn write(path: &Path, content: &str) -> Result<()> {
    // Opening standard output anew would empty a file that it is redirected to.
    let written = match is_stdout(path) {
        true => stdout::print(content).map_err(Into::into),
        false => report::write_private(path, content),
    };
    written.with_context(|| format!("cannot write {}", text::file(path)))?;
    say!("wrote {}", text::file(path));
    Ok(())
}

pub fn diff(args: &DiffArgs) -> Result<Ending> {
    let diff = report::diff(&[args.before.clone(), args.after.clone()], &args.question.scope()?)?;
    stdout::print(&match args.question.json {
        true => stdout::json(&diff)?,
        false => diff_text(&diff, args.question.top.get()),
    })?;
    let Some(limit) = args.fail_over.filter(|&limit| diff.is_slower_by(limit / 100.0)) else {
        return Ok(Ending::Code(0));
    };
    say!("the step is more than {limit}% slower");
    Ok(Ending::Code(SLOWER))
}
