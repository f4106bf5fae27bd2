//! An accelerator whose records the program submits itself.

use super::{Backend, Collection};
use crate::trace::activity::{Api, Device, Fact, Nanos};
use crate::tracer::intake::Intake;

pub struct Custom {
    pub intake: &'static Intake,
    pub device: Device,
}

impl Backend for Custom {
    fn api(&self) -> Api {
        Api::Custom
    }

    fn start(&mut self, _: &Collection) -> Result<(), String> {
        self.intake.state(Fact::Device(Box::new(self.device.clone())));
        Ok(())
    }

    fn flush(&mut self, _now: Nanos) -> Option<Nanos> {
        None
    }
}
