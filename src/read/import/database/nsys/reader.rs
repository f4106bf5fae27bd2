//! An export's rows of events, as the records that a live recording makes.

use rusqlite::Statement;
use rustc_hash::{FxHashMap, FxHashSet};

use super::target::{Target, low_bits};
use super::{CALLS, COPIES, FILLS, GRAPHS, KERNELS, LIBRARIES, NVTX, STRINGS};
use crate::read::import::database::columns::Columns;
use crate::read::import::database::kernels::Kernels;
use crate::read::import::database::merge::{Key, Order, Out, Query, Schema};
use crate::read::import::database::tables::{Database, listed};
use crate::read::import::trace::Identity;
use crate::trace::activity::{
    Api, Arg, Args, Call, Dependency, Device, DeviceId, Direction, EventId, Fact, GraphNames,
    GraphNode, HostEvent, Kernel, Launch, Name, Place, RangeId, Role, Slice, StreamId, Work,
    WorkKind, transfer,
};

/// What all work has, after the columns of a key.
const PLACE: &str = "deviceId contextId streamId graphId graphNodeId";
const PAYLOADS: &str = "uint64Value int64Value doubleValue uint32Value int32Value floatValue";

pub struct Reader<'a> {
    database: &'a Database,
    target: &'a Target,
    /// There may be millions of strings, of which calls and kernels use few.
    string: Statement<'a>,
    call_names: FxHashMap<i64, (Name, Role)>,
    kernels: Kernels<[Option<i64>; 2]>,
    transfer_names: FxHashMap<(WorkKind, [u16; 2]), Name>,
    graph_names: GraphNames,
    /// These are by process.
    domains: FxHashMap<(i64, i64), Name>,
    operands: FxHashMap<(i64, u64), Operands>,
    streams: FxHashSet<(i64, u64)>,
    /// None for a process that has used several.
    contexts: FxHashMap<i64, Option<u32>>,
    ranges_numbered: u64,
}

/// The stream, event and context that a call named.
#[derive(Clone, Copy)]
struct Operands {
    stream: Option<StreamId>,
    event: Option<EventId>,
    context: Option<u32>,
}

impl Schema for Reader<'_> {
    fn identity(&self, process: i64) -> (u32, Identity<'_>) {
        let target = self.target;
        let name = target.process_names.get(&process).map(String::as_str);
        let (rank, host) = (target.rank(process), target.host.as_deref());
        (low_bits(process), Identity { name, rank, host, ..Identity::default() })
    }

    fn thread_name(&self, process: i64, tid: u32) -> Option<Name> {
        self.target.thread_names.get(&(process, tid)).cloned()
    }

    fn device(&self, process: i64, id: DeviceId) -> Device {
        self.target.device(process, id)
    }
}

impl<'a> Reader<'a> {
    pub fn new(database: &'a Database, target: &'a Target) -> rusqlite::Result<Self> {
        let strings = database.table(STRINGS).with("id value");
        let string =
            database.connection.prepare(&format!("SELECT value FROM {strings} WHERE id = ?"))?;
        let (
            call_names,
            kernels,
            transfer_names,
            graph_names,
            domains,
            operands,
            streams,
            contexts,
        ) = Default::default();
        Ok(Self {
            database,
            target,
            string,
            call_names,
            kernels,
            transfer_names,
            graph_names,
            domains,
            operands,
            streams,
            contexts,
            ranges_numbered: 0,
        })
    }

    pub fn queries(&self) -> Vec<Query<Self>> {
        let (database, main) = (self.database, self.target.main_process);
        let caused = |table: &str, times: &str, columns: &str, read| {
            let table =
                database.table(table).with(&format!("globalPid start end correlationId {columns}"));
            let key = format!("coalesce(globalPid >> 24, {main}), {times}, correlationId");
            Query {
                sql: format!("SELECT {key}, {} FROM {table}", listed(columns)),
                order: Order::Caused,
                read,
            }
        };
        let work = |table, more: &str, read| {
            caused(table, "start, `end`", &format!("{PLACE} {more}"), read)
        };
        let operands = |table| {
            caused(table, "NULL, NULL", "streamId eventId eventSyncId contextId", Self::operands)
        };
        let host = |table: &str, id: &str, columns: &str, values: &str, read| {
            let table = database.table(table).with(&format!("globalTid start end {columns}"));
            let key = format!("coalesce(globalTid >> 24, {main}), start, `end`, {id}");
            let sql = format!("SELECT {key}, globalTid, {values} FROM {table}");
            Query { sql, order: Order::Host, read }
        };
        let strings = database.table(STRINGS).with("id value");
        let joined = |id: &str, query: Query<Self>| Query {
            sql: format!("{} LEFT JOIN {strings} ON id = {id}", query.sql),
            ..query
        };

        let launch = "demangledName shortName mangledName gridX gridY gridZ blockX blockY blockZ \
                      registersPerThread staticSharedMemory dynamicSharedMemory";
        let nvtx = format!(
            "eventType, domainId, coalesce(text, value), coalesce({}), category, jsonText",
            listed(PAYLOADS)
        );
        let nvtx_columns = format!("eventType domainId text textId category jsonText {PAYLOADS}");
        let nodes = "graphNodeId originalGraphNodeId";
        let mut queries = vec![
            joined("textId", host(NVTX, "NULL", &nvtx_columns, &nvtx, Self::nvtx)),
            host(
                CALLS,
                "correlationId",
                "correlationId nameId returnValue",
                "nameId, returnValue",
                Self::call,
            ),
            host("CUDA_GRAPH_NODE_EVENTS", "NULL", nodes, &listed(nodes), Self::graph_node),
            work(KERNELS, launch, Self::kernel),
            work(COPIES, "bytes copyKind srcKind dstKind", Self::copy),
            work(FILLS, "bytes memKind value", Self::fill),
            work(GRAPHS, "", Self::whole_graph),
            operands("CUPTI_ACTIVITY_KIND_SYNCHRONIZATION"),
            operands("CUPTI_ACTIVITY_KIND_CUDA_EVENT"),
        ];
        queries.extend(LIBRARIES.map(|(table, category)| {
            let query = host(
                table,
                "NULL",
                "nameId textId",
                &format!("value, '{category}'"),
                Self::library_call,
            );
            joined("coalesce(nameId, textId)", query)
        }));
        queries
    }

    fn call(&mut self, key: Key, row: &mut Columns<'_>, out: &mut Out<'_>) -> Option<()> {
        let thread = out.thread(self, low_bits(row.number()?));
        let id = row.number()?;
        if !self.call_names.contains_key(&id) {
            let name = look_up(&mut self.string, Some(id))?;
            let name = without_version(&name);
            self.call_names.insert(id, (name.into(), Role::of(name)));
        }
        let (name, role) = self.call_names.get(&id)?.clone();
        let operands = self.operands.remove(&(key.process, key.correlation));
        let only_context = || self.contexts.get(&key.process).copied().flatten();
        // A row's own `syncType` is wrong in some releases, so the call's name decides.
        let dependency = match role {
            Role::SynchronizeDevice => operands
                .and_then(|it| it.context)
                .or_else(only_context)
                .map(|context| Dependency::SynchronizeContext { api: Api::Cuda, context }),
            _ => operands.and_then(|operands| operands.dependency(role)),
        };
        out.host(HostEvent::Call(Call {
            correlation: key.correlation_id(Api::Cuda),
            // Queries return "not ready" all the time.
            status: row.number().filter(|_| role != Role::Other).unwrap_or(0),
            dependency,
            ..Call::new(name, role, thread, out.interval(key)?)
        }));
        Some(())
    }

    fn operands(&mut self, key: Key, row: &mut Columns<'_>, _: &mut Out<'_>) -> Option<()> {
        let [stream, event, record, context] =
            [(); 4].map(|()| row.number::<u32>().filter(|&id| id != u32::MAX));
        let stream = stream.map(|id| StreamId::new(Api::Cuda, id.into()));
        // Newer releases number each time that an event is recorded.
        let event = event.map(|id| EventId(u64::from(record.unwrap_or(0)) << 32 | u64::from(id)));
        self.operands.insert((key.process, key.correlation), Operands { stream, event, context });
        Some(())
    }

    fn nvtx(&mut self, key: Key, row: &mut Columns<'_>, out: &mut Out<'_>) -> Option<()> {
        let thread = out.thread(self, low_bits(row.number()?));
        let (kind, domain_id) = (row.number::<u32>()?, row.number().unwrap_or(0));
        let (name, time) = (row.name().unwrap_or_default(), out.time(key.start?));
        let args = ["payload", "category", "fields"].map(|name| Some(Arg::new(name, row.value()?)));
        let args = Args::from(Vec::from_iter(args.into_iter().flatten()));
        let domain = self.domains.get(&(key.process, domain_id)).cloned();
        let id = match kind {
            34 | 65 => {
                let place = Place::Thread(thread);
                out.host(HostEvent::Mark { place, time, name, category: domain, args });
                return Some(());
            }
            39 => {
                out.fact(Fact::ThreadLabel(thread, name));
                return Some(());
            }
            75 => {
                self.domains.insert((key.process, domain_id), name);
                return Some(());
            }
            59 | 70 => RangeId::Nested { domain },
            60 | 71 => {
                self.ranges_numbered += 1;
                RangeId::Numbered { domain, number: self.ranges_numbered }
            }
            // The names of categories, and the ends of domains.
            _ => return Some(()),
        };
        out.host(HostEvent::RangeBegin { thread, time, id: id.clone(), name, args });
        if let Some(time) = out.interval(key) {
            out.host(HostEvent::RangeEnd { thread, time: time.end, id, args: Args::default() });
        }
        Some(())
    }

    fn library_call(&mut self, key: Key, row: &mut Columns<'_>, out: &mut Out<'_>) -> Option<()> {
        let place = Place::Thread(out.thread(self, low_bits(row.number()?)));
        let slice = Slice::new(place, out.interval(key)?, row.name()?, Args::default());
        out.host(HostEvent::Slice(Slice { category: row.name(), ..slice }));
        Some(())
    }

    fn graph_node(&mut self, key: Key, row: &mut Columns<'_>, out: &mut Out<'_>) -> Option<()> {
        let (thread, time) = (out.thread(self, low_bits(row.number()?)), out.time(key.start?));
        let (node, original) = (row.number()?, row.number());
        out.host(HostEvent::GraphNode { thread, time, node, original, stack: None });
        Some(())
    }

    /// Reads [`PLACE`]. The caller gives the work its kind and its name.
    fn work(&mut self, key: Key, row: &mut Columns<'_>, out: &mut Out<'_>) -> Option<Work> {
        let device = DeviceId { api: Api::Cuda, ordinal: row.number().unwrap_or(0) };
        let context = row.number().unwrap_or(device.ordinal);
        let stream = StreamId::new(Api::Cuda, row.number().unwrap_or(0));
        let (graph, node) = (row.number::<u32>(), row.number::<u64>().unwrap_or(0));
        // A node's id has its graph's in the high half.
        let graph = GraphNode { graph: graph.unwrap_or((node >> 32) as u32), node };

        let only = self.contexts.entry(key.process).or_insert(Some(context));
        *only = only.filter(|&only| only == context);
        if self.streams.insert((key.process, stream.number))
            && let Some(name) =
                self.target.stream_names.get(&(low_bits(key.process), stream.number))
        {
            out.fact(Fact::StreamLabel(stream, name.clone()));
        }
        Some(Work {
            correlation: key.correlation_id(Api::Cuda),
            context,
            graph: (graph.graph != 0 || node != 0).then_some(graph),
            ..Work::new(WorkKind::Kernel, Name::default(), out.interval(key)?, device, stream)
        })
    }

    fn kernel(&mut self, key: Key, row: &mut Columns<'_>, out: &mut Out<'_>) -> Option<()> {
        let work = self.work(key, row, out)?;
        let names @ [name, symbol] = [row.number().or(row.number()), row.number()];
        let launch = row.sizes().zip(row.sizes()).map(|(grid, block)| Launch {
            grid,
            block,
            registers_per_thread: row.number(),
            static_shared_bytes: row.number(),
            dynamic_shared_bytes: row.number(),
        });
        let Kernel { name, args } = self
            .kernels
            .get(names, launch, || [symbol, name].map(|id| look_up(&mut self.string, id)));
        out.work(self, key, Work { name, args: args.into(), ..work });
        Some(())
    }

    fn copy(&mut self, key: Key, row: &mut Columns<'_>, out: &mut Out<'_>) -> Option<()> {
        let (work, bytes) = (self.work(key, row, out)?, row.number());
        let direction = match row.number().unwrap_or(0) {
            // Migrations of unified memory, which CUPTI reports apart.
            11 => Direction::HostToDevice,
            12 => Direction::DeviceToHost,
            13 => Direction::DeviceToDevice,
            kind => transfer::direction(kind),
        };
        let (kind, memories @ [from, to]) = (WorkKind::Copy(direction), [memory(row), memory(row)]);
        let name = self.transfer_names.entry((kind, memories));
        let name = name.or_insert_with(|| transfer::copy_name(direction, from, to).into()).clone();
        out.work(self, key, Work { kind, name, bytes, ..work });
        Some(())
    }

    fn fill(&mut self, key: Key, row: &mut Columns<'_>, out: &mut Out<'_>) -> Option<()> {
        let (work, bytes) = (self.work(key, row, out)?, row.number());
        let (kind, memory) = (WorkKind::Fill, memory(row));
        let name = self.transfer_names.entry((kind, [memory; 2]));
        let name = name.or_insert_with(|| transfer::fill_name(memory).into()).clone();
        let args = Vec::from_iter(row.value().map(|value| Arg::new("value", value))).into();
        out.work(self, key, Work { kind, name, bytes, args, ..work });
        Some(())
    }

    fn whole_graph(&mut self, key: Key, row: &mut Columns<'_>, out: &mut Out<'_>) -> Option<()> {
        let work = self.work(key, row, out)?;
        let name = self.graph_names.get(work.graph.map_or(0, |it| it.graph));
        out.work(self, key, Work { name, ..work });
        Some(())
    }
}

impl Operands {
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

fn look_up(string: &mut Statement<'_>, id: Option<i64>) -> Option<Name> {
    string.query_row([id?], |row| Ok(Columns::new(row, 0).name())).ok()?
}

/// Nsight Systems counts the kinds of memory from one lower than CUPTI does.
fn memory(row: &mut Columns<'_>) -> u16 {
    row.number::<u8>().map_or(0, |kind| u16::from(kind) + 1)
}

/// CUPTI appends the release that a function came in, as in `cudaMemcpy_v3020`. `_v2` is a name.
fn without_version(name: &str) -> &str {
    let is_release = |it: &str| it.len() > 2 && it.bytes().all(|byte| byte.is_ascii_digit());
    name.rsplit_once("_v").filter(|it| is_release(it.1)).map_or(name, |it| it.0)
}
