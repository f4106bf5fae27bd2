//! Names the files of `--last` and `--every` after the path that `-o` gives.

use std::ffi::OsStr;
use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use gpufetto::command_line::recorder::{OutputFile, is_stdout};

use super::cannot_write;
use crate::cli::RecordingArgs;

/// Fails unless files can be made beside the output, so that the user learns that before the job
/// starts and not when it has gone wrong.
pub fn check_folder(args: &RecordingArgs) -> Result<()> {
    let is_file = fs::metadata(&args.output).ok().is_none_or(|existing| existing.is_file());
    ensure!(
        is_file && !is_stdout(&args.output),
        "--last and --every write many files, so -o has to be a name such as traces/job.pftrace"
    );
    let unused = unused_name(&args.output, |number| number);
    OutputFile::create(&unused, args.file.mode).map(drop).with_context(|| cannot_write(args))
}

/// Returns the first of the paths `NAME.PART.pftrace` that does not exist, where `part` makes PART
/// of the numbers from 1.
pub fn unused_name<T: Display>(output: &Path, part: impl Fn(u64) -> T) -> PathBuf {
    let mut names = (1..).map(|number| {
        let mut name = output.file_stem().unwrap_or_default().to_owned();
        name.push(format!(".{}.", part(number)));
        name.push(output.extension().unwrap_or(OsStr::new("pftrace")));
        output.with_file_name(name)
    });
    names.find(|name| fs::symlink_metadata(name).is_err()).unwrap_or_default()
}
