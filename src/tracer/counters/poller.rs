//! Polls the GPUs of one subscription. This has a thread of its own, because a driver may take
//! long to answer.

use std::io;
use std::time::{Duration, Instant};

use rustix::net::SocketAddrUnix;
use rustix::net::sockopt::{Timeout, set_socket_timeout};

use super::amdgpu::AmdgpuReader;
use super::nvml::NvmlReader;
use super::reader::{CounterReader, RoundBuilder};
use super::sysman::SysmanReader;
use super::{MAX_FRAME_BYTES, PollerLocation, SHORTEST_INTERVAL, call_guard};
use crate::os::fd::GuardedFd;
use crate::os::log::log;
use crate::os::{self, clock};
use crate::trace::activity::{GpuIdentity, PciAddress};
use crate::trace::proto::collector::counter_request::Vendor;
use crate::trace::proto::collector::{CounterRequest, CounterRound};
use crate::trace::sink::frame::{FrameReceiver, Outbox};

/// The shortest wait for a request. A socket takes a timeout of zero to mean no timeout.
const SHORTEST_WAIT: Duration = Duration::from_micros(1);

/// Takes a subscription's requests, and sends it a round of samples for each GPU at each interval.
struct Poller {
    location: PollerLocation,
    gpus: Vec<PolledGpu>,
}

/// A GPU that the subscription has asked for.
struct PolledGpu {
    request: CounterRequest,
    /// The socket that reserves the GPU for this poller. It is `None` while another poller has it.
    claim: Option<GuardedFd>,
    /// This is `None` until the GPU is claimed, and stays so if its counters cannot be opened.
    reader: Option<Box<dyn CounterReader>>,
}

/// Starts a thread that serves the subscription at the other end of `socket`, until it disconnects.
/// `on_request` hears of each GPU that is asked for, and is dropped at the end.
pub fn spawn(
    socket: GuardedFd,
    location: PollerLocation,
    mut on_request: impl FnMut(&CounterRequest) + Send + 'static,
) -> io::Result<()> {
    os::thread::spawn("gpufetto-poller", move || {
        let mut poller = Poller { location, gpus: Vec::new() };
        let Err(ending) = poller.serve(&socket, &mut on_request);
        log!(DEBUG, "sampling of GPU counters ends: {ending}");
        let _guard = call_guard::enter();
        drop(poller);
    })
}

impl Poller {
    fn serve(
        &mut self,
        socket: &GuardedFd,
        on_request: &mut dyn FnMut(&CounterRequest),
    ) -> io::Result<std::convert::Infallible> {
        let (mut requests, mut rounds) = (FrameReceiver::new(MAX_FRAME_BYTES), Outbox::default());
        let mut time_to_next_round = None;
        loop {
            set_socket_timeout(socket.get()?, Timeout::Recv, time_to_next_round)?;
            match requests.next_frame(socket) {
                Ok(request) => {
                    on_request(&request);
                    self.gpus.push(PolledGpu { request, claim: None, reader: None });
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => return Err(error),
            }
            for (request, gpu) in (0..).zip(&mut self.gpus) {
                if let Err(why) = gpu.open_if_unclaimed(self.location) {
                    let missing = Some(format!("all of them ({why})"));
                    rounds
                        .send(socket, &CounterRound { request, missing, ..Default::default() })?;
                }
            }
            // The interval is timed from here, since opening a reader can take long.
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

impl PolledGpu {
    fn open_if_unclaimed(&mut self, location: PollerLocation) -> Result<(), String> {
        if self.claim.is_none()
            && let Some(claim) = claim(&self.request)
        {
            self.claim = Some(claim);
            self.reader = Some(call_guard::while_loading(|| open(&self.request, location))?);
        }
        Ok(())
    }

    fn sample(&mut self) -> Option<CounterRound> {
        let reader = self.reader.as_mut()?;
        let _guard = call_guard::enter();
        let mut round = RoundBuilder::new(clock::now());
        reader.read(&mut round);
        Some(round.finish())
    }
}

/// Reserves a GPU, so that a trace gets its counters only once. Only one process at a time can
/// bind a socket's name, and the kernel frees the name however that process ends.
fn claim(request: &CounterRequest) -> Option<GuardedFd> {
    // Ranks that run different releases must agree on this name.
    let name = format!("gpufetto-gauges/{:016x}/{}", request.trace, request.machine_index);
    GuardedFd::bind(&SocketAddrUnix::new_abstract_name(name.as_bytes()).ok()?).ok()
}

fn open(
    request: &CounterRequest,
    location: PollerLocation,
) -> Result<Box<dyn CounterReader>, String> {
    let address = PciAddress::parse(&request.pci_address).ok_or("the GPU's address is unknown")?;
    let identity = GpuIdentity::new(request.uuid[..].try_into().ok(), Some(address));
    Ok(match request.vendor() {
        Vendor::Nvidia => Box::new(NvmlReader::open(address, identity.uuid(), location)?),
        Vendor::Amd => Box::new(AmdgpuReader::open(address)?),
        Vendor::Intel => Box::new(SysmanReader::open(address, identity.intel_tile(), location)?),
    })
}
