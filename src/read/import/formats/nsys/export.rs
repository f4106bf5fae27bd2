//! An export as one trace: its span, its clock and its warnings.

use std::rc::Rc;

use super::rows::ExportRowReader;
use super::sampling::Sampling;
use super::schema::{CALLS, GRAPHS, LIBRARIES, NVTX, STRINGS, WORK, low_bits};
use super::session::ProfiledSession;
use crate::read::import::database::lookup::LookupTable;
use crate::read::import::database::merge::feed_tables;
use crate::read::import::database::span::{TableSpan, TraceTimes};
use crate::read::import::database::tables::Database;
use crate::read::import::interface::{
    FeedOptions, ImportedFile, ImportedTrace, ReadError, ReadWarning, RecordReceiver, TraceSummary,
};
use crate::read::import::limits::Truncations;
use crate::read::import::time_shift::TimeShift;
use crate::trace::activity::Numbers;

/// This selects NVTX's marks and ranges. Its other rows give names, and may predate a capture.
const NVTX_TIMED: &str = "eventType IN (34, 59, 60, 65, 70, 71)";

const EXPORT_AGAIN: &str = "make it anew with `nsys export --type sqlite`";
const WHOLE_GRAPHS: &str = "each replay of a graph is one slice in it; `nsys profile \
                            --cuda-graph-trace=node` records their kernels";
const NO_PYTHON_STACKS: &str = "its Python samples have no stacks; `nsys export --type sqlite \
                                --include-json=true` keeps them";

/// An export whose small tables have been read. Its events stay in the database until it is fed.
struct NsightExport {
    database: Rc<Database>,
    strings: LookupTable,
    session: ProfiledSession,
    sampling: Sampling,
    times: TraceTimes,
}

pub fn read(database: &Rc<Database>) -> Result<ImportedFile, ReadError> {
    let required = |name: &str| {
        let table = database.table(name);
        table.require("start end", EXPORT_AGAIN).map(|()| table.select("start end eventType"))
    };
    let (mut times, mut warnings) = (TraceTimes::default(), Vec::new());
    for table in WORK {
        let span = TableSpan::of(database, &required(table)?)?;
        if table == GRAPHS && span.rows > 0 {
            warnings.push(ReadWarning::Note(WHOLE_GRAPHS.into()));
        }
        times.work = times.work.union(span);
    }
    let mut host_tables = vec![required(CALLS)?, format!("{} WHERE {NVTX_TIMED}", required(NVTX)?)];
    host_tables.extend(LIBRARIES.map(|(name, _)| database.table(name).select("start end")));
    for table in host_tables {
        times.host = times.host.union(TableSpan::of(database, &table)?);
    }
    let whole = times.work.union(times.host);
    if whole.rows == 0 {
        return Err(ReadError::NothingToRead("it has no CUDA or NVTX events".to_owned()));
    }

    let strings = database.table(STRINGS).select("id value");
    let strings = LookupTable::of_texts(database, &strings, "value")?;
    let session = ProfiledSession::read(database, strings)?;
    let first_time = whole.times.map_or(0, |(first, _)| first);
    // An export made with `--ts-normalize` has the session's start added to its times already.
    let base = session.start_time.filter(|&start| first_time < start / 2).unwrap_or(0);
    times.shift = TimeShift::keeping_positive(base, first_time);

    let sampling = Sampling::read(database, whole.times.unwrap_or_default())?;
    if sampling.lacks_python_stacks {
        warnings.push(ReadWarning::Note(NO_PYTHON_STACKS.into()));
    }
    for text in &session.warnings_of_loss {
        warnings.push(ReadWarning::MayBeIncomplete(format!("Nsight Systems says: {text:.200}")));
    }
    let has_cut_text = database.has_long_text(&strings.rows(), "first")?
        || database
            .has_long_text(&database.table(NVTX).select("text jsonText"), "text jsonText")?;
    Truncations { has_cut_text, ..Truncations::default() }.warn(&mut warnings);
    let export = NsightExport { database: database.clone(), strings, session, sampling, times };
    Ok(ImportedFile { traces: vec![Box::new(export)], warnings, ..ImportedFile::default() })
}

impl ImportedTrace for NsightExport {
    fn summary(&self) -> TraceSummary {
        let session = &self.session;
        TraceSummary {
            host: session.host.clone(),
            rank: session.rank(session.main_process),
            pid: low_bits(session.main_process).to_string(),
            has_wall_clock: session.start_time.is_some(),
            ..self.times.summary()
        }
    }

    fn feed(
        &self,
        options: FeedOptions<'_>,
        numbers: &mut Numbers,
        receiver: &mut dyn RecordReceiver,
    ) -> Result<(), ReadError> {
        let reader =
            ExportRowReader::new(&self.database, &self.session, &self.sampling, self.strings)?;
        feed_tables(&self.database, &self.times, reader, options, numbers, receiver)
    }
}
