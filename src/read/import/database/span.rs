//! The stretch of time that a trace's tables cover.

use super::tables::Database;
use crate::read::import::interface::TraceSummary;
use crate::read::import::time_shift::TimeShift;
use crate::trace::activity::Interval;

/// How many rows some tables have, and their first and last time on the file's own clock.
#[derive(Clone, Copy, Default)]
pub struct TableSpan {
    pub rows: u64,
    pub times: Option<(i64, i64)>,
}

impl TableSpan {
    /// Scans `source`, which is SQL for a table with the columns `start` and `end`. A start of
    /// zero does not count, since profilers write that for work that they could not time.
    pub fn of(database: &Database, source: &str) -> rusqlite::Result<Self> {
        let mut span = Self::default();
        let sql = format!(
            "SELECT count(*), min(nullif(start, 0)), max(coalesce(`end`, start)) FROM {source}"
        );
        database.for_each_row(&sql, |row| {
            span = Self { rows: row.number()?, times: row.number().zip(row.number()) };
            Some(())
        })?;
        Ok(span)
    }

    pub fn union(self, other: Self) -> Self {
        let times = [self.times, other.times].into_iter().flatten();
        let times = times.reduce(|(start, end), other| (start.min(other.0), end.max(other.1)));
        Self { rows: self.rows + other.rows, times }
    }
}

/// When a trace's work and its host events were, and how its clock becomes ours.
#[derive(Clone, Copy, Default)]
pub struct TraceTimes {
    pub work: TableSpan,
    pub host: TableSpan,
    pub shift: TimeShift,
}

impl TraceTimes {
    /// Returns a summary in which only the fields about time and work are filled in.
    pub fn summary(&self) -> TraceSummary {
        TraceSummary {
            span: self.interval(self.work.union(self.host)).unwrap_or_default(),
            works: self.work.rows,
            work_span: self.interval(self.work),
            ..TraceSummary::default()
        }
    }

    fn interval(&self, span: TableSpan) -> Option<Interval> {
        let (start, end) = span.times?;
        Some(Interval::new(self.shift.apply(start), self.shift.apply(end)))
    }
}
