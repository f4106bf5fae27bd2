//! Reads a JSON file into documents, telling its format by its keys.

use std::io::Read;

use super::document::Document;
use super::feed::Imported;
use super::stream::{ReadError, Stream};
use super::{json, kineto, rocprof};

/// The documents in a JSON file, and whether it was cut short.
pub fn read_json(input: &mut dyn Read) -> Result<(Vec<Imported>, bool), ReadError> {
    let mut stream = Stream::new(input);
    let mut kineto = kineto::Reader::default();
    let mut has_events = false;
    let mut processes = Vec::new();
    let mut read = || {
        if stream.peek()? == b'[' {
            has_events = true;
            return stream.array(|stream| stream.scan(|scanner| kineto.event(scanner)));
        }
        stream.object(|stream, key| match key {
            b"traceEvents" => {
                has_events = true;
                stream.array(|stream| stream.scan(|scanner| kineto.event(scanner)))
            }
            b"rocprofiler-sdk-tool" => stream.array(|stream| {
                let mut process = rocprof::Reader::default();
                let read = process.process(stream);
                processes.push(process.finish());
                read
            }),
            _ => stream.text().and_then(|value| add_metadata(&mut kineto.document, key, &value)),
        })
    };
    let is_cut_short = match read() {
        Ok(()) => stream.expect_end().map(|()| false)?,
        Err(ReadError::CutShort) => true,
        Err(error) => return Err(error),
    };
    processes.extend(has_events.then(|| kineto.finish()));
    if processes.iter().all(|document| document.events.is_empty()) {
        return Err(ReadError::Unsupported(match (is_cut_short, processes.is_empty()) {
            (true, _) => "it ends before its first whole event".to_owned(),
            (false, true) => "it is JSON, but has neither Kineto's `traceEvents` nor rocprofv3's `rocprofiler-sdk-tool`".to_owned(),
            (false, false) => "it has no events".to_owned(),
        }));
    }
    Ok((processes.into_iter().map(Imported::new).collect(), is_cut_short))
}

fn add_metadata(document: &mut Document, key: &[u8], value: &[u8]) -> Result<(), ReadError> {
    let [key, text] = [key, value].map(|bytes| String::from_utf8_lossy(bytes).into_owned());
    if key == "baseTimeNanoseconds" {
        let base = json::nanos_from_micros(&[value, b"e-3"].concat());
        document.base_time = base.ok_or_else(|| {
            ReadError::Unsupported(format!("`{key}` is not a whole number: {text}"))
        })?;
    }
    document.metadata.push((key, text));
    Ok(())
}
