//! One trace in memory, in the vocabulary of Kineto, to which other formats are brought.
//!
//! All of it is read before any is written, because the files are in no useful
//! order: a launch and its kernel are often half the file apart.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::store::{Packed, Scalar, Strings, Text, pack};
use crate::trace::activity::{Api, Role, operator};

/// Args that differ from one event to the next. All others are stored, and encoded, once per set.
const VARYING: [&str; 30] = [
    "correlation",
    "External id",
    "external id",
    "Ev Idx",
    "Record function id",
    "Sequence number",
    "Python id",
    "Python parent id",
    "bytes",
    "memory bandwidth (GB/s)",
    "Addr",
    "Bytes",
    "Total Allocated",
    "Total Reserved",
    "queued",
    "src",
    "dst",
    "dispatch_id",
    "Seq",
    "Comms Id",
    "wait_on_cuda_event_record_corr_id",
    operator::XLA_SCOPE,
    "correlation_id",
    "scope_range_id",
    "flow",
    "_p",
    "_c",
    "run_id",
    "seq_num",
    "k_work_ptr",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Kernel,
    Copy,
    Fill,
    Barrier,
    Call,
    /// Kineto's account of what a call waited for.
    Wait,
    Slice,
    Instant,
    Counter,
    /// The start of an arrow or a later point of it, with its id where a duration would be.
    FlowStart,
    FlowStep,
}

impl Class {
    pub fn is_work(self) -> bool {
        matches!(self, Self::Kernel | Self::Copy | Self::Fill | Self::Barrier)
    }

    pub fn is_flow(self) -> bool {
        matches!(self, Self::FlowStart | Self::FlowStep)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct FileEvent {
    pub start: i64,
    pub duration: u64,
    pub name: Text,
    pub category: Text,
    pub track: u32,
    pub args: ArgsPlace,
    pub class: Class,
}

impl FileEvent {
    pub fn end(&self) -> i64 {
        self.start.saturating_add_unsigned(self.duration)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct ArgsPlace {
    pub shared: u32,
    own: usize,
}

/// A `pid` and a `tid`, as the file spells them.
pub type Track = (Text, Text);

pub struct Document {
    pub strings: Strings,
    pub events: Vec<FileEvent>,
    pub tracks: Vec<Track>,
    /// What to add to the events' times to get nanoseconds since 1970.
    pub base_time: i64,
    /// False if the times count from some boot instead.
    pub has_wall_clock: bool,
    pub is_cut_short: bool,
    /// None if it has to be told from the calls.
    pub api: Option<Api>,
    /// The roles of calls whose names say nothing.
    pub roles: FxHashMap<Text, Role>,
    /// The arrows of each slice that has some, by its index.
    pub flows: FxHashMap<u32, SmallVec<[u64; 1]>>,
    pub process_names: FxHashMap<Text, Text>,
    pub process_labels: FxHashMap<Text, Text>,
    pub thread_names: FxHashMap<Track, Text>,
    /// Everything beside the events, by key: text as it is, and the rest as JSON.
    pub metadata: Vec<(String, String)>,
    track_numbers: FxHashMap<Track, u32>,
    own_args: Vec<u8>,
    shared_args: Vec<Arc<[u8]>>,
    shared_numbers: FxHashMap<Arc<[u8]>, u32>,
    scratch: Vec<u8>,
    correlation_key: Text,
}

impl Default for Document {
    fn default() -> Self {
        let mut strings = Strings::default();
        // Interned first, so that a key's number tells whether it is one of them.
        let [correlation_key, ..] = VARYING.map(|key| strings.intern(key.as_bytes()));
        Self {
            strings,
            events: Vec::new(),
            tracks: Vec::new(),
            base_time: 0,
            has_wall_clock: true,
            is_cut_short: false,
            api: None,
            roles: FxHashMap::default(),
            flows: FxHashMap::default(),
            process_names: FxHashMap::default(),
            process_labels: FxHashMap::default(),
            thread_names: FxHashMap::default(),
            metadata: Vec::new(),
            track_numbers: FxHashMap::default(),
            own_args: Vec::new(),
            shared_args: Vec::new(),
            shared_numbers: FxHashMap::default(),
            scratch: Vec::new(),
            correlation_key,
        }
    }
}

impl Document {
    #[inline]
    pub fn track(&mut self, track: Track) -> u32 {
        *self.track_numbers.entry(track).or_insert_with(|| {
            self.tracks.push(track);
            self.tracks.len() as u32 - 1
        })
    }

    #[inline]
    pub fn store_args(&mut self, args: &[(Text, Scalar)]) -> ArgsPlace {
        let own = self.own_args.len();
        self.scratch.clear();
        for &(key, value) in args {
            let varies = (1..=VARYING.len()).contains(&key.index());
            pack(key, value, if varies { &mut self.own_args } else { &mut self.scratch });
        }
        self.own_args.push(0);
        let shared = self.shared_numbers.get(&self.scratch[..]).copied().unwrap_or_else(|| {
            let bytes = Arc::<[u8]>::from(&self.scratch[..]);
            let number = self.shared_args.len() as u32;
            self.shared_numbers.insert(bytes.clone(), number);
            self.shared_args.push(bytes);
            number
        });
        ArgsPlace { shared, own }
    }

    /// Gives an event more args, in place of any that have their names.
    pub fn set_args(&mut self, index: usize, new: &[(&str, Scalar)]) {
        let mut args = Vec::from_iter(self.args(&self.events[index]));
        for &(name, value) in new {
            let name = self.intern(name);
            args.retain(|&(other, _)| other != name);
            args.push((name, value));
        }
        self.events[index].args = self.store_args(&args);
    }

    pub fn intern(&mut self, text: &str) -> Text {
        self.strings.intern(text.as_bytes())
    }

    #[inline]
    pub fn pid(&self, event: &FileEvent) -> Text {
        self.tracks[event.track as usize].0
    }

    pub fn process_name(&self, pid: Text) -> Option<&str> {
        self.process_names.get(&pid).map(|&name| &**self.strings.get(name))
    }

    pub fn thread_name(&self, track: Track) -> Option<&str> {
        self.thread_names.get(&track).map(|&name| &**self.strings.get(name))
    }

    pub fn host(&self) -> Option<&str> {
        self.metadata.iter().find(|(key, _)| key == "host_name").map(|(_, name)| &**name)
    }

    pub fn rank(&self) -> Option<u32> {
        super::json::whole_number(&self.metadata("distributedInfo")?["rank"])?.try_into().ok()
    }

    pub fn own_args(&self, event: &FileEvent) -> Packed<'_> {
        Packed(&self.own_args[event.args.own..])
    }

    pub fn shared_args(&self, event: &FileEvent) -> Packed<'_> {
        Packed(&self.shared_args[event.args.shared as usize])
    }

    pub fn args(&self, event: &FileEvent) -> impl Iterator<Item = (Text, Scalar)> {
        self.own_args(event).chain(self.shared_args(event))
    }

    pub fn arg(&self, event: &FileEvent, name: &str) -> Option<Scalar> {
        self.args(event).find(|&(key, _)| **self.strings.get(key) == *name).map(|(_, value)| value)
    }

    pub fn number(&self, event: &FileEvent, name: &str) -> Option<u64> {
        self.strings.number(self.arg(event, name)?)
    }

    pub fn text(&self, event: &FileEvent, name: &str) -> Option<&str> {
        match self.arg(event, name)? {
            Scalar::Text(text) => Some(self.strings.get(text)),
            _ => None,
        }
    }

    #[inline]
    pub fn correlation(&self, event: &FileEvent) -> Option<u64> {
        let (_, value) = self.own_args(event).find(|&(key, _)| key == self.correlation_key)?;
        self.strings.number(value).filter(|&id| id != 0)
    }

    pub fn metadata(&self, key: &str) -> Option<serde_json::Value> {
        serde_json::from_str(&self.metadata.iter().find(|(name, _)| name == key)?.1).ok()
    }
}
