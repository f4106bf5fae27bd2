//! Receives the SDK's buffers of records, on the SDK's callback thread.
//!
//! The SDK waits for us only while both of its buffers are full. Nothing here waits for our worker
//! thread: if the worker's queue is full, records are dropped and counted.
#![allow(unsafe_code)]

use std::ffi::c_void;

use super::agent::Agent;
use super::decode::{self, Decoder};
use super::sdk::{RecordHeader, size_prefixed};
use super::{CALLBACK_STATE, CallbackState};
use crate::os::{self, lock};
use crate::trace::activity::{Activity, Count};
use crate::tracer::backend::record::RecordBytes;

/// Decodes each buffer and submits its work. It keeps its vectors from one buffer to the next.
pub struct BufferReceiver {
    decoder: Decoder,
    decoded: Vec<Activity>,
    /// The epoch of each record in the buffer. Work counts as in flight until it has been
    /// submitted.
    epochs: Vec<u8>,
}

impl BufferReceiver {
    pub fn new(gpus: Vec<Agent>) -> Self {
        Self { decoder: Decoder::new(gpus), decoded: Vec::new(), epochs: Vec::new() }
    }

    fn receive<'a>(
        &mut self,
        shared: &CallbackState,
        records: impl Iterator<Item = (u32, RecordBytes<'a>)>,
    ) {
        for (kind, record) in records {
            if let Ok(epoch) = decode::epoch(record) {
                if !shared.in_flight.is_current(epoch) {
                    continue;
                }
                self.epochs.push(epoch);
            }
            match self.decoder.decode(kind, record.0, |id| lock(&shared.symbols).get(id)) {
                Ok(work) => self.decoded.push(Activity::Work(work)),
                Err(_) => shared.intake.count(Count::LostMalformed, 1),
            }
        }
        shared.intake.submit_all(&mut self.decoded);
        for epoch in self.epochs.drain(..) {
            shared.in_flight.finish(epoch);
        }
    }
}

/// The SDK calls this with each buffer. Its count of dropped records is not needed, because work
/// whose record never comes stays in flight, and is counted as lost when the session stops. The
/// same holds for a record that is lost to a panic here.
///
/// # Safety
/// `headers` points to `len` pointers, each of which is null or leads to a live record's header.
pub unsafe extern "C" fn on_records(
    _context: u64,
    _buffer: u64,
    headers: *const *const RecordHeader,
    len: usize,
    _data: *mut c_void,
    _dropped: u64,
) {
    const TRACING: u32 = 1;
    let Some(shared) = CALLBACK_STATE.get() else { return };
    os::catch_panic((), || {
        // SAFETY: the array has `len` pointers, whose headers live until this callback returns.
        let headers = (0..len).filter_map(|index| unsafe { headers.add(index).read().as_ref() });
        let headers = headers.filter(|header| header.category == TRACING);
        // SAFETY: the payload of a tracing record starts with its size, and lives as its header
        // does.
        let records = headers.map(|header| (header.kind, unsafe { size_prefixed(header.payload) }));
        lock(&shared.receiver).receive(shared, records);
    });
}
