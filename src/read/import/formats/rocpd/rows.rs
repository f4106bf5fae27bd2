//! Turns a run's rows of events into the records that a live recording makes.

use super::runs::ProfiledRun;
use crate::read::import::cache::BoundedCache;
use crate::read::import::database::columns::Columns;
use crate::read::import::database::kernels;
use crate::read::import::database::lookup::TextReader;
use crate::read::import::database::merge::{
    CommonColumns, RecordWriter, RowOrder, RowReader, TableQuery,
};
use crate::read::import::database::tables::{Database, with_commas};
use crate::read::import::process::ProcessDescription;
use crate::trace::activity::{
    Api, Args, Call, Device, DeviceId, Direction, GraphNode, HostEvent, Kernel, LaunchConfig, Name,
    Place, Queue, RangeId, Role, Slice, StreamId, ThreadId, Work, WorkKind,
};

/// The state of one pass over a run's events.
pub struct RunRowReader<'a> {
    database: &'a Database,
    run: &'a ProfiledRun,
    texts: TextReader<'a>,
    /// These are keyed by the id of the kernel's symbol, or of the name.
    kernels: BoundedCache<(i64, Option<LaunchConfig>), Kernel>,
    roles: BoundedCache<Option<i64>, Role>,
    directions: BoundedCache<Option<i64>, Direction>,
    numbered_ranges: u64,
}

impl RowReader for RunRowReader<'_> {
    fn queries(&self) -> Vec<TableQuery<Self>> {
        let (database, run) = (self.database, self.run);
        let event = run.events.joined_as("event", "event_id");
        let query = |table, columns: &str, more_values: &str, order, read| {
            let table = run.select(database, table, &format!("pid start end event_id {columns}"));
            let values = with_commas(&format!("{columns} {more_values}"));
            let sql = format!(
                "SELECT pid, start, `end`, event.first, {values} FROM {table} LEFT JOIN {event}"
            );
            TableQuery { sql, order, read }
        };
        let kernel = "agent_id stream_id graph_exec_id graph_node_id queue_id kernel_id \
                      grid_size_x grid_size_y grid_size_z \
                      workgroup_size_x workgroup_size_y workgroup_size_z group_segment_size";
        let copy = "src_agent_id dst_agent_id stream_id graph_exec_id graph_node_id size name_id";
        // A mark is a sample that has a message. CROSS JOIN makes SQLite begin with the samples,
        // which have no index.
        let marks = format!(
            "SELECT track.first, timestamp, NULL, NULL, track.second, event_id FROM {} \
             CROSS JOIN {} CROSS JOIN {}",
            run.select(database, "sample", "track_id timestamp event_id"),
            run.tracks.joined_as("track", "track_id"),
            run.messages.joined_as("message", "event_id"),
        );
        vec![
            query("region", "tid name_id", "event.second event_id", RowOrder::ByTime, Self::region),
            TableQuery { sql: marks, order: RowOrder::ByTime, read: Self::mark },
            query("kernel_dispatch", kernel, "", RowOrder::ByCorrelation, Self::kernel),
            query("memory_copy", copy, "", RowOrder::ByCorrelation, Self::copy),
        ]
    }

    fn process(&self, process: i64) -> ProcessDescription<'_> {
        let described = self.run.processes.get(&process);
        ProcessDescription {
            pid: described.map_or(process as u32, |process| process.pid).to_string(),
            name: described.and_then(|process| process.program.as_deref()),
            host: self.run.host.as_deref(),
            ..ProcessDescription::default()
        }
    }

    fn thread_name(&self, _: i64, tid: u32) -> Option<Name> {
        self.run.thread_names.get(&tid).cloned()
    }

    fn device(&self, _: i64, id: DeviceId) -> Device {
        self.run.gpus.get(&id).cloned().unwrap_or_else(|| Device::new(id, String::new(), "AMD"))
    }
}

impl<'a> RunRowReader<'a> {
    pub fn new(database: &'a Database, run: &'a ProfiledRun) -> rusqlite::Result<Self> {
        Ok(Self {
            database,
            run,
            texts: TextReader::new(database)?,
            kernels: BoundedCache::default(),
            roles: BoundedCache::default(),
            directions: BoundedCache::default(),
            numbered_ranges: 0,
        })
    }

    fn thread(&self, row: &mut Columns<'_>, out: &mut RecordWriter<'_>) -> Option<ThreadId> {
        let id = row.number()?;
        Some(out.thread(self, self.run.tids.get(&id).copied().unwrap_or(id as u32)))
    }

    /// A region is a call of HIP or HSA, a range of ROCTx, or a call of some other library.
    fn region(
        &mut self,
        key: CommonColumns,
        row: &mut Columns<'_>,
        out: &mut RecordWriter<'_>,
    ) -> Option<()> {
        let (thread, time, name_id) = (self.thread(row, out)?, out.interval(key)?, row.number());
        let name = self.texts.get(self.run.strings, name_id)?;
        let category = self.texts.get(self.run.strings, row.number());
        let is_in =
            |prefix| category.as_deref().is_some_and(|category| category.starts_with(prefix));
        if is_in("HIP_") || is_in("HSA_") {
            let role = *self.roles.get_or_make(name_id, || Role::of(&name));
            let call = Call::new(name, role, thread, time);
            out.push_host_event(HostEvent::Call(Call {
                correlation: key.correlation_id(Api::Hip),
                ..call
            }));
        } else if is_in("MARKER_CORE") {
            self.numbered_ranges += 1;
            // The name is that of the ROCTx function, which tells whether its ranges nest.
            let id = if name.contains("Process") || name.contains("Start") {
                RangeId::Numbered { domain: None, number: self.numbered_ranges }
            } else {
                RangeId::Nested { domain: None }
            };
            out.push_host_event(HostEvent::RangeBegin {
                thread,
                time: time.start,
                id: id.clone(),
                name: self.texts.get(self.run.messages, row.number()).unwrap_or(name),
                args: Args::default(),
            });
            out.push_host_event(HostEvent::RangeEnd {
                thread,
                time: time.end,
                id,
                args: Args::default(),
            });
        } else {
            let slice = Slice::new(Place::Thread(thread), time, name, Args::default());
            out.push_host_event(HostEvent::Slice(Slice { category, ..slice }));
        }
        Some(())
    }

    fn mark(
        &mut self,
        key: CommonColumns,
        row: &mut Columns<'_>,
        out: &mut RecordWriter<'_>,
    ) -> Option<()> {
        let (place, time) = (Place::Thread(self.thread(row, out)?), out.time(key.start?));
        let (name, args) = (self.texts.get(self.run.messages, row.number())?, Args::default());
        out.push_host_event(HostEvent::Mark { place, time, name, category: None, args });
        Some(())
    }

    fn gpu(&self, row: &mut Columns<'_>) -> Option<DeviceId> {
        self.run.gpu_agents.get(&row.number()?).copied()
    }

    fn kernel(
        &mut self,
        key: CommonColumns,
        row: &mut Columns<'_>,
        out: &mut RecordWriter<'_>,
    ) -> Option<()> {
        let (device, stream, graph) = (self.gpu(row)?, row.number(), graph_node(row));
        let (queue, id) = (row.number().map_or(Queue::Unknown, Queue::Compute), row.number()?);
        let described = self.run.symbols.get(&id);
        let launch = row.sizes().zip(row.sizes()).map(|(threads, block)| LaunchConfig {
            registers_per_thread: described.and_then(|kernel| kernel.registers),
            static_shared_bytes: row.number(),
            ..LaunchConfig::from_threads(threads, block)
        });
        let kernel = self.kernels.get_or_make((id, launch), || {
            let described = described.cloned().unwrap_or_default();
            kernels::kernel(described.symbol, described.readable, launch)
        });
        let Kernel { name, args } = kernel.clone();
        let work = work(WorkKind::Kernel, name, key, device, stream, out)?;
        out.push_work(self, key, Work { queue, graph, args: args.into(), ..work });
        Some(())
    }

    fn copy(
        &mut self,
        key: CommonColumns,
        row: &mut Columns<'_>,
        out: &mut RecordWriter<'_>,
    ) -> Option<()> {
        let (source, destination) = (self.gpu(row), self.gpu(row));
        let device = source.or(destination).unwrap_or(DeviceId { api: Api::Hip, ordinal: 0 });
        let (stream, graph) = (row.number(), graph_node(row));
        let (bytes, name_id) = (row.number(), row.number());
        let name = self.texts.get(self.run.strings, name_id)?;
        let direction = *self.directions.get_or_make(name_id, || Direction::in_name(&name));
        let work = work(WorkKind::Copy(direction), name, key, device, stream, out)?;
        out.push_work(self, key, Work { bytes, graph, ..work });
        Some(())
    }
}

/// Reads the two columns that schema 3.0.2 added. A graph's id is 0 if no graph launched the work,
/// and each graph numbers its nodes from 0.
fn graph_node(row: &mut Columns<'_>) -> Option<GraphNode> {
    match (row.number::<u32>(), row.number::<u32>()) {
        (Some(graph @ 1..), Some(node)) => {
            Some(GraphNode { graph, node: u64::from(graph) << 32 | u64::from(node) })
        }
        _ => None,
    }
}

fn work(
    kind: WorkKind,
    name: Name,
    key: CommonColumns,
    device: DeviceId,
    stream: Option<u64>,
    out: &RecordWriter<'_>,
) -> Option<Work> {
    // Stream 0 is each GPU's own default, so a stream's number counts only within its GPU.
    let stream = StreamId { api: Api::Hip, scope: device.ordinal, number: stream.unwrap_or(0) };
    let work = Work::new(kind, name, out.interval(key)?, device, stream);
    Some(Work { correlation: key.correlation_id(Api::Hip), ..work })
}
