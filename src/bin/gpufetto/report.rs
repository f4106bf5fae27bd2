//! `gpufetto report` and `gpufetto diff`.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use gpufetto::internal::report::{self, diff_text, page, report_text};

use crate::child::Ending;
use crate::cli::{DiffArgs, ReportArgs};
use crate::{say, text};

pub const TABLES: &str = include_str!("../../../sql/gpufetto.sql");
/// 1 is for errors, and 2 for wrong flags.
const SLOWER: u8 = 3;

pub fn run(args: &ReportArgs) -> Result<()> {
    if args.sql {
        return Ok(text::print(TABLES)?);
    }
    let top = args.question.top.get();
    let report = report::report(&args.inputs, args.html.as_deref(), &args.question.scope()?, top)?;
    if let Some(path) = &args.html {
        write(path, &page(&report, &report::title(&args.inputs), top))?;
    }
    Ok(text::print(&match args.question.json {
        true => serde_json::to_string_pretty(&report)? + "\n",
        false => report_text(&report, top),
    })?)
}

fn write(path: &Path, page: &str) -> Result<()> {
    fs::write(path, page).with_context(|| format!("cannot write {}", path.display()))?;
    say!("wrote {}", path.display());
    Ok(())
}

pub fn diff(args: &DiffArgs) -> Result<Ending> {
    let diff = report::diff(&[args.before.clone(), args.after.clone()], &args.question.scope()?)?;
    text::print(&match args.question.json {
        true => serde_json::to_string_pretty(&diff)? + "\n",
        false => diff_text(&diff, args.question.top.get()),
    })?;
    let Some(limit) = args.fail_over.filter(|&limit| diff.is_slower_by(limit / 100.0)) else {
        return Ok(Ending::Code(0));
    };
    say!("the step is more than {limit}% slower");
    Ok(Ending::Code(SLOWER))
}
