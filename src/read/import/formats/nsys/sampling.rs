//! Finds out which of an export's samples are worth reading, and for how long each one stands.
//!
//! An export gives its period in CPU cycles or instructions, if at all. So the period is measured
//! here, as the median time from one sample of a thread to the next.

use rustc_hash::FxHashSet;

use super::schema::{CALLS, GIL_TRACE, NVTX, PYTHON_SAMPLING};
use crate::read::import::database::tables::Database;
use crate::trace::activity::{MAX_FRAMES, MILLISECOND, Nanos};

const CPU_SAMPLES: &str = "COMPOSITE_EVENTS";
/// Samples that are further apart than this say little about the time between them.
const MAX_PERIOD: Nanos = 50 * MILLISECOND;
/// Nsight Systems samples at about this period by default. It is used if none can be measured.
const DEFAULT_PERIOD: Nanos = MILLISECOND;

/// This selects the frames of one CPU sample, from the outermost.
pub const CPU_FRAMES: &str =
    "SELECT symbol, module, unresolved FROM temp.cpu_frames WHERE id = ? ORDER BY depth DESC";

/// How an export was sampled. A process is known by its `globalPid >> 24`.
#[derive(Default)]
pub struct Sampling {
    /// These are the threads that call CUDA, and the main threads of their processes.
    pub threads: FxHashSet<i64>,
    pub python_processes: FxHashSet<i64>,
    pub python_period: Nanos,
    /// This is `None` if the export has no CPU samples.
    pub cpu_period: Option<Nanos>,
    /// This is true if Python was sampled, but the export has left the stacks out.
    pub lacks_python_stacks: bool,
}

impl Sampling {
    /// `first` and `last` are the times of the export's other events, beyond which no GPU waits.
    pub fn read(database: &Database, (first, last): (i64, i64)) -> rusqlite::Result<Self> {
        let mut sampling = Self::default();
        let nvtx = database.table(NVTX).select("start globalTid eventType text jsonText");
        let mut has_python_tracing = false;
        database.for_each_row(&format!("SELECT text FROM {nvtx} WHERE eventType = 75"), |row| {
            let domain = row.text()?;
            sampling.lacks_python_stacks |= domain == PYTHON_SAMPLING;
            has_python_tracing |= domain == PYTHON_SAMPLING || domain == GIL_TRACE;
            Some(())
        })?;
        let has_cpu_samples = database.table(CPU_SAMPLES).exists();
        if !has_python_tracing && !has_cpu_samples {
            return Ok(sampling);
        }
        sampling.find_threads(database)?;

        let python_samples = format!(
            "(SELECT start, globalTid FROM {nvtx}
              WHERE eventType = 34 AND instr(jsonText, '\"{PYTHON_SAMPLING}\"'))"
        );
        if sampling.lacks_python_stacks {
            sampling.measure_python_samples(database, &python_samples)?;
        }
        if has_cpu_samples {
            // A process's Python stacks say more than the interpreter's own frames would.
            let is_wanted = format!(
                "globalTid IN temp.sampled_threads AND start BETWEEN {first} AND {last}
                 AND globalTid >> 24 NOT IN (SELECT ifnull(globalTid >> 24, 0) FROM {python_samples})"
            );
            copy_cpu_samples(database, &is_wanted)?;
            let spacings = "SELECT next - start AS spacing FROM temp.cpu_samples WHERE is_followed";
            sampling.cpu_period = Some(median_period(database, spacings)?);
        }
        Ok(sampling)
    }

    /// Returns the query for the CPU samples. Each ends at the latest when its thread has another,
    /// or leaves its CPU.
    pub fn cpu_query(&self) -> Option<String> {
        let end = format!("start + {}", self.cpu_period?);
        Some(format!(
            "SELECT globalTid >> 24, start, min({end}, ifnull(next, {end})), NULL, globalTid, id,
                    threadState
             FROM temp.cpu_samples"
        ))
    }

    fn find_threads(&mut self, database: &Database) -> rusqlite::Result<()> {
        let calls = database.table(CALLS).select("globalTid");
        database.connection.execute_batch(&format!(
            "CREATE TEMP TABLE sampled_threads (id PRIMARY KEY) WITHOUT ROWID;
             INSERT OR IGNORE INTO temp.sampled_threads SELECT globalTid >> 0 FROM {calls};
             INSERT OR IGNORE INTO temp.sampled_threads
             SELECT (id >> 24 << 24) | ((id >> 24) & 0xffffff) FROM temp.sampled_threads"
        ))?;
        database.for_each_row("SELECT id FROM temp.sampled_threads", |row| {
            self.threads.insert(row.number()?);
            Some(())
        })
    }

    fn measure_python_samples(
        &mut self,
        database: &Database,
        samples: &str,
    ) -> rusqlite::Result<()> {
        database.for_each_row(
            &format!("SELECT DISTINCT globalTid >> 24 FROM {samples}"),
            |row| {
                self.python_processes.insert(row.number()?);
                Some(())
            },
        )?;
        self.lacks_python_stacks = self.python_processes.is_empty();
        let spacing = "lead(start) OVER (PARTITION BY globalTid ORDER BY start) - start";
        let spacings = format!("SELECT {spacing} AS spacing FROM {samples}");
        self.python_period = median_period(database, &spacings)?;
        Ok(())
    }
}

/// Makes indexed copies of the wanted CPU samples, and of their frames.
///
/// By default only every fourth sample has a backtrace, and the others have one frame. Those are
/// left out, unless no sample has more.
fn copy_cpu_samples(database: &Database, is_wanted: &str) -> rusqlite::Result<()> {
    let samples = database.table(CPU_SAMPLES).select("id start globalTid threadState");
    let frames = "id stackDepth symbol module unresolved";
    let frames = database.table("SAMPLING_CALLCHAINS").select(frames);
    let switches = database.table("SCHED_EVENTS").select("start globalTid isSchedIn");
    database.connection.execute_batch(&format!(
        "CREATE TEMP TABLE cpu_frames (
             id, depth INTEGER, symbol, module, unresolved, PRIMARY KEY (id, depth)) WITHOUT ROWID;
         INSERT OR IGNORE INTO temp.cpu_frames
         SELECT id, stackDepth >> 0, symbol, module, unresolved FROM {frames}
         WHERE stackDepth BETWEEN 0 AND {MAX_FRAMES} - 1
           AND id IN (SELECT id FROM {samples} WHERE {is_wanted});

         CREATE TEMP TABLE cpu_samples (
             id PRIMARY KEY, globalTid, start, threadState, next, is_followed) WITHOUT ROWID;
         INSERT OR IGNORE INTO temp.cpu_samples
         SELECT id, globalTid, start, threadState,
                lead(start) OVER thread, lead(id) OVER thread IS NOT NULL
         FROM (SELECT id, globalTid, start, threadState FROM {samples}
               WHERE {is_wanted} AND id IN (
                   SELECT id FROM temp.cpu_frames
                   WHERE depth = (SELECT max(depth) > 0 FROM temp.cpu_frames))
               UNION ALL
               SELECT NULL, globalTid, start, NULL FROM {switches}
               WHERE isSchedIn = 0 AND globalTid IN temp.sampled_threads)
         WINDOW thread AS (PARTITION BY globalTid ORDER BY start)"
    ))
}

/// `spacings` is a query with a column `spacing`.
fn median_period(database: &Database, spacings: &str) -> rusqlite::Result<Nanos> {
    let sql = format!(
        "WITH spacings AS (SELECT spacing FROM ({spacings}) WHERE spacing > 0)
         SELECT spacing FROM spacings ORDER BY spacing
         LIMIT 1 OFFSET (SELECT (count(*) - 1) / 2 FROM spacings)"
    );
    let mut period = DEFAULT_PERIOD;
    database.for_each_row(&sql, |row| {
        period = row.number()?;
        Some(())
    })?;
    Ok(period.min(MAX_PERIOD))
}
