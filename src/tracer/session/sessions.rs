//! The recordings under way, and the one collection that feeds them all.

use std::collections::VecDeque;
use std::thread;
use std::time::Duration;

use super::recording::{Owner, Recording, Request};
use super::sources::Sources;
use crate::os::log::log;
use crate::os::{self, clock};
use crate::trace::activity::{Activity, Api, Fact, Nanos};
use crate::trace::correlate::Horizon;
use crate::tracer::annotate::{Annotator, Detail};
use crate::tracer::backend::{Backend, Collection, HostCalls};
use crate::tracer::intake::{Intake, Outlet};

const MAX_LABELS: usize = 4096;
const MAX_FACTS: usize = 256;
const SETTLE_POLL: Duration = Duration::from_millis(2);

pub struct Sessions {
    pub sources: Sources,
    pub recordings: Vec<Recording>,
    pub intake: &'static Intake,
    outlet: Outlet,
    annotator: Annotator,
    /// What the backends were started with. None while idle.
    collection: Option<Collection>,
    /// What a recording that starts later has to be told: this collection's
    /// devices and notices, and the program's labels since it began.
    facts: Vec<Fact>,
    labels: VecDeque<Fact>,
}

impl Sessions {
    pub fn new(intake: &'static Intake, outlet: Outlet, sources: Sources) -> Self {
        Self {
            annotator: Annotator::new(intake, sources.after_first_start),
            sources,
            recordings: Vec::new(),
            intake,
            outlet,
            collection: None,
            facts: Vec::new(),
            labels: VecDeque::new(),
        }
    }

    pub fn add_backend(&mut self, backend: Box<dyn Backend>) {
        let is_recording = self.collection.is_some();
        log!(DEBUG, "found a GPU runtime", api = backend.api(), is_recording);
        self.sources.add(backend);
        if let Some(collection) = self.collection.clone() {
            self.annotate();
            self.annotator.search();
            self.sources.start(&collection);
        }
    }

    pub fn start(&mut self, request: Request) {
        // Records and losses from before now belong to the earlier recordings alone.
        self.tick();
        log!(DEBUG, "a session starts", owner = request.owner);
        log!(TRACE, "its settings", settings = request.settings);
        let wanted = request.settings.to_collect();
        let now = clock::now();
        let Some(mut recording) = Recording::start(request, now) else { return };
        let collection = self.collection.get_or_insert_with(|| {
            self.facts.clear();
            wanted.clone()
        });
        if *collection != wanted {
            recording.warn(
                "another session is running, and its settings for what to collect apply".into(),
            );
        }
        let mid_run = self.sources.apis().map(Fact::JoinedMidRun);
        for fact in self.facts.iter().chain(&self.labels).cloned().chain(mid_run) {
            recording.push(Activity::Fact(fact), now);
        }
        self.recordings.push(recording);
        let collection = collection.clone();
        self.intake.set_recording(true);
        self.annotate();
        // Until a runtime has started, its thread may be waiting for ours with the loader's lock.
        if self.sources.apis().next().is_some() || !os::thread::is_spawned() {
            self.annotator.search();
        }
        self.sources.start(&collection);
    }

    /// Asks the program for every detail that some recording wants.
    fn annotate(&mut self) {
        let detail = self.recordings.iter().fold(Detail::NONE, |all, it| all.union(it.detail));
        let from_records =
            self.collection.as_ref().is_some_and(|it| it.host_calls == HostCalls::Records);
        let sees_calls = !from_records && self.sources.apis().all(|api| api != Api::LevelZero);
        self.annotator.serve(detail, sees_calls);
    }

    /// Ends the recordings that `chosen` picks, waiting up to `patience` for work in flight.
    pub fn stop(&mut self, chosen: impl Fn(Owner) -> bool, patience: Nanos) {
        let ending = self.recordings.iter().filter(|recording| chosen(recording.owner)).count();
        if ending == 0 {
            return;
        }
        let is_last = ending == self.recordings.len();
        if is_last {
            self.sources.pause();
            self.intake.set_recording(false);
        }
        let end = clock::now();
        self.recordings.iter_mut().filter(|r| chosen(r.owner)).for_each(|r| r.end_at(end));
        while self.tick() < end && clock::now() < end + patience {
            thread::sleep(SETTLE_POLL);
        }
        if is_last {
            self.sources.stop();
            self.collection = None;
            self.distribute();
        }
        let now = clock::now();
        for recording in self.recordings.extract_if(.., |r| chosen(r.owner)) {
            let apis = self.sources.apis();
            log!(DEBUG, "a session stops", owner = recording.owner, apis = Vec::from_iter(apis));
            recording.finish(now);
        }
        self.annotate();
    }

    /// Ends all recordings with what their sinks already have, since a panic left them in doubt.
    pub fn abandon(&mut self) {
        self.intake.set_recording(false);
        self.sources.pause();
        self.sources.stop();
        self.collection = None;
        self.recordings.clear();
        self.annotate();
    }

    /// Moves all that is ready into the sinks. Returns how far the work is complete, among the
    /// backends that can tell.
    pub fn tick(&mut self) -> Nanos {
        let now = clock::now();
        self.annotator.search_if_due(now);
        let delivered = self.sources.flush(now);
        self.distribute();
        let horizon = Horizon { now, delivered: delivered.is_of_all.then_some(delivered.until) };
        self.recordings.iter_mut().for_each(|recording| recording.advance(horizon));
        delivered.until
    }

    fn distribute(&mut self) {
        let Self { outlet, recordings, facts, labels, .. } = self;
        let now = clock::now();
        let counted = outlet.drain(|record| {
            if let Activity::Fact(fact) = &record {
                remember(fact, facts, labels);
            }
            if let Some((last, others)) = recordings.split_last_mut() {
                others.iter_mut().for_each(|recording| recording.push(record.clone(), now));
                last.push(record, now);
            }
        });
        recordings
            .iter_mut()
            .for_each(|recording| *recording.pipeline.upstream_counts() += &counted);
    }
}

fn remember(fact: &Fact, facts: &mut Vec<Fact>, labels: &mut VecDeque<Fact>) {
    if let Fact::Notice(notice) = fact
        && let Some(message) = notice.warning()
    {
        os::warn(message);
    }
    match fact {
        Fact::ThreadName(..) => {}
        Fact::ThreadLabel(..) | Fact::StreamLabel(..) => {
            if labels.len() == MAX_LABELS {
                labels.pop_front();
            }
            labels.push_back(fact.clone());
        }
        _ if facts.len() < MAX_FACTS => facts.push(fact.clone()),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicU32, Ordering};

    use super::*;
    use crate::trace::activity::{Device, DeviceId, SECOND};
    use crate::trace::sink::{Full, Medium, Sink};
    use crate::tracer::backend::custom::Custom;
    use crate::tracer::session::settings::Settings;

    /// Has work in flight for this many more flushes.
    struct Busy(Arc<AtomicU32>);

    impl Backend for Busy {
        fn api(&self) -> Api {
            Api::Cuda
        }

        fn start(&mut self, _: &Collection) -> Result<(), String> {
            Ok(())
        }

        fn flush(&mut self, now: Nanos) -> Option<Nanos> {
            let count_down = |left: u32| left.checked_sub(1);
            let is_busy =
                self.0.fetch_update(Ordering::SeqCst, Ordering::SeqCst, count_down).is_ok();
            Some(if is_busy { 0 } else { now })
        }
    }

    struct Bottomless;

    impl Sink for Bottomless {
        fn medium(&self) -> Medium {
            Medium::File
        }

        fn write(&mut self, _: &[u8], _: u64) -> Result<(), Full> {
            Ok(())
        }

        fn is_full(&mut self) -> bool {
            false
        }
    }

    #[test]
    fn a_stop_waits_for_work_in_flight_beside_an_accelerator_that_cannot_tell() {
        let intake = Box::leak(Box::new(Intake::new(|| {})));
        let mut sessions =
            Sessions::new(intake, intake.outlet().unwrap(), Sources::new(intake, || {}));
        let flushes_left = Arc::new(AtomicU32::new(10));
        let device =
            Device::new(DeviceId { api: Api::Custom, ordinal: 0 }, "NPU".into(), "Example");
        sessions.add_backend(Box::new(Custom { intake, device }));
        sessions.add_backend(Box::new(Busy(flushes_left.clone())));
        sessions.start(Request {
            owner: Owner::Collector,
            trace: 0,
            sink: Box::new(Bottomless),
            settings: Settings::default(),
            notices: Vec::new(),
            shares_pid_namespace: true,
        });
        sessions.stop(|_| true, 600 * SECOND);
        assert_eq!(flushes_left.load(Ordering::SeqCst), 0);
    }
}
