//! Takes the SDK's buffers, on its callback thread. The SDK waits for us only while both of its
//! buffers are full, and nothing here waits for the worker: its queue drops and counts.
#![allow(unsafe_code)]

use std::ffi::c_void;

use super::agent::Agent;
use super::decode::{self, Decoder};
use super::sdk::{RecordHeader, sized};
use super::{SHARED, Shared};
use crate::os::{self, lock};
use crate::trace::activity::{Activity, Count};
use crate::tracer::backend::record::Record;

pub struct Receiver {
    decoder: Decoder,
    decoded: Vec<Activity>,
    /// The epoch of each record that is being handed on.
    epochs: Vec<u8>,
}

impl Receiver {
    pub fn new(gpus: Vec<Agent>) -> Self {
        Self { decoder: Decoder::new(gpus), decoded: Vec::new(), epochs: Vec::new() }
    }

    fn receive<'a>(&mut self, shared: &Shared, records: impl Iterator<Item = (u32, Record<'a>)>) {
        for (kind, record) in records {
            if let Ok(epoch) = decode::epoch(record) {
                if !shared.in_flight.is_awaited(epoch) {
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
        self.epochs.drain(..).for_each(|epoch| shared.in_flight.land(epoch));
    }
}

/// The SDK's count of drops is not needed: work whose record never comes stays in flight, and is
/// counted when the session stops. So is work whose record a panic here loses.
///
/// # Safety
/// Only the SDK calls this, with `len` headers of live records.
pub unsafe extern "C" fn on_records(
    _context: u64,
    _buffer: u64,
    headers: *const *const RecordHeader,
    len: usize,
    _data: *mut c_void,
    _dropped: u64,
) {
    const TRACING: u32 = 1;
    let Some(shared) = SHARED.get() else { return };
    os::contain((), || {
        // SAFETY: the caller's promise.
        let headers = (0..len).filter_map(|index| unsafe { headers.add(index).read().as_ref() });
        let headers = headers.filter(|header| header.category == TRACING);
        // SAFETY: the caller's promise.
        let records = headers.map(|header| (header.kind, unsafe { sized(header.payload) }));
        lock(&shared.receiver).receive(shared, records);
    });
}
