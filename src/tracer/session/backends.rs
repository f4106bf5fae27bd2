//! Starts, flushes, stops and detaches all the process's backends together.
//!
//! A backend that panics is never called again, and the others go on.

use crate::os::{self, clock};
use crate::trace::activity::{Api, CorrelationId, MILLISECOND, Nanos};
use crate::tracer::backend::{Backend, CollectionSettings, DetachProgress};
use crate::tracer::intake::Intake;

/// How long a backend may look for a safe moment to detach. While it looks, launches cost as much
/// as they do during a session.
const DETACH_TIMEOUT: os::TimeLimit = os::TimeLimit::seconds("detach", 5);
/// How often to try again while a backend is looking for that moment.
pub const DETACH_POLL: Nanos = 5 * MILLISECOND;
/// How often to try again while a backend is still attached, but is not looking for a moment.
const SLOW_DETACH_POLL: Nanos = 500 * MILLISECOND;

/// The backends that have been found in this process.
pub struct Backends {
    intake: &'static Intake,
    slots: Vec<BackendSlot>,
    /// The backends that have ever started. Each has loaded its vendor's library, which registers
    /// exit handlers of its own.
    started: Vec<Api>,
    /// This is called each time a backend is added to `started`.
    pub after_first_start: fn(),
    detach_deadline: Nanos,
    next_try: Nanos,
}

/// How far the backends have come in handing over GPU work.
#[derive(Debug, PartialEq, Eq)]
pub struct Delivered {
    /// The work of every launch before this time has been handed over.
    pub until: Nanos,
    /// This is false if some backend cannot tell, and so is left out of `until`.
    pub covers_all_backends: bool,
}

struct BackendSlot {
    backend: Box<dyn Backend>,
    state: BackendState,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum BackendState {
    Idle,
    Collecting,
    /// The backend has stopped, but is still attached to its vendor's library.
    Detaching,
    /// The backend panicked, so its state cannot be trusted again.
    Broken,
}

impl Backends {
    pub fn new(intake: &'static Intake, after_first_start: fn()) -> Self {
        Self {
            intake,
            after_first_start,
            slots: Vec::new(),
            started: Vec::new(),
            detach_deadline: 0,
            next_try: 0,
        }
    }

    /// Adds `backend`, unless that vendor already has one. A vendor's runtime can announce itself
    /// in several ways, whereas each `Accelerator` has a backend of its own.
    pub fn add(&mut self, backend: Box<dyn Backend>) {
        if backend.api() == Api::Custom || !self.apis().any(|api| api == backend.api()) {
            self.slots.push(BackendSlot { backend, state: BackendState::Idle });
        }
    }

    pub fn apis(&self) -> impl Iterator<Item = Api> {
        self.slots.iter().map(|slot| slot.backend.api())
    }

    pub fn any_records_only_finished_work(&self) -> bool {
        self.slots.iter().any(|slot| slot.backend.records_only_finished_work())
    }

    /// Starts the backends that are not collecting, including any that failed to start before.
    pub fn start(&mut self, collection: &CollectionSettings) {
        let Self { intake, after_first_start, .. } = *self;
        let mut started = std::mem::take(&mut self.started);
        self.for_each_in(&[BackendState::Idle, BackendState::Detaching], |backend| {
            match backend.start(collection) {
                Ok(()) => {
                    if !started.contains(&backend.api()) {
                        started.push(backend.api());
                        after_first_start();
                    }
                    BackendState::Collecting
                }
                Err(why) => {
                    intake.report_gap(why);
                    BackendState::Idle
                }
            }
        });
        self.started = started;
    }

    pub fn flush(&mut self, now: Nanos) -> Delivered {
        let mut delivered = Delivered { until: now, covers_all_backends: true };
        self.for_each_in(&[BackendState::Collecting], |backend| {
            match backend.flush(now) {
                Some(until) => delivered.until = delivered.until.min(until),
                None => delivered.covers_all_backends = false,
            }
            BackendState::Collecting
        });
        delivered
    }

    pub fn finished_but_undelivered(&mut self) -> Vec<CorrelationId> {
        let mut launches = Vec::new();
        self.for_each_in(&[BackendState::Collecting], |backend| {
            launches.extend(backend.finished_but_undelivered());
            BackendState::Collecting
        });
        launches
    }

    pub fn pause(&mut self) {
        self.for_each_in(&[BackendState::Collecting], |backend| {
            backend.pause();
            BackendState::Collecting
        });
    }

    pub fn stop(&mut self) {
        self.restart_detach_timeout(clock::now());
        self.for_each_in(&[BackendState::Collecting], |backend| {
            backend.stop();
            BackendState::Detaching
        });
    }

    /// Lets each stopped backend try once to detach, and decides when the next try is due.
    pub fn detach(&mut self, is_last_try: bool) {
        let now = clock::now();
        let is_last_try = is_last_try || now >= self.detach_deadline;
        let mut is_trying = false;
        self.for_each_in(&[BackendState::Detaching], |backend| {
            let progress = backend.detach(is_last_try);
            is_trying |= progress == DetachProgress::Trying;
            if progress == DetachProgress::Done {
                BackendState::Idle
            } else {
                BackendState::Detaching
            }
        });
        self.next_try = now + if is_trying { DETACH_POLL } else { SLOW_DETACH_POLL };
        if !is_trying {
            self.restart_detach_timeout(self.next_try);
        }
    }

    /// Makes the backends that have not detached stop collecting, without tearing anything down.
    pub fn switch_off(&mut self) {
        self.for_each_in(&[BackendState::Detaching], |backend| {
            backend.switch_off();
            BackendState::Idle
        });
    }

    /// Returns when to call [`Self::detach`] again, or `None` if every backend has detached.
    pub fn next_try(&self) -> Option<Nanos> {
        let is_detaching = self.slots.iter().any(|slot| slot.state == BackendState::Detaching);
        if is_detaching { Some(self.next_try) } else { None }
    }

    fn restart_detach_timeout(&mut self, start: Nanos) {
        self.detach_deadline = start + DETACH_TIMEOUT.get().as_nanos() as Nanos;
    }

    /// Calls `step` on each backend that is in one of `states`. It returns the backend's new state.
    fn for_each_in(
        &mut self,
        states: &[BackendState],
        mut step: impl FnMut(&mut dyn Backend) -> BackendState,
    ) {
        for slot in self.slots.iter_mut().filter(|slot| states.contains(&slot.state)) {
            slot.state = os::catch_panic(BackendState::Broken, || step(&mut *slot.backend));
            if slot.state == BackendState::Broken {
                let api = slot.backend.api();
                self.intake.report_gap(format!("the {api:?} backend failed and is switched off"));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::activity::{Activity, Fact, Notice};

    struct FakeBackend(Api);

    impl Backend for FakeBackend {
        fn api(&self) -> Api {
            self.0
        }

        fn start(&mut self, _: &CollectionSettings) -> Result<(), String> {
            Ok(())
        }

        fn flush(&mut self, _: Nanos) -> Option<Nanos> {
            assert_ne!(self.0, Api::Hip, "a bug of ours");
            Some(7)
        }
    }

    #[test]
    fn a_panic_takes_out_one_backend_and_is_reported_once() {
        let intake = Box::leak(Box::new(Intake::new(|| {})));
        let mut backends = Backends::new(intake, || {});
        backends.add(Box::new(FakeBackend(Api::Hip)));
        backends.add(Box::new(FakeBackend(Api::Cuda)));
        for _ in 0..2 {
            backends.start(&CollectionSettings::default());
            assert_eq!(backends.flush(9), Delivered { until: 7, covers_all_backends: true });
        }
        let mut notices = Vec::new();
        intake.outlet().unwrap().drain(Nanos::MAX, |record| {
            if let Activity::Fact(Fact::Notice(notice)) = record {
                notices.push(notice);
            }
        });
        assert_eq!(notices, [Notice::Gap("the Hip backend failed and is switched off".into())]);
    }
}
