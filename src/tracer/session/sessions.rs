//! All active sessions, and the one collection of records that feeds them.

use std::collections::VecDeque;
use std::thread;
use std::time::Duration;

use super::active_session::ActiveSession;
use super::backends::{Backends, Delivered};
use super::request::{SessionOwner, SessionRequest};
use crate::os::log::log;
use crate::os::{self, clock};
use crate::trace::activity::{Activity, Api, Fact, Nanos};
use crate::trace::correlate::{Horizon, WaitingLaunch};
use crate::tracer::annotate::{AnnotationOptions, Annotator, memory};
use crate::tracer::backend::{Backend, CollectionSettings, HostCalls};
use crate::tracer::intake::{Intake, Outlet};
use crate::tracer::sampler::Sampler;

/// At most this many names of threads and streams are kept for later sessions. The oldest are
/// dropped first.
const MAX_LABELS: usize = 4096;
/// At most this many other facts are kept for later sessions. Any further ones are dropped.
const MAX_FACTS: usize = 256;
/// How often a stop checks whether the work in flight has finished.
const IN_FLIGHT_POLL: Duration = Duration::from_millis(2);

/// Runs the backends while any session is active, and gives each session a copy of their records.
pub struct Sessions {
    pub backends: Backends,
    pub active: Vec<ActiveSession>,
    pub intake: &'static Intake,
    outlet: Outlet,
    annotator: Annotator,
    /// This exists while some session wants host samples.
    sampler: Option<Sampler>,
    /// What the backends were told to collect. This is `None` while no session is active.
    collection: Option<CollectionSettings>,
    /// The devices and notices of the current collection, for a session that joins it later.
    facts: Vec<Fact>,
    /// The names that the program has given to threads and streams, for any later session.
    labels: VecDeque<Fact>,
}

impl Sessions {
    pub fn new(intake: &'static Intake, outlet: Outlet, backends: Backends) -> Self {
        Self {
            annotator: Annotator::new(intake, backends.after_first_start),
            backends,
            active: Vec::new(),
            intake,
            outlet,
            sampler: None,
            collection: None,
            facts: Vec::new(),
            labels: VecDeque::new(),
        }
    }

    /// Adds a backend, and starts it if a session is active.
    pub fn add_backend(&mut self, backend: Box<dyn Backend>) {
        let is_recording = self.collection.is_some();
        log!(DEBUG, "found a GPU runtime", api = backend.api(), is_recording);
        self.backends.add(backend);
        if let Some(collection) = self.collection.clone() {
            self.configure_observers();
            self.annotator.search();
            self.backends.start(&collection);
        }
    }

    /// Starts a session. The first of several overlapping sessions decides what is collected.
    pub fn start(&mut self, request: SessionRequest) {
        // Records and losses from before now belong to the earlier sessions alone.
        self.tick();
        log!(DEBUG, "a session starts", owner = request.owner);
        log!(TRACE, "its settings", settings = request.settings);
        let wanted = request.settings.effective_collection();
        let now = clock::now();
        let Some(mut session) = ActiveSession::start(request, now) else { return };
        let collection = self.collection.get_or_insert_with(|| {
            self.facts.clear();
            wanted.clone()
        });
        if *collection != wanted {
            session.warn(
                "another session is running, and its settings for what to collect apply".into(),
            );
        }
        let mid_run = self.backends.apis().map(Fact::JoinedMidRun);
        for fact in self.facts.iter().chain(&self.labels).cloned().chain(mid_run) {
            session.push(Activity::Fact(fact), now);
        }
        self.active.push(session);
        let collection = collection.clone();
        self.intake.set_recording(true);
        self.configure_observers();
        // The search may take the loader's lock. Until a GPU runtime has started, the thread that
        // is starting it may hold that lock while it waits for the worker, so the worker must not
        // search.
        if self.backends.apis().next().is_some() || !os::thread::is_spawned() {
            self.annotator.search();
        }
        self.backends.start(&collection);
    }

    /// Switches on the annotations and the samples that some session wants, and switches off the
    /// others.
    fn configure_observers(&mut self) {
        let annotations = self
            .active
            .iter()
            .fold(AnnotationOptions::NONE, |all, session| all.union(session.annotations));
        let from_records = self
            .collection
            .as_ref()
            .is_some_and(|collection| collection.host_calls == HostCalls::Records);
        let sees_calls = !from_records && self.backends.apis().all(|api| api != Api::LevelZero);
        self.annotator.configure(annotations, sees_calls);
        let copiers = self.active.iter().filter_map(|session| session.failure_copier.clone());
        memory::set_failure_copiers(copiers.collect());

        let mut sampled =
            self.active.iter().filter(|session| session.wants_host_samples).peekable();
        if sampled.peek().is_none() {
            self.sampler = None;
        } else {
            let sampler = self.sampler.get_or_insert_with(|| Sampler::start(self.intake));
            sampler.read_python(sampled.any(|session| session.annotations.stacks));
        }
    }

    /// Ends the sessions whose owners `should_stop` picks, waiting up to `timeout` for work in
    /// flight.
    pub fn stop(&mut self, should_stop: impl Fn(SessionOwner) -> bool, timeout: Nanos) {
        let ending = self.active.iter().filter(|session| should_stop(session.owner)).count();
        if ending == 0 {
            return;
        }
        let is_last = ending == self.active.len();
        if is_last {
            self.backends.pause();
            self.intake.set_recording(false);
        }
        let end = clock::now();
        for session in &mut self.active {
            if should_stop(session.owner) {
                session.end_at(end);
            }
        }
        self.distribute_stalls(Nanos::MAX);
        while self.tick() < end && clock::now() < end + timeout {
            thread::sleep(IN_FLIGHT_POLL);
        }
        if is_last {
            self.backends.stop();
            self.collection = None;
            self.distribute(Nanos::MAX);
        }
        let now = clock::now();
        for session in self.active.extract_if(.., |session| should_stop(session.owner)) {
            let apis = self.backends.apis();
            log!(DEBUG, "a session stops", owner = session.owner, apis = Vec::from_iter(apis));
            session.finish(now);
        }
        self.configure_observers();
    }

    /// Ends all sessions without writing anything more, because their state cannot be trusted after
    /// a panic.
    pub fn abandon(&mut self) {
        self.intake.set_recording(false);
        self.backends.pause();
        self.backends.stop();
        self.collection = None;
        self.active.clear();
        self.configure_observers();
    }

    /// Moves every record that is ready into the sinks. Returns a time such that the work of all
    /// earlier launches has arrived, counting only the backends that can tell.
    pub fn tick(&mut self) -> Nanos {
        self.annotator.search_if_due(clock::now());
        let (mut horizon, mut delivered) = self.flush();
        let cuts = self.outlet.cuts_in_backlog();
        if !cuts.is_empty() {
            // The worker may have fallen behind in that very flush, which is then out of date.
            (horizon, delivered) = self.flush();
        }
        for cut in cuts {
            self.distribute(cut);
            self.advance(Horizon { now: cut, is_catching_up: true, ..horizon });
        }
        self.distribute(Nanos::MAX);
        self.distribute_stalls(horizon.now);
        self.advance(horizon);
        delivered
    }

    /// Flushes the backends. Returns how complete the records now are, and the time that `tick` does.
    fn flush(&mut self) -> (Horizon, Nanos) {
        let now = clock::now();
        let Delivered { until, covers_all_backends } = self.backends.flush(now);
        (Horizon::new(now, if covers_all_backends { Some(until) } else { None }), until)
    }

    fn advance(&mut self, horizon: Horizon) {
        for session in &mut self.active {
            session.advance(horizon);
        }
    }

    /// Returns each thread's oldest launch that is not known to have finished. The oldest session
    /// has seen the most launches.
    pub fn oldest_unfinished_launches(&mut self) -> Vec<WaitingLaunch> {
        self.tick();
        let finished = self.backends.finished_but_undelivered();
        let session = self.active.first_mut();
        session.map(|it| it.pipeline.oldest_unfinished_launches(&finished)).unwrap_or_default()
    }

    /// Offers each stall that is complete at `now` to every session.
    fn distribute_stalls(&mut self, now: Nanos) {
        for stall in self.sampler.iter().flat_map(|sampler| sampler.take_stalls(now)) {
            self.active.iter_mut().for_each(|session| session.push_stall(&stall));
        }
    }

    /// Drains the intake up to `until`, and offers each record and each count to every session.
    fn distribute(&mut self, until: Nanos) {
        let Self { outlet, active, facts, labels, .. } = self;
        let now = clock::now();
        let counted = outlet.drain(until, |record| {
            if let Activity::Fact(fact) = &record {
                print_and_remember(fact, facts, labels);
            }
            if let Some((last, others)) = active.split_last_mut() {
                for session in others {
                    session.push(record.clone(), now);
                }
                last.push(record, now);
            }
        });
        for session in active {
            *session.pipeline.upstream_counts() += &counted;
        }
    }
}

/// Prints `fact` if it is a warning, and keeps it for sessions that start later.
fn print_and_remember(fact: &Fact, facts: &mut Vec<Fact>, labels: &mut VecDeque<Fact>) {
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

    /// A backend that has work in flight for this many more flushes.
    struct BusyBackend(Arc<AtomicU32>);

    impl Backend for BusyBackend {
        fn api(&self) -> Api {
            Api::Cuda
        }

        fn start(&mut self, _: &CollectionSettings) -> Result<(), String> {
            Ok(())
        }

        fn flush(&mut self, now: Nanos) -> Option<Nanos> {
            let count_down = |left: u32| left.checked_sub(1);
            let is_busy =
                self.0.fetch_update(Ordering::SeqCst, Ordering::SeqCst, count_down).is_ok();
            Some(if is_busy { 0 } else { now })
        }
    }

    /// A sink that accepts and discards everything.
    struct DiscardingSink;

    impl Sink for DiscardingSink {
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
            Sessions::new(intake, intake.outlet().unwrap(), Backends::new(intake, || {}));
        let flushes_left = Arc::new(AtomicU32::new(10));
        let device =
            Device::new(DeviceId { api: Api::Custom, ordinal: 0 }, "NPU".into(), "Example");
        sessions.add_backend(Box::new(Custom { intake, device }));
        sessions.add_backend(Box::new(BusyBackend(flushes_left.clone())));
        sessions.start(SessionRequest {
            owner: SessionOwner::Collector,
            trace: 0,
            sink: Box::new(DiscardingSink),
            direct_connection: None,
            settings: Settings::default(),
            notices: Vec::new(),
            shares_pid_namespace: true,
        });
        sessions.stop(|_| true, 600 * SECOND);
        assert_eq!(flushes_left.load(Ordering::SeqCst), 0);
    }
}
