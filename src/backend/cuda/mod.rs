//! NVIDIA GPUs, through CUPTI.

mod attachment;
mod buffers;
mod callbacks;
pub mod capture;
pub mod cupti;
pub mod decode;
pub mod driver;
mod gpu;
mod layout;
pub mod locate;
pub mod nvtx;
mod teardown;

use std::path::PathBuf;
use std::time::Duration;

use super::{Backend, Collection, HostCalls};
use crate::activity::{Api, Nanos};
use crate::intake::Intake;
use crate::os::{self, per_process::PerProcess};
use attachment::{Attachment, Ending};
use callbacks::on_callback;
use cupti::{Cupti, Subscriber, Version, domain};
use driver::Driver;

static CUPTI: PerProcess<Cupti> = PerProcess::empty();

const HELD_BY_OTHER: &str = "CUDA is not traced in this session: another tool (such as \
    torch.profiler or Nsight Systems) holds CUPTI. Stop it; after torch.profiler, either run with \
    TEARDOWN_CUPTI=1 or use the setting host_calls=records. The next session tries again";

pub struct Cuda {
    intake: &'static Intake,
    library_setting: Option<PathBuf>,
    subscriber: Option<Subscriber>,
    state: State,
}

enum State {
    Detached,
    Recording(Attachment),
    /// The trace is written. Holds why CUPTI has to stay attached, if it does.
    Stopped(Result<(), Reason>),
    /// Looking for a quiet moment to finalize in.
    Watching,
}

enum Reason {
    /// The user asked for it, or has been told already.
    Known,
    Say(&'static str),
}

impl Cuda {
    pub fn new(intake: &'static Intake, library_setting: Option<PathBuf>) -> Self {
        Self { intake, library_setting, subscriber: None, state: State::Detached }
    }

    /// Only when a session starts: by then the program has loaded its own copy, if it has one.
    fn load(&self) -> Result<&'static Cupti, String> {
        if let Some(cupti) = CUPTI.get() {
            return Ok(cupti);
        }
        let driver_major =
            Driver::loaded().and_then(|driver| driver.version()).map(|(major, _)| major);
        let cupti = Cupti::new(locate::cupti(self.library_setting.as_deref(), driver_major)?)?;
        Ok(CUPTI.get_or_init(|| cupti))
    }

    /// A new session cancels a teardown that has not begun, and outwaits one that has.
    fn cancel_teardown(&mut self) {
        while matches!(self.state, State::Watching) {
            match teardown::withdraw() {
                Ok(subscribed) => {
                    self.subscriber = self.subscriber.filter(|_| subscribed);
                    self.state = State::Detached;
                }
                Err(teardown::StillFinalizing) => std::thread::sleep(Duration::from_millis(1)),
            }
        }
        self.unsubscribe();
    }

    fn unsubscribe(&mut self) {
        if let (Some(subscriber), Some(cupti)) = (self.subscriber.take(), CUPTI.get())
            && let Err(error) = cupti.unsubscribe(subscriber)
        {
            os::warn(&format!("other tools may find CUPTI taken: {error}"));
        }
    }

    fn attach(
        &mut self,
        attachment: &mut Attachment,
        collection: &Collection,
    ) -> Result<(), cupti::Error> {
        if collection.host_calls != HostCalls::Records {
            self.subscriber = Some(attachment.cupti.subscribe(on_callback)?);
        }
        attachment.enable(self.subscriber)
    }

    fn watch_for_quiet(&mut self, cupti: &Cupti) -> Result<(), cupti::Error> {
        // With `host_calls=records` this is also how we learn of another client.
        let subscriber = self.subscriber.map_or_else(|| cupti.subscribe(on_callback), Ok)?;
        self.subscriber = Some(subscriber);
        domain::API.into_iter().try_for_each(|id| cupti.switch_domain(subscriber, id, true))?;
        teardown::watch(subscriber);
        Ok(())
    }

    fn stay_attached(&mut self, reason: Reason) {
        self.unsubscribe();
        self.state = State::Detached;
        if let Reason::Say(why) = reason {
            os::warn(&format!("CUPTI stays attached, which slows launches a little: {why}"));
        }
    }
}

impl Backend for Cuda {
    fn api(&self) -> Api {
        Api::Cuda
    }

    fn start(&mut self, collection: &Collection) -> Result<(), String> {
        self.cancel_teardown();
        let cupti = self.load().map_err(|why| format!("CUDA is not traced: {why}"))?;
        let mut attachment = Attachment::new(cupti, self.intake, collection.clone());
        if let Err(error) = self.attach(&mut attachment, collection) {
            attachment.disable_kinds();
            self.stay_attached(Reason::Known);
            return Err(match error.is_other_subscriber() {
                true => HELD_BY_OTHER.to_owned(),
                false => format!("CUDA is not traced: {error}"),
            });
        }
        self.intake.inform(format!("CUPTI {} from {}", cupti.version, cupti.path().display()));
        if cupti.version.is_newer_than_known() {
            self.intake.warn(format!(
                "CUPTI {} is newer than this gpufetto knows; only the known part of its records is read",
                cupti.version
            ));
        }
        self.state = State::Recording(attachment);
        Ok(())
    }

    fn flush(&mut self, now: Nanos) -> Option<Nanos> {
        let State::Recording(attachment) = &mut self.state else { return Some(now) };
        Some(attachment.flush(now))
    }

    fn pause(&mut self) {
        if let State::Recording(attachment) = &mut self.state {
            attachment.disable(self.subscriber);
        }
    }

    fn stop(&mut self) {
        let State::Recording(attachment) = &mut self.state else { return };
        self.state = State::Stopped(match attachment.finish() {
            Ending::Displaced => Err(Reason::Known),
            _ if attachment.collection.stay_attached => Err(Reason::Known),
            _ if attachment.cupti.version < Version::CUDA_12_6 => {
                Err(Reason::Say("before CUDA 12.6 it can crash when started again"))
            }
            Ending::WorkRunning => {
                Err(Reason::Say("detaching would stall the program until its running kernels end"))
            }
            Ending::Drained => Ok(()),
        });
    }

    fn detach(&mut self) -> bool {
        let Some(cupti) = CUPTI.get() else { return true };
        match std::mem::replace(&mut self.state, State::Detached) {
            State::Stopped(Err(reason)) => self.stay_attached(reason),
            State::Stopped(Ok(())) => match self.watch_for_quiet(cupti) {
                Ok(()) => self.state = State::Watching,
                Err(error) if error.is_other_subscriber() => self.stay_attached(Reason::Known),
                Err(_) => self.stay_attached(Reason::Say("it refused the callbacks for detaching")),
            },
            State::Watching => match teardown::poll(cupti) {
                teardown::Progress::Waiting => self.state = State::Watching,
                teardown::Progress::Finalized => self.subscriber = None,
                teardown::Progress::Busy => {
                    self.stay_attached(Reason::Say(
                        "detaching is unsafe while several threads call CUDA",
                    ));
                }
            },
            State::Detached | State::Recording(_) => {}
        }
        !matches!(self.state, State::Watching)
    }
}
