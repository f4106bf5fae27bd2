//! Tells what a file is by its content, whatever its name says, and reads JSON into documents.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use flate2::bufread::MultiGzDecoder;

use super::document::Document;
use super::stream::{ReadError, Stream};
use super::{json, kineto, rocprof};

pub enum Input<'a> {
    Json(Box<dyn Read + 'a>),
    Packets(Box<dyn BufRead + 'a>),
}

pub fn open<'a>(mut input: Box<dyn Read + 'a>) -> Result<Input<'a>, ReadError> {
    const MAX_LAYERS: usize = 4;
    let unsupported = |what: &str| Err(ReadError::Unsupported(what.to_owned()));
    for _ in 0..MAX_LAYERS {
        let mut head = Vec::new();
        match input.by_ref().take(4).read_to_end(&mut head) {
            Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => return Err(error.into()),
            _ => {}
        }
        let rest = |skip: usize, input| Cursor::new(head[skip..].to_vec()).chain(input);
        input = match head[..] {
            [] => return unsupported("it is empty"),
            [0x1f, 0x8b, ..] => {
                Box::new(MultiGzDecoder::new(BufReader::with_capacity(1 << 16, rest(0, input))))
            }
            [0xef, 0xbb, 0xbf, ..] => Box::new(rest(3, input)),
            [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [_, 0, _, 0] | [0, _, 0, _] => {
                return unsupported(
                    "it is UTF-16; save it as UTF-8, as with `iconv -f UTF-16 -t UTF-8`",
                );
            }
            [b'P', b'K', 3, 4]
            | [0x28, 0xb5, 0x2f, 0xfd]
            | [0xfd, b'7', b'z', b'X']
            | [b'B', b'Z', b'h', _] => {
                return unsupported(
                    "it is compressed with something other than gzip; unpack it first",
                );
            }
            // JSON can start with a line feed too, but no JSON goes on as a packet does.
            [b'\n', length, field, ..]
                if !b"{[ \t\r\n".contains(&length) || (field == b'2' && length != b'[') =>
            {
                return Ok(Input::Packets(Box::new(BufReader::with_capacity(
                    1 << 16,
                    rest(0, input),
                ))));
            }
            _ => return Ok(Input::Json(Box::new(rest(0, input)))),
        };
    }
    unsupported("it is compressed too many times over")
}

/// The documents in a JSON file, and whether it was cut short.
pub fn read_json(input: &mut dyn Read) -> Result<(Vec<Document>, bool), ReadError> {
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
    Ok((processes, is_cut_short))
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
