//! The stretch of time that tables cover.

use super::tables::Database;
use crate::read::import::TraceSummary;
use crate::trace::activity::Interval;

/// The first and the last time in some tables, as the file has them.
#[derive(Clone, Copy, Default)]
pub struct Extent {
    pub rows: u64,
    pub times: Option<(i64, i64)>,
}

impl Extent {
    /// Each of `sources` is SQL with the columns `start` and `end`.
    pub fn of(database: &Database, sources: &[String]) -> rusqlite::Result<Self> {
        let mut extent = Self::default();
        for source in sources {
            let sql = format!(
                "SELECT count(*), min(nullif(start, 0)), max(coalesce(`end`, start)) FROM {source}"
            );
            database.each(&sql, |row| {
                let rows = row.number()?;
                extent = extent.union(Self { rows, times: row.number().zip(row.number()) });
                Some(())
            })?;
        }
        Ok(extent)
    }

    pub fn union(self, other: Self) -> Self {
        let times = [self.times, other.times].into_iter().flatten();
        let times = times.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
        Self { rows: self.rows + other.rows, times }
    }

    pub fn interval(self, shift: i64) -> Option<Interval> {
        let time = |time: i64| time.saturating_add(shift).max(0).cast_unsigned();
        self.times.map(|(start, end)| Interval::new(time(start), time(end)))
    }

    /// The part of an outline that is about time, where `self` is that of the work.
    pub fn summary(self, host: Self, shift: i64) -> TraceSummary {
        TraceSummary {
            span: self.union(host).interval(shift).unwrap_or_default(),
            works: self.rows,
            work_span: self.interval(shift),
            ..TraceSummary::default()
        }
    }
}
