//! Knows which tables and columns a database has. Profilers add some with each release, and leave
//! out the tables that would be empty.

use std::cell::Cell;
use std::collections::BTreeMap;

use rusqlite::Connection;

use super::columns::Columns;
use crate::read::import::interface::ReadError;
use crate::read::import::limits::MAX_TEXT_BYTES;

/// An open database, with the names of its tables and their columns.
pub struct Database {
    pub connection: Connection,
    /// Views and generated columns are left out, since reading them would run the file's own SQL.
    columns: BTreeMap<String, Vec<String>>,
    lookup_tables: Cell<u32>,
}

/// A table that the database may or may not have.
pub struct OptionalTable<'a> {
    /// This is quoted for use in SQL.
    name: String,
    columns: &'a [String],
}

impl Database {
    pub fn new(connection: Connection) -> rusqlite::Result<Self> {
        // The cache's size, in KiB, is also the size of each sorter's memory.
        connection.execute_batch("PRAGMA trusted_schema = OFF; PRAGMA cache_size = -8000")?;
        let mut database =
            Self { connection, columns: BTreeMap::new(), lookup_tables: Cell::new(0) };
        let mut columns = BTreeMap::<_, Vec<_>>::new();
        let sql = "SELECT entry.name, field.name
                   FROM sqlite_schema entry, pragma_table_info(entry.name) field
                   WHERE entry.type = 'table' AND entry.rootpage > 0";
        database.for_each_row(sql, |row| {
            columns.entry(row.text()?.into_owned()).or_default().push(row.text()?.into_owned());
            Some(())
        })?;
        database.columns = columns;
        Ok(database)
    }

    pub fn table_names(&self) -> impl Iterator<Item = &str> {
        self.columns.keys().map(String::as_str)
    }

    pub fn table(&self, name: &str) -> OptionalTable<'_> {
        let columns = self.columns.get(name).map_or(&[][..], Vec::as_slice);
        OptionalTable { name: format!("\"{}\"", name.replace('"', "\"\"")), columns }
    }

    /// Calls `read` with each row of a query. A row for which it returns `None` is passed over
    /// without being counted, so this is for the small tables that describe the events.
    pub fn for_each_row(
        &self,
        sql: &str,
        mut read: impl FnMut(&mut Columns<'_>) -> Option<()>,
    ) -> rusqlite::Result<()> {
        let mut statement = self.connection.prepare(sql)?;
        let mut rows = statement.query([])?;
        while let Some(row) = rows.next()? {
            read(&mut Columns::new(row, 0));
        }
        Ok(())
    }

    /// Does what [`Self::for_each_row`] does, for some columns of a table that need not exist.
    pub fn for_each_row_in(
        &self,
        table: &str,
        columns: &str,
        read: impl FnMut(&mut Columns<'_>) -> Option<()>,
    ) -> rusqlite::Result<()> {
        self.for_each_row(&format!("SELECT * FROM {}", self.table(table).select(columns)), read)
    }

    /// Returns whether a row of `source` has a text in one of `columns` that will be cut.
    pub fn has_long_text(&self, source: &str, columns: &str) -> rusqlite::Result<bool> {
        let tests = columns
            .split_whitespace()
            .map(|name| format!("octet_length({name}) > {MAX_TEXT_BYTES}"));
        let sql = format!("SELECT 1 FROM {source} WHERE {}", Vec::from_iter(tests).join(" OR "));
        self.connection.prepare(&sql)?.exists([])
    }

    pub(super) fn next_lookup_number(&self) -> u32 {
        self.lookup_tables.replace(self.lookup_tables.get() + 1)
    }
}

impl OptionalTable<'_> {
    pub fn exists(&self) -> bool {
        !self.columns.is_empty()
    }

    /// Returns a subquery for `columns`, whose names are separated by spaces. A column that the
    /// table lacks is NULL, and a table that does not exist has no rows.
    pub fn select(&self, columns: &str) -> String {
        let column =
            |name| if self.has(name) { format!("`{name}`") } else { format!("NULL AS `{name}`") };
        let columns = Vec::from_iter(columns.split_whitespace().map(column)).join(", ");
        if self.exists() {
            format!("(SELECT {columns} FROM main.{})", self.name)
        } else {
            format!("(SELECT {columns} WHERE 0)")
        }
    }

    /// Fails with `advice` if the table exists but lacks one of `columns`.
    pub fn require(&self, columns: &str, advice: &str) -> Result<(), ReadError> {
        match columns.split_whitespace().find(|name| self.exists() && !self.has(name)) {
            Some(name) => Err(ReadError::NothingToRead(format!(
                "its table {:.64} has no column `{name}`; {advice}",
                self.name
            ))),
            None => Ok(()),
        }
    }

    fn has(&self, column: &str) -> bool {
        self.columns.iter().any(|name| name.eq_ignore_ascii_case(column))
    }
}

/// Puts commas between names of columns that are separated by spaces.
pub fn with_commas(columns: &str) -> String {
    Vec::from_iter(columns.split_whitespace()).join(", ")
}
