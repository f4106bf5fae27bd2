//! Opens an SQLite file, and tells by its tables whether it is Nsight Systems' or rocprofv3's.

use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::rc::Rc;

use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use rusqlite::{Connection, OpenFlags};

use super::{nsys, rocpd};
use crate::read::import::database::tables::Database;
use crate::read::import::interface::{FileIdentity, ImportedFile, ReadError};

/// These profilers' databases are not read. Each is told by a table that only it has.
const UNREAD_DATABASES: [(&str, &str); 2] = [
    ("StringTable", "it is nvprof's database; record with `nsys profile` or `gpufetto record`"),
    ("rocpd_op", "it is rocmProfileData's .rpd; record with `rocprofv3` or `gpufetto record`"),
];
const UNKNOWN_DATABASE: &str = "it is SQLite, but from neither Nsight Systems nor rocprofv3";

/// Reads a database in place.
pub fn read_database_at(path: &Path) -> Result<ImportedFile, ReadError> {
    read(open(path, "mode=ro")?)
}

/// Reads a database that is compressed or piped. SQLite needs a file, so it is copied to one.
pub fn read_database(input: &mut dyn Read) -> Result<ImportedFile, ReadError> {
    const FORMAT_VERSIONS_OFFSET: u64 = 18;
    let copy = tempfile::NamedTempFile::new()?;
    let connection = open(copy.path(), "mode=ro&nolock=1")?;
    // From here on the copy has no name, and so it cannot be left behind.
    let mut copy = copy.into_file();
    io::copy(input, &mut copy)?;
    // Version 1 says that there is no write-ahead log, which SQLite would look for by that name.
    copy.write_all_at(&[1, 1], FORMAT_VERSIONS_OFFSET)?;
    read(connection)
}

/// Returns the host and the GPUs that a database describes, without scanning its events.
pub fn identify_database(path: &Path) -> FileIdentity {
    let identify = || {
        let database = Database::new(open(path, "mode=ro")?)?;
        if is_nsight_export(&database) {
            nsys::session::identify(&database)
        } else {
            rocpd::runs::identify(&database)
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

fn is_nsight_export(database: &Database) -> bool {
    database.table(nsys::schema::STRINGS).exists()
}

fn read(connection: Connection) -> Result<ImportedFile, ReadError> {
    let database = Rc::new(Database::new(connection)?);
    if is_nsight_export(&database) {
        return nsys::export::read(&database);
    }
    let file = rocpd::traces::read(&database)?;
    if !file.traces.is_empty() {
        return Ok(file);
    }
    let unread = UNREAD_DATABASES.iter().find(|(table, _)| database.table(table).exists());
    Err(ReadError::NothingToRead(unread.map_or(UNKNOWN_DATABASE, |&(_, why)| why).to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Makes a database from a dump in `tests/data` with these changes, and identifies it.
    fn identity_of(dump: &str, changes: &str) -> FileIdentity {
        let dump = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data").join(dump);
        let dump = std::fs::read_to_string(dump).unwrap();
        let file = tempfile::NamedTempFile::new().unwrap();
        let statements = format!("PRAGMA synchronous = 0; {dump}; {changes}");
        Connection::open(file.path()).unwrap().execute_batch(&statements).unwrap();
        identify_database(file.path())
    }

    #[test]
    fn an_nsight_export_names_its_host_and_its_gpus() {
        let identity = identity_of("nsys/nodes.sql", "");
        assert_eq!(identity.host.as_deref(), Some("vm"));
        let uuid = 0x3d3afda1_4d87_0cee_3539_df5a1ee0e55c_u128.to_be_bytes();
        assert_eq!(identity.gpu_uuids, [uuid]);
    }

    #[test]
    fn a_rocpd_database_names_its_host_only_if_it_has_one() {
        assert_eq!(identity_of("rocpd.sql", "").host.as_deref(), Some("node-a"));
        assert_eq!(identity_of("rocpd.sql", "DELETE FROM rocpd_info_node_run").host, None);
    }
}
