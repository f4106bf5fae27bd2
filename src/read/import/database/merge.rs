//! Reads several tables side by side, into one process after the other and in order of time.
//!
//! Work has to go in with its launch, which may be long before it. Correlation ids rise with
//! time, so work is sorted by them and taken as the calls reach its id. That needs no join.

use rusqlite::Rows;
use rusqlite::fallible_streaming_iterator::FallibleStreamingIterator;
use rustc_hash::FxHashSet;

use super::columns::Columns;
use super::tables::Database;
use crate::read::import::trace::{BATCH, Identity, ReadError, Receiver};
use crate::trace::activity::{
    Activity, Api, CorrelationId, Count, Counts, Device, DeviceId, Fact, HostEvent, Interval, Name,
    Nanos, Numbers, ThreadId, Timing, Work,
};

/// One profiler's tables.
pub trait Schema {
    fn identity(&self, process: i64) -> (u32, Identity<'_>);

    fn thread_name(&self, process: i64, tid: u32) -> Option<Name>;

    /// With the number that it has in the file as its `machine_index`.
    fn device(&self, process: i64, id: DeviceId) -> Device;
}

/// Its SQL starts with the columns of a [`Key`], and `read` gets the others. It returns None
/// for a row that makes no sense.
pub struct Query<S> {
    pub sql: String,
    pub order: Order,
    pub read: fn(&mut S, Key, &mut Columns<'_>, &mut Out<'_>) -> Option<()>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Order {
    /// By time, and what encloses before what it encloses.
    Host,
    /// By correlation id: work, and details of calls.
    Caused,
}

#[derive(Clone, Copy)]
pub struct Key {
    pub process: i64,
    pub start: Option<i64>,
    pub end: Option<i64>,
    /// 0 for none.
    pub correlation: u64,
}

impl Key {
    #[inline]
    pub fn correlation_id(self, api: Api) -> Option<CorrelationId> {
        (self.correlation != 0).then(|| CorrelationId::new(api, self.correlation))
    }
}

/// Where one process's records go.
pub struct Out<'a> {
    receiver: &'a mut dyn Receiver,
    numbers: &'a mut Numbers,
    /// Added to the file's times.
    shift: i64,
    threads: FxHashSet<u32>,
    devices: FxHashSet<DeviceId>,
    process: i64,
}

impl Out<'_> {
    #[inline]
    pub fn time(&self, time: i64) -> Nanos {
        time.saturating_add(self.shift).max(0).cast_unsigned()
    }

    #[inline]
    pub fn interval(&self, key: Key) -> Option<Interval> {
        let (start, end) = (key.start?, key.end?);
        Some(Interval::new(self.time(start), self.time(end.max(start))))
    }

    #[inline]
    pub fn thread(&mut self, schema: &impl Schema, tid: u32) -> ThreadId {
        let thread = ThreadId(self.numbers.numbered_task(tid));
        if self.threads.insert(tid)
            && let Some(name) = schema.thread_name(self.process, tid)
        {
            self.fact(Fact::ThreadName(thread, name));
        }
        thread
    }

    #[inline]
    pub fn host(&mut self, event: HostEvent) {
        self.receiver.push(Activity::Host(event));
    }

    pub fn fact(&mut self, fact: Fact) {
        self.receiver.push(Activity::Fact(fact));
    }

    /// Profilers write a time of zero for work that they could not time.
    #[inline]
    pub fn work(&mut self, schema: &impl Schema, key: Key, mut work: Work) {
        if self.devices.insert(work.device) {
            let mut device = schema.device(self.process, work.device);
            let uuid = device.uuid.as_ref().map(|uuid| &uuid[..]);
            device.machine_index = self.numbers.gpu(device.machine_index, uuid);
            self.fact(Fact::Device(Box::new(device)));
        }
        if key.start == Some(0) && work.time.duration() == 0 || key.end < key.start {
            work.timing = Timing::Untimed;
        }
        self.receiver.push(Activity::Work(work));
    }
}

struct Cursor<'a, S> {
    query: &'a Query<S>,
    rows: Rows<'a>,
    /// Of the row that is next.
    key: Option<Key>,
}

impl<S> Cursor<'_, S> {
    fn step(&mut self) -> rusqlite::Result<()> {
        self.rows.advance()?;
        self.key = self.rows.get().map(|row| {
            let mut row = Columns::new(row, 0);
            let (process, start, end) = (row.number().unwrap_or(0), row.number(), row.number());
            Key { process, start, end, correlation: row.number().unwrap_or(0) }
        });
        Ok(())
    }

    #[inline]
    fn key_in(&self, process: i64) -> Option<Key> {
        self.key.filter(|key| key.process == process)
    }

    #[inline]
    fn take(
        &mut self,
        schema: &mut S,
        out: &mut Out<'_>,
        lost: &mut Counts,
    ) -> rusqlite::Result<()> {
        if let Some((key, row)) = self.key.zip(self.rows.get()) {
            let read = (self.query.read)(schema, key, &mut Columns::new(row, 4), out);
            lost[Count::LostMalformed] += u64::from(read.is_none());
        }
        self.step()
    }
}

pub struct Merge<'a> {
    pub database: &'a Database,
    pub shift: i64,
    /// The last time in the file.
    pub end: Nanos,
    pub label: Option<&'a str>,
}

impl Merge<'_> {
    pub fn feed<S: Schema>(
        &self,
        schema: &mut S,
        queries: &[Query<S>],
        numbers: &mut Numbers,
        receiver: &mut dyn Receiver,
    ) -> Result<(), ReadError> {
        let prepare = |query: &Query<S>| {
            let order = if query.order == Order::Host { "1, 2, 3 DESC" } else { "1, 4" };
            self.database.connection.prepare(&format!("{} ORDER BY {order}", query.sql))
        };
        let mut statements = queries.iter().map(prepare).collect::<Result<Vec<_>, _>>()?;
        let mut cursors = Vec::new();
        for (query, statement) in queries.iter().zip(&mut statements) {
            let mut cursor = Cursor { query, rows: statement.query([])?, key: None };
            cursor.step()?;
            cursors.push(cursor);
        }
        while let Some(process) = cursors.iter().filter_map(|it| Some(it.key?.process)).min() {
            let (pid, identity) = schema.identity(process);
            let identity = Identity { pid: &pid.to_string(), ..identity };
            receiver.open(identity.into_process(self.label, numbers));
            let (shift, (threads, devices)) = (self.shift, Default::default());
            let mut out = Out { receiver, numbers, shift, threads, devices, process };
            let lost = feed_process(schema, &mut cursors, &mut out)?;
            receiver.close(self.end, &lost);
            cursors.retain(|cursor| cursor.key.is_some());
        }
        Ok(())
    }
}

fn feed_process<S>(
    schema: &mut S,
    cursors: &mut [Cursor<'_, S>],
    out: &mut Out<'_>,
) -> rusqlite::Result<Counts> {
    let (process, mut lost, mut waiting) = (out.process, Counts::default(), 0);
    // Details have no time, so they wait for their call.
    let due = |(index, cursor): (usize, &Cursor<'_, S>)| {
        let key = cursor.key_in(process)?;
        let never = if cursor.query.order == Order::Host { i64::MIN } else { i64::MAX };
        Some((key.start.unwrap_or(never), index, key.correlation))
    };
    while let Some((now, next, correlation)) = cursors.iter().enumerate().filter_map(due).min() {
        let is_host = cursors[next].query.order == Order::Host;
        if waiting >= BATCH && now < i64::MAX {
            out.receiver.advance(out.time(now));
            waiting = 0;
        }
        if is_host && correlation > 0 {
            for cursor in cursors.iter_mut().filter(|it| it.query.order == Order::Caused) {
                while cursor.key_in(process).is_some_and(|key| key.correlation <= correlation) {
                    cursor.take(schema, out, &mut lost)?;
                    waiting += 1;
                }
            }
        }
        cursors[next].take(schema, out, &mut lost)?;
        waiting += 1;
    }
    Ok(lost)
}
