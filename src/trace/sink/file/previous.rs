//! The trace that a new recording replaces, kept until the run is known to have gone well.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use super::Output;
use crate::os;

#[derive(Default)]
pub struct Previous(Option<PathBuf>);

impl Previous {
    /// Moves the file that `output` will replace aside, never over another.
    pub fn set_aside(output: &Output) -> Self {
        let Some(older) = output.older() else { return Self(None) };
        let mut names = (1..).map(|number| {
            let mut name = older.file_name().unwrap_or_default().to_owned();
            name.push(if number == 1 { ".previous".into() } else { format!(".previous{number}") });
            output.path().with_file_name(name)
        });
        let aside = names.find(|name| fs::symlink_metadata(name).is_err());
        Self(aside.filter(|aside| fs::rename(older, aside).or_else(|_| copy(older, aside)).is_ok()))
    }

    pub fn settle(self, succeeded: bool) {
        if let Some(path) = self.0
            && !(succeeded && fs::remove_file(&path).is_ok())
        {
            os::warn(&format!("the older trace of that name is kept as {}", path.display()));
        }
    }
}

/// For a file that cannot be moved, such as a mounted one.
fn copy(from: &Path, to: &Path) -> io::Result<()> {
    let mut source = File::open(from)?;
    let mut copy = File::options().write(true).create_new(true).mode(0o600).open(to)?;
    io::copy(&mut source, &mut copy).map(drop).inspect_err(|_| drop(fs::remove_file(to)))
}
