//! A process's address space.

use std::io;
use std::ops::Range;

use super::Process;

pub struct Mapping {
    pub addresses: Range<u64>,
    /// As in `r-xp`.
    pub permissions: String,
    pub offset: u64,
    /// The device and the inode.
    pub file: (String, u64),
    /// Empty for plain memory, and in brackets for the kernel's own kinds.
    pub path: String,
}

impl Process {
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
