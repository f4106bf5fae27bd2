//! Keeps the trace that a new recording replaces, until the new run is known to have gone well.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use super::OutputFile;
use crate::os;

/// The path to which the older trace was moved, if there was one.
#[derive(Default)]
pub struct PreviousTrace(Option<PathBuf>);

impl PreviousTrace {
    /// Moves the file that `output` will replace to `FILE.previous`. If that name is taken, it uses
    /// the first free one of `FILE.previous2` and so on.
    pub fn set_aside(output: &OutputFile) -> Self {
        let Some(older) = output.older() else { return Self(None) };
        let mut names = (1..).map(|number| {
            let mut name = older.file_name().unwrap_or_default().to_owned();
            name.push(if number == 1 { ".previous".into() } else { format!(".previous{number}") });
            output.path().with_file_name(name)
        });
        if let Some(aside) = names.find(|name| fs::symlink_metadata(name).is_err())
            && fs::rename(older, &aside).or_else(|_| copy(older, &aside)).is_ok()
        {
            return Self(Some(aside));
        }
        Self(None)
    }

    /// Deletes the older trace if the new run `succeeded`, and otherwise tells the user where it
    /// is.
    pub fn delete_or_keep(self, succeeded: bool) {
        if let Some(path) = self.0
            && !(succeeded && fs::remove_file(&path).is_ok())
        {
            os::warn(&format!("the older trace of that name is kept as {}", path.display()));
        }
    }
}

/// Copies a file that cannot be moved, such as a mount point. A failure leaves no partial copy.
fn copy(from: &Path, to: &Path) -> io::Result<()> {
    let mut source = File::open(from)?;
    let mut copy = File::options().write(true).create_new(true).mode(0o600).open(to)?;
    if let Err(error) = io::copy(&mut source, &mut copy) {
        let _ = fs::remove_file(to);
        return Err(error);
    }
    Ok(())
}
