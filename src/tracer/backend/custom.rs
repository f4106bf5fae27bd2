//! The backend for an accelerator whose records the program submits itself, through our API.

use super::{Backend, CollectionSettings};
use crate::trace::activity::{Api, Device, Fact, Nanos};
use crate::tracer::intake::Intake;

/// A device that the program has registered. The backend only describes it to each session, since
/// there is no vendor's library to switch on or to flush.
pub struct Custom {
    pub intake: &'static Intake,
    pub device: Device,
}

impl Backend for Custom {
    fn api(&self) -> Api {
        Api::Custom
    }

    fn start(&mut self, _: &CollectionSettings) -> Result<(), String> {
        self.intake.submit_fact(Fact::Device(Box::new(self.device.clone())));
        Ok(())
    }

    fn flush(&mut self, _now: Nanos) -> Option<Nanos> {
        None
    }
}
