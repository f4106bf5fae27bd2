//! Indexed copies of the tables that other tables refer to by id.
//!
//! A file's own table may have no index, may repeat an id, or may hold a text of many megabytes.
//! Joining with it would then take time, or make rows, out of all proportion to the file. A copy
//! has an index, keeps only the first row with each id, and has its texts cut to the limit.

use rusqlite::Statement;

use super::columns::Columns;
use super::tables::Database;
use crate::read::import::cache::BoundedCache;
use crate::read::import::limits::MAX_TEXT_BYTES;
use crate::trace::activity::Name;

/// One copied table, with up to two values for each id. All copies share a temporary table, because
/// the time that SQLite takes to create a table grows with the number of tables.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct LookupTable(u32);

impl LookupTable {
    /// Copies the text that the SQL expression `text` gives for each `id` in `source`. Rows for
    /// which it is NULL are left out.
    pub fn of_texts(database: &Database, source: &str, text: &str) -> rusqlite::Result<Self> {
        // A text keeps more than the limit here, so that it is still seen to be too long.
        let cut = format!("substr({text}, 1, {})", MAX_TEXT_BYTES + 1);
        Self::copy(database, source, [&cut, "NULL"], &format!("{text} IS NOT NULL"))
    }

    /// Copies two columns of numbers for each `id` in `source`.
    pub fn of_numbers(
        database: &Database,
        source: &str,
        columns: [&str; 2],
    ) -> rusqlite::Result<Self> {
        let [first, second] = columns.map(|name| format!("iif({}, {name}, NULL)", is_number(name)));
        Self::copy(database, source, [&first, &second], "TRUE")
    }

    fn copy(
        database: &Database,
        source: &str,
        [first, second]: [&str; 2],
        condition: &str,
    ) -> rusqlite::Result<Self> {
        let number = database.next_lookup_number();
        database.connection.execute_batch(&format!(
            "CREATE TEMP TABLE IF NOT EXISTS lookup (
                 copy INTEGER, id INTEGER, first, second, PRIMARY KEY (copy, id)) WITHOUT ROWID;
             INSERT OR IGNORE INTO temp.lookup
             SELECT {number}, id, {first}, {second} FROM {source} WHERE {} AND {condition}",
            is_number("id")
        ))?;
        Ok(Self(number))
    }

    /// Returns what follows `JOIN` to get the row for `id` as `alias.first` and `alias.second`.
    pub fn joined_as(self, alias: &str, id: &str) -> String {
        format!("temp.lookup {alias} ON {alias}.copy = {} AND {alias}.id = {id}", self.0)
    }

    /// Returns SQL for the copy as a table with the column `first`.
    pub fn rows(self) -> String {
        format!("(SELECT first FROM temp.lookup WHERE copy = {})", self.0)
    }
}

fn is_number(column: &str) -> String {
    format!("typeof({column}) IN ('integer', 'real')")
}

/// Reads texts from lookup tables as rows need them. A file may have millions of texts, and a long
/// one that was joined to its rows would go through SQLite's sorter once for each of them.
pub struct TextReader<'a> {
    statement: Statement<'a>,
    cache: BoundedCache<(LookupTable, i64), Option<Name>>,
}

impl<'a> TextReader<'a> {
    /// At least one lookup table must have been made.
    pub fn new(database: &'a Database) -> rusqlite::Result<Self> {
        let sql = "SELECT first FROM temp.lookup WHERE copy = ? AND id = ?";
        Ok(Self { statement: database.connection.prepare(sql)?, cache: BoundedCache::default() })
    }

    pub fn get(&mut self, table: LookupTable, id: Option<i64>) -> Option<Name> {
        let id = id?;
        let read = || {
            self.statement.query_row((table.0, id), |row| Ok(Columns::new(row, 0).name())).ok()?
        };
        self.cache.get_or_make((table, id), read).clone()
    }
}
