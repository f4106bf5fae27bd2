//! Reads several tables side by side, one process after the other and in order of time.
//!
//! Work has to be fed with its launch, which may be long before it. Correlation ids rise with
//! time, so work is sorted by them and taken as the calls reach its id. That needs no join.

use rusqlite::Rows;
use rusqlite::fallible_streaming_iterator::FallibleStreamingIterator;
use rustc_hash::FxHashSet;

use super::columns::Columns;
use super::span::TraceTimes;
use super::tables::Database;
use crate::read::import::interface::{FeedOptions, RECORDS_PER_ADVANCE, ReadError, RecordReceiver};
use crate::read::import::limits;
use crate::read::import::process::ProcessDescription;
use crate::read::import::time_shift::TimeShift;
use crate::trace::activity::{
    Activity, Api, CorrelationId, Count, Counts, Device, DeviceId, Fact, HostEvent, Interval, Name,
    Nanos, Numbers, ThreadId, Timing, Work,
};

/// Turns the rows of one profiler's tables into records. `process` is always the value that the
/// profiler's queries give in their first column.
pub trait RowReader: Sized {
    /// Returns a query for each table of events.
    fn queries(&self) -> Vec<TableQuery<Self>>;

    fn process(&self, process: i64) -> ProcessDescription<'_>;

    fn thread_name(&self, process: i64, tid: u32) -> Option<Name>;

    /// Describes a GPU. Its `machine_index` must be the file's own number for the GPU.
    fn device(&self, process: i64, id: DeviceId) -> Device;
}

/// How to read one table of events.
pub struct TableQuery<R> {
    /// The first four columns are those of a [`CommonColumns`], and `read` gets the others.
    pub sql: String,
    pub order: RowOrder,
    /// This returns `None` for a row that makes no sense, which is then counted as lost.
    pub read: fn(&mut R, CommonColumns, &mut Columns<'_>, &mut RecordWriter<'_>) -> Option<()>,
}

/// The order in which a table's rows are taken within one process.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RowOrder {
    /// Host events go by time, and one that encloses another comes first.
    ByTime,
    /// Work, and the details of calls, go by correlation id and come just before their call.
    ByCorrelation,
}

/// The columns that every query begins with.
#[derive(Clone, Copy)]
pub struct CommonColumns {
    pub process: i64,
    pub start: Option<i64>,
    pub end: Option<i64>,
    /// This is 0 if the row has no correlation id.
    pub correlation: u64,
}

impl CommonColumns {
    const COLUMNS: usize = 4;

    #[inline]
    pub fn correlation_id(self, api: Api) -> Option<CorrelationId> {
        if self.correlation == 0 { None } else { Some(CorrelationId::new(api, self.correlation)) }
    }
}

/// Hands the records of one process to the receiver, and describes each of its threads and GPUs
/// when it first appears.
pub struct RecordWriter<'a> {
    receiver: &'a mut dyn RecordReceiver,
    numbers: &'a mut Numbers,
    shift: TimeShift,
    process: i64,
    threads: FxHashSet<u32>,
    devices: FxHashSet<DeviceId>,
    /// These are the file's numbers for the GPUs that any of its processes has used so far.
    gpus_of_file: &'a mut FxHashSet<u32>,
}

impl RecordWriter<'_> {
    #[inline]
    pub fn time(&self, time: i64) -> Nanos {
        self.shift.apply(time)
    }

    #[inline]
    pub fn interval(&self, key: CommonColumns) -> Option<Interval> {
        let (start, end) = (key.start?, key.end?);
        Some(Interval::new(self.time(start), self.time(end.max(start))))
    }

    #[inline]
    pub fn thread(&mut self, reader: &impl RowReader, tid: u32) -> ThreadId {
        let thread = ThreadId(self.numbers.numbered_task(tid));
        if self.threads.insert(tid)
            && let Some(name) = reader.thread_name(self.process, tid)
        {
            self.push_fact(Fact::ThreadName(thread, name));
        }
        thread
    }

    #[inline]
    pub fn push_host_event(&mut self, event: HostEvent) {
        self.receiver.push(Activity::Host(event));
    }

    pub fn push_fact(&mut self, fact: Fact) {
        self.receiver.push(Activity::Fact(fact));
    }

    /// Describes a GPU, unless that has been done.
    #[inline]
    pub fn describe_gpu(&mut self, reader: &impl RowReader, id: DeviceId) {
        if self.devices.insert(id) {
            let mut device = reader.device(self.process, id);
            self.gpus_of_file.insert(device.machine_index);
            device.machine_index = self.numbers.gpu(device.machine_index, device.identity());
            self.push_fact(Fact::Device(Box::new(device)));
        }
    }

    #[inline]
    pub fn push_work(&mut self, reader: &impl RowReader, key: CommonColumns, mut work: Work) {
        self.describe_gpu(reader, work.device);
        // Profilers write times of zero for work that they could not time.
        if key.start == Some(0) && work.time.duration() == 0 || key.end < key.start {
            work.timing = Timing::Untimed;
        }
        self.receiver.push(Activity::Work(work));
    }
}

/// A position in the sorted rows of one query.
struct QueryCursor<'a, R> {
    query: &'a TableQuery<R>,
    rows: Rows<'a>,
    /// This is the key of the next row, if there is one.
    key: Option<CommonColumns>,
}

impl<R> QueryCursor<'_, R> {
    fn step(&mut self) -> rusqlite::Result<()> {
        self.rows.advance()?;
        self.key = self.rows.get().map(|row| {
            let mut row = Columns::new(row, 0);
            let (process, start, end) = (row.number().unwrap_or(0), row.number(), row.number());
            CommonColumns { process, start, end, correlation: row.number().unwrap_or(0) }
        });
        Ok(())
    }

    #[inline]
    fn next_key_of(&self, process: i64) -> Option<CommonColumns> {
        self.key.filter(|key| key.process == process)
    }

    /// Reads the next row, and moves past it.
    #[inline]
    fn take(
        &mut self,
        reader: &mut R,
        writer: &mut RecordWriter<'_>,
        lost: &mut Counts,
    ) -> Result<(), ReadError> {
        if let Some((key, row)) = self.key.zip(self.rows.get()) {
            let read = (self.query.read)(
                reader,
                key,
                &mut Columns::new(row, CommonColumns::COLUMNS),
                writer,
            );
            lost[Count::LostMalformed] += u64::from(read.is_none());
            limits::GPUS.check(writer.gpus_of_file.len().max(writer.devices.len()))?;
        }
        Ok(self.step()?)
    }
}

/// Hands all the rows that `reader` asks for to `receiver`, as records.
pub fn feed_tables<R: RowReader>(
    database: &Database,
    times: &TraceTimes,
    mut reader: R,
    FeedOptions { label, clock_correction }: FeedOptions<'_>,
    numbers: &mut Numbers,
    receiver: &mut dyn RecordReceiver,
) -> Result<(), ReadError> {
    let shift = TimeShift(times.shift.0.saturating_add(clock_correction));
    let end = times.summary().span.end.saturating_add_signed(clock_correction);
    let queries = reader.queries();
    let prepare = |query: &TableQuery<R>| {
        let order = if query.order == RowOrder::ByTime { "1, 2, 3 DESC" } else { "1, 4" };
        database.connection.prepare(&format!("{} ORDER BY {order}", query.sql))
    };
    let mut statements = queries.iter().map(prepare).collect::<Result<Vec<_>, _>>()?;
    let mut cursors = Vec::new();
    for (query, statement) in queries.iter().zip(&mut statements) {
        let mut cursor = QueryCursor { query, rows: statement.query([])?, key: None };
        cursor.step()?;
        cursors.push(cursor);
    }
    let (mut processes, mut gpus_of_file) = (0, FxHashSet::default());
    while let Some(process) = cursors.iter().filter_map(|cursor| Some(cursor.key?.process)).min() {
        processes += 1;
        limits::PROCESSES.check(processes)?;
        receiver.open(reader.process(process).into_process(label, numbers));
        let mut writer = RecordWriter {
            receiver,
            numbers,
            shift,
            process,
            threads: FxHashSet::default(),
            devices: FxHashSet::default(),
            gpus_of_file: &mut gpus_of_file,
        };
        let lost = feed_process(&mut reader, &mut cursors, &mut writer)?;
        receiver.close(end, &lost);
        cursors.retain(|cursor| cursor.key.is_some());
    }
    Ok(())
}

/// Takes the rows of the writer's process. Returns the counts of those that made no sense.
fn feed_process<R>(
    reader: &mut R,
    cursors: &mut [QueryCursor<'_, R>],
    writer: &mut RecordWriter<'_>,
) -> Result<Counts, ReadError> {
    let (process, mut lost, mut since_advance) = (writer.process, Counts::default(), 0);
    let next_due = |(index, cursor): (usize, &QueryCursor<'_, R>)| {
        let key = cursor.next_key_of(process)?;
        // The details of a call have no time, so they wait for their call. A host event with no
        // time is taken at once.
        let if_untimed = if cursor.query.order == RowOrder::ByTime { i64::MIN } else { i64::MAX };
        Some((key.start.unwrap_or(if_untimed), index, key.correlation))
    };
    while let Some((now, next, correlation)) = cursors.iter().enumerate().filter_map(next_due).min()
    {
        if since_advance >= RECORDS_PER_ADVANCE && now < i64::MAX {
            writer.receiver.advance(writer.time(now));
            since_advance = 0;
        }
        if cursors[next].query.order == RowOrder::ByTime && correlation > 0 {
            let is_caused =
                |cursor: &&mut QueryCursor<'_, R>| cursor.query.order == RowOrder::ByCorrelation;
            for cursor in cursors.iter_mut().filter(is_caused) {
                while cursor.next_key_of(process).is_some_and(|key| key.correlation <= correlation)
                {
                    cursor.take(reader, writer, &mut lost)?;
                    since_advance += 1;
                }
            }
        }
        cursors[next].take(reader, writer, &mut lost)?;
        since_advance += 1;
    }
    Ok(lost)
}
