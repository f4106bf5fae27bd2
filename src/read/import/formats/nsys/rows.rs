//! Turns an export's rows of events into the records that a live recording makes.

use rustc_hash::{FxHashMap, FxHashSet};

use super::samples::SampleReader;
use super::sampling::Sampling;
use super::schema::{CALLS, COPIES, FILLS, GRAPHS, KERNELS, LIBRARIES, MEMORY, NVTX, low_bits};
use super::session::ProfiledSession;
use crate::read::import::cache::BoundedCache;
use crate::read::import::database::columns::Columns;
use crate::read::import::database::kernels;
use crate::read::import::database::lookup::{LookupTable, TextReader};
use crate::read::import::database::merge::{
    CommonColumns, RecordWriter, RowOrder, RowReader, TableQuery,
};
use crate::read::import::database::tables::{Database, with_commas};
use crate::read::import::process::ProcessDescription;
use crate::trace::activity::{
    Api, Arg, Args, Call, Dependency, Device, DeviceId, Direction, EventId, Fact, GraphNames,
    GraphNode, HostEvent, Kernel, LaunchConfig, Name, Place, Role, Slice, StreamId, Work, WorkKind,
    transfer,
};

/// Every query for work has these columns after those of the key.
const WORK_COLUMNS: &str = "deviceId contextId streamId graphId graphNodeId";
const NVTX_PAYLOADS: &str = "uint64Value int64Value doubleValue uint32Value int32Value floatValue";

/// The state of one pass over an export's events.
pub struct ExportRowReader<'a> {
    database: &'a Database,
    session: &'a ProfiledSession,
    sampling: &'a Sampling,
    pub(super) samples: SampleReader<'a>,
    pub(super) strings: LookupTable,
    pub(super) texts: TextReader<'a>,
    /// These two are keyed by the ids of the names.
    call_names: BoundedCache<Option<i64>, Option<(Name, Role)>>,
    kernels: BoundedCache<([Option<i64>; 2], Option<LaunchConfig>), Kernel>,
    /// The key has the kinds of memory at the source and at the destination.
    transfer_names: FxHashMap<(WorkKind, [u16; 2]), Name>,
    graph_names: GraphNames,
    /// The keys of these three begin with the process.
    pub(super) domains: FxHashMap<(i64, i64), Name>,
    operands: FxHashMap<(i64, u64), CallOperands>,
    seen_streams: FxHashSet<(i64, u64)>,
    /// This has the one context that each process has used, or `None` if it has used several.
    contexts: FxHashMap<i64, Option<u32>>,
    pub(super) numbered_ranges: u64,
}

/// The stream, event and context that a call named. They come from another table than the call.
#[derive(Clone, Copy)]
struct CallOperands {
    stream: Option<StreamId>,
    event: Option<EventId>,
    context: Option<u32>,
}

impl RowReader for ExportRowReader<'_> {
    fn queries(&self) -> Vec<TableQuery<Self>> {
        let (database, main) = (self.database, self.session.main_process);
        let by_correlation = |table: &str, times: &str, columns: &str, read| {
            let table = database
                .table(table)
                .select(&format!("globalPid start end correlationId {columns}"));
            let key = format!("coalesce(globalPid >> 24, {main}), {times}, correlationId");
            let sql = format!("SELECT {key}, {} FROM {table}", with_commas(columns));
            TableQuery { sql, order: RowOrder::ByCorrelation, read }
        };
        let work = |table, more_columns: &str, read| {
            by_correlation(table, "start, `end`", &format!("{WORK_COLUMNS} {more_columns}"), read)
        };
        let operands = |table| {
            let columns = "streamId eventId eventSyncId contextId";
            by_correlation(table, "NULL, NULL", columns, Self::operands)
        };
        // `columns` are those to take from the table, and `values` are what `read` gets after the
        // thread.
        let host = |table: &str, correlation: &str, columns: &str, values: &str, read| {
            let table = database.table(table).select(&format!("globalTid start end {columns}"));
            let key = format!("coalesce(globalTid >> 24, {main}), start, `end`, {correlation}");
            let sql = format!("SELECT {key}, globalTid, {values} FROM {table}");
            TableQuery { sql, order: RowOrder::ByTime, read }
        };

        let launch = "demangledName shortName mangledName gridX gridY gridZ blockX blockY blockZ \
                      registersPerThread staticSharedMemory dynamicSharedMemory";
        let nvtx_columns =
            format!("eventType domainId text textId category jsonText {NVTX_PAYLOADS}");
        let payload = format!("coalesce({})", with_commas(NVTX_PAYLOADS));
        let nvtx_values =
            format!("eventType, domainId, text, textId, {payload}, category, jsonText");
        let call_columns = "correlationId nameId returnValue";
        let nodes = "graphNodeId originalGraphNodeId";
        let block = "deviceId address bytes memoryOperationType";
        // The kinds 2 and 3 are `Device` and `Array`, which a live recording counts too.
        let memory = format!(
            "SELECT coalesce(globalPid >> 24, {main}), start, start, NULL, {} FROM {} \
             WHERE memKind IN (2, 3)",
            with_commas(block),
            database.table(MEMORY).select(&format!("globalPid start memKind {block}"))
        );
        let mut queries = vec![
            host(NVTX, "NULL", &nvtx_columns, &nvtx_values, Self::nvtx),
            host(CALLS, "correlationId", call_columns, "nameId, returnValue", Self::call),
            host("CUDA_GRAPH_NODE_EVENTS", "NULL", nodes, &with_commas(nodes), Self::graph_node),
            work(KERNELS, launch, Self::kernel),
            work(COPIES, "bytes copyKind srcKind dstKind", Self::copy),
            work(FILLS, "bytes memKind value", Self::fill),
            work(GRAPHS, "", Self::whole_graph),
            operands("CUPTI_ACTIVITY_KIND_SYNCHRONIZATION"),
            operands("CUPTI_ACTIVITY_KIND_CUDA_EVENT"),
            TableQuery { sql: memory, order: RowOrder::ByTime, read: Self::memory_event },
        ];
        for (table, category) in LIBRARIES {
            let values = format!("coalesce(nameId, textId), '{category}'");
            queries.push(host(table, "NULL", "nameId textId", &values, Self::library_call));
        }
        if let Some(sql) = self.sampling.cpu_query() {
            queries.push(TableQuery { sql, order: RowOrder::ByTime, read: Self::cpu_sample });
        }
        queries
    }

    fn process(&self, process: i64) -> ProcessDescription<'_> {
        ProcessDescription {
            pid: low_bits(process).to_string(),
            name: self.session.process_names.get(&process).map(String::as_str),
            rank: self.session.rank(process),
            host: self.session.host.as_deref(),
            labels: Vec::new(),
        }
    }

    fn thread_name(&self, process: i64, tid: u32) -> Option<Name> {
        self.session.thread_names.get(&(process, tid)).cloned()
    }

    fn device(&self, process: i64, id: DeviceId) -> Device {
        self.session.device(process, id)
    }
}

impl<'a> ExportRowReader<'a> {
    pub fn new(
        database: &'a Database,
        session: &'a ProfiledSession,
        sampling: &'a Sampling,
        strings: LookupTable,
    ) -> rusqlite::Result<Self> {
        Ok(Self {
            database,
            session,
            sampling,
            samples: SampleReader::new(database, sampling, strings)?,
            strings,
            texts: TextReader::new(database)?,
            call_names: BoundedCache::default(),
            kernels: BoundedCache::default(),
            transfer_names: FxHashMap::default(),
            graph_names: GraphNames::default(),
            domains: FxHashMap::default(),
            operands: FxHashMap::default(),
            seen_streams: FxHashSet::default(),
            contexts: FxHashMap::default(),
            numbered_ranges: 0,
        })
    }

    fn call(
        &mut self,
        key: CommonColumns,
        row: &mut Columns<'_>,
        out: &mut RecordWriter<'_>,
    ) -> Option<()> {
        let thread = out.thread(self, low_bits(row.number()?));
        let name_id = row.number();
        let named = self.call_names.get_or_make(name_id, || {
            let name = self.texts.get(self.strings, name_id)?;
            let name = without_version(&name);
            Some((name.into(), Role::of(name)))
        });
        let (name, role) = named.clone()?;
        let operands = self.operands.remove(&(key.process, key.correlation));
        let only_context = || self.contexts.get(&key.process).copied().flatten();
        // A row's own `syncType` is wrong in some releases, so the call's name decides.
        let dependency = match role {
            Role::SynchronizeDevice => operands
                .and_then(|operands| operands.context)
                .or_else(only_context)
                .map(|context| Dependency::SynchronizeContext { api: Api::Cuda, context }),
            _ => operands.and_then(|operands| operands.dependency(role)),
        };
        // Only the failures of calls with a role count. Queries return "not ready" all the time.
        let status = if role == Role::Other { 0 } else { row.number().unwrap_or(0) };
        out.push_host_event(HostEvent::Call(Call {
            correlation: key.correlation_id(Api::Cuda),
            status,
            dependency,
            ..Call::new(name, role, thread, out.interval(key)?)
        }));
        Some(())
    }

    fn operands(
        &mut self,
        key: CommonColumns,
        row: &mut Columns<'_>,
        _: &mut RecordWriter<'_>,
    ) -> Option<()> {
        let mut id = || row.number::<u32>().filter(|&id| id != u32::MAX);
        let (stream, event, record, context) = (id(), id(), id(), id());
        let stream = stream.map(|id| StreamId::new(Api::Cuda, id.into()));
        // Newer releases number each time that an event is recorded.
        let event = event.map(|id| EventId(u64::from(record.unwrap_or(0)) << 32 | u64::from(id)));
        self.operands
            .insert((key.process, key.correlation), CallOperands { stream, event, context });
        Some(())
    }

    fn library_call(
        &mut self,
        key: CommonColumns,
        row: &mut Columns<'_>,
        out: &mut RecordWriter<'_>,
    ) -> Option<()> {
        let place = Place::Thread(out.thread(self, low_bits(row.number()?)));
        let name = self.texts.get(self.strings, row.number())?;
        let slice = Slice::new(place, out.interval(key)?, name, Args::default());
        out.push_host_event(HostEvent::Slice(Slice { category: row.name(), ..slice }));
        Some(())
    }

    fn graph_node(
        &mut self,
        key: CommonColumns,
        row: &mut Columns<'_>,
        out: &mut RecordWriter<'_>,
    ) -> Option<()> {
        let (thread, time) = (out.thread(self, low_bits(row.number()?)), out.time(key.start?));
        let (node, original) = (row.number()?, row.number());
        out.push_host_event(HostEvent::GraphNode { thread, time, node, original, stack: None });
        Some(())
    }

    /// Reads [`WORK_COLUMNS`]. The caller gives the work its kind and its name.
    fn work(
        &mut self,
        key: CommonColumns,
        row: &mut Columns<'_>,
        out: &mut RecordWriter<'_>,
    ) -> Option<Work> {
        let device = DeviceId { api: Api::Cuda, ordinal: row.number().unwrap_or(0) };
        let context = row.number().unwrap_or(device.ordinal);
        let stream = StreamId::new(Api::Cuda, row.number().unwrap_or(0));
        let (graph, node) = (row.number::<u32>(), row.number::<u64>().unwrap_or(0));
        // A node's id has its graph's in the high half.
        let graph = GraphNode { graph: graph.unwrap_or((node >> 32) as u32), node };

        let only = self.contexts.entry(key.process).or_insert(Some(context));
        *only = only.filter(|&only| only == context);
        if self.seen_streams.insert((key.process, stream.number))
            && let Some(name) =
                self.session.stream_names.get(&(low_bits(key.process), stream.number))
        {
            out.push_fact(Fact::StreamLabel(stream, name.clone()));
        }
        Some(Work {
            correlation: key.correlation_id(Api::Cuda),
            context,
            graph: if graph.graph != 0 || node != 0 { Some(graph) } else { None },
            ..Work::new(WorkKind::Kernel, Name::default(), out.interval(key)?, device, stream)
        })
    }

    fn kernel(
        &mut self,
        key: CommonColumns,
        row: &mut Columns<'_>,
        out: &mut RecordWriter<'_>,
    ) -> Option<()> {
        let work = self.work(key, row, out)?;
        let (demangled, short, symbol) = (row.number(), row.number(), row.number());
        let name_ids = [symbol, demangled.or(short)];
        let launch = row.sizes().zip(row.sizes()).map(|(grid, block)| LaunchConfig {
            grid,
            block,
            registers_per_thread: row.number(),
            static_shared_bytes: row.number(),
            dynamic_shared_bytes: row.number(),
        });
        let kernel = self.kernels.get_or_make((name_ids, launch), || {
            let [symbol, readable] = name_ids.map(|id| self.texts.get(self.strings, id));
            kernels::kernel(symbol, readable, launch)
        });
        let Kernel { name, args } = kernel.clone();
        out.push_work(self, key, Work { name, args: args.into(), ..work });
        Some(())
    }

    fn copy(
        &mut self,
        key: CommonColumns,
        row: &mut Columns<'_>,
        out: &mut RecordWriter<'_>,
    ) -> Option<()> {
        let (work, bytes) = (self.work(key, row, out)?, row.number());
        let direction = match row.number().unwrap_or(0) {
            // These three are migrations of unified memory, which are not among CUPTI's kinds of
            // copy.
            11 => Direction::HostToDevice,
            12 => Direction::DeviceToHost,
            13 => Direction::DeviceToDevice,
            kind => transfer::direction(kind),
        };
        let (kind, memories @ [from, to]) =
            (WorkKind::Copy(direction), [memory_kind(row), memory_kind(row)]);
        let name = self.transfer_names.entry((kind, memories));
        let name = name.or_insert_with(|| transfer::copy_name(direction, from, to).into()).clone();
        out.push_work(self, key, Work { kind, name, bytes, ..work });
        Some(())
    }

    fn fill(
        &mut self,
        key: CommonColumns,
        row: &mut Columns<'_>,
        out: &mut RecordWriter<'_>,
    ) -> Option<()> {
        let (work, bytes) = (self.work(key, row, out)?, row.number());
        let (kind, memory) = (WorkKind::Fill, memory_kind(row));
        let name = self.transfer_names.entry((kind, [memory; 2]));
        let name = name.or_insert_with(|| transfer::fill_name(memory).into()).clone();
        let args = Vec::from_iter(row.value().map(|value| Arg::new("value", value))).into();
        out.push_work(self, key, Work { kind, name, bytes, args, ..work });
        Some(())
    }

    fn whole_graph(
        &mut self,
        key: CommonColumns,
        row: &mut Columns<'_>,
        out: &mut RecordWriter<'_>,
    ) -> Option<()> {
        let work = self.work(key, row, out)?;
        let name = self.graph_names.get(work.graph.map_or(0, |node| node.graph));
        out.push_work(self, key, Work { name, ..work });
        Some(())
    }
}

impl CallOperands {
    fn dependency(self, role: Role) -> Option<Dependency> {
        let Self { stream, event, .. } = self;
        Some(match role {
            Role::RecordEvent => Dependency::RecordEvent { event: event?, stream: stream? },
            Role::StreamWaitEvent => Dependency::StreamWaitEvent { stream: stream?, event: event? },
            Role::SynchronizeEvent => Dependency::SynchronizeEvent(event?),
            Role::SynchronizeStream => Dependency::SynchronizeStream(stream?),
            _ => return None,
        })
    }
}

/// Reads a kind of memory as CUPTI's number for it, which is one higher than Nsight Systems'.
fn memory_kind(row: &mut Columns<'_>) -> u16 {
    row.number::<u8>().map_or(0, |kind| u16::from(kind) + 1)
}

/// Removes the release that CUPTI appends to a function's name, as in `cudaMemcpy_v3020`. A short
/// suffix such as `_v2` is part of the name, and stays.
fn without_version(name: &str) -> &str {
    let is_release =
        |suffix: &str| suffix.len() > 2 && suffix.bytes().all(|byte| byte.is_ascii_digit());
    match name.rsplit_once("_v") {
        Some((function, suffix)) if is_release(suffix) => function,
        _ => name,
    }
}
