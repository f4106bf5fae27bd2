//! rocprofv3's `rocpd` database, in version 3 of its schema.
//!
//! Each run has a set of tables, whose names end in its id, and a merged file has several sets.
//! What rocprofiler-sdk calls a correlation id is an event's `stack_id` here.

use std::rc::Rc;

use rustc_hash::FxHashMap;
use serde_json::Value;

use super::columns::Columns;
use super::extent::Extent;
use super::kernels::Kernels;
use super::merge::{Key, Merge, Order, Out, Query, Schema};
use super::tables::{Database, Table, listed};
use crate::read::import::trace::{FileIdentity, Identity};
use crate::read::import::{
    FeedOptions, ImportedFile, ImportedTrace, ReadError, Receiver, TraceSummary, json,
};
use crate::trace::activity::{
    Api, Args, Call, Device, DeviceId, Direction, HostEvent, Kernel, Launch, Name, NameCache,
    Numbers, PciAddress, Place, Queue, RangeId, Role, Slice, StreamId, ThreadId, Work, WorkKind,
};

const ASK_FOR_JSON: &str = "only version 3 of rocpd's schema is read, so ask rocprofv3 for \
                            `--output-format json`";

/// One set of tables.
struct Run {
    database: Rc<Database>,
    suffix: String,
    host: Option<String>,
    /// These are by the ids of their rows.
    processes: FxHashMap<i64, (u32, Option<String>)>,
    tids: FxHashMap<i64, u32>,
    gpus: FxHashMap<i64, Device>,
    symbols: FxHashMap<i64, ([Option<Name>; 2], Option<u32>)>,
    thread_names: FxHashMap<u32, Name>,
    work: Extent,
    regions: Extent,
    shift: i64,
}

pub fn read(database: &Rc<Database>) -> Result<ImportedFile, ReadError> {
    let mut found = ImportedFile::default();
    for suffix in database.table_names().filter_map(|it| it.strip_prefix("rocpd_kernel_dispatch")) {
        found.traces.push(Box::new(Run::read(database, suffix)?));
    }
    Ok(found)
}

/// Returns the host, unless the file merges runs from several.
pub fn identify(database: &Database) -> rusqlite::Result<FileIdentity> {
    let mut hosts = Vec::new();
    for suffix in database.table_names().filter_map(|it| it.strip_prefix("rocpd_kernel_dispatch")) {
        let mut host = None;
        database.each_in(&format!("rocpd_info_node{suffix}"), "hostname", |row| {
            host = Some(row.text()?.into_owned());
            Some(())
        })?;
        hosts.push(host);
    }
    hosts.dedup();
    let host = if hosts.len() == 1 { hosts.remove(0) } else { None };
    Ok(FileIdentity { host, ..FileIdentity::default() })
}

impl Run {
    fn read(database: &Rc<Database>, suffix: &str) -> Result<Self, ReadError> {
        let (host, processes, tids, gpus, symbols, thread_names, work, regions) =
            Default::default();
        let (shared, suffix) = (database.clone(), suffix.to_owned());
        let mut run = Self {
            database: shared,
            suffix,
            host,
            processes,
            tids,
            gpus,
            symbols,
            thread_names,
            work,
            regions,
            shift: 0,
        };
        let timed = |name| {
            let table = run.table(name);
            table.require("start end pid", ASK_FOR_JSON).map(|()| table.with("start end"))
        };
        let (work, regions) =
            ([timed("kernel_dispatch")?, timed("memory_copy")?], timed("region")?);
        (run.work, run.regions) = (Extent::of(database, &work)?, Extent::of(database, &[regions])?);
        run.read_descriptions(database)?;
        Ok(run)
    }

    fn table(&self, name: &str) -> Table<'_> {
        self.database.table(&format!("rocpd_{name}{}", self.suffix))
    }

    fn read_descriptions(&mut self, database: &Database) -> rusqlite::Result<()> {
        let table = |name| format!("rocpd_info_{name}{}", self.suffix);
        database.each_in(&table("node"), "hostname", |row| {
            self.host = Some(row.text()?.into_owned());
            Some(())
        })?;
        database.each_in(&table("process"), "id pid command", |row| {
            let (id, pid, command) = (row.number()?, row.number()?, row.text().unwrap_or_default());
            let program = command.split_whitespace().next().and_then(|it| it.rsplit('/').next());
            self.processes.insert(id, (pid, program.map(str::to_owned)));
            Some(())
        })?;
        database.each_in(&table("thread"), "id tid name", |row| {
            let (id, tid) = (row.number()?, row.number()?);
            self.tids.insert(id, tid);
            self.thread_names.insert(tid, row.name()?);
            Some(())
        })?;
        database.each_in(
            &table("agent"),
            "id type type_index product_name name extdata",
            |row| {
                self.gpus.insert(row.number()?, gpu_in(row)?);
                Some(())
            },
        )?;
        database.each_in(
            &table("kernel_symbol"),
            "id kernel_name display_name arch_vgpr_count",
            |row| {
                let id = row.number()?;
                let names = [(); 2].map(|()| Some(row.text()?.trim_end_matches(".kd").into()));
                self.symbols.insert(id, (names, row.number()));
                Some(())
            },
        )
    }
}

/// None for a CPU.
fn gpu_in(row: &mut Columns<'_>) -> Option<Device> {
    row.text().filter(|kind| kind == "GPU")?;
    let id = DeviceId { api: Api::Hip, ordinal: row.number()? };
    let mut gpu = Device::new(id, row.text().unwrap_or_default().into_owned(), "AMD");
    gpu.architecture = row.text().map(String::from);
    let details: Value =
        row.text().and_then(|it| serde_json::from_str(&it).ok()).unwrap_or_default();
    let number = |key: &str| json::whole_number(&details[key]).map(|it| it as u32);
    gpu.pci =
        number("domain").zip(number("location_id")).map(|it| PciAddress::from_location(it.0, it.1));
    Some(gpu)
}

impl ImportedTrace for Run {
    fn summary(&self) -> TraceSummary {
        let pid = self.processes.values().map(|&(pid, _)| pid).min();
        TraceSummary {
            host: self.host.clone(),
            pid: pid.unwrap_or(0).to_string(),
            ..self.work.summary(self.regions, self.shift)
        }
    }

    fn feed(
        &self,
        FeedOptions { label, clock_correction }: FeedOptions<'_>,
        numbers: &mut Numbers,
        receiver: &mut dyn Receiver,
    ) -> Result<(), ReadError> {
        let (kernels, names, ranges_numbered) = Default::default();
        let mut reader = Reader { run: self, kernels, names, ranges_numbered };
        let (queries, end) =
            (reader.queries(), self.summary().span.end.saturating_add_signed(clock_correction));
        let shift = self.shift.saturating_add(clock_correction);
        let merge = Merge { database: &self.database, shift, end, label };
        merge.feed(&mut reader, &queries, numbers, receiver)
    }
}

struct Reader<'a> {
    run: &'a Run,
    kernels: Kernels<i64>,
    names: NameCache<(Name, Role)>,
    ranges_numbered: u64,
}

impl Schema for Reader<'_> {
    fn identity(&self, process: i64) -> (u32, Identity<'_>) {
        let described = self.run.processes.get(&process);
        let (name, host) = (described.and_then(|it| it.1.as_deref()), self.run.host.as_deref());
        (
            described.map_or(process as u32, |it| it.0),
            Identity { name, host, ..Identity::default() },
        )
    }

    fn thread_name(&self, _: i64, tid: u32) -> Option<Name> {
        self.run.thread_names.get(&tid).cloned()
    }

    fn device(&self, _: i64, id: DeviceId) -> Device {
        let described = self.run.gpus.values().find(|gpu| gpu.id == id).cloned();
        described.unwrap_or_else(|| Device::new(id, String::new(), "AMD"))
    }
}

impl Reader<'_> {
    fn queries(&self) -> Vec<Query<Self>> {
        let run = self.run;
        let events = run.table("event").with("id stack_id category_id extdata");
        let strings = run.table("string").with("id string");
        let name = format!("LEFT JOIN {strings} name ON name.id = name_id");
        let category = format!("LEFT JOIN {strings} kind ON kind.id = category_id");
        // A marker's name is that of the function, and its text is among the event's details.
        let message = "iif(json_valid(event.extdata), event.extdata ->> 'message', NULL)";
        let query = |table, columns: &str, values: &str, joins: &str, order, read| {
            let table = run.table(table).with(&format!("pid start end event_id {columns}"));
            let sql = format!(
                "SELECT pid, start, `end`, stack_id, {values} FROM {table} \
                 LEFT JOIN {events} event ON event.id = event_id {joins}"
            );
            Query { sql, order, read }
        };
        let kernel = "agent_id stream_id queue_id kernel_id grid_size_x grid_size_y grid_size_z \
                      workgroup_size_x workgroup_size_y workgroup_size_z group_segment_size";
        let copy = "src_agent_id dst_agent_id stream_id size name_id";
        let copy_values = "src_agent_id, dst_agent_id, stream_id, size, name.string";
        let region = format!("tid, name.string, kind.string, {message}");
        let (samples, tracks) = (run.table("sample"), run.table("track"));
        let marks = format!(
            "SELECT pid, timestamp, NULL, NULL, tid, {message} FROM {} \
             JOIN {} track ON track.id = track_id JOIN {events} event ON event.id = event_id \
             WHERE {message} IS NOT NULL",
            samples.with("track_id timestamp event_id"),
            tracks.with("id pid tid"),
        );
        vec![
            query(
                "region",
                "tid name_id",
                &region,
                &format!("{name} {category}"),
                Order::Host,
                Self::region,
            ),
            Query { sql: marks, order: Order::Host, read: Self::mark },
            query("kernel_dispatch", kernel, &listed(kernel), "", Order::Caused, Self::kernel),
            query("memory_copy", copy, copy_values, &name, Order::Caused, Self::copy),
        ]
    }

    fn thread(&self, row: &mut Columns<'_>, out: &mut Out<'_>) -> Option<ThreadId> {
        let id = row.number()?;
        Some(out.thread(self, self.run.tids.get(&id).copied().unwrap_or(id as u32)))
    }

    fn name(&mut self, row: &mut Columns<'_>) -> Option<(Name, Role)> {
        let text = row.text()?;
        Some(self.names.get_or_make(text.as_bytes(), |_| ((*text).into(), Role::of(&text))))
    }

    fn region(&mut self, key: Key, row: &mut Columns<'_>, out: &mut Out<'_>) -> Option<()> {
        let (thread, time) = (self.thread(row, out)?, out.interval(key)?);
        let ((name, role), category) = (self.name(row)?, self.name(row).map(|it| it.0));
        let is = |prefix| category.as_deref().is_some_and(|it| it.starts_with(prefix));
        if is("HIP_") || is("HSA_") {
            let correlation = key.correlation_id(Api::Hip);
            out.host(HostEvent::Call(Call { correlation, ..Call::new(name, role, thread, time) }));
        } else if is("MARKER_CORE") {
            self.ranges_numbered += 1;
            let id = match name.contains("Process") || name.contains("Start") {
                true => RangeId::Numbered { domain: None, number: self.ranges_numbered },
                false => RangeId::Nested { domain: None },
            };
            let (name, args) = (row.name().unwrap_or(name), Args::default);
            out.host(HostEvent::RangeBegin {
                thread,
                time: time.start,
                id: id.clone(),
                name,
                args: args(),
            });
            out.host(HostEvent::RangeEnd { thread, time: time.end, id, args: args() });
        } else {
            let slice = Slice::new(Place::Thread(thread), time, name, Args::default());
            out.host(HostEvent::Slice(Slice { category, ..slice }));
        }
        Some(())
    }

    fn mark(&mut self, key: Key, row: &mut Columns<'_>, out: &mut Out<'_>) -> Option<()> {
        let (place, time) = (Place::Thread(self.thread(row, out)?), out.time(key.start?));
        let (name, args) = (row.name()?, Args::default());
        out.host(HostEvent::Mark { place, time, name, category: None, args });
        Some(())
    }

    fn gpu(&self, row: &mut Columns<'_>) -> Option<DeviceId> {
        Some(self.run.gpus.get(&row.number()?)?.id)
    }

    fn kernel(&mut self, key: Key, row: &mut Columns<'_>, out: &mut Out<'_>) -> Option<()> {
        let (device, stream) = (self.gpu(row)?, row.number());
        let (queue, id) = (row.number().map_or(Queue::Unknown, Queue::Compute), row.number()?);
        let symbol = self.run.symbols.get(&id);
        let launch = row.sizes().zip(row.sizes()).map(|(threads, block)| Launch {
            registers_per_thread: symbol.and_then(|it| it.1),
            static_shared_bytes: row.number(),
            ..Launch::from_threads(threads, block)
        });
        let names = || symbol.map(|it| it.0.clone()).unwrap_or_default();
        let Kernel { name, args } = self.kernels.get(id, launch, names);
        let work = work(WorkKind::Kernel, name, key, (device, stream), out)?;
        out.work(self, key, Work { queue, args: args.into(), ..work });
        Some(())
    }

    fn copy(&mut self, key: Key, row: &mut Columns<'_>, out: &mut Out<'_>) -> Option<()> {
        let device =
            self.gpu(row).or(self.gpu(row)).unwrap_or(DeviceId { api: Api::Hip, ordinal: 0 });
        let (stream, bytes, (name, _)) = (row.number(), row.number(), self.name(row)?);
        let work =
            work(WorkKind::Copy(Direction::in_name(&name)), name, key, (device, stream), out)?;
        out.work(self, key, Work { bytes, ..work });
        Some(())
    }
}

fn work(
    kind: WorkKind,
    name: Name,
    key: Key,
    (device, stream): (DeviceId, Option<u64>),
    out: &Out<'_>,
) -> Option<Work> {
    // Stream 0 is each GPU's own default.
    let stream = StreamId { api: Api::Hip, scope: device.ordinal, number: stream.unwrap_or(0) };
    let work = Work::new(kind, name, out.interval(key)?, device, stream);
    Some(Work { correlation: key.correlation_id(Api::Hip), ..work })
}
