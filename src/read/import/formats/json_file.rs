//! Reads a JSON file, and tells by its keys whether it is in Chrome's format or in rocprofv3's.

use std::io::Read;

use super::chrome::events::EventReader;
use super::chrome::links;
use super::{kineto, proton, rocprofv3, unitrace, xla};
use crate::read::import::document::feed::FileBuilder;
use crate::read::import::document::merged;
use crate::read::import::document::model::Document;
use crate::read::import::document::store::Store;
use crate::read::import::interface::{FileIdentity, ImportedFile, ReadError, ReadWarning};
use crate::read::import::json::stream::{FaultCount, JsonStream};
use crate::read::import::limits;

const NO_KNOWN_KEY: &str =
    "it is JSON, but has neither Kineto's `traceEvents` nor rocprofv3's `rocprofiler-sdk-tool`";

/// What has been read of a file's outermost object or array.
struct JsonFile {
    chrome: EventReader,
    has_trace_events_key: bool,
    rocprof_processes: Vec<(Document, Store)>,
}

/// Reads a whole JSON file. If it is cut short, all its whole events are kept.
pub fn read_json(input: &mut dyn Read) -> Result<ImportedFile, ReadError> {
    let (mut stream, mut file) = (JsonStream::new(input), JsonFile::new());
    let outcome = file.read(&mut stream).and_then(|()| stream.expect_end());
    let is_trace = file.has_trace_events_key || !file.rocprof_processes.is_empty();
    let is_cut_short = matches!(outcome, Err(ReadError::CutShort));
    // An error of this kind is about the whole file, so the first damaged event is not its cause.
    if let Err(refusal @ ReadError::Unsupported(_)) = outcome {
        return Err(refusal);
    }
    let (mut document, store) = finish_chrome_events(file.chrome);
    if document.is_empty() && file.rocprof_processes.iter().all(|(process, _)| process.is_empty()) {
        return Err(stream.lost.first.unwrap_or_else(|| why_no_events(outcome, is_trace)));
    }

    let mut builder = FileBuilder::default();
    let warnings = &mut builder.file.warnings;
    if is_cut_short {
        warnings.push(ReadWarning::cut_short());
    } else {
        outcome?;
    }
    builder.file.malformed = stream.lost.count;
    warn_of_faults(stream.mended, "broken JSON was mended", warnings);
    warn_of_faults(stream.lost, "a damaged event was left out", warnings);
    if !document.is_empty() {
        document.header.is_cut_short = is_cut_short;
        add_chrome_traces(document, store, &mut builder)?;
    }
    for (process, store) in file.rocprof_processes {
        builder.add(store, vec![process])?;
    }
    Ok(builder.finish())
}

/// Returns the host and the rank that the start of a JSON file names. `head` may end anywhere.
///
/// Returns neither if the events in `head` show that the file merges several ranks.
pub fn identify_json(mut head: &[u8]) -> FileIdentity {
    let mut file = JsonFile::new();
    // The error is nearly always that the head ends, and what came before it is still good.
    let _ = file.read(&mut JsonStream::new(&mut head));
    let first_process = file.rocprof_processes.into_iter().next();
    let (document, _) = first_process.unwrap_or_else(|| finish_chrome_events(file.chrome));
    if merged::is_merged(&document) {
        return FileIdentity::default();
    }
    let host = document.header.host.as_deref().map(str::to_owned);
    FileIdentity { host, rank: document.header.rank, gpu_uuids: Vec::new() }
}

/// Returns whether a file that starts with `head` is meant for [`read_json`].
pub fn is_json_trace(head: &[u8]) -> bool {
    let has = |key: &str| memchr::memmem::find(head, format!("\"{key}\"").as_bytes()).is_some();
    match head.trim_ascii_start().first() {
        Some(b'{') => has("traceEvents") || has("rocprofiler-sdk-tool"),
        Some(b'[') => has("ph") && has("ts"),
        _ => false,
    }
}

impl JsonFile {
    fn new() -> Self {
        let varying_args = kineto::events::VARYING_ARGS.into_iter().chain(xla::VARYING_ARGS);
        let store = Store::new(varying_args.chain(proton::VARYING_ARGS));
        let mut chrome = EventReader::new(store);
        chrome.document.header.has_wall_clock = true;
        Self { chrome, has_trace_events_key: false, rocprof_processes: Vec::new() }
    }

    fn read(&mut self, stream: &mut JsonStream<'_>) -> Result<(), ReadError> {
        if stream.peek()? == b'[' {
            return stream.events(|scanner| self.chrome.read_event(scanner));
        }
        stream.object(|stream, key| match key {
            b"traceEvents" => {
                self.has_trace_events_key = true;
                stream.events(|scanner| self.chrome.read_event(scanner))
            }
            b"rocprofiler-sdk-tool" => stream.array(|stream| {
                limits::RANKS.check(self.rocprof_processes.len() + 1)?;
                let mut process = rocprofv3::ProcessReader::new();
                let outcome = process.read(stream);
                self.rocprof_processes.push(process.finish());
                outcome
            }),
            _ => {
                let EventReader { document, store, .. } = &mut self.chrome;
                kineto::header::read_member(&mut document.header, store, key, &stream.member()?)
            }
        })?;
        if proton::has_an_object_for_each_stream(&self.chrome.document, &self.chrome.store) {
            self.read_further_objects(stream)?;
        }
        Ok(())
    }

    /// Adds the events of all the objects that follow. Their other members repeat the first's.
    fn read_further_objects(&mut self, stream: &mut JsonStream<'_>) -> Result<(), ReadError> {
        loop {
            match stream.peek() {
                Ok(b'{') => stream.object(|stream, key| match key {
                    b"traceEvents" => stream.events(|scanner| self.chrome.read_event(scanner)),
                    _ => stream.skip(),
                })?,
                Ok(_) | Err(ReadError::CutShort) => return Ok(()),
                Err(error) => return Err(error),
            }
        }
    }
}

/// Returns the events with the meanings that Kineto's conventions give them.
fn finish_chrome_events(reader: EventReader) -> (Document, Store) {
    let (mut document, mut store, launch_flows) = reader.finish();
    merged::read_rank_labels(&mut document, &mut store);
    kineto::events::interpret(&mut document, &mut store);
    launch_flows.release(&mut document, &mut store);
    (document, store)
}

/// Lets the other profilers recognise their events, and adds a trace for each rank. Whatever goes
/// by correlation ids comes after the ranks are split, since their ids repeat.
fn add_chrome_traces(
    mut document: Document,
    mut store: Store,
    builder: &mut FileBuilder,
) -> Result<(), ReadError> {
    xla::interpret_json(&mut document, &mut store, &mut builder.file.warnings);
    unitrace::interpret(&mut document, &mut store);
    proton::interpret(&mut document, &mut store);
    let mut ranks = merged::split(document, &store)?;
    for rank in &mut ranks {
        links::follow(rank, &mut store);
        kineto::events::correct_gpus_of_tracks(rank, &store);
        kineto::memory::read_changes(rank, &store);
        kineto::waits::read_dependencies(rank, &store);
        kineto::collective_ranges::describe_kernels(rank, &store);
    }
    builder.add(store, ranks)
}

/// A trace with no events is skipped among other inputs, but JSON of another kind is an error.
fn why_no_events(outcome: Result<(), ReadError>, is_trace: bool) -> ReadError {
    let why = match outcome {
        Err(ReadError::CutShort) => "it ends before its first whole event",
        Err(error) => return error,
        Ok(()) if is_trace => "it has no events",
        Ok(()) => NO_KNOWN_KEY,
    };
    if is_trace { ReadError::NothingToRead(why.into()) } else { ReadError::Unsupported(why.into()) }
}

fn warn_of_faults(faults: FaultCount, consequence: &str, warnings: &mut Vec<ReadWarning>) {
    let Some(first) = faults.first else { return };
    let others = match faults.count {
        0 | 1 => String::new(),
        count => format!(" (and in {} more places)", count - 1),
    };
    warnings.push(ReadWarning::Note(format!("{first}; {consequence} here{others}")));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_head_names_its_rank_and_host_unless_it_merges_ranks() {
        let identify = |events: &str| {
            let header = r#"{"distributedInfo": {"rank": 3}, "host_name": "a", "traceEvents": ["#;
            let identity =
                identify_json(format!(r#"{header}{events}, {{"ph": "X", "na"#).as_bytes());
            (identity.rank, identity.host)
        };
        let call = |pid: &str| {
            let rest = r#""ph": "X", "cat": "cuda_runtime", "ts": 1, "args": {"correlation": 1}"#;
            format!(r#"{{"pid": "{pid}", {rest}}}"#)
        };
        assert_eq!(identify(&call("100")), (Some(3), Some("a".to_owned())));
        assert_eq!(identify(&call("[TP00] 100")), (None, None));
        assert_eq!(identify(&(call("100") + &call("101"))), (None, None));
    }
}
