//! Reads the instants that `profile_memory=True` adds, one for each block of PyTorch's allocator.

use crate::read::import::document::model::{Document, EventKind, FileEvent};
use crate::read::import::document::store::{Scalar, Store};
use crate::trace::activity::memory::{CacheTotals, Failure, MemoryChange};
use crate::trace::activity::{Api, DeviceId};

/// This is `c10::DeviceType::CPU`.
const CPU: u64 = 0;

/// Notes the change that each such instant reports, if it is about a GPU.
pub fn read_changes(document: &mut Document, store: &Store) {
    let [block, failure] = ["[memory]", "[OutOfMemory]"].map(|name| store.find(name));
    if block.is_none() && failure.is_none() {
        return;
    }
    let api = document.header.api.unwrap_or(Api::Cuda);
    // Kineto counts the CPUs among AMD's GPUs in its records of work, and PyTorch does not. So the
    // two can be matched only if there is one GPU.
    let mut gpus = document.events.iter().filter_map(|event| match event.kind {
        EventKind::Work(work) => Some(document.work(work).device),
        _ => None,
    });
    let only_gpu = gpus.next().filter(|&first| api == Api::Hip && gpus.all(|gpu| gpu == first));
    let change_of = |event: &FileEvent| {
        let number = |name| store.number_arg(event.args, name);
        if number("Device Type")? == CPU {
            return None;
        }
        let ordinal = only_gpu.or(number("Device Id")?.try_into().ok())?;
        let device = DeviceId { api, ordinal };
        let totals = CacheTotals {
            allocated: number("Total Allocated")?,
            reserved: number("Total Reserved")?,
        };
        if Some(event.name) == failure {
            let failure = Failure { requested_bytes: number("Bytes"), free_bytes: None };
            return Some(MemoryChange::Failed { device, failure, totals: Some(totals) });
        }
        let bytes = match store.arg(event.args, "Bytes")? {
            Scalar::Negative(bytes) => bytes,
            other => store.number(other)?.try_into().ok()?,
        };
        Some(MemoryChange::Cached { device, address: number("Addr")?, bytes, totals })
    };
    let instants = (0..).zip(&document.events).filter(|(_, event)| {
        event.kind == EventKind::Instant && [block, failure].contains(&Some(event.name))
    });
    let changes = instants.filter_map(|(index, event)| Some((index, change_of(event)?)));
    document.memory_changes = changes.collect();
}
