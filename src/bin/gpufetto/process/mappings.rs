//! Reads the memory mappings of a process from `/proc/PID/maps`.

use std::io;
use std::ops::Range;

use super::OsProcess;

/// One line of `/proc/PID/maps`: a range of addresses, and what is mapped there.
pub struct Mapping {
    pub addresses: Range<u64>,
    /// The permissions as the kernel prints them, such as `r-xp`.
    pub permissions: String,
    pub offset: u64,
    /// The device and the inode of the mapped file. The inode is 0 if there is no file.
    pub file: (String, u64),
    /// The file's path. It is empty for anonymous memory, and a name such as `[stack]` for the
    /// kernel's special mappings.
    pub path: String,
}

impl OsProcess {
    pub fn mappings(&self) -> io::Result<Vec<Mapping>> {
        Ok(self.text("maps")?.lines().filter_map(Mapping::parse).collect())
    }
}

impl Mapping {
    fn parse(line: &str) -> Option<Self> {
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let mut fields = line.splitn(6, ' ');
        let (start, end) = fields.next()?.split_once('-')?;
        Some(Self {
            addresses: hex(start)?..hex(end)?,
            permissions: fields.next()?.to_owned(),
            offset: hex(fields.next()?)?,
            file: (fields.next()?.to_owned(), fields.next()?.parse().ok()?),
            path: fields.next().unwrap_or_default().trim_start().to_owned(),
        })
    }

    pub fn file_name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }
}
