//! The trace that a new recording replaces, kept until the run is known to have gone well.

use std::fs;
use std::path::{Path, PathBuf};

use crate::say;

#[derive(Default)]
pub struct Previous(Option<PathBuf>);

impl Previous {
    /// Moves any file at `path` aside, never over another.
    pub fn set_aside(path: &Path) -> Self {
        let suffixes = (1..).map(|number| {
            if number == 1 { "previous".to_owned() } else { format!("previous{number}") }
        });
        let mut names =
            suffixes.map(|suffix| PathBuf::from(format!("{}.{suffix}", path.display())));
        let aside = names.find(|name| fs::symlink_metadata(name).is_err());
        Self(aside.filter(|aside| path.is_file() && fs::rename(path, aside).is_ok()))
    }

    pub fn settle(self, succeeded: bool) {
        if let Some(path) = self.0
            && !(succeeded && fs::remove_file(&path).is_ok())
        {
            say!("the older trace of that name is kept as {}", path.display());
        }
    }
}
