//! Reads the allocations and frees that `nsys profile --cuda-memory-usage=true` records.

use super::rows::ExportRowReader;
use crate::read::import::database::columns::Columns;
use crate::read::import::database::merge::{CommonColumns, RecordWriter};
use crate::trace::activity::memory::{MemoryChange, MemoryEvent};
use crate::trace::activity::{Api, DeviceId, HostEvent};

const ALLOCATION: u32 = 0;

impl ExportRowReader<'_> {
    pub(super) fn memory_event(
        &mut self,
        key: CommonColumns,
        row: &mut Columns<'_>,
        out: &mut RecordWriter<'_>,
    ) -> Option<()> {
        let device = DeviceId { api: Api::Cuda, ordinal: row.number()? };
        let (address, bytes) = (row.number::<i64>()?.cast_unsigned(), row.number()?);
        let change = match row.number()? {
            ALLOCATION => MemoryChange::Allocated { device, address, bytes, call: None },
            _ => MemoryChange::Freed { address, block: Some((device, bytes)), call: None },
        };
        let event = MemoryEvent { time: out.time(key.start?), thread: None, stack: None, change };
        out.describe_gpu(self, device);
        out.push_host_event(HostEvent::Memory(event));
        Some(())
    }
}
