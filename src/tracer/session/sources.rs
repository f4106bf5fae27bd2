//! The backends of the process, switched together. One that fails becomes inert.

use crate::os::{self, clock};
use crate::trace::activity::{Api, MILLISECOND, Nanos};
use crate::tracer::backend::{Backend, Collection, Detaching};
use crate::tracer::intake::Intake;

/// How long a backend may look for a safe moment to detach in, at the cost of recording.
const DETACH_PATIENCE: os::TimeLimit = os::TimeLimit::seconds("detach", 5);
pub const DETACH_POLL: Nanos = 5 * MILLISECOND;
const IDLE_POLL: Nanos = 500 * MILLISECOND;

pub struct Sources {
    intake: &'static Intake,
    sources: Vec<Source>,
    /// Those whose vendor library has been loaded, with exit handlers of its own.
    started: Vec<Api>,
    /// Called whenever one joins them.
    pub after_first_start: fn(),
    detach_deadline: Nanos,
    next_try: Nanos,
}

/// How far the work of launches has been handed over.
#[derive(Debug, PartialEq, Eq)]
pub struct Delivered {
    pub until: Nanos,
    /// False if some backend cannot tell, and so is left out of `until`.
    pub is_of_all: bool,
}

struct Source {
    backend: Box<dyn Backend>,
    state: State,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Idle,
    Collecting,
    /// Stopped, but not yet out of the program's way.
    Detaching,
    /// It panicked, so its state cannot be trusted again.
    Broken,
}

impl Sources {
    pub fn new(intake: &'static Intake, after_first_start: fn()) -> Self {
        Self {
            intake,
            after_first_start,
            sources: Vec::new(),
            started: Vec::new(),
            detach_deadline: 0,
            next_try: 0,
        }
    }

    /// A vendor's backend is added once, however many ways it is announced.
    pub fn add(&mut self, backend: Box<dyn Backend>) {
        if backend.api() == Api::Custom || !self.apis().any(|api| api == backend.api()) {
            self.sources.push(Source { backend, state: State::Idle });
        }
    }

    pub fn apis(&self) -> impl Iterator<Item = Api> {
        self.sources.iter().map(|source| source.backend.api())
    }

    pub fn any_records_only_finished_work(&self) -> bool {
        self.sources.iter().any(|source| source.backend.records_only_finished_work())
    }

    /// Starts those that are not collecting, including any that were refused before.
    pub fn start(&mut self, collection: &Collection) {
        let Self { intake, after_first_start, .. } = *self;
        let mut started = std::mem::take(&mut self.started);
        self.each(&[State::Idle, State::Detaching], |backend| match backend.start(collection) {
            Ok(()) => {
                if !started.contains(&backend.api()) {
                    started.push(backend.api());
                    after_first_start();
                }
                State::Collecting
            }
            Err(why) => {
                intake.report_gap(why);
                State::Idle
            }
        });
        self.started = started;
    }

    pub fn flush(&mut self, now: Nanos) -> Delivered {
        let mut delivered = Delivered { until: now, is_of_all: true };
        self.each(&[State::Collecting], |backend| {
            match backend.flush(now) {
                Some(until) => delivered.until = delivered.until.min(until),
                None => delivered.is_of_all = false,
            }
            State::Collecting
        });
        delivered
    }

    pub fn pause(&mut self) {
        self.each(&[State::Collecting], |backend| {
            backend.pause();
            State::Collecting
        });
    }

    pub fn stop(&mut self) {
        self.wait_for_detaching_from(clock::now());
        self.each(&[State::Collecting], |backend| {
            backend.stop();
            State::Detaching
        });
    }

    pub fn detach(&mut self, is_last_try: bool) {
        let now = clock::now();
        let is_last_try = is_last_try || now >= self.detach_deadline;
        let mut is_trying = false;
        self.each(&[State::Detaching], |backend| {
            let progress = backend.detach(is_last_try);
            is_trying |= progress == Detaching::Trying;
            if progress == Detaching::Done { State::Idle } else { State::Detaching }
        });
        self.next_try = now + if is_trying { DETACH_POLL } else { IDLE_POLL };
        if !is_trying {
            self.wait_for_detaching_from(self.next_try);
        }
    }

    pub fn switch_off(&mut self) {
        self.each(&[State::Detaching], |backend| {
            backend.switch_off();
            State::Idle
        });
    }

    /// When to try again, if any backend has yet to detach.
    pub fn next_try(&self) -> Option<Nanos> {
        self.sources.iter().any(|source| source.state == State::Detaching).then_some(self.next_try)
    }

    fn wait_for_detaching_from(&mut self, start: Nanos) {
        self.detach_deadline = start + DETACH_PATIENCE.get().as_nanos() as Nanos;
    }

    fn each(&mut self, states: &[State], mut step: impl FnMut(&mut dyn Backend) -> State) {
        for source in self.sources.iter_mut().filter(|source| states.contains(&source.state)) {
            source.state = os::contain(State::Broken, || step(&mut *source.backend));
            if source.state == State::Broken {
                let api = source.backend.api();
                self.intake.report_gap(format!("the {api:?} backend failed and is switched off"));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::activity::{Activity, Fact, Notice};

    struct Fake(Api);

    impl Backend for Fake {
        fn api(&self) -> Api {
            self.0
        }

        fn start(&mut self, _: &Collection) -> Result<(), String> {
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
        let mut sources = Sources::new(intake, || {});
        sources.add(Box::new(Fake(Api::Hip)));
        sources.add(Box::new(Fake(Api::Cuda)));
        for _ in 0..2 {
            sources.start(&Collection::default());
            assert_eq!(sources.flush(9), Delivered { until: 7, is_of_all: true });
        }
        let mut notices = Vec::new();
        intake.outlet().unwrap().drain(|record| {
            if let Activity::Fact(Fact::Notice(notice)) = record {
                notices.push(notice);
            }
        });
        assert_eq!(notices, [Notice::Gap("the Hip backend failed and is switched off".into())]);
    }
}
