//! Each run in a database as one trace.

use std::rc::Rc;

use super::rows::RunRowReader;
use super::runs::{self, ProfiledRun};
use crate::read::import::database::merge::feed_tables;
use crate::read::import::database::span::{TableSpan, TraceTimes};
use crate::read::import::database::tables::Database;
use crate::read::import::interface::{
    FeedOptions, ImportedFile, ImportedTrace, ReadError, RecordReceiver, TraceSummary,
};
use crate::read::import::limits::{self, Truncations};
use crate::trace::activity::Numbers;

const ASK_FOR_JSON: &str = "only version 3 of rocpd's schema is read, so ask rocprofv3 for \
                            `--output-format json`";

/// A run whose small tables have been read. Its events stay in the database until it is fed.
struct RunTrace {
    database: Rc<Database>,
    run: ProfiledRun,
    times: TraceTimes,
}

/// Returns no traces if the database is not rocprofv3's.
pub fn read(database: &Rc<Database>) -> Result<ImportedFile, ReadError> {
    limits::RANKS.check(runs::suffixes(database).count())?;
    let (mut file, mut truncations) = (ImportedFile::default(), Truncations::default());
    for suffix in runs::suffixes(database) {
        let span = |name| -> Result<_, ReadError> {
            let table = runs::table(database, name, suffix);
            table.require("start end pid", ASK_FOR_JSON)?;
            Ok(TableSpan::of(database, &table.select("start end"))?)
        };
        let work = span("kernel_dispatch")?.union(span("memory_copy")?);
        let times = TraceTimes { work, host: span("region")?, ..TraceTimes::default() };
        let run = ProfiledRun::read(database, suffix, &mut truncations)?;
        file.traces.push(Box::new(RunTrace { database: database.clone(), run, times }));
    }
    truncations.warn(&mut file.warnings);
    Ok(file)
}

impl ImportedTrace for RunTrace {
    fn summary(&self) -> TraceSummary {
        let pid = self.run.processes.values().map(|process| process.pid).min();
        TraceSummary {
            host: self.run.host.clone(),
            pid: pid.unwrap_or(0).to_string(),
            ..self.times.summary()
        }
    }

    fn feed(
        &self,
        options: FeedOptions<'_>,
        numbers: &mut Numbers,
        receiver: &mut dyn RecordReceiver,
    ) -> Result<(), ReadError> {
        let reader = RunRowReader::new(&self.database, &self.run)?;
        feed_tables(&self.database, &self.times, reader, options, numbers, receiver)
    }
}
