//! The part of the counters that runs in `gpufetto record`. It starts a poller for each traced
//! process that connects.

use std::io;
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use super::kernel_metrics::KernelMetrics;
use super::{PollerLocation, poller, service_name};
use crate::os::fd::GuardedFd;
use crate::os::log::log;
use crate::os::{self, process};

/// The pause after a failure, such as running out of descriptors.
const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// Samples GPUs for the processes that know the id `recorder`, until this process ends. If
/// `metrics` is given, it samples the same GPUs.
pub fn serve(recorder: u64, metrics: Option<Arc<KernelMetrics>>) -> io::Result<()> {
    let listener =
        UnixListener::bind_addr(&SocketAddr::from_abstract_name(service_name(recorder))?)?;
    os::thread::spawn("gpufetto-counters", move || {
        for connection in listener.incoming() {
            if let Err(error) = connection.and_then(|it| start_poller(it, metrics.clone())) {
                log!(DEBUG, "a process gets no GPU counters: {error}");
                thread::sleep(RETRY_PAUSE);
            }
        }
    })
}

fn start_poller(connection: UnixStream, metrics: Option<Arc<KernelMetrics>>) -> io::Result<()> {
    // Anyone can connect to an abstract socket. Only root records the jobs of other users.
    let peer = process::peer_of(connection.as_fd())?;
    if !rustix::process::geteuid().is_root() && !process::is_own_user_or_root(peer.uid) {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    let socket = GuardedFd::for_socket(|| Ok(connection.into()))?;
    let mut uses = Vec::new();
    poller::spawn(socket, PollerLocation::Recorder, move |request| {
        uses.extend(metrics.as_ref().map(|metrics| metrics.note_use(request, peer)));
    })
}
