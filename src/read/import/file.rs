//! Reads a whole file into documents, telling the formats of JSON by their keys.

use std::io::Read;

use super::document::Document;
use super::feed::Imported;
use super::stream::{Faults, Stream};
use super::trace::{FileIdentity, ImportedFile, ReadError, ReadWarning};
use super::{json, kineto, links, merged, rocprof, unitrace, xla, xplane};

const NO_KNOWN_KEY: &str =
    "it is JSON, but has neither Kineto's `traceEvents` nor rocprofv3's `rocprofiler-sdk-tool`";

#[derive(Default)]
struct Contents {
    events: kineto::Reader,
    has_trace_events: bool,
    rocprof: Vec<Document>,
}

pub fn read_json(input: &mut dyn Read) -> Result<ImportedFile, ReadError> {
    let (mut stream, mut contents) = (Stream::new(input), Contents::default());
    let read = contents.read(&mut stream).and_then(|()| stream.expect_end());
    let Contents { events, has_trace_events, rocprof } = contents;
    let mut events = events.finish();
    events.is_cut_short = matches!(read, Err(ReadError::CutShort));
    if rocprof.iter().chain([&events]).all(|document| document.events.is_empty()) {
        let is_trace = has_trace_events || !rocprof.is_empty();
        let unreadable = if is_trace { ReadError::NothingToRead } else { ReadError::Unsupported };
        return Err(match (stream.lost.first, read) {
            (None, Err(ReadError::CutShort)) => {
                unreadable("it ends before its first whole event".into())
            }
            (Some(error), _) | (None, Err(error)) => error,
            (None, Ok(())) => {
                unreadable(if is_trace { "it has no events" } else { NO_KNOWN_KEY }.into())
            }
        });
    }

    let mut found = ImportedFile { malformed: stream.lost.count, ..ImportedFile::default() };
    match read {
        Err(ReadError::CutShort) => found.warnings.push(ReadWarning::cut_short()),
        read => read?,
    }
    found.warnings.extend(remark_on(stream.mended, "broken JSON was mended"));
    found.warnings.extend(remark_on(stream.lost, "a damaged event was left out"));
    found.warnings.extend(xla::remark_on_json(&events));
    add_events(events, &mut found);
    found.traces.extend(rocprof.into_iter().map(Imported::boxed));
    Ok(found)
}

/// Returns the host and the rank that the start of a JSON file names. `head` may end anywhere.
///
/// Returns neither if the events in `head` show that the file merges several ranks.
#[allow(dead_code)]
pub fn identify_json(mut head: &[u8]) -> FileIdentity {
    let mut contents = Contents::default();
    // The error is nearly always that the head ends, and what came before it is still good.
    let _ = contents.read(&mut Stream::new(&mut head));
    let document = contents.rocprof.into_iter().next().unwrap_or(contents.events.finish());
    if merged::is_merged(&document) {
        return FileIdentity::default();
    }
    let host = document.host().map(str::to_owned);
    FileIdentity { host, rank: document.rank(), gpu_uuids: Vec::new() }
}

/// Whether a file that starts with `head` is meant for [`read_json`].
pub fn is_json_trace(head: &[u8]) -> bool {
    let has = |key: &str| memchr::memmem::find(head, format!("\"{key}\"").as_bytes()).is_some();
    match head.trim_ascii_start().first() {
        Some(b'{') => has("traceEvents") || has("rocprofiler-sdk-tool"),
        Some(b'[') => has("ph") && has("ts"),
        _ => false,
    }
}

pub fn read_xplane(input: &mut dyn Read) -> Result<ImportedFile, ReadError> {
    let mut bytes = Vec::new();
    input.read_to_end(&mut bytes)?;
    let (document, warnings) = xplane::read(bytes.into())?;
    let mut found = ImportedFile { warnings, ..ImportedFile::default() };
    add_events(document, &mut found);
    Ok(found)
}

/// Each profiler says in its own way which events are GPU work, and what launched it.
fn add_events(mut document: Document, found: &mut ImportedFile) {
    if document.events.is_empty() {
        return;
    }
    xla::restate(&mut document);
    unitrace::restate(&mut document);
    for mut part in merged::split(document) {
        links::follow(&mut part);
        found.traces.push(Imported::boxed(part));
    }
}

fn remark_on(faults: Faults, what: &str) -> Option<ReadWarning> {
    let others = match faults.count {
        0 | 1 => String::new(),
        count => format!(" (and in {} more places)", count - 1),
    };
    Some(ReadWarning::Note(format!("{}; {what} here{others}", faults.first?)))
}

impl Contents {
    fn read(&mut self, stream: &mut Stream<'_>) -> Result<(), ReadError> {
        if stream.peek()? == b'[' {
            return stream.events(|scanner| self.events.event(scanner));
        }
        stream.object(|stream, key| match key {
            b"traceEvents" => {
                self.has_trace_events = true;
                stream.events(|scanner| self.events.event(scanner))
            }
            b"rocprofiler-sdk-tool" => stream.array(|stream| {
                let mut process = rocprof::Reader::default();
                let read = process.process(stream);
                self.rocprof.push(process.finish());
                read
            }),
            _ => add_metadata(&mut self.events.document, key, &stream.member()?),
        })
    }
}

fn add_metadata(document: &mut Document, key: &[u8], value: &[u8]) -> Result<(), ReadError> {
    let [key, text] = [key, value].map(|bytes| String::from_utf8_lossy(bytes).into_owned());
    if key == "baseTimeNanoseconds" {
        let base = json::nanos_from_micros(&[value, b"e-3"].concat());
        document.base_time = base.ok_or_else(|| {
            ReadError::Unsupported(format!("`{key}` is not a whole number: {text:.32}"))
        })?;
    }
    document.metadata.push((key, text));
    Ok(())
}
