//! The part of the counters that runs in the job. It tells a poller which GPUs the job uses, and
//! receives their samples.

use std::io;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::net::SocketAddrUnix;

use super::{MAX_FRAME_BYTES, PollerLocation, poller, service_name};
use crate::os::fd::GuardedFd;
use crate::os::log::log;
use crate::os::process;
use crate::trace::activity::{
    Activity, Api, CounterSample, Device, DeviceId, Fact, GpuCounter, HostEvent, Notice, notes,
};
use crate::trace::proto::collector::counter_request::Vendor;
use crate::trace::proto::collector::{CounterRequest, CounterRound};
use crate::trace::sink::frame::{FrameReceiver, Outbox};

/// Receives the counter samples for one recording. None of its methods blocks, and sampling ends
/// when it is dropped.
pub struct CounterSubscription {
    trace: u64,
    recorder: u64,
    interval: Duration,
    /// The GPUs that have been described, and have not been used yet.
    unused: Vec<(Vendor, Device)>,
    /// The GPUs that the poller was asked for, in the order of the requests.
    requested: Vec<DeviceId>,
    /// This is `None` until the first GPU is used.
    connection: Option<io::Result<PollerConnection>>,
    has_said_what_is_missing: bool,
}

/// A non-blocking connection to a poller, which runs in `record` or in this process.
struct PollerConnection {
    socket: GuardedFd,
    requests: Outbox,
    rounds: FrameReceiver,
}

impl CounterSubscription {
    /// If several subscriptions have the same `trace`, even in different processes, only one of
    /// them gets the samples of each GPU. `recorder` is the id under which a `gpufetto record` may
    /// be serving counters.
    pub fn new(trace: u64, recorder: u64, interval: Duration) -> Self {
        Self {
            trace,
            recorder,
            interval,
            unused: Vec::new(),
            requested: Vec::new(),
            connection: None,
            has_said_what_is_missing: false,
        }
    }

    /// Remembers the description of a GPU, which is needed to request its counters later.
    pub fn add_device(&mut self, device: &Device) {
        let vendor = match device.id.api {
            Api::Cuda => Vendor::Nvidia,
            Api::Hip => Vendor::Amd,
            Api::LevelZero => Vendor::Intel,
            _ => return,
        };
        if !self.requested.contains(&device.id) {
            self.unused.retain(|(_, known)| known.id != device.id);
            self.unused.push((vendor, device.clone()));
        }
    }

    /// Starts sampling a GPU when it is first used. A job also sees GPUs that are not its own.
    #[inline]
    pub fn note_use(&mut self, id: DeviceId) {
        if let Some(index) = self.unused.iter().position(|(_, device)| device.id == id) {
            self.request(index);
        }
    }

    #[cold]
    fn request(&mut self, index: usize) {
        let (vendor, device) = self.unused.swap_remove(index);
        let request = CounterRequest {
            vendor: vendor.into(),
            pci_address: device.pci.map(|address| address.to_string()).unwrap_or_default(),
            uuid: device.uuid.map(Vec::from).unwrap_or_default(),
            machine_index: device.machine_index,
            trace: self.trace,
            interval_nanos: self.interval.as_nanos().try_into().unwrap_or(u64::MAX),
        };
        self.requested.push(device.id);
        if let Ok(connection) =
            self.connection.get_or_insert_with(|| PollerConnection::open(self.recorder))
        {
            // If the poller has gone, the next read says so.
            let _ = connection.requests.send(&connection.socket, &request);
        }
    }

    /// Returns the samples that have arrived, and a notice the first time that some are missing.
    pub fn take_records(&mut self) -> Vec<Activity> {
        let mut records = Vec::new();
        let mut missing = None;
        while let Some(Ok(connection)) = &mut self.connection {
            match connection.rounds.next_frame::<CounterRound>(&connection.socket) {
                Ok(mut round) => {
                    missing = missing.or(round.missing.take());
                    records.extend(
                        self.samples_in(round).map(HostEvent::CounterSample).map(Activity::Host),
                    );
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(_) => self.connection = Some(Err(io::Error::other("their sampler has ended"))),
            }
        }
        if let Some(Err(error)) = &self.connection {
            missing = Some(format!("all of them ({error})"));
        }
        if let Some(missing) = missing
            && !std::mem::replace(&mut self.has_said_what_is_missing, true)
        {
            let notice = Notice::Info(format!("{}{missing}", notes::COUNTERS_MISSING));
            records.push(Activity::Fact(Fact::Notice(notice)));
        }
        records
    }

    /// Skips unknown counters, which a later release of `record` may send.
    fn samples_in(&self, round: CounterRound) -> impl Iterator<Item = CounterSample> {
        let device = self.requested.get(round.request as usize).copied();
        round.samples.into_iter().filter_map(move |sample| {
            let counter = GpuCounter::titled(&sample.title)?;
            Some(CounterSample { time: sample.time, device: device?, counter, value: sample.value })
        })
    }
}

impl PollerConnection {
    fn open(recorder: u64) -> io::Result<Self> {
        let socket = connect_to_recorder(recorder).or_else(|error| {
            log!(DEBUG, "no `gpufetto record` samples the GPUs, so this process does: {error}");
            start_own_poller()
        })?;
        rustix::io::ioctl_fionbio(socket.get()?, true)?;
        Ok(Self {
            socket,
            requests: Outbox::default(),
            rounds: FrameReceiver::new(MAX_FRAME_BYTES),
        })
    }
}

fn connect_to_recorder(recorder: u64) -> io::Result<GuardedFd> {
    let address = SocketAddrUnix::new_abstract_name(service_name(recorder).as_bytes())?;
    let socket = GuardedFd::connect(&address)?;
    // Anyone can take an abstract socket's name.
    if !process::is_own_user_or_root(process::peer_of(socket.get()?)?.uid) {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    Ok(socket)
}

fn start_own_poller() -> io::Result<GuardedFd> {
    let (ours, pollers) = UnixStream::pair()?;
    let guard = |end: UnixStream| GuardedFd::for_socket(|| Ok(end.into()));
    let ours = guard(ours)?;
    poller::spawn(guard(pollers)?, PollerLocation::Job, |_| {})?;
    Ok(ours)
}
