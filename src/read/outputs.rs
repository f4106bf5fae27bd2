//! Keeps a command from writing over a trace.
//!
//! In `convert -o rank*.json` the shell makes the first rank the output, so it is not enough that
//! the output is none of the inputs.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::detect::{self, Format};
use super::listing::identity;
use super::{Survey, screening};
use crate::text;
use crate::trace::sink::file::is_stdout;

const MAY_BE_AN_INPUT: &str =
    "is a trace that may be meant as an input; give the output another name, or delete it first";

/// Refuses an output that is an input, or looks like one. An earlier output may be replaced.
pub fn check(output: &Path, inputs: &[PathBuf]) -> Result<()> {
    let Some(existing) = fs::metadata(output).ok().filter(|it| it.is_file() && it.len() > 0) else {
        return Ok(());
    };
    let is_output = |input: &PathBuf| {
        let input = if input == Path::new("-") { Path::new("/dev/stdin") } else { input };
        fs::metadata(input).is_ok_and(|input| identity(&input) == identity(&existing))
    };
    let shown = text::file(output);
    ensure!(!inputs.iter().any(is_output), "{shown} is both an input and the output");
    ensure!(!is_source(output, inputs), "{shown} {MAY_BE_AN_INPUT}");
    Ok(())
}

/// A report is not a trace, so it never replaces one: in `report --html a.pftrace b.pftrace` the
/// page's name was forgotten. Nor may one of its files replace the other.
pub fn check_report_outputs(outputs: &[&Path], inputs: &[PathBuf]) -> Result<()> {
    for (index, output) in outputs.iter().enumerate() {
        let shown = text::file(output);
        check(output, inputs)?;
        // Reading a pipe or a terminal would wait for input, and standard output is only added to.
        if output.is_file() && !is_stdout(output) {
            let is_trace = is_trace(output).with_context(|| {
                format!("cannot tell whether {shown} is a trace, so it is not replaced")
            })?;
            ensure!(!is_trace, "{shown} {MAY_BE_AN_INPUT}");
        }
        ensure!(
            !outputs[..index].iter().any(|other| is_same_file(output, other)),
            "{shown} is named for two outputs; give each a file of its own"
        );
    }
    Ok(())
}

/// All JSON counts, since a trace's events may begin anywhere in it, or be cut off.
fn is_trace(path: &Path) -> Result<bool> {
    const HEAD_BYTES: u64 = 64 << 10;
    let (format, mut bytes) = detect::detect(Box::new(File::open(path)?))?;
    Ok(match format {
        Format::Empty => false,
        Format::Json => match detect::read_head(&mut bytes, HEAD_BYTES)?.trim_ascii_start() {
            // Folded stacks may begin with a frame such as `[unknown]`.
            [b'[', rest @ ..] => matches!(rest.trim_ascii_start(), [] | [b'{' | b']', ..]),
            head => head.starts_with(b"{"),
        },
        _ => true,
    })
}

/// Whether writing to one path would replace what was written to the other. Neither need exist.
fn is_same_file(one: &Path, other: &Path) -> bool {
    match (fs::metadata(one), fs::metadata(other)) {
        (Ok(one), Ok(other)) => one.is_file() && identity(&one) == identity(&other),
        _ => future_path(one).is_some_and(|one| Some(one) == future_path(other)),
    }
}

/// Where creating `path` would put the file, with all links followed.
fn future_path(path: &Path) -> Option<PathBuf> {
    const MAX_LINKS: usize = 40;
    let mut path = std::path::absolute(path).ok()?;
    for _ in 0..MAX_LINKS {
        let Ok(target) = fs::read_link(&path) else { break };
        path = path.parent()?.join(target);
    }
    Some(fs::canonicalize(path.parent()?).ok()?.join(path.file_name()?))
}

fn is_source(output: &Path, inputs: &[PathBuf]) -> bool {
    let format = File::open(output).ok().and_then(|file| detect::detect(Box::new(file)).ok());
    match format.map(|(format, _)| format) {
        None | Some(Format::Empty) => false,
        Some(Format::Packets) => {
            let header = Survey::of_head(output).map(|head| head.contents.header);
            let is_recorded = header.is_some_and(|it| !it.is_converted() && !it.has_machines);
            is_recorded && inputs.iter().any(|input| is_among(output, input))
        }
        Some(Format::Json) => {
            let is_like_an_input = || inputs.iter().any(|it| it.extension() == output.extension());
            matches!(screening::objection(output), Ok(None))
                || output.extension().is_some_and(|it| it == "json") && is_like_an_input()
        }
        Some(_) => true,
    }
}

/// Whether `output` is in the folder `input`, or has its name but for the numbers.
fn is_among(output: &Path, input: &Path) -> bool {
    let unnumbered = |path: &Path| {
        let pieces = path.as_os_str().as_encoded_bytes().split(u8::is_ascii_digit);
        Vec::from_iter(pieces.filter(|piece| !piece.is_empty()).map(<[u8]>::to_vec))
    };
    let [real_output, real_input] = [output, input].map(|path| fs::canonicalize(path).ok());
    unnumbered(output) == unnumbered(input)
        || real_output.zip(real_input).is_some_and(|(output, input)| output.starts_with(input))
}
