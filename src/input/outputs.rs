//! Keeps a command from writing over a trace.
//!
//! In `convert -o rank*.json` the shell makes the first rank the output, so it is not enough that
//! the output is none of the inputs.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::detect::{self, Format};
use super::listing::identity;
use super::{Survey, screening};
use crate::analysis::words;

pub fn check(output: &Path, inputs: &[PathBuf]) -> Result<()> {
    let Some(existing) = fs::metadata(output).ok().filter(|it| it.is_file() && it.len() > 0) else {
        return Ok(());
    };
    let is_output = |input: &PathBuf| {
        let input = if input == Path::new("-") { Path::new("/dev/stdin") } else { input };
        fs::metadata(input).is_ok_and(|input| identity(&input) == identity(&existing))
    };
    let shown = words::file(output);
    ensure!(!inputs.iter().any(is_output), "{shown} is both an input and the output");
    ensure!(
        !is_source(output, inputs),
        "{shown} is a trace that may be meant as an input; give the output another name, or \
         delete it first"
    );
    Ok(())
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
