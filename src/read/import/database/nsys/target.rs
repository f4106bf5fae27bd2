//! What an export says about the machine, its GPUs and its processes. Any of it may be missing.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::{CALLS, NVTX, STRINGS, WORK};
use crate::read::import::FileIdentity;
use crate::read::import::database::columns::Columns;
use crate::read::import::database::tables::Database;
use crate::trace::activity::{Api, Device, DeviceId, Name, PciAddress, Process};

#[derive(Default)]
pub struct Target {
    /// In nanoseconds since 1970.
    pub started: Option<i64>,
    pub host: Option<String>,
    /// The first that uses a GPU. Rows that name no process are its.
    pub main_process: i64,
    pub process_names: FxHashMap<i64, String>,
    pub thread_names: FxHashMap<(i64, u32), Name>,
    /// By pid and stream.
    pub stream_names: FxHashMap<(u32, u64), Name>,
    pub warnings_of_loss: BTreeSet<String>,
    ranks: FxHashMap<i64, u32>,
    gpus: FxHashMap<u32, Device>,
    /// Each GPU's number on the machine, by a pid and the ordinal that it has there.
    gpu_numbers: FxHashMap<(u32, u32), u32>,
}

/// The thread of a `globalTid`, or the pid of one that has lost its thread.
pub fn low_bits(global: i64) -> u32 {
    global as u32 & 0xff_ffff
}

pub fn identify(database: &Database) -> rusqlite::Result<FileIdentity> {
    let mut target = Target::default();
    database.each_in("TARGET_INFO_SYSTEM_ENV", "name value", |row| {
        if row.text()? == "Hostname" {
            target.host = Some(row.text()?.into_owned());
        }
        Some(())
    })?;
    target.read_gpus(database)?;
    let mut gpu_uuids = Vec::from_iter(target.gpus.values().filter_map(|gpu| gpu.uuid));
    gpu_uuids.sort();
    Ok(FileIdentity { host: target.host, rank: None, gpu_uuids })
}

impl Target {
    pub fn read(database: &Database) -> rusqlite::Result<Self> {
        let mut target = Self::default();
        database.each_in("TARGET_INFO_SESSION_START_TIME", "utcEpochNs", |row| {
            target.started = Some(row.number()?);
            Some(())
        })?;
        database.each_in("DIAGNOSTIC_EVENT", "severity text", |row| {
            const WARNING_OR_ERROR: [u8; 2] = [2, 3];
            let (severity, text) = (row.number()?, row.text()?);
            let is_loss = ["Not all ", "dropped", " lost"].iter().any(|it| text.contains(it));
            let is_told = is_loss && WARNING_OR_ERROR.contains(&severity);
            let has_room = target.warnings_of_loss.len() < 4;
            target.warnings_of_loss.extend((is_told && has_room).then(|| text.into_owned()));
            Some(())
        })?;
        target.read_processes(database)?;
        target.read_gpus(database)?;
        Ok(target)
    }

    fn read_processes(&mut self, database: &Database) -> rusqlite::Result<()> {
        let mut users = Vec::new();
        let columns = WORK.map(|table| (table, "globalPid")).into_iter();
        for (table, id) in columns.chain([(CALLS, "globalTid"), (NVTX, "globalTid")]) {
            let table = database.table(table).with(id);
            if users.is_empty() {
                database.each(
                    &format!("SELECT DISTINCT {id} >> 24 FROM {table} LIMIT 2"),
                    |row| {
                        users.push(row.number()?);
                        Some(())
                    },
                )?;
            }
        }
        self.main_process = users.first().copied().unwrap_or(0);
        database.each_in("TARGET_INFO_SYSTEM_ENV", "name value", |row| {
            match (&*row.text()?, row.text()?) {
                ("Hostname", name) => self.host = Some(name.into_owned()),
                // It is that of `nsys` itself, so it has a rank only where each rank has an `nsys`.
                ("DeviceEnvironment", all) if users.len() == 1 => {
                    let value = |name: &str| {
                        all.split(';').find_map(|it| it.strip_prefix(name)?.strip_prefix('='))
                    };
                    let mut ranks = Process::RANK_VARIABLES.into_iter().filter_map(value);
                    self.ranks.insert(self.main_process, ranks.find_map(|it| it.parse().ok())?);
                }
                _ => {}
            }
            Some(())
        })?;
        database.each_in("MPI_RANKS", "globalTid rank", |row| {
            self.ranks.insert(row.number::<i64>()? >> 24, row.number()?);
            Some(())
        })?;
        database.each_in("PROCESSES", "globalPid name", |row| {
            let (global, path) = (row.number::<i64>()?, row.text()?);
            self.process_names.insert(global >> 24, path.rsplit('/').next()?.to_owned());
            Some(())
        })?;
        let threads = database.table("ThreadNames").with("globalTid nameId");
        let strings = database.table(STRINGS).with("id value");
        let sql = format!("SELECT globalTid, value FROM {threads} JOIN {strings} ON id = nameId");
        database.each(&sql, |row| {
            let global: i64 = row.number()?;
            self.thread_names.insert((global >> 24, low_bits(global)), row.name()?);
            Some(())
        })
    }

    fn read_gpus(&mut self, database: &Database) -> rusqlite::Result<()> {
        let columns =
            "id name busLocation uuid computeMajor computeMinor totalMemory smCount clockRate";
        database.each_in("TARGET_INFO_GPU", columns, |row| {
            let gpu = gpu_in(row)?;
            self.gpus.insert(gpu.machine_index, gpu);
            Some(())
        })?;
        for table in ["TARGET_INFO_CUDA_DEVICE", "TARGET_INFO_CUDA_GPU"] {
            database.each_in(table, "pid cudaId gpuId", |row| {
                self.gpu_numbers.insert((row.number()?, row.number()?), row.number()?);
                Some(())
            })?;
        }
        database.each_in("TARGET_INFO_NVTX_CUDA_STREAM", "processId streamId name", |row| {
            self.stream_names.insert((row.number()?, row.number()?), row.name()?);
            Some(())
        })
    }

    pub fn rank(&self, process: i64) -> Option<u32> {
        self.ranks.get(&process).copied()
    }

    pub fn device(&self, process: i64, id: DeviceId) -> Device {
        let number = self.gpu_numbers.get(&(low_bits(process), id.ordinal)).unwrap_or(&id.ordinal);
        let described = self.gpus.get(number).cloned();
        let device = described.unwrap_or_else(|| Device::new(id, String::new(), "NVIDIA"));
        Device { id, machine_index: *number, process_index: id.ordinal, ..device }
    }
}

fn gpu_in(row: &mut Columns<'_>) -> Option<Device> {
    let id = DeviceId { api: Api::Cuda, ordinal: row.number()? };
    let mut gpu = Device::new(id, row.text().unwrap_or_default().into_owned(), "NVIDIA");
    gpu.pci = row.text().and_then(|address| PciAddress::parse(&address));
    let uuid = row.text().and_then(|it| u128::from_str_radix(&it.replace('-', ""), 16).ok());
    gpu.uuid = uuid.filter(|&uuid| uuid != 0).map(u128::to_be_bytes);
    let version = row.number::<u32>().zip(row.number::<u32>());
    gpu.architecture = version.map(|(major, minor)| format!("sm_{major}{minor}"));
    for (key, unit) in [("memory_bytes", 1), ("multiprocessors", 1), ("clock_khz", 1000)] {
        let value = row.number::<u64>().map(|value| (value / unit).to_string());
        gpu.properties.extend(value.map(|value| (key.to_owned(), value)));
    }
    Some(gpu)
}
