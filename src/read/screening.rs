//! Decides whether a file that lies in a folder is a trace.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::Result;

use super::Survey;
use super::detect::{self, Format};
use super::foreign::Foreign;
use crate::read::decode::Placement;
use crate::read::import::{self, ReadWarning};

/// How far into a JSON file its list of events must begin. Most are told by the first of these.
const JSON_HEADS: [u64; 2] = [64 << 10, 16 << 20];

pub fn no_trace() -> ReadWarning {
    ReadWarning::Note("not a trace".to_owned())
}

/// Why a file that was not asked for by name is not to be read.
pub fn objection(path: &Path) -> Result<Option<ReadWarning>> {
    let (format, mut bytes) = detect::detect(Box::new(File::open(path)?))?;
    let name = path.to_string_lossy();
    // A rank that was killed may have left nothing, or only the start of its file.
    let unreadable = match name.contains("trace.json") || name.ends_with(".pftrace") {
        true => ReadWarning::MayBeIncomplete("named like a trace, but with none in it".to_owned()),
        false => no_trace(),
    };
    Ok(match format {
        Format::Database | Format::XPlane => None,
        Format::Empty => Some(unreadable),
        Format::Json => (!has_events(&mut bytes)?).then_some(unreadable),
        Format::Packets => objection_to_packets(path, unreadable)?,
        Format::Foreign(Foreign::Container(advice)) => Some(ReadWarning::Note(advice.to_owned())),
        Format::Foreign(Foreign::NsightReport) if has_export(path) => {
            Some(ReadWarning::Note("its export to SQLite is beside it".to_owned()))
        }
        Format::Foreign(foreign) => Some(ReadWarning::MayBeIncomplete(foreign.advice(&name))),
    })
}

fn has_export(report: &Path) -> bool {
    ["sqlite", "sqlite.gz", "sqlite.zst"]
        .iter()
        .any(|ending| report.with_extension(ending).exists())
}

fn has_events(bytes: &mut dyn Read) -> Result<bool> {
    let mut head = Vec::new();
    for limit in JSON_HEADS {
        head.extend(detect::read_head(bytes, limit)?);
        if import::is_json_trace(&head) {
            return Ok(true);
        }
        if !matches!(head.trim_ascii_start(), [b'{', ..]) {
            break;
        }
    }
    Ok(false)
}

/// A system trace may have our first packet anywhere.
fn objection_to_packets(path: &Path, unreadable: ReadWarning) -> Result<Option<ReadWarning>> {
    if Survey::of_head(path).is_some_and(|head| head.contents.has_recordings()) {
        return Ok(None);
    }
    let (_, mut bytes) = detect::detect(Box::new(File::open(path)?))?;
    Ok(match Survey::of(&mut bytes, Placement::AsRecorded).map(|survey| survey.contents) {
        Err(error) if unreadable != no_trace() => {
            Some(ReadWarning::MayBeIncomplete(error.to_string()))
        }
        Ok(contents) if contents.packets > 0 && contents.is_another_programs() => {
            Some(ReadWarning::Note(super::NOT_OURS.to_owned()))
        }
        Ok(contents) if contents.packets > 0 => None,
        _ => Some(unreadable),
    })
}
