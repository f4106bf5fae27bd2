//! Reads the small tables in which a run describes its host, processes, GPUs and kernels.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use crate::read::import::database::columns::Columns;
use crate::read::import::database::lookup::LookupTable;
use crate::read::import::database::tables::{Database, OptionalTable};
use crate::read::import::interface::FileIdentity;
use crate::read::import::json::numbers;
use crate::read::import::limits::Truncations;
use crate::trace::activity::{Api, Device, DeviceId, Name, PciAddress};

/// What one run says about the things that its events refer to.
pub struct ProfiledRun {
    /// The names of the run's tables end in this.
    suffix: String,
    pub host: Option<String>,
    /// These four are keyed by the ids of their rows.
    pub processes: FxHashMap<i64, RunProcess>,
    pub tids: FxHashMap<i64, u32>,
    pub gpu_agents: FxHashMap<i64, DeviceId>,
    pub symbols: FxHashMap<i64, RunKernel>,
    pub gpus: FxHashMap<DeviceId, Device>,
    pub thread_names: FxHashMap<u32, Name>,
    pub strings: LookupTable,
    /// This has each event's correlation id and the id of its category's name.
    pub events: LookupTable,
    /// This has the text of each event that is a marker. The marker's name is only its function's.
    pub messages: LookupTable,
    /// This has each track's process and thread.
    pub tracks: LookupTable,
}

/// An entry of a run's table of processes.
pub struct RunProcess {
    pub pid: u32,
    pub program: Option<String>,
}

/// An entry of a run's table of kernels.
#[derive(Clone, Default)]
pub struct RunKernel {
    pub symbol: Option<Name>,
    pub readable: Option<Name>,
    pub registers: Option<u32>,
}

/// Returns what the names of each run's tables end in.
pub fn suffixes(database: &Database) -> impl Iterator<Item = &str> {
    database.table_names().filter_map(|name| name.strip_prefix("rocpd_kernel_dispatch"))
}

pub fn table<'a>(database: &'a Database, name: &str, suffix: &str) -> OptionalTable<'a> {
    database.table(&format!("rocpd_{name}{suffix}"))
}

/// Returns the host, unless the file merges runs from several.
pub fn identify(database: &Database) -> rusqlite::Result<FileIdentity> {
    let hosts = suffixes(database).map(|suffix| read_host(database, suffix));
    let mut hosts = hosts.collect::<Result<BTreeSet<_>, _>>()?;
    let host = if hosts.len() == 1 { hosts.pop_first().flatten() } else { None };
    Ok(FileIdentity { host, ..FileIdentity::default() })
}

fn read_host(database: &Database, suffix: &str) -> rusqlite::Result<Option<String>> {
    let mut host = None;
    database.for_each_row_in(&format!("rocpd_info_node{suffix}"), "hostname", |row| {
        host = Some(row.name()?.to_string());
        Some(())
    })?;
    Ok(host)
}

impl ProfiledRun {
    pub fn read(
        database: &Database,
        suffix: &str,
        truncations: &mut Truncations,
    ) -> rusqlite::Result<Self> {
        let select = |name, columns| table(database, name, suffix).select(columns);
        let events = select("event", "id stack_id category_id extdata");
        let message = "iif(json_valid(extdata), extdata ->> 'message', NULL)";
        let mut run = Self {
            suffix: suffix.to_owned(),
            host: read_host(database, suffix)?,
            processes: FxHashMap::default(),
            tids: FxHashMap::default(),
            gpu_agents: FxHashMap::default(),
            symbols: FxHashMap::default(),
            gpus: FxHashMap::default(),
            thread_names: FxHashMap::default(),
            strings: LookupTable::of_texts(database, &select("string", "id string"), "string")?,
            events: LookupTable::of_numbers(database, &events, ["stack_id", "category_id"])?,
            messages: LookupTable::of_texts(database, &events, message)?,
            tracks: LookupTable::of_numbers(
                database,
                &select("track", "id pid tid"),
                ["pid", "tid"],
            )?,
        };
        for texts in [run.strings, run.messages] {
            truncations.has_cut_text |= database.has_long_text(&texts.rows(), "first")?;
        }
        run.read_descriptions(database, truncations)?;
        Ok(run)
    }

    /// Returns a subquery for some columns of one of the run's tables.
    pub fn select(&self, database: &Database, name: &str, columns: &str) -> String {
        table(database, name, &self.suffix).select(columns)
    }

    fn read_descriptions(
        &mut self,
        database: &Database,
        truncations: &mut Truncations,
    ) -> rusqlite::Result<()> {
        let table = |name| format!("rocpd_info_{name}{}", self.suffix);
        database.for_each_row_in(&table("process"), "id pid command", |row| {
            let (id, pid, command) = (row.number()?, row.number()?, row.name().unwrap_or_default());
            let path = command.split_whitespace().next();
            let program = path.and_then(|path| path.rsplit('/').next()).map(str::to_owned);
            self.processes.insert(id, RunProcess { pid, program });
            Some(())
        })?;
        database.for_each_row_in(&table("thread"), "id tid name", |row| {
            let (id, tid) = (row.number()?, row.number()?);
            self.tids.insert(id, tid);
            self.thread_names.insert(tid, row.name()?);
            Some(())
        })?;
        let columns = "id type type_index product_name name extdata";
        database.for_each_row_in(&table("agent"), columns, |row| {
            let (id, gpu) = (row.number()?, gpu_in(row)?);
            self.gpu_agents.insert(id, gpu.id);
            self.gpus.insert(gpu.id, gpu);
            Some(())
        })?;
        let columns = "id kernel_name display_name arch_vgpr_count";
        database.for_each_row_in(&table("kernel_symbol"), columns, |row| {
            let id = row.number()?;
            let mut name =
                || Some(truncations.copy_text(row.text()?.trim_end_matches(".kd").as_bytes()));
            let (symbol, readable) = (name(), name());
            self.symbols.insert(id, RunKernel { symbol, readable, registers: row.number() });
            Some(())
        })
    }
}

/// Returns the GPU that an agent's row describes, or `None` if the agent is a CPU.
fn gpu_in(row: &mut Columns<'_>) -> Option<Device> {
    if row.text()? != "GPU" {
        return None;
    }
    let id = DeviceId { api: Api::Hip, ordinal: row.number()? };
    let mut gpu = Device::new(id, row.name().unwrap_or_default().to_string(), "AMD");
    gpu.architecture = row.name().map(|name| name.to_string());
    let details = row.name().unwrap_or_default();
    let details: serde_json::Value = serde_json::from_str(&details).unwrap_or_default();
    let number = |key: &str| numbers::whole_from_value(&details[key]);
    if let (Some(domain), Some(location)) = (number("domain"), number("location_id")) {
        gpu.pci = Some(PciAddress::from_location(domain as u32, location as u32));
    }
    Some(gpu)
}
