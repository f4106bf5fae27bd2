//! Hands a document's events to a receiver, one process at a time and in order of time.

use std::hash::BuildHasher;
use std::rc::Rc;

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::feed_order::{FeedOrder, ProcessEvents};
use super::launches;
use super::model::Document;
use super::store::{Store, TextId};
use super::translate::EventTranslator;
use crate::read::import::interface::{
    FeedOptions, ImportedFile, ImportedTrace, RECORDS_PER_ADVANCE, ReadError, RecordReceiver,
    TraceSummary,
};
use crate::read::import::limits::{self, Truncations};
use crate::read::import::process::ProcessDescription;
use crate::read::import::time_shift::TimeShift;
use crate::trace::activity::{
    Activity, Api, Arg, Count, Counts, Device, DeviceId, Fact, GpuIdentity, HostEvent, Interval,
    Nanos, Numbers, Place, category,
};

/// Collects the documents of one file as its traces, and holds them to the limits.
#[derive(Default)]
pub struct FileBuilder {
    pub file: ImportedFile,
    truncations: Truncations,
    processes: usize,
    gpus: usize,
}

impl FileBuilder {
    /// Adds documents whose strings and args are all in `store`.
    pub fn add(&mut self, store: Store, documents: Vec<Document>) -> Result<(), ReadError> {
        store.check_size()?;
        self.truncations.add(store.truncations);
        let store = Rc::new(store);
        for mut document in documents {
            launches::assign_roles(&mut document);
            let order = FeedOrder::new(&mut document, &store);
            self.processes += order.processes.len();
            self.gpus += order.processes[0].gpus.len();
            limits::PROCESSES.check(self.processes)?;
            limits::GPUS.check(self.gpus)?;
            self.file.traces.push(Box::new(DocumentTrace {
                store: store.clone(),
                document,
                order,
            }));
        }
        Ok(())
    }

    pub fn finish(mut self) -> ImportedFile {
        self.truncations.warn(&mut self.file.warnings);
        self.file
    }
}

/// A document that is ready to be fed.
struct DocumentTrace {
    store: Rc<Store>,
    document: Document,
    order: FeedOrder,
}

impl ImportedTrace for DocumentTrace {
    fn summary(&self) -> TraceSummary {
        let (header, translator) = (&self.document.header, self.translator(0));
        let (mut works, mut work_span) = (0, None);
        for work in self.document.events.iter().filter(|event| event.is_work()) {
            works += 1;
            if !self.order.is_untimed(work) {
                translator.interval(work).widen(&mut work_span);
            }
        }
        TraceSummary {
            host: header.host.as_deref().map(str::to_owned),
            rank: header.rank,
            pid: self.describe(&self.order.processes[0]).pid,
            has_wall_clock: header.has_wall_clock,
            is_cut_short: header.is_cut_short,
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
        receiver: &mut dyn RecordReceiver,
    ) -> Result<(), ReadError> {
        let span = self.span(clock_correction);
        let mut translator = self.translator(clock_correction);
        for (index, process) in self.order.processes.iter().enumerate() {
            receiver.open(self.describe(process).into_process(label, numbers));
            for &ordinal in &process.gpus {
                let device = self.device(translator.api, ordinal, numbers);
                receiver.push(Activity::Fact(Fact::Device(Box::new(device))));
            }
            if index == 0
                && let Some(note) = self.metadata_note(span.start)
            {
                receiver.push(Activity::Host(note));
            }
            let lost = self.feed_events(process, &mut translator, numbers, receiver);
            receiver.close(span.end, &lost);
        }
        Ok(())
    }
}

impl DocumentTrace {
    /// Hashes the names and times of the work or, if there is none, of the other events. Merging
    /// files may move or drop those others, and a copy should be recognised all the same.
    fn digest(&self, has_work: bool) -> u64 {
        let mut times_by_name = FxHashMap::<TextId, u64>::default();
        for event in self.document.events.iter().filter(|event| event.is_work() == has_work) {
            let sum = times_by_name.entry(event.name).or_default();
            *sum = sum.wrapping_add(FxBuildHasher.hash_one((event.start, event.duration)));
        }
        let hash = |(name, times)| FxBuildHasher.hash_one((self.store.text(name), times));
        times_by_name.into_iter().map(hash).fold(0, u64::wrapping_add)
    }

    fn shift(&self, clock_correction: i64) -> TimeShift {
        let wanted = self.document.header.base_time.saturating_add(clock_correction);
        TimeShift::keeping_positive(wanted, self.order.first_time)
    }

    fn span(&self, clock_correction: i64) -> Interval {
        let shift = self.shift(clock_correction);
        Interval::new(shift.apply(self.order.first_time), shift.apply(self.order.last_time))
    }

    fn translator(&self, clock_correction: i64) -> EventTranslator<'_> {
        EventTranslator::new(&self.document, &self.store, &self.order, self.shift(clock_correction))
    }

    /// Returns the counts of the events that were left out.
    fn feed_events(
        &self,
        process: &ProcessEvents,
        translator: &mut EventTranslator<'_>,
        numbers: &mut Numbers,
        receiver: &mut dyn RecordReceiver,
    ) -> Counts {
        let (mut since_advance, mut lost) = (0, Counts::default());
        for simultaneous in process.events.chunk_by(|a, b| a.0 == b.0) {
            if since_advance >= RECORDS_PER_ADVANCE {
                receiver.advance(translator.shift.apply(simultaneous[0].0));
                since_advance = 0;
            }
            for &(_, index) in simultaneous {
                let event = self.document.event(index);
                if self.order.is_untimed(event) && !event.is_work() {
                    lost[Count::LostUntimed] += 1;
                } else {
                    translator.translate(index, numbers, receiver);
                    since_advance += 1;
                }
            }
        }
        lost
    }

    fn metadata_note(&self, time: Nanos) -> Option<HostEvent> {
        let header = &self.document.header;
        let metadata = header.metadata.iter().chain(&header.rank_metadata);
        let args = Vec::from_iter(metadata.map(|(key, value)| Arg::new(key, value.clone())));
        if args.is_empty() {
            return None;
        }
        Some(HostEvent::Mark {
            place: Place::Notes,
            time,
            name: "Trace metadata".into(),
            category: Some(category::NOTE.into()),
            args: args.into(),
        })
    }

    fn describe(&self, process: &ProcessEvents) -> ProcessDescription<'_> {
        let (header, group) = (&self.document.header, self.document.group(process.group));
        let text = |id| &**self.store.text(id);
        ProcessDescription {
            pid: text(group.pid).to_owned(),
            name: group.name.map(text),
            rank: header.rank,
            host: header.host.as_deref(),
            labels: Vec::from_iter(group.label.map(|label| text(label).to_owned())),
        }
    }

    fn device(&self, api: Api, ordinal: u32, numbers: &mut Numbers) -> Device {
        let gpus = &self.document.header.gpus;
        let listed = gpus.get(&Some(ordinal));
        // Kineto counts the CPUs among AMD's GPUs in its events, but not in its list of GPUs. So
        // an ordinal may not be listed, and then only the GPU's model is known.
        let model = listed.or(gpus.values().next()).cloned().unwrap_or_default();
        let vendor = match api {
            Api::Hip => "AMD",
            Api::LevelZero => "Intel",
            Api::Cuda => "NVIDIA",
            Api::Custom => "",
        };
        Device {
            machine_index: numbers.gpu(ordinal, GpuIdentity::default()),
            architecture: model.architecture,
            pci: listed.and_then(|gpu| gpu.pci),
            properties: model.properties,
            ..Device::new(DeviceId { api, ordinal }, model.name, vendor)
        }
    }
}
