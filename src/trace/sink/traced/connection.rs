//! The calls that a producer makes to `traced`. None of them blocks.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use bytes::{Bytes, BytesMut};
use prost::Message;

use super::shared_memory::SharedMemory;
use crate::os::fd::GuardedFd;
use crate::os::{self, lock};
use crate::trace::proto::ipc_frame::{BindServiceReply, InvokeMethod, Msg};
use crate::trace::proto::{
    ActivateTriggersRequest, CommitDataRequest, IpcFrame, NotifyDataSourceStartedRequest,
    NotifyDataSourceStoppedRequest,
};
use crate::trace::sink::frame::Outbox;

/// If more than this many bytes are unsent, we assume that the service is dead.
const MAX_BACKLOG: usize = 8 << 20;
const MAX_WRITER_ID: u16 = (1 << 15) - 1;

/// How chunks reach the service.
pub enum Transport {
    /// Chunks are written in place, in memory that we share with the service.
    Shared(Arc<SharedMemory>),
    /// Chunks are copied into the `CommitData` requests, as is needed behind `traced_relay`.
    Socket,
}

/// One connection to `traced`, which the producer's thread and all its sessions share.
pub struct TracedConnection {
    pub(super) socket: GuardedFd,
    /// The ids of the service and of its methods, once it has told us them.
    pub(super) service: OnceLock<BindServiceReply>,
    pub(super) transport: OnceLock<Transport>,
    outbox: Mutex<Outbox>,
    /// A buffer that is reused to encode the arguments of calls.
    arguments: Mutex<BytesMut>,
    /// The id of the next request.
    requests: AtomicU64,
    /// How many writer ids have been handed out.
    writers: AtomicU16,
    ended: AtomicBool,
}

impl TracedConnection {
    pub(super) fn new(socket: GuardedFd) -> Self {
        Self {
            socket,
            service: OnceLock::new(),
            transport: OnceLock::new(),
            outbox: Mutex::default(),
            arguments: Mutex::default(),
            requests: AtomicU64::new(1),
            writers: AtomicU16::new(0),
            ended: AtomicBool::new(false),
        }
    }

    pub fn notify_started(&self, instance: u64) {
        let request = NotifyDataSourceStartedRequest { data_source_id: Some(instance) };
        self.notify("NotifyDataSourceStarted", &request);
    }

    pub fn notify_stopped(&self, instance: u64) {
        let request = NotifyDataSourceStoppedRequest { data_source_id: Some(instance) };
        self.notify("NotifyDataSourceStopped", &request);
    }

    /// Tells the service that a flush is done. This also answers all earlier flushes, in every
    /// session.
    pub fn acknowledge_flush(&self, request_id: u64) {
        let request =
            CommitDataRequest { flush_request_id: Some(request_id), ..Default::default() };
        self.notify("CommitData", &request);
    }

    pub fn activate_trigger(&self, name: &str) {
        let request = ActivateTriggersRequest { trigger_names: vec![name.to_owned()] };
        self.notify("ActivateTriggers", &request);
    }

    pub fn shares_pid_namespace(&self) -> bool {
        os::process::shares_pid_namespace(&self.socket)
    }

    /// Sends what it can of the backlog, and returns how much is left.
    pub fn send_backlog(&self) -> usize {
        let mut outbox = lock(&self.outbox);
        if outbox.retry(&self.socket).is_err() {
            self.end();
        }
        outbox.backlog()
    }

    pub fn has_ended(&self) -> bool {
        self.ended.load(Ordering::Relaxed)
    }

    /// Closes the connection. The producer's thread then wakes, reports that, and connects again.
    pub fn end(&self) {
        self.ended.store(true, Ordering::Relaxed);
        self.socket.shut_down();
    }

    /// Returns an id for a new writer. Ids are reused as late as possible, because the service
    /// remembers the chunks that an id has written.
    pub(super) fn next_writer_id(&self) -> u16 {
        self.writers.fetch_add(1, Ordering::Relaxed) % MAX_WRITER_ID + 1
    }

    /// Calls `method` and asks for no reply, since the service drops a producer that is slow to
    /// read its replies. A failure ends the connection.
    pub(super) fn notify(&self, method: &str, arguments: &impl Message) {
        if self.invoke(method, arguments, true).is_err() {
            self.end();
        }
    }

    /// Calls `method`, and returns the id that its replies will have.
    pub(super) fn request(&self, method: &str, arguments: &impl Message) -> io::Result<u64> {
        self.invoke(method, arguments, false)
    }

    fn invoke(&self, method: &str, arguments: &impl Message, drop_reply: bool) -> io::Result<u64> {
        let unknown = || io::Error::other(format!("the service has no method {method}"));
        let service = self.service.get().ok_or_else(unknown)?;
        let known =
            service.methods.iter().find(|known| known.name() == method).ok_or_else(unknown)?;
        self.send(Msg::MsgInvokeMethod(InvokeMethod {
            service_id: service.service_id,
            method_id: known.id,
            args_proto: Some(self.encode(arguments)),
            drop_reply: Some(drop_reply),
        }))
    }

    /// Encodes `arguments` into the reused buffer, which gets its memory back once the result is
    /// dropped.
    fn encode(&self, arguments: &impl Message) -> Bytes {
        let mut buffer = lock(&self.arguments);
        arguments.encode_raw(&mut *buffer);
        buffer.split().freeze()
    }

    pub(super) fn send(&self, message: Msg) -> io::Result<u64> {
        let request_id = self.requests.fetch_add(1, Ordering::Relaxed);
        let mut outbox = lock(&self.outbox);
        if outbox.backlog() > MAX_BACKLOG {
            return Err(io::Error::other("the service does not read"));
        }
        outbox
            .send(&self.socket, &IpcFrame { request_id: Some(request_id), msg: Some(message) })?;
        Ok(request_id)
    }
}
