//! Keeps a command from writing over a trace.
//!
//! It is not enough that the output is none of the inputs. In `convert -o rank*.json` the shell
//! makes the first rank the output, and in `report --html a.pftrace b.pftrace` the page's name was
//! forgotten. So no trace is ever replaced, except that `convert` replaces its own earlier output.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use crate::read::{Entry, FileId, FileKind};
use crate::text;
use crate::trace::sink::file::is_stdout;

pub fn check_convert_output(output: &Path, inputs: &[PathBuf]) -> Result<()> {
    match existing_file(output, inputs)? {
        Some(FileKind::Perfetto { is_from_convert: true, .. }) | None => Ok(()),
        Some(kind) => refuse_if_trace(output, &kind),
    }
}

/// Also refuses two outputs that would replace each other.
pub fn check_report_outputs(outputs: &[&Path], inputs: &[PathBuf]) -> Result<()> {
    for (index, output) in outputs.iter().enumerate() {
        if let Some(kind) = existing_file(output, inputs)? {
            refuse_if_trace(output, &kind)?;
        }
        ensure!(
            !outputs[..index].iter().any(|other| is_same_file(output, other)),
            "{} is named for two outputs; give each a file of its own",
            text::file(output)
        );
    }
    Ok(())
}

/// Returns what the file is that writing to `output` would replace. Fails if it is an input.
fn existing_file(output: &Path, inputs: &[PathBuf]) -> Result<Option<FileKind>> {
    // A pipe or a terminal loses nothing, and reading one would wait for input.
    let Some(existing) = fs::metadata(output).ok().filter(|file| file.is_file() && file.len() > 0)
    else {
        return Ok(None);
    };
    let is_output = |input: &PathBuf| {
        let input = if input == Path::new("-") { Path::new("/dev/stdin") } else { input };
        fs::metadata(input).is_ok_and(|input| FileId::of(&input) == FileId::of(&existing))
    };
    ensure!(
        !inputs.iter().any(is_output),
        "{} is both an input and the output",
        text::file(output)
    );
    // Standard output is only added to, even if it is a file.
    Ok(if is_stdout(output) { None } else { Some(Entry::kind_of(output)) })
}

fn refuse_if_trace(output: &Path, kind: &FileKind) -> Result<()> {
    let name = text::file(output);
    match kind {
        FileKind::Pipe | FileKind::Unrecognised => Ok(()),
        FileKind::Unreadable(error) => {
            bail!("cannot tell whether {name} is a trace, so it is not replaced: {error}")
        }
        // All JSON counts, since a trace's events may begin anywhere in it, or be cut off.
        FileKind::Perfetto { .. }
        | FileKind::JsonTrace
        | FileKind::OtherJson
        | FileKind::XPlane
        | FileKind::Database
        | FileKind::Unsupported(_) => bail!(
            "{name} is a trace that may be meant as an input; give the output another name, or \
             delete it first"
        ),
    }
}

/// Returns whether writing to one path would replace what was written to the other. Neither has to
/// exist yet.
fn is_same_file(one: &Path, other: &Path) -> bool {
    match (fs::metadata(one), fs::metadata(other)) {
        (Ok(one), Ok(other)) => one.is_file() && FileId::of(&one) == FileId::of(&other),
        _ => future_path(one).is_some_and(|one| Some(one) == future_path(other)),
    }
}

/// Returns where creating `path` would put the file, with all links followed.
fn future_path(path: &Path) -> Option<PathBuf> {
    const MAX_LINKS: usize = 40;
    let mut path = std::path::absolute(path).ok()?;
    for _ in 0..MAX_LINKS {
        let Ok(target) = fs::read_link(&path) else { break };
        path = path.parent()?.join(target);
    }
    Some(fs::canonicalize(path.parent()?).ok()?.join(path.file_name()?))
}
