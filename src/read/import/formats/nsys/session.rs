//! Reads what an export says about its machine, GPUs and processes. Any of it may be missing.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::schema::{CALLS, NVTX, WORK, low_bits};
use crate::read::import::database::columns::Columns;
use crate::read::import::database::lookup::{LookupTable, TextReader};
use crate::read::import::database::tables::Database;
use crate::read::import::interface::FileIdentity;
use crate::trace::activity::{Api, Device, DeviceId, Name, PciAddress, Process};

const ENVIRONMENT: &str = "TARGET_INFO_SYSTEM_ENV";
const MAX_WARNINGS: usize = 4;

/// The contents of an export's small tables. A process is known by its `globalPid >> 24`.
#[derive(Default)]
pub struct ProfiledSession {
    /// This is in nanoseconds since 1970.
    pub start_time: Option<i64>,
    pub host: Option<String>,
    /// This is the first process that uses a GPU. Rows that name no process belong to it.
    pub main_process: i64,
    pub process_names: FxHashMap<i64, String>,
    pub thread_names: FxHashMap<(i64, u32), Name>,
    /// The key is a pid and the number of a stream.
    pub stream_names: FxHashMap<(u32, u64), Name>,
    pub warnings_of_loss: BTreeSet<Name>,
    ranks: FxHashMap<i64, u32>,
    gpus: FxHashMap<u32, Device>,
    /// This has each GPU's number on the machine, by a pid and the GPU's ordinal in that process.
    gpu_numbers: FxHashMap<(u32, u32), u32>,
}

/// Returns the host and the GPUs. The rank is left out, since it takes a scan of the events.
pub fn identify(database: &Database) -> rusqlite::Result<FileIdentity> {
    let mut session = ProfiledSession::default();
    session.read_host(database)?;
    session.read_gpus(database)?;
    let mut gpu_uuids = Vec::from_iter(session.gpus.values().filter_map(|gpu| gpu.uuid));
    gpu_uuids.sort();
    Ok(FileIdentity { host: session.host, rank: None, gpu_uuids })
}

impl ProfiledSession {
    pub fn read(database: &Database, strings: LookupTable) -> rusqlite::Result<Self> {
        let mut session = Self::default();
        database.for_each_row_in("TARGET_INFO_SESSION_START_TIME", "utcEpochNs", |row| {
            session.start_time = Some(row.number()?);
            Some(())
        })?;
        database.for_each_row_in("DIAGNOSTIC_EVENT", "severity text", |row| {
            const WARNING_OR_ERROR: [u8; 2] = [2, 3];
            let (severity, text) = (row.number()?, row.name()?);
            let is_loss = ["Not all ", "dropped", " lost"].iter().any(|words| text.contains(words));
            let has_room = session.warnings_of_loss.len() < MAX_WARNINGS;
            if is_loss && WARNING_OR_ERROR.contains(&severity) && has_room {
                session.warnings_of_loss.insert(text);
            }
            Some(())
        })?;
        session.read_host(database)?;
        session.read_ranks(database)?;
        session.read_names(database, strings)?;
        session.read_gpus(database)?;
        Ok(session)
    }

    fn read_host(&mut self, database: &Database) -> rusqlite::Result<()> {
        database.for_each_row_in(ENVIRONMENT, "name value", |row| {
            if row.text()? == "Hostname" {
                self.host = Some(row.name()?.to_string());
            }
            Some(())
        })
    }

    /// Finds the main process, and the ranks of all processes.
    fn read_ranks(&mut self, database: &Database) -> rusqlite::Result<()> {
        // These are up to two processes from the first table that has any.
        let mut gpu_users = Vec::new();
        let work_tables = WORK.map(|table| (table, "globalPid")).into_iter();
        for (table, id) in work_tables.chain([(CALLS, "globalTid"), (NVTX, "globalTid")]) {
            let table = database.table(table).select(id);
            let sql = format!("SELECT DISTINCT {id} >> 24 FROM {table} LIMIT 2");
            database.for_each_row(&sql, |row| {
                gpu_users.push(row.number()?);
                Some(())
            })?;
            if !gpu_users.is_empty() {
                break;
            }
        }
        self.main_process = gpu_users.first().copied().unwrap_or(0);
        database.for_each_row_in(ENVIRONMENT, "name value", |row| {
            // The environment is that of `nsys` itself, so its rank is the process's only if each
            // rank had an `nsys` of its own.
            if row.text()? == "DeviceEnvironment" && gpu_users.len() == 1 {
                let variables = row.text()?;
                let value_of = |name: &str| {
                    variables.split(';').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
                };
                let mut ranks = Process::RANK_VARIABLES.into_iter().filter_map(value_of);
                self.ranks.insert(self.main_process, ranks.find_map(|rank| rank.parse().ok())?);
            }
            Some(())
        })?;
        database.for_each_row_in("MPI_RANKS", "globalTid rank", |row| {
            self.ranks.insert(row.number::<i64>()? >> 24, row.number()?);
            Some(())
        })
    }

    fn read_names(&mut self, database: &Database, strings: LookupTable) -> rusqlite::Result<()> {
        database.for_each_row_in("PROCESSES", "globalPid name", |row| {
            let (global, path) = (row.number::<i64>()?, row.name()?);
            self.process_names.insert(global >> 24, path.rsplit('/').next()?.to_owned());
            Some(())
        })?;
        let mut texts = TextReader::new(database)?;
        database.for_each_row_in("ThreadNames", "globalTid nameId", |row| {
            let (global, name) = (row.number::<i64>()?, texts.get(strings, row.number())?);
            self.thread_names.insert((global >> 24, low_bits(global)), name);
            Some(())
        })
    }

    fn read_gpus(&mut self, database: &Database) -> rusqlite::Result<()> {
        let columns =
            "id name busLocation uuid computeMajor computeMinor totalMemory smCount clockRate";
        database.for_each_row_in("TARGET_INFO_GPU", columns, |row| {
            let gpu = gpu_in(row)?;
            self.gpus.insert(gpu.machine_index, gpu);
            Some(())
        })?;
        for table in ["TARGET_INFO_CUDA_DEVICE", "TARGET_INFO_CUDA_GPU"] {
            database.for_each_row_in(table, "pid cudaId gpuId", |row| {
                self.gpu_numbers.insert((row.number()?, row.number()?), row.number()?);
                Some(())
            })?;
        }
        database.for_each_row_in("TARGET_INFO_NVTX_CUDA_STREAM", "processId streamId name", |row| {
            self.stream_names.insert((row.number()?, row.number()?), row.name()?);
            Some(())
        })
    }

    pub fn rank(&self, process: i64) -> Option<u32> {
        self.ranks.get(&process).copied()
    }

    /// Describes the GPU that a process knows by the ordinal in `id`.
    pub fn device(&self, process: i64, id: DeviceId) -> Device {
        let number = self.gpu_numbers.get(&(low_bits(process), id.ordinal)).unwrap_or(&id.ordinal);
        let described = self.gpus.get(number).cloned();
        let device = described.unwrap_or_else(|| Device::new(id, String::new(), "NVIDIA"));
        Device { id, machine_index: *number, process_index: id.ordinal, ..device }
    }
}

fn gpu_in(row: &mut Columns<'_>) -> Option<Device> {
    let id = DeviceId { api: Api::Cuda, ordinal: row.number()? };
    let mut gpu = Device::new(id, row.name().unwrap_or_default().to_string(), "NVIDIA");
    gpu.pci = row.text().and_then(|address| PciAddress::parse(&address));
    let uuid = row.text().and_then(|uuid| u128::from_str_radix(&uuid.replace('-', ""), 16).ok());
    gpu.uuid = uuid.filter(|&uuid| uuid != 0).map(u128::to_be_bytes);
    let version = row.number::<u32>().zip(row.number::<u32>());
    gpu.architecture = version.map(|(major, minor)| format!("sm_{major}{minor}"));
    for (key, unit) in [("memory_bytes", 1), ("multiprocessors", 1), ("clock_khz", 1000)] {
        if let Some(value) = row.number::<u64>() {
            gpu.properties.push((key.to_owned(), (value / unit).to_string()));
        }
    }
    Some(gpu)
}
