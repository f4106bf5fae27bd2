//! Hands a document's events on as records, one process at a time and in order of time.

use std::collections::BTreeSet;
use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use serde_json::Value;

use super::document::{Document, FileEvent};
use super::plan::Plan;
use super::store::Text;
use super::trace::{
    BATCH, FeedOptions, Identity, ImportedTrace, ReadError, Receiver, TraceSummary,
};
use super::translate::Translator;
use crate::trace::activity::{
    Activity, Api, Arg, Count, Counts, Device, DeviceId, Fact, HostEvent, Interval, Nanos, Numbers,
    PciAddress, Place, category,
};

/// A document that is ready to be fed to a receiver.
pub struct Imported {
    document: Document,
    plan: Plan,
}

impl ImportedTrace for Imported {
    fn summary(&self) -> TraceSummary {
        let (document, translator) = (&self.document, self.translator(0));
        let (mut works, mut work_span) = (0, None);
        for work in document.events.iter().filter(|event| event.class.is_work()) {
            works += 1;
            if !self.plan.is_untimed(work) {
                translator.interval(work).widen(&mut work_span);
            }
        }
        TraceSummary {
            host: document.host().map(str::to_owned),
            rank: document.rank(),
            pid: document.strings.get(self.plan.processes[0]).to_string(),
            has_wall_clock: document.has_wall_clock,
            is_cut_short: document.is_cut_short,
            span: self.span(0),
            works,
            work_span,
            digest: Some(self.digest(works > 0)),
        }
    }

    fn feed(
        &self,
        FeedOptions { label, clock_correction }: FeedOptions<'_>,
        numbers: &mut Numbers,
        receiver: &mut dyn Receiver,
    ) -> Result<(), ReadError> {
        for &pid in &self.plan.processes {
            receiver.open(self.identity(pid).into_process(label, numbers));
            let lost = self.feed_process(pid, clock_correction, numbers, receiver);
            receiver.close(self.span(clock_correction).end, &lost);
        }
        Ok(())
    }
}

impl Imported {
    pub fn boxed(document: Document) -> Box<dyn ImportedTrace> {
        Box::new(Self { plan: Plan::new(&document), document })
    }

    /// Merging files may move or drop their other rows, so where there is work only that counts.
    fn digest(&self, is_of_work: bool) -> u64 {
        let Self { document, plan } = self;
        let mut times = FxHashMap::<Text, u64>::default();
        let events = plan.order.iter().map(|&(_, index)| &document.events[index as usize]);
        for event in events.filter(|event| event.class.is_work() == is_of_work) {
            let sum = times.entry(event.name).or_default();
            *sum = sum.wrapping_add(FxBuildHasher.hash_one((event.start, event.duration)));
        }
        let hash = |(name, times)| FxBuildHasher.hash_one((document.strings.get(name), times));
        times.into_iter().map(hash).fold(0, u64::wrapping_add)
    }

    fn span(&self, clock_correction: i64) -> Interval {
        let translator = self.translator(clock_correction);
        Interval::new(translator.time(self.plan.span.0), translator.time(self.plan.span.1))
    }

    /// Returns what was left out.
    fn feed_process(
        &self,
        pid: Text,
        clock_correction: i64,
        numbers: &mut Numbers,
        receiver: &mut dyn Receiver,
    ) -> Counts {
        let Self { document, plan } = self;
        let mut translator = self.translator(clock_correction);
        let devices = self.devices_in_use(&translator);
        translator.only_device = devices.first().copied().filter(|_| devices.len() == 1);
        let properties = document.metadata("deviceProperties").unwrap_or_default();
        for ordinal in devices {
            let machine_index = numbers.gpu(ordinal, None);
            let device = Device { machine_index, ..self.device(ordinal, &properties) };
            receiver.push(Activity::Fact(Fact::Device(Box::new(device))));
        }
        if pid == plan.processes[0] && !document.metadata.is_empty() {
            receiver.push(Activity::Host(self.metadata_note(self.span(clock_correction).start)));
        }

        let (mut waiting, mut lost) = (0, Counts::default());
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
                    lost[Count::LostUntimed] += 1;
                } else {
                    translator.translate(index, numbers, &mut |record| receiver.push(record));
                    waiting += 1;
                }
            }
        }
        lost
    }

    fn translator(&self, clock_correction: i64) -> Translator<'_> {
        // Perfetto has no negative times.
        let shift = self
            .document
            .base_time
            .saturating_add(clock_correction)
            .max(self.plan.span.0.saturating_neg());
        Translator::new(&self.document, &self.plan, shift)
    }

    fn metadata_note(&self, time: Nanos) -> HostEvent {
        let args = self.document.metadata.iter().map(|(key, value)| Arg::new(key, &**value));
        HostEvent::Mark {
            place: Place::Notes,
            time,
            name: "Trace metadata".into(),
            category: Some(category::NOTE.into()),
            args: Vec::from_iter(args).into(),
        }
    }

    #[inline]
    fn owner(&self, event: &FileEvent) -> Text {
        let processes = &self.plan.processes;
        let pid = self.document.pid(event);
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
        let mut seen = FxHashSet::default();
        let on_gpu = |event: &&FileEvent| {
            let is_on_row = self.plan.gpu_pids.contains(&self.document.pid(event));
            event.class.is_work() || is_on_row && !event.class.is_flow()
        };
        let distinct = self
            .document
            .events
            .iter()
            .filter(on_gpu)
            .filter(|event| seen.insert((event.track, event.args.shared)));
        distinct.map(|event| translator.device(event)).collect()
    }

    fn identity(&self, pid: Text) -> Identity<'_> {
        let document = &self.document;
        let label = document.process_labels.get(&pid);
        Identity {
            pid: document.strings.get(pid),
            name: document.process_name(pid),
            rank: document.rank(),
            host: document.host(),
            labels: Vec::from_iter(label.map(|&label| document.strings.get(label).to_string())),
        }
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
            Api::Cuda => "NVIDIA",
            Api::Custom => "",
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
