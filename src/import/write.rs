//! Feeds a document through the pipeline that live records take.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use serde_json::Value;

use super::document::{Class, Document, FileEvent};
use super::numbers::Numbers;
use super::plan::Plan;
use super::store::Text;
use super::translate::Translator;
use crate::activity::Process;
use crate::activity::{
    Activity, Api, Arg, Count, Counts, Device, DeviceId, Fact, Nanos, PciAddress, Place,
};
use crate::correlate::Horizon;
use crate::encode::Style;
use crate::pipeline::Pipeline;
use crate::sink::{Lent, Sink};

/// How many events the correlator is given at a time.
const BATCH: usize = 2048;

pub struct Writer<'a> {
    pub document: &'a Document,
    pub plan: &'a Plan,
    pub style: Style,
    /// Events wholly outside these times are left out.
    pub window: RangeInclusive<Nanos>,
    /// Tells this input's processes from others'.
    pub label: Option<&'a str>,
}

/// What to add to a document's times. Perfetto has no negative ones.
pub fn shift_of(document: &Document, plan: &Plan) -> i64 {
    document.base_time.max(plan.span.0.saturating_neg())
}

impl Writer<'_> {
    pub fn write(&self, sink: &mut impl Sink, numbers: &mut Numbers) -> Counts {
        let mut counts = Counts::default();
        numbers.next_input();
        for &pid in &self.plan.processes {
            counts += &self.write_process(
                pid,
                Pipeline::new(Lent(sink), self.style, self.process(pid, numbers)),
                numbers,
            );
        }
        counts
    }

    fn write_process(
        &self,
        pid: Text,
        mut pipeline: Pipeline<impl Sink>,
        numbers: &mut Numbers,
    ) -> Counts {
        let (document, plan) = (self.document, self.plan);
        let mut translator = Translator::new(document, plan, shift_of(document, plan));
        let [first, last] = [plan.span.0, plan.span.1]
            .map(|time| translator.time(time).clamp(*self.window.start(), *self.window.end()));
        let devices = self.devices_in_use(&translator);
        translator.only_device = devices.first().copied().filter(|_| devices.len() == 1);
        let properties = document.metadata("deviceProperties").unwrap_or_default();
        for ordinal in devices {
            let device = Device {
                machine_index: numbers.gpu(ordinal, None),
                ..self.device(ordinal, &properties)
            };
            pipeline.push(Activity::Fact(Fact::Device(Box::new(device))));
        }
        if pid == plan.processes[0] && !document.metadata.is_empty() {
            let args = document.metadata.iter().map(|(key, value)| Arg::new(key, &**value));
            pipeline.mark(&Place::Notes, first, "Trace metadata", args.collect());
        }

        let mut waiting = 0;
        for simultaneous in plan.order.chunk_by(|a, b| a.0 == b.0) {
            if waiting >= BATCH {
                let now = translator.time(simultaneous[0].0);
                pipeline.advance(Horizon { now, delivered: Some(Nanos::MAX) });
                waiting = 0;
            }
            for &(_, index) in simultaneous {
                let event = &document.events[index as usize];
                if self.owner(event) != pid {
                    continue;
                }
                if plan.is_untimed(event) && !event.class.is_work() {
                    pipeline.upstream_counts()[Count::LostUntimed] += 1;
                } else if self.is_in_window(event, translator.time(event.start)) {
                    translator.translate(index, numbers, &mut |record| pipeline.push(record));
                    waiting += 1;
                }
            }
        }
        pipeline.drain(last);
        pipeline.close(last);
        pipeline.counts()
    }

    fn is_in_window(&self, event: &FileEvent, start: Nanos) -> bool {
        let duration = if event.class == Class::Flow { 0 } else { event.duration };
        start <= *self.window.end() && start.saturating_add(duration) >= *self.window.start()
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

    fn process(&self, pid: Text, numbers: &mut Numbers) -> Process {
        let document = self.document;
        let text = |text: Option<&Text>| text.map(|&text| document.strings.get(text).to_string());
        let spelled = document.strings.get(pid);
        let name = text(document.process_names.get(&pid));
        let rank = document.metadata("distributedInfo").and_then(|info| info["rank"].as_u64());
        let rank = rank.and_then(|rank| u32::try_from(rank).ok());
        let which = rank.map(|rank| format!("rank {rank}")).or(self.label.map(str::to_owned));
        let name = match (name, which) {
            (Some(name), Some(which)) => format!("{name} ({which})"),
            (name, which) => name.or(which).unwrap_or_default(),
        };
        let number = numbers.task(spelled);
        let mut labels = Vec::from_iter(text(document.process_labels.get(&pid)));
        labels.extend(
            document
                .metadata("host_name")
                .and_then(|host| Some(format!("host {}", host.as_str()?))),
        );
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
