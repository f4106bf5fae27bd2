//! Restates the events of JAX and TensorFlow as Kineto would have.
//!
//! XLA's profiler gives them no categories. A row's name says whether it is a stream, and
//! details come packed in text, as in `regs:16 grid:1,1,1 block:128,1,1`.

use super::document::{Class, Document};
use super::store::Scalar;
use super::trace::ReadWarning;
use crate::trace::activity::{category, operator};

/// The JSON is an export for a viewer, which takes this many events and drops the later ones.
const MAX_EXPORTED: usize = 1_000_000;

#[derive(Clone, Copy)]
enum Row {
    Host,
    Stream(u64),
    /// A summary of a GPU's streams, such as "XLA Ops", or a stream that has lost its name.
    Derived,
    Other,
}

fn is_xlas(document: &Document) -> bool {
    let mut names = document.process_names.keys().filter_map(|&pid| document.process_name(pid));
    names.any(|name| name.contains("/host:CPU") || name.contains("/device:GPU:"))
}

pub fn remark_on_json(document: &Document) -> Option<ReadWarning> {
    (document.events.len() >= MAX_EXPORTED && is_xlas(document)).then(|| {
        let limit = "XLA's JSON stops at a million events; read the .xplane.pb beside it";
        ReadWarning::MayBeIncomplete(limit.to_owned())
    })
}

pub fn restate(document: &mut Document) {
    if !is_xlas(document) {
        return;
    }
    let rows = Vec::from_iter((0..document.tracks.len()).map(|track| place_row(document, track)));
    for index in 0..document.events.len() {
        let event = document.events[index];
        let (row, track) = rows[event.track as usize];
        document.events[index].track = track;
        match row {
            _ if event.class != Class::Slice => {}
            Row::Host => restate_on_host(document, index),
            Row::Stream(stream) => restate_work(document, index, stream),
            Row::Derived if document.arg(&event, "correlation_id").is_some() => {
                let tid = document.strings.get(document.tracks[track as usize].1).parse();
                restate_work(document, index, tid.unwrap_or(0));
            }
            Row::Derived => document.events[index].category = document.intern("gpu_summary"),
            Row::Other => {}
        }
    }
    // The JSON counts from the start of the profile.
    let starts_at_zero = document.events.iter().all(|event| event.start < 1 << 56);
    document.has_wall_clock = document.base_time != 0 || !starts_at_zero;
}

/// Also returns the track that the row's events belong on.
fn place_row(document: &mut Document, track: usize) -> (Row, u32) {
    let old @ (pid, tid) = document.tracks[track];
    let process = document.process_name(pid).unwrap_or_default();
    let Some(gpu) = number_after(process, "/device:GPU:") else {
        return (if process.contains("/host:") { Row::Host } else { Row::Other }, track as u32);
    };
    let name = document.thread_name(old).unwrap_or_default();
    let stream = number_after(name, "Stream #").filter(|_| name.starts_with("Stream #"));
    let new = (document.intern(&format!("GPU {gpu}")), tid);
    let name = document.thread_names.get(&old).copied();
    document.thread_names.extend(name.map(|name| (new, name)));
    (stream.map_or(Row::Derived, Row::Stream), document.track(new))
}

fn number_after(text: &str, prefix: &str) -> Option<u64> {
    let (_, rest) = text.split_once(prefix)?;
    rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

fn restate_on_host(document: &mut Document, index: usize) {
    let event = document.events[index];
    let name = document.strings.get(event.name).clone();
    let category = if let Some(id) = document.number(&event, "correlation_id") {
        document.set_args(index, &[("correlation", Scalar::Uint(id))]);
        document.events[index].class = Class::Call;
        "runtime"
    } else if name.starts_with('$') {
        category::PYTHON_CALL
    } else {
        // Some exports put a step's number in its name too.
        let step = document.number(&event, operator::STEP_NUMBER);
        if let Some(plain) = step.and_then(|step| name.strip_suffix(&format!(" {step}"))) {
            document.events[index].name = document.intern(plain);
        }
        "user_annotation"
    };
    document.events[index].category = document.intern(category);
}

fn restate_work(document: &mut Document, index: usize, stream: u64) {
    let event = document.events[index];
    let text = |key| document.text(&event, key).map(str::to_owned);
    let name = document.strings.get(event.name);
    let (class, details) = match (text("memcpy_details"), text("memset_details")) {
        (None, None) if name.starts_with("Memcpy") => (Class::Copy, None),
        (None, None) if name.starts_with("Memset") => (Class::Fill, None),
        (None, None) => (Class::Kernel, text("kernel_details")),
        (None, details) => (Class::Fill, details),
        (details, _) => (Class::Copy, details),
    };
    // TensorFlow writes `scope/operation:Type`. JAX has the scope in `name`, if there is one.
    let tf_op = text("tf_op").filter(|it| !it.starts_with("XlaModule"));
    let tf_op = tf_op.and_then(|it| Some(it.rsplit_once(':')?.0.to_owned()));
    let scope =
        [text("name"), tf_op, text("hlo_op")].into_iter().flatten().find(|it| !it.is_empty());

    let mut args = vec![("stream", Scalar::Uint(stream))];
    let id = document.number(&event, "correlation_id");
    args.extend(id.map(|id| ("correlation", Scalar::Uint(id))));
    args.extend(scope.map(|scope| (operator::XLA_SCOPE, Scalar::Text(document.intern(&scope)))));
    let details = details.unwrap_or_default();
    for (key, value) in details.split(' ').filter_map(|detail| detail.split_once(':')) {
        let number = |name| value.parse().ok().map(|number| (name, Scalar::Uint(number)));
        args.extend(match key {
            "size" | "num_bytes" => number("bytes"),
            "regs" => number("registers per thread"),
            "grid" | "block" => Some((key, Scalar::Text(document.intern(&format!("[{value}]"))))),
            _ => None,
        });
    }
    document.set_args(index, &args);
    document.events[index].class = class;
}
