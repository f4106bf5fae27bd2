//! Profilers' SQLite files. SQLite sorts them on disk, so memory does not grow with their size.

mod columns;
mod extent;
mod kernels;
mod merge;
mod nsys;
mod rocpd;
mod tables;

use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::rc::Rc;

use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use rusqlite::{Connection, OpenFlags};

use super::trace::{FileIdentity, ImportedFile, ReadError};
use tables::Database;

/// Databases that look like those that we read, each by a table that only it has.
const OTHERS: [(&str, &str); 2] = [
    ("StringTable", "it is nvprof's database; record with `nsys profile` or `gpufetto record`"),
    ("rocpd_op", "it is rocmProfileData's .rpd; record with `rocprofv3` or `gpufetto record`"),
];

pub fn read_database_at(path: &Path) -> Result<ImportedFile, ReadError> {
    read(open(path, "mode=ro")?)
}

/// For one that is compressed or piped, since SQLite needs a file.
pub fn read_database(input: &mut dyn Read) -> Result<ImportedFile, ReadError> {
    let copy = tempfile::NamedTempFile::new()?;
    let connection = open(copy.path(), "mode=ro&nolock=1")?;
    // From here on it has no name, and so cannot be left behind.
    let mut copy = copy.into_file();
    io::copy(input, &mut copy)?;
    // These say that it has no write-ahead log, which SQLite would look for by that name.
    copy.write_all_at(&[1, 1], 18)?;
    read(connection)
}

/// Returns the host and the GPUs that a database describes, without scanning its events.
#[allow(dead_code)]
pub fn identify_database(path: &Path) -> FileIdentity {
    let identify = || {
        let database = Database::new(open(path, "mode=ro")?)?;
        if database.table(nsys::STRINGS).exists() {
            nsys::identify(&database)
        } else {
            rocpd::identify(&database)
        }
    };
    identify().unwrap_or_default()
}

fn open(path: &Path, mode: &str) -> rusqlite::Result<Connection> {
    let uri =
        format!("file:{}?{mode}", percent_encode(path.as_os_str().as_bytes(), NON_ALPHANUMERIC));
    let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_URI;
    Connection::open_with_flags(uri, flags | OpenFlags::SQLITE_OPEN_NO_MUTEX)
}

fn read(connection: Connection) -> Result<ImportedFile, ReadError> {
    let database = Rc::new(Database::new(connection)?);
    let found = match database.table(nsys::STRINGS).exists() {
        true => nsys::read(&database)?,
        false => rocpd::read(&database)?,
    };
    if !found.traces.is_empty() {
        return Ok(found);
    }
    let other = OTHERS.iter().find(|(table, _)| database.table(table).exists());
    let why =
        other.map_or("it is SQLite, but from neither Nsight Systems nor rocprofv3", |it| it.1);
    Err(ReadError::NothingToRead(why.to_owned()))
}
