//! Which tables and columns a database has. Profilers add some with each release, and leave out
//! the tables that would be empty.

use std::collections::BTreeMap;

use rusqlite::Connection;

use super::columns::Columns;
use crate::read::import::ReadError;

pub struct Database {
    pub connection: Connection,
    /// Never views or generated columns, which would have us run the file's own SQL.
    columns: BTreeMap<String, Vec<String>>,
}

pub struct Table<'a> {
    /// Quoted for SQL.
    pub name: String,
    columns: &'a [String],
}

impl Database {
    pub fn new(connection: Connection) -> rusqlite::Result<Self> {
        // The cache's size is also that of each sorter's memory, in KiB.
        connection.execute_batch("PRAGMA trusted_schema = OFF; PRAGMA cache_size = -8000")?;
        let (mut database, mut columns) =
            (Self { connection, columns: BTreeMap::new() }, BTreeMap::<_, Vec<_>>::new());
        let sql =
            "SELECT it.name, field.name FROM sqlite_schema it, pragma_table_info(it.name) field
                   WHERE it.type = 'table' AND it.rootpage > 0";
        database.each(sql, |row| {
            columns.entry(row.text()?.into_owned()).or_default().push(row.text()?.into_owned());
            Some(())
        })?;
        database.columns = columns;
        Ok(database)
    }

    pub fn table_names(&self) -> impl Iterator<Item = &str> {
        self.columns.keys().map(String::as_str)
    }

    pub fn table(&self, name: &str) -> Table<'_> {
        let columns = self.columns.get(name).map_or(&[][..], Vec::as_slice);
        Table { name: format!("\"{}\"", name.replace('"', "\"\"")), columns }
    }

    /// For small tables that describe others. A row that `read` gives up on is passed over.
    pub fn each(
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

    /// The same over some columns of one table, which need not exist.
    pub fn each_in(
        &self,
        table: &str,
        columns: &str,
        read: impl FnMut(&mut Columns<'_>) -> Option<()>,
    ) -> rusqlite::Result<()> {
        self.each(&format!("SELECT * FROM {}", self.table(table).with(columns)), read)
    }
}

impl Table<'_> {
    pub fn exists(&self) -> bool {
        !self.columns.is_empty()
    }

    /// A subquery with these columns, separated by spaces. Those that the table lacks are NULL,
    /// and a table that is not there has no rows.
    pub fn with(&self, columns: &str) -> String {
        let column = |name| match self.has(name) {
            true => format!("`{name}`"),
            false => format!("NULL AS `{name}`"),
        };
        let columns = Vec::from_iter(columns.split_whitespace().map(column)).join(", ");
        match self.exists() {
            true => format!("(SELECT {columns} FROM {})", self.name),
            false => format!("(SELECT {columns} WHERE 0)"),
        }
    }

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

/// Columns that are separated by spaces, as SQL wants them.
pub fn listed(columns: &str) -> String {
    Vec::from_iter(columns.split_whitespace()).join(", ")
}
