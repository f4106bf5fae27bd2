//! Writes the files of `report`. They name the job's code as a trace does, so they are as private.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result};

const OWNER_ONLY: u32 = 0o600;

/// Writes a file that only its owner can read. A device or a pipe keeps its mode.
pub fn write_private(path: &Path, text: &str) -> Result<()> {
    let is_replaced = fs::metadata(path).is_ok_and(|older| older.is_file());
    let mut file =
        File::options().write(true).create(true).truncate(false).mode(OWNER_ONLY).open(path)?;
    if is_replaced {
        file.set_permissions(Permissions::from_mode(OWNER_ONLY))
            .context("the older file cannot be made private, so delete it first")?;
        file.set_len(0)?;
    }
    Ok(file.write_all(text.as_bytes())?)
}
