//! Hands a document's events on as records, one process at a time and in order of time.

use std::collections::BTreeSet;

use serde_json::Value;

use super::document::{Document, FileEvent};
use super::json;
use super::plan::Plan;
use super::store::Text;
use super::translate::Translator;
use crate::activity::{
    Activity, Api, Arg, Device, DeviceId, Fact, HostEvent, Nanos, Numbers, PciAddress, Place,
    Process, category,
};

/// How many events the receiver is given between two advances.
const BATCH: usize = 2048;

pub trait Receiver {
    fn push(&mut self, record: Activity);

    /// All host events that start before `now` have been pushed, with their work.
    fn advance(&mut self, now: Nanos);
}

/// One trace of another tool's, ready to be fed to a receiver.
pub struct Imported {
    document: Document,
    plan: Plan,
}

/// One of an imported trace's processes.
#[derive(Clone, Copy)]
pub struct Pid(Text);

impl Imported {
    pub fn new(document: Document) -> Self {
        Self { plan: Plan::new(&document), document }
    }

    pub fn has_wall_clock(&self) -> bool {
        self.document.has_wall_clock
    }

    pub fn correct_clock(&mut self, nanos: i64) {
        self.document.base_time = self.document.base_time.saturating_add(nanos);
    }

    pub fn start(&self) -> Nanos {
        self.translator().time(self.plan.span.0)
    }

    pub fn end(&self) -> Nanos {
        self.translator().time(self.plan.span.1)
    }

    pub fn processes(&self) -> impl Iterator<Item = Pid> {
        self.plan.processes.iter().copied().map(Pid)
    }

    /// Returns how many events were left out for having no true time.
    pub fn feed(&self, Pid(pid): Pid, numbers: &mut Numbers, receiver: &mut impl Receiver) -> u64 {
        let Self { document, plan } = self;
        let mut translator = self.translator();
        let devices = self.devices_in_use(&translator);
        translator.only_device = devices.first().copied().filter(|_| devices.len() == 1);
        let properties = document.metadata("deviceProperties").unwrap_or_default();
        for ordinal in devices {
            let machine_index = numbers.gpu(ordinal, None);
            let device = Device { machine_index, ..self.device(ordinal, &properties) };
            receiver.push(Activity::Fact(Fact::Device(Box::new(device))));
        }
        if pid == plan.processes[0] && !document.metadata.is_empty() {
            receiver.push(Activity::Host(self.metadata_note()));
        }

        let (mut waiting, mut untimed) = (0, 0);
        for simultaneous in plan.order.chunk_by(|a, b| a.0 == b.0) {
            if waiting >= BATCH {
                receiver.advance(translator.time(simultaneous[0].0));
                waiting = 0;
            }
            for &(_, index) in simultaneous {
                let event = &document.events[index as usize];
                if self.owner(event) != pid {
                    continue;
                }
                if plan.is_untimed(event) && !event.class.is_work() {
                    untimed += 1;
                } else {
                    translator.translate(index, numbers, &mut |record| receiver.push(record));
                    waiting += 1;
                }
            }
        }
        untimed
    }

    fn translator(&self) -> Translator<'_> {
        // Perfetto has no negative times.
        let shift = self.document.base_time.max(self.plan.span.0.saturating_neg());
        Translator::new(&self.document, &self.plan, shift)
    }

    fn metadata_note(&self) -> HostEvent {
        let args = self.document.metadata.iter().map(|(key, value)| Arg::new(key, &**value));
        HostEvent::Mark {
            place: Place::Notes,
            time: self.start(),
            name: "Trace metadata".into(),
            category: Some(category::NOTE.into()),
            args: Vec::from_iter(args).into(),
        }
    }

    #[inline]
    fn owner(&self, event: &FileEvent) -> Text {
        let processes = &self.plan.processes;
        let pid = self.document.tracks[event.track as usize].0;
        let launcher =
            || self.plan.foreign_launches.get(&self.document.correlation(event)?).copied();
        match processes[..] {
            [only] => only,
            _ if event.class.is_work() => launcher().unwrap_or(processes[0]),
            _ if processes.contains(&pid) => pid,
            _ => processes[0],
        }
    }

    fn devices_in_use(&self, translator: &Translator<'_>) -> BTreeSet<u32> {
        let mut seen = rustc_hash::FxHashSet::default();
        let on_gpu = |event: &&FileEvent| {
            event.class.is_work()
                || self.plan.gpu_pids.contains(&self.document.tracks[event.track as usize].0)
        };
        let distinct = self
            .document
            .events
            .iter()
            .filter(on_gpu)
            .filter(|event| seen.insert((event.track, event.args.shared)));
        distinct.map(|event| translator.device(event)).collect()
    }

    /// `label` tells this input's processes from others', where it has no rank.
    pub fn describe(&self, Pid(pid): Pid, label: Option<&str>, numbers: &mut Numbers) -> Process {
        let document = &self.document;
        let text = |text: Option<&Text>| text.map(|&text| document.strings.get(text).to_string());
        let spelled = document.strings.get(pid);
        let name = text(document.process_names.get(&pid));
        let rank =
            document.metadata("distributedInfo").and_then(|info| json::whole_number(&info["rank"]));
        let rank = rank.and_then(|rank| u32::try_from(rank).ok());
        let which = rank.map(|rank| format!("rank {rank}")).or(label.map(str::to_owned));
        let name = match (name, which) {
            (Some(name), Some(which)) => format!("{name} ({which})"),
            (name, which) => name.or(which).unwrap_or_default(),
        };
        let number = numbers.task(spelled);
        let mut labels = Vec::from_iter(text(document.process_labels.get(&pid)));
        let host = document.metadata.iter().find(|(key, _)| key == "host_name");
        labels.extend(host.map(|(_, name)| format!("host {name}")));
        labels.extend(
            (number.to_string() != **spelled && pid != Text::EMPTY)
                .then(|| format!("pid {spelled}")),
        );
        Process { pid: number, name, rank, labels }
    }

    /// Kineto numbers AMD's GPUs among the CPUs in events, but not in its list of them.
    fn device(&self, ordinal: u32, list: &Value) -> Device {
        let api = self.plan.api;
        let listed = list.as_array().into_iter().flatten().find(|device| device["id"] == ordinal);
        let described = listed.unwrap_or(&list[0]);
        let text = |key: &str| described[key].as_str().map(str::to_owned);
        let vendor = match api {
            Api::Hip => "AMD",
            Api::LevelZero => "Intel",
            Api::Cuda | Api::Custom => "NVIDIA",
        };
        let properties =
            described.as_object().into_iter().flatten().filter(|(key, _)| *key != "id");
        let as_text =
            |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        Device {
            architecture: text("architecture"),
            pci: listed.and(text("pci")).and_then(|address| PciAddress::parse(&address)),
            properties: properties.map(|(key, value)| (key.clone(), as_text(value))).collect(),
            ..Device::new(DeviceId { api, ordinal }, text("name").unwrap_or_default(), vendor)
        }
    }
}
