//! Restates the events of Intel's unitrace as Kineto would have.
//!
//! It calls a process `RANK 3 HOST<node>` and a GPU `RANK 3 DEVICE<node>[model] address`, and
//! numbers GPUs and their rows down from the largest id.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;
use serde_json::json;

use super::document::{Class, Document, Track};
use super::store::{Scalar, Text};
use crate::trace::activity::{Api, function_stem};

/// The parts of such a name.
struct Title {
    rank: Option<u32>,
    is_gpu: bool,
    host: String,
    model: String,
}

impl Title {
    fn parse(name: &str) -> Option<Self> {
        let (rank, name) = match name.strip_prefix("RANK ").and_then(|it| it.split_once(' ')) {
            Some((rank, name)) => (rank.parse().ok(), name),
            None => (None, name),
        };
        let (kind, rest) = name.split_once('<').filter(|it| matches!(it.0, "HOST" | "DEVICE"))?;
        let (host, rest) = rest.split_once('>')?;
        let model = rest.strip_prefix('[').and_then(|it| it.rsplit_once(']')).unwrap_or_default().0;
        Some(Self { rank, is_gpu: kind == "DEVICE", host: host.into(), model: model.into() })
    }
}

pub fn restate(document: &mut Document) {
    let title = |&pid| Some((pid, Title::parse(document.process_name(pid)?)?));
    let titles: FxHashMap<Text, Title> = document.process_names.keys().filter_map(title).collect();
    let Some(any) = titles.values().next() else { return };
    document.api = Some(Api::LevelZero);
    if titles.values().all(|title| title.host == any.host) {
        document.metadata.push(("host_name".to_owned(), any.host.clone()));
    }
    let model = titles.values().map(|title| &title.model).max();
    document.metadata.push(("deviceProperties".to_owned(), json!([{"name": model}]).to_string()));

    let streams = number_streams(document, &titles);
    let tracks = Vec::from_iter(
        (0..document.tracks.len()).map(|it| relabel(document, it, &titles, &streams)),
    );
    let [work, host, call] = ["gpu_op", "cpu_op", "xpu_driver"].map(|it| document.intern(it));
    for index in 0..document.events.len() {
        let event = document.events[index];
        let name = document.strings.get(event.name).clone();
        let stream = streams.get(&document.tracks[event.track as usize]);
        document.events[index].track = tracks[event.track as usize];
        match stream {
            _ if event.class != Class::Slice => {}
            Some(&[device, stream]) if event.category == work => {
                let class = class_of(&name);
                let place = [("device", Some(device)), ("stream", Some(stream))];
                let bytes = ("bytes", size_in(&name).filter(|_| class != Class::Kernel));
                let args = place.into_iter().chain([bytes]);
                let args = args.filter_map(|(key, value)| Some((key, Scalar::Uint(value?))));
                document.set_args(index, &Vec::from_iter(args));
                document.events[index].class = class;
            }
            _ if event.category == host && is_call(&name) => {
                let event = &mut document.events[index];
                (event.class, event.category) = (Class::Call, call);
            }
            _ => {}
        }
    }
}

/// Each GPU row's device and stream, counted from 0 within its rank.
fn number_streams(
    document: &Document,
    titles: &FxHashMap<Text, Title>,
) -> FxHashMap<Track, [u64; 2]> {
    let id = |text| Reverse(document.strings.get(text).parse::<u64>().ok());
    let mut rows = document.tracks.clone();
    rows.retain(|(pid, _)| titles.get(pid).is_some_and(|title| title.is_gpu));
    rows.sort_by_key(|&(pid, tid)| (titles[&pid].rank, id(pid), id(tid)));
    let mut streams = FxHashMap::default();
    for of_rank in rows.chunk_by(|a, b| titles[&a.0].rank == titles[&b.0].rank) {
        for (device, rows) in (0..).zip(of_rank.chunk_by(|a, b| a.0 == b.0)) {
            streams.extend((0..).zip(rows).map(|(stream, &row)| (row, [device, stream])));
        }
    }
    streams
}

/// Returns a track whose pid has a GPU's number, and the rank as in other merged files.
fn relabel(
    document: &mut Document,
    track: usize,
    titles: &FxHashMap<Text, Title>,
    streams: &FxHashMap<Track, [u64; 2]>,
) -> u32 {
    let old @ (pid, tid) = document.tracks[track];
    let Some(title) = titles.get(&pid) else { return track as u32 };
    let rank = title.rank.map(|rank| format!("[rank {rank}] ")).unwrap_or_default();
    let label = match streams.get(&old) {
        Some([device, _]) => format!("{rank}GPU {device}"),
        None => format!("{rank}{}", document.strings.get(pid)),
    };
    let new = (document.intern(&label), tid);
    document.process_names.insert(new.0, document.process_names[&pid]);
    let name = document.thread_names.get(&old).copied();
    document.thread_names.extend(name.map(|name| (new, name)));
    document.track(new)
}

/// Of Level Zero or OpenCL.
fn is_call(name: &str) -> bool {
    let rest = name.strip_prefix("ze").or(name.strip_prefix("cl"));
    rest.is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_uppercase()))
}

/// All but kernels have the name of the call, as in `zeCommandListAppendMemoryCopy(M2D)[4096]`.
fn class_of(name: &str) -> Class {
    let has = |words: &[&str]| words.iter().any(|word| function_stem(name).contains(word));
    match is_call(name) {
        false => Class::Kernel,
        true if has(&["Fill"]) => Class::Fill,
        true if has(&["Copy", "Memcpy", "ReadBuffer", "WriteBuffer"]) => Class::Copy,
        true => Class::Barrier,
    }
}

fn size_in(name: &str) -> Option<u64> {
    name.strip_suffix(']')?.rsplit_once('[')?.1.parse().ok()
}
