//! The backends of the process, switched together. One that fails becomes inert.

use crate::activity::{Api, Nanos};
use crate::backend::{Backend, Collection};
use crate::intake::Intake;
use crate::os;

pub struct Sources {
    intake: &'static Intake,
    sources: Vec<Source>,
    /// Those whose vendor library has been loaded, with exit handlers of its own.
    started: Vec<Api>,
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
    pub fn new(intake: &'static Intake) -> Self {
        Self { intake, sources: Vec::new(), started: Vec::new() }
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

    /// Starts those that are not collecting, including any that were refused before.
    pub fn start(&mut self, collection: &Collection) {
        let intake = self.intake;
        let mut started = std::mem::take(&mut self.started);
        self.each(&[State::Idle, State::Detaching], |backend| match backend.start(collection) {
            Ok(()) => {
                if !started.contains(&backend.api()) {
                    started.push(backend.api());
                    super::runtime::finish_first_at_exit();
                }
                State::Collecting
            }
            Err(why) => {
                intake.warn(why);
                State::Idle
            }
        });
        self.started = started;
    }

    /// Returns the time before which every launch's work has been delivered, if that is known.
    pub fn flush(&mut self, now: Nanos) -> Option<Nanos> {
        let mut delivered = Some(now);
        self.each(&[State::Collecting], |backend| {
            delivered = delivered.zip(backend.flush(now)).map(|(all, this)| all.min(this));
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
        self.each(&[State::Collecting], |backend| {
            backend.stop();
            State::Detaching
        });
    }

    pub fn detach(&mut self) {
        self.each(&[State::Detaching], |backend| {
            if backend.detach() { State::Idle } else { State::Detaching }
        });
    }

    pub fn is_detaching(&self) -> bool {
        self.sources.iter().any(|source| source.state == State::Detaching)
    }

    fn each(&mut self, states: &[State], mut step: impl FnMut(&mut dyn Backend) -> State) {
        for source in self.sources.iter_mut().filter(|source| states.contains(&source.state)) {
            source.state = os::contain(State::Broken, || step(&mut *source.backend));
            if source.state == State::Broken {
                let api = source.backend.api();
                self.intake.warn(format!("the {api:?} backend failed and is switched off"));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::activity::{Activity, Fact, Notice};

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
        let mut sources = Sources::new(intake);
        sources.add(Box::new(Fake(Api::Hip)));
        sources.add(Box::new(Fake(Api::Cuda)));
        for _ in 0..2 {
            sources.start(&Collection::default());
            assert_eq!(sources.flush(9), Some(7));
        }
        let mut notices = Vec::new();
        intake.outlet().unwrap().drain(|record| {
            if let Activity::Fact(Fact::Notice(notice)) = record {
                notices.push(notice);
            }
        });
        assert_eq!(notices, [Notice::Warning("the Hip backend failed and is switched off".into())]);
    }
}
