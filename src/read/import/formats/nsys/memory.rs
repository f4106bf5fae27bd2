//! Reads the allocations and frees that `nsys profile --cuda-memory-usage=true` records.

use super::rows::ExportRowReader;
use crate::read::import::database::columns::Columns;
use crate::read::import::database::merge::{CommonColumns, RecordWriter, RowOrder, TableQuery};
use crate::read::import::database::tables::Database;
use crate::trace::activity::memory::{MemoryChange, MemoryEvent};
use crate::trace::activity::{Api, DeviceId, HostEvent};

const TABLE: &str = "CUDA_GPU_MEMORY_USAGE_EVENTS";
/// These are the kinds `Device` and `Array`, which a live recording counts too.
const ON_GPU: &str = "memKind IN (2, 3)";
const ALLOCATION: u32 = 0;

/// `main_process` owns the rows that name no process.
pub fn query<'a>(database: &Database, main_process: i64) -> TableQuery<ExportRowReader<'a>> {
    let values = "deviceId, address, bytes, memoryOperationType";
    let table = database.table(TABLE);
    let table = table.select("globalPid start memKind deviceId address bytes memoryOperationType");
    let key = format!("coalesce(globalPid >> 24, {main_process}), start, start, NULL");
    let sql = format!("SELECT {key}, {values} FROM {table} WHERE {ON_GPU}");
    TableQuery { sql, order: RowOrder::ByTime, read }
}

fn read(
    reader: &mut ExportRowReader<'_>,
    key: CommonColumns,
    row: &mut Columns<'_>,
    out: &mut RecordWriter<'_>,
) -> Option<()> {
    let device = DeviceId { api: Api::Cuda, ordinal: row.number()? };
    let (address, bytes) = (row.number::<i64>()?.cast_unsigned(), row.number()?);
    let change = match row.number()? {
        ALLOCATION => MemoryChange::Allocated { device, address, bytes, call: None },
        _ => MemoryChange::Freed { address, block: Some((device, bytes)) },
    };
    let event = MemoryEvent { time: out.time(key.start?), thread: None, stack: None, change };
    out.describe(reader, device);
    out.push_host_event(HostEvent::Memory(event));
    Some(())
}
