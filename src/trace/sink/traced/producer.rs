//! The thread that connects to `traced`, turns its commands into events, and reconnects when the
//! connection ends.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use prost::Message;

use super::connection::{TracedConnection, Transport};
use super::shared_memory::SharedMemory;
use super::socket::{Address, MAX_FRAME};
use crate::os;
use crate::os::log::log;
use crate::trace::proto::get_async_command_response::Cmd;
use crate::trace::proto::initialize_connection_request::ProducerSmbScrapingMode;
use crate::trace::proto::ipc_frame::{BindService, Msg};
use crate::trace::proto::{
    DataSourceDescriptor, GetAsyncCommandResponse, InitializeConnectionRequest,
    InitializeConnectionResponse, IpcFrame, RegisterDataSourceRequest,
};
use crate::trace::sink::frame::FrameReceiver;

pub const DATA_SOURCE_NAME: &str = "gpufetto";

/// This holds what a program that launches kernels at full speed records in one tick. Only the
/// pages in use become resident.
const SHARED_MEMORY_BYTES: u32 = 8 << 20;
const PAGE_BYTES: u32 = 32 << 10;
const FIRST_RETRY: Duration = Duration::from_millis(50);
const SLOWEST_RETRY: Duration = Duration::from_secs(1);

/// Something that `traced` has asked for, or that has happened to the connection.
pub enum ServiceEvent {
    Connected(Arc<TracedConnection>),
    /// Every session that was already running has been announced, or no service is running.
    Settled,
    Start(StartDataSource),
    Stop {
        instance: u64,
    },
    Flush {
        request: u64,
    },
    ClearIncrementalState {
        instances: Vec<u64>,
    },
    Disconnected,
}

/// The command to start recording for a session.
pub struct StartDataSource {
    /// The id that the service has given this instance of our data source.
    pub instance: u64,
    /// An id that all processes in the session share, and that no session of another service has.
    pub trace: u64,
    /// The id of the service's buffer that is to get our packets.
    pub buffer: u32,
    pub settings: String,
}

/// Returns the name under which a process registers, and by which a session can select it.
///
/// `command` is the id that tells the processes of one `gpufetto record` from others. If the
/// arguments are regular expressions, the result is a regular expression for such names.
pub fn producer_name(pid: impl Display, command: Option<&str>) -> String {
    let suffix = command.map(|command| format!("-{command}")).unwrap_or_default();
    format!("{DATA_SOURCE_NAME}-{pid}{suffix}")
}

/// Starts the producer's thread, which passes every event to `report`. The thread ends once
/// `report` returns false for a disconnection, and is never joined.
pub fn spawn_producer(
    address: Address,
    name: String,
    report: impl Fn(ServiceEvent) -> bool + Send + 'static,
) -> io::Result<()> {
    os::thread::spawn("gpufetto-traced", move || {
        let mut pause = FIRST_RETRY;
        let mut last_warning = String::new();
        let mut settled = false;
        loop {
            let error = match address.connect() {
                Ok(socket) => {
                    let connection = Arc::new(TracedConnection::new(socket));
                    log!(DEBUG, "connected to traced at {address}");
                    let Err(error) = serve(&connection, &name, &report);
                    log!(DEBUG, "disconnected from traced: {error}");
                    connection.end();
                    if !report(ServiceEvent::Disconnected) {
                        return;
                    }
                    if is_absence(&error) {
                        pause = FIRST_RETRY;
                    }
                    error
                }
                Err(error) => error,
            };
            if !is_absence(&error) && last_warning != error.to_string() {
                last_warning = error.to_string();
                os::warn(&format!("cannot use traced at {address}: {last_warning}"));
            }
            if !settled {
                log!(DEBUG, "waiting for traced at {address}: {error}");
            }
            settled = settled || report(ServiceEvent::Settled);
            thread::sleep(pause);
            pause = SLOWEST_RETRY.min(pause * 2);
        }
    })
}

/// Returns whether `error` only means that no service is running, which is normal and gets no
/// warning.
fn is_absence(error: &io::Error) -> bool {
    use io::ErrorKind::*;
    matches!(
        error.kind(),
        NotFound | ConnectionRefused | ConnectionReset | UnexpectedEof | BrokenPipe
    )
}

/// Registers with the service, and then handles its commands until the connection fails.
fn serve(
    connection: &Arc<TracedConnection>,
    name: &str,
    report: &impl Fn(ServiceEvent) -> bool,
) -> io::Result<std::convert::Infallible> {
    let mut incoming = FrameReceiver::new(MAX_FRAME);
    let [initialize, commands, sync] = register(connection, name, &mut incoming)?;
    report(ServiceEvent::Connected(connection.clone()));
    loop {
        let frame: IpcFrame = incoming.next_frame(&connection.socket)?;
        let reply = match &frame.msg {
            Some(Msg::MsgInvokeMethodReply(reply)) if reply.success() => reply.reply_proto(),
            _ => return Err(io::Error::other("the service refused a request")),
        };
        if frame.request_id() == initialize {
            if decode::<InitializeConnectionResponse>(reply)?.use_shmem_emulation() {
                connection.transport.get_or_init(|| Transport::Socket);
            }
        } else if frame.request_id() == sync {
            report(ServiceEvent::Settled);
        } else if frame.request_id() == commands
            && let Some(command) = decode::<GetAsyncCommandResponse>(reply)?.cmd
            && let Some(event) = handle_command(command, connection, &mut incoming)?
        {
            report(event);
        }
    }
}

/// Registers the producer and its data source. Returns the ids of the requests whose replies
/// matter: `InitializeConnection`, `GetAsyncCommand` and `Sync`.
fn register(
    connection: &TracedConnection,
    name: &str,
    incoming: &mut FrameReceiver,
) -> io::Result<[u64; 3]> {
    let service_name = Some("ProducerPort".to_owned());
    connection.send(Msg::MsgBindService(BindService { service_name }))?;
    match incoming.next_frame::<IpcFrame>(&connection.socket)?.msg {
        Some(Msg::MsgBindServiceReply(reply)) if reply.success() => {
            connection.service.get_or_init(|| reply);
        }
        _ => return Err(io::Error::other("it is not a producer socket")),
    }
    let initialize = InitializeConnectionRequest {
        shared_memory_page_size_hint_bytes: Some(PAGE_BYTES),
        shared_memory_size_hint_bytes: Some(SHARED_MEMORY_BYTES),
        producer_name: Some(name.to_owned()),
        // Scraping lets the service rescue the open chunk of a process that dies.
        smb_scraping_mode: Some(ProducerSmbScrapingMode::SmbScrapingEnabled.into()),
    };
    let initialize = connection.request("InitializeConnection", &initialize)?;
    // This comes before the data source is registered, since commands sent before it are lost.
    let commands = connection.request("GetAsyncCommand", &())?;
    let descriptor = DataSourceDescriptor {
        name: Some(DATA_SOURCE_NAME.to_owned()),
        will_notify_on_start: Some(true),
        will_notify_on_stop: Some(true),
        handles_incremental_state_clear: Some(true),
    };
    let register = RegisterDataSourceRequest { data_source_descriptor: Some(descriptor) };
    connection.request("RegisterDataSource", &register)?;
    // The service answers this after it has started our data source in the sessions that are
    // running.
    let sync = connection.request("Sync", &())?;
    Ok([initialize, commands, sync])
}

/// Carries out a command that concerns the connection, or returns the event for any other.
fn handle_command(
    command: Cmd,
    connection: &TracedConnection,
    incoming: &mut FrameReceiver,
) -> io::Result<Option<ServiceEvent>> {
    Ok(Some(match command {
        Cmd::SetupTracing(_) if connection.transport.get().is_some() => return Ok(None),
        Cmd::SetupTracing(setup) => {
            let fd = incoming.descriptor.take();
            let fd = fd.ok_or_else(|| io::Error::other("no shared memory came"))?;
            let memory = SharedMemory::map(fd, setup.shared_buffer_page_size_kb())?;
            connection.transport.get_or_init(|| Transport::Shared(memory.into()));
            return Ok(None);
        }
        Cmd::StartDataSource(_) if connection.transport.get().is_none() => {
            return Err(io::Error::other("a session started before shared memory came"));
        }
        Cmd::StartDataSource(start) => {
            let instance = start.new_instance_id();
            let config = start.config.unwrap_or_default();
            let buffer = config.target_buffer();
            // Every service counts its sessions from 1, so its pid is needed to make the id unique.
            let service =
                connection.socket.get().and_then(os::process::peer_of).map(|peer| peer.pid);
            let trace =
                u64::from(service.unwrap_or(0).cast_unsigned()) << 32 ^ config.tracing_session_id();
            let settings = config.legacy_config.unwrap_or_default();
            ServiceEvent::Start(StartDataSource { instance, trace, buffer, settings })
        }
        Cmd::StopDataSource(stop) => ServiceEvent::Stop { instance: stop.instance_id() },
        Cmd::Flush(flush) => ServiceEvent::Flush { request: flush.request_id() },
        Cmd::ClearIncrementalState(clear) => {
            ServiceEvent::ClearIncrementalState { instances: clear.data_source_ids }
        }
    }))
}

fn decode<M: Message + Default>(bytes: &[u8]) -> io::Result<M> {
    M::decode(bytes).map_err(io::Error::other)
}
