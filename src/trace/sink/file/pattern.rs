//! Expands `%r`, `%p` and `%h` in the path of an output.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use crate::os::{process, rank};

/// Fills in this process's rank, pid and host.
pub fn expand(pattern: &Path) -> PathBuf {
    let mut path = Vec::new();
    let mut rest = pattern.as_os_str().as_bytes();
    while !rest.is_empty() {
        let (text, used) = match rest {
            [b'%', b'r', ..] => (rank().to_string().into_bytes(), 2),
            [b'%', b'p', ..] => (std::process::id().to_string().into_bytes(), 2),
            [b'%', b'h', ..] => (process::host_name().into_bytes(), 2),
            [b'%', b'%', ..] => (vec![b'%'], 2),
            _ => (vec![rest[0]], 1),
        };
        path.extend(text);
        rest = &rest[used..];
    }
    OsString::from_vec(path).into()
}

/// A worker with no rank of its own takes the one that it inherited, which tells the nodes apart.
fn rank() -> u32 {
    rank::of_this_process().or_else(rank::from_launcher).unwrap_or(0)
}
