//! Nsight Systems' export to SQLite.
//!
//! A `globalTid` has the thread in its low 24 bits, the pid in the next 24, and the virtual
//! machine above them. Times count from the start of the session.

mod reader;
mod target;

use std::rc::Rc;

use super::extent::Extent;
use super::merge::Merge;
use super::tables::Database;
use crate::read::import::{
    FeedOptions, ImportedFile, ImportedTrace, ReadError, ReadWarning, Receiver, TraceSummary,
};
use crate::trace::activity::Numbers;
use reader::Reader;
use target::Target;
pub use target::identify;

pub const STRINGS: &str = "StringIds";
const KERNELS: &str = "CUPTI_ACTIVITY_KIND_KERNEL";
const COPIES: &str = "CUPTI_ACTIVITY_KIND_MEMCPY";
const FILLS: &str = "CUPTI_ACTIVITY_KIND_MEMSET";
const GRAPHS: &str = "CUPTI_ACTIVITY_KIND_GRAPH_TRACE";
const CALLS: &str = "CUPTI_ACTIVITY_KIND_RUNTIME";
const NVTX: &str = "NVTX_EVENTS";
const WORK: [&str; 4] = [KERNELS, COPIES, FILLS, GRAPHS];
/// Calls into other libraries, each with the category that it gets.
const LIBRARIES: [(&str, &str); 7] = [
    ("OSRT_API", "os"),
    ("CUBLAS_EVENTS", "cublas"),
    ("CUDNN_EVENTS", "cudnn"),
    ("MPI_P2P_EVENTS", "mpi"),
    ("MPI_COLLECTIVES_EVENTS", "mpi"),
    ("MPI_START_WAIT_EVENTS", "mpi"),
    ("MPI_OTHER_EVENTS", "mpi"),
];
/// The types of NVTX's marks and ranges. Its other rows give names, and may predate a capture.
const NVTX_TIMED: &str = "eventType IN (34, 59, 60, 65, 70, 71)";

const EXPORT_AGAIN: &str = "make it anew with `nsys export --type sqlite`";
const WHOLE_GRAPHS: &str = "each replay of a graph is one slice in it; `nsys profile \
                            --cuda-graph-trace=node` records their kernels";

struct Export {
    database: Rc<Database>,
    target: Target,
    work: Extent,
    host: Extent,
    /// From the file's times to nanoseconds since 1970.
    shift: i64,
}

pub fn read(database: &Rc<Database>) -> Result<ImportedFile, ReadError> {
    let timed = |name: &str| {
        let table = database.table(name);
        table.require("start end", EXPORT_AGAIN).map(|()| table.with("start end eventType"))
    };
    let work = WORK.into_iter().map(timed).collect::<Result<Vec<_>, _>>()?;
    let mut host = vec![timed(CALLS)?, format!("{} WHERE {NVTX_TIMED}", timed(NVTX)?)];
    host.extend(LIBRARIES.iter().map(|(name, _)| database.table(name).with("start end")));
    let has_whole_graphs = Extent::of(database, &[timed(GRAPHS)?])?.rows > 0;
    let (work, host) = (Extent::of(database, &work)?, Extent::of(database, &host)?);
    if work.rows + host.rows == 0 {
        return Err(ReadError::NothingToRead("it has no CUDA or NVTX events".to_owned()));
    }

    let target = Target::read(database)?;
    let first = work.union(host).times.map_or(0, |(first, _)| first);
    // With `--ts-normalize` the session's start has been added already. Perfetto has no
    // negative times.
    let base = target.started.filter(|&started| first < started / 2).unwrap_or(0);
    let shift = base.max(first.saturating_neg());
    let mut warnings =
        Vec::from_iter(has_whole_graphs.then(|| ReadWarning::Note(WHOLE_GRAPHS.into())));
    let said = |text| ReadWarning::MayBeIncomplete(format!("Nsight Systems says: {text:.200}"));
    warnings.extend(target.warnings_of_loss.iter().map(said));
    let export = Export { database: database.clone(), target, work, host, shift };
    Ok(ImportedFile { traces: vec![Box::new(export)], warnings, ..ImportedFile::default() })
}

impl ImportedTrace for Export {
    fn summary(&self) -> TraceSummary {
        let target = &self.target;
        TraceSummary {
            host: target.host.clone(),
            rank: target.rank(target.main_process),
            pid: target::low_bits(target.main_process).to_string(),
            has_wall_clock: target.started.is_some(),
            ..self.work.summary(self.host, self.shift)
        }
    }

    fn feed(
        &self,
        FeedOptions { label, clock_correction }: FeedOptions<'_>,
        numbers: &mut Numbers,
        receiver: &mut dyn Receiver,
    ) -> Result<(), ReadError> {
        let mut reader = Reader::new(&self.database, &self.target)?;
        let (queries, end) =
            (reader.queries(), self.summary().span.end.saturating_add_signed(clock_correction));
        let shift = self.shift.saturating_add(clock_correction);
        let merge = Merge { database: &self.database, shift, end, label };
        merge.feed(&mut reader, &queries, numbers, receiver)
    }
}
