//! The thread that reads the meters for one subscription, since a driver may take long to answer.

use std::io;
use std::time::{Duration, Instant};

use rustix::net::SocketAddrUnix;
use rustix::net::sockopt::{Timeout, set_socket_timeout};

use super::amdgpu::AmdMeter;
use super::meter::{Meter, Sheet};
use super::nvml::NvidiaMeter;
use super::sysman::IntelMeter;
use super::{Host, MAX_FRAME, SHORTEST_INTERVAL, gate};
use crate::os::fd::GuardedFd;
use crate::os::log::log;
use crate::os::{self, clock};
use crate::trace::activity::PciAddress;
use crate::trace::proto::collector::counter_request::Vendor;
use crate::trace::proto::collector::{CounterRequest, CounterRound};
use crate::trace::sink::frame::{Incoming, Outbox};

/// A timeout of zero would mean no timeout.
const SHORTEST_WAIT: Duration = Duration::from_micros(1);

struct Poller {
    host: Host,
    gpus: Vec<Gpu>,
}

struct Gpu {
    request: CounterRequest,
    /// None while another poller samples it.
    claim: Option<GuardedFd>,
    meter: Option<Box<dyn Meter>>,
}

/// Serves the subscription at the other end of `socket`, until that closes it.
pub fn spawn(socket: GuardedFd, host: Host) -> io::Result<()> {
    os::thread::spawn("gpufetto-gauges", move || {
        let mut poller = Poller { host, gpus: Vec::new() };
        let Err(ending) = poller.serve(&socket);
        log!(DEBUG, "sampling of GPU counters ends: {ending}");
        let _inside = gate::enter();
        drop(poller);
    })
}

impl Poller {
    fn serve(&mut self, socket: &GuardedFd) -> io::Result<std::convert::Infallible> {
        let (mut requests, mut rounds) = (Incoming::new(MAX_FRAME), Outbox::default());
        let mut time_to_next_round = None;
        loop {
            set_socket_timeout(socket.get()?, Timeout::Recv, time_to_next_round)?;
            match requests.next_frame(socket) {
                Ok(request) => self.gpus.push(Gpu { request, claim: None, meter: None }),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => return Err(error),
            }
            for (request, gpu) in (0..).zip(&mut self.gpus) {
                if let Err(why) = gpu.open_if_unclaimed(self.host) {
                    let missing = Some(format!("all of them ({why})"));
                    rounds
                        .send(socket, &CounterRound { request, missing, ..Default::default() })?;
                }
            }
            // The interval is timed from here, since opening a meter can take long.
            let began = Instant::now();
            rounds.retry(socket)?;
            // No sample is taken while the job is not reading, so none is dropped.
            if rounds.backlog() == 0 {
                for (request, gpu) in (0..).zip(&mut self.gpus) {
                    if let Some(round) = gpu.sample() {
                        rounds.send(socket, &CounterRound { request, ..round })?;
                    }
                }
            }
            time_to_next_round =
                Some(self.interval().saturating_sub(began.elapsed()).max(SHORTEST_WAIT));
        }
    }

    fn interval(&self) -> Duration {
        let wanted = self.gpus.iter().map(|gpu| gpu.request.interval_nanos).min();
        Duration::from_nanos(wanted.unwrap_or(0)).max(SHORTEST_INTERVAL)
    }
}

impl Gpu {
    fn open_if_unclaimed(&mut self, host: Host) -> Result<(), String> {
        if self.claim.is_none()
            && let Some(claim) = claim(&self.request)
        {
            self.claim = Some(claim);
            self.meter = Some(gate::while_loading(|| open(&self.request, host))?);
        }
        Ok(())
    }

    fn sample(&mut self) -> Option<CounterRound> {
        let (meter, _inside) = (self.meter.as_mut()?, gate::enter());
        let mut sheet = Sheet::new(clock::now());
        meter.read(&mut sheet);
        Some(sheet.into_round())
    }
}

/// One poller at a time can hold a socket's name, and it is free again however that one ends.
fn claim(request: &CounterRequest) -> Option<GuardedFd> {
    let name = format!("gpufetto-gauges/{:016x}/{}", request.trace, request.machine_index);
    GuardedFd::bind(&SocketAddrUnix::new_abstract_name(name.as_bytes()).ok()?).ok()
}

fn open(request: &CounterRequest, host: Host) -> Result<Box<dyn Meter>, String> {
    let address = PciAddress::parse(&request.pci_address).ok_or("the GPU's address is unknown")?;
    Ok(match request.vendor() {
        Vendor::Nvidia => {
            Box::new(NvidiaMeter::open(address, request.uuid[..].try_into().ok(), host)?)
        }
        Vendor::Amd => Box::new(AmdMeter::open(address)?),
        Vendor::Intel => Box::new(IntelMeter::open(address, host)?),
    })
}
