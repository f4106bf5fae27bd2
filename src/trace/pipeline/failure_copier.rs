//! Gets a failed allocation out of a process that may be about to die of it.
//!
//! A program that aborts after a failure is gone before the worker has woken, and its thread must
//! not wait for the worker. So that thread encodes what it knows itself, and hands this copy to
//! `record` over a socket on which it never waits.

use std::sync::{Arc, Mutex};

use crate::os::lock;
use crate::trace::activity::memory::MemoryEvent;
use crate::trace::activity::{Device, Fact, Process};
use crate::trace::correlate::emit_failure_without_holders;
use crate::trace::encode::{Encoder, Style};
use crate::trace::proto::collector::{Bundle, FailureId};
use crate::trace::sink::collector::DirectConnection;

/// Encodes failures as a recording's own encoder would after a fresh start. Any thread may use it.
pub struct FailureCopier {
    pub recording: u64,
    pub style: Style,
    pub process: Process,
    pub wants_stacks: bool,
    pub devices: Mutex<Vec<Device>>,
    pub connection: Arc<DirectConnection>,
}

impl FailureCopier {
    pub fn learn_device(&self, device: &Device) {
        let mut devices = lock(&self.devices);
        devices.retain(|known| known.id != device.id);
        devices.push(device.clone());
    }

    pub fn send(&self, failure: &MemoryEvent) {
        let Self { recording, style, ref process, .. } = *self;
        let mut encoder = Encoder::new(Vec::new(), style, process.clone(), recording, None);
        let devices = lock(&self.devices).clone();
        for device in devices {
            encoder.learn(&Fact::Device(Box::new(device)));
        }
        let stack = failure.stack.clone().filter(|_| self.wants_stacks);
        emit_failure_without_holders(&MemoryEvent { stack, ..failure.clone() }, &mut encoder);
        self.connection.send_failure_copy(Bundle {
            packets: encoder.sink,
            failure: Some(FailureId { recording, time: failure.time }),
            ..Bundle::default()
        });
    }
}
