//! The thread that reads the meters.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender};
use std::time::{Duration, Instant};

use rustix::net::SocketAddrUnix;

use super::amdgpu::AmdMeter;
use super::gate;
use super::meter::{Meter, Sheet};
use super::nvml::LazyNvml;
use super::sysman::IntelMeter;
use crate::activity::{Activity, Api, Device, Fact, HostEvent, Notice, notes};
use crate::os::clock;
use crate::os::fd::GuardedFd;

pub struct Poller {
    pub trace: u64,
    pub interval: Duration,
    pub gpus: Receiver<Device>,
    pub out: SyncSender<Activity>,
    pub lost: Arc<AtomicU64>,
}

struct Gpu<'a> {
    device: Device,
    /// None while another process samples it.
    claim: Option<GuardedFd>,
    meter: Option<Box<dyn Meter + 'a>>,
}

impl Poller {
    pub fn run(self) {
        let nvml = LazyNvml::default();
        let (mut gpus, mut has_given_notice) = (Vec::<Gpu<'_>>::new(), false);
        let mut last_round = None::<Instant>;
        loop {
            let left = last_round.map(|last| self.interval.saturating_sub(last.elapsed()));
            match self.gpus.recv_timeout(left.unwrap_or(Duration::MAX)) {
                Ok(device) if gpus.iter().any(|gpu| gpu.device.id == device.id) => continue,
                Ok(device) => gpus.push(Gpu { device, claim: None, meter: None }),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break,
            }
            last_round = Some(Instant::now());
            for gpu in &mut gpus {
                if let Some(notice) = self.sample(gpu, &nvml).filter(|_| !has_given_notice) {
                    let notice = Activity::Fact(Fact::Notice(Notice::Info(notice)));
                    has_given_notice = self.out.try_send(notice).is_ok();
                }
            }
        }
        let _inside = gate::enter();
        drop(gpus);
        drop(nvml);
    }

    /// Returns a notice of what is missing.
    fn sample<'a>(&self, gpu: &mut Gpu<'a>, nvml: &'a LazyNvml) -> Option<String> {
        if gpu.claim.is_none() {
            gpu.claim = Some(self.claim(&gpu.device)?);
            match gate::while_loading(|| open(&gpu.device, nvml)) {
                Ok(meter) => gpu.meter = Some(meter),
                Err(why) => return Some(format!("{}all of them ({why})", notes::COUNTERS_MISSING)),
            }
        }
        let (meter, inside) = (gpu.meter.as_mut()?, gate::enter());
        let mut sheet = Sheet::new(gpu.device.id, clock::now());
        meter.read(&mut sheet);
        drop(inside);
        for &reading in &sheet.readings {
            if self.out.try_send(Activity::Host(HostEvent::Reading(reading))).is_err() {
                self.lost.fetch_add(1, Ordering::Relaxed);
            }
        }
        sheet.notice()
    }

    /// One process at a time can hold a socket's name, and it is free again however that one ends.
    fn claim(&self, device: &Device) -> Option<GuardedFd> {
        let name = format!("gpufetto-gauges/{:016x}/{}", self.trace, device.machine_index);
        GuardedFd::bind(&SocketAddrUnix::new_abstract_name(name.as_bytes()).ok()?).ok()
    }
}

fn open<'a>(device: &Device, nvml: &'a LazyNvml) -> Result<Box<dyn Meter + 'a>, String> {
    Ok(match (device.id.api, device.pci) {
        (Api::Cuda, Some(address)) => Box::new(nvml.meter(address, device.uuid)?),
        (Api::Hip, Some(address)) => Box::new(AmdMeter::open(address)?),
        (Api::LevelZero, Some(address)) => Box::new(IntelMeter::open(address)?),
        _ => return Err("the GPU's address is unknown".to_owned()),
    })
}
