//! What the command line knows of each vendor: how its runtime is made to load us, and what
//! `doctor` says of it.

use std::env;
use std::path::{Path, PathBuf};

use super::{cuda, rocm, xpu};
use crate::os::library;

pub const VENDORS: [&Vendor; 3] = [&cuda::VENDOR, &rocm::VENDOR, &xpu::VENDOR];

/// Both functions get the value of `library_setting`.
pub struct Vendor {
    /// As `os::pci` has it.
    pub name: &'static str,
    /// The key of the setting that names the vendor's tracing library.
    pub library_setting: &'static str,
    /// Sets the variables for a program. They must do no harm on any machine, so none is set that
    /// needs a library which is missing. If the vendor's runtime is here, the error says what to
    /// install.
    pub inject: fn(&mut Injection, Option<&Path>) -> Result<(), String>,
    /// If every finding is good, a program is recorded.
    pub examine: fn(Option<&Path>) -> Vec<Finding>,
}

/// What was looked for, and what was found or how to get it.
pub type Finding = (&'static str, Result<String, String>);

/// Makes a private folder with nothing but a link of each name to its file.
pub type FolderOfLinks = fn(&[(&str, PathBuf)]) -> Result<PathBuf, String>;

/// The environment of a program that is about to be started.
pub struct Injection {
    /// Our shared library.
    pub library: String,
    /// The path of the library that intercepts Level Zero's start. Only builds for x86-64 with
    /// glibc have one.
    pub interposer: Option<String>,
    /// The executable, unless the variables are for a whole shell.
    pub program: Option<PathBuf>,
    pub link: FolderOfLinks,
    pub variables: Vec<(&'static str, String)>,
    /// For the user, about other tools that we push aside.
    pub warnings: Vec<String>,
}

impl Injection {
    pub fn set(&mut self, name: &'static str, value: String) {
        self.variables.retain(|&(other, _)| other != name);
        self.variables.push((name, value));
    }

    /// What the program would get as things stand. Empty if the variable is not set.
    pub fn get(&self, name: &str) -> String {
        match self.variables.iter().find(|&&(other, _)| other == name) {
            Some((_, value)) => value.clone(),
            None => env::var(name).unwrap_or_default(),
        }
    }

    /// Puts our library in a variable that has room for one tool.
    pub fn claim(&mut self, name: &'static str) {
        let other = self.get(name);
        if !other.is_empty() && !is_ours(&other) {
            let warning =
                format!("{name} had {other}, which is left out: only one tool can be there");
            self.warnings.push(warning);
        }
        self.set(name, self.library.clone());
    }

    /// Moves `entry` to the end of a colon-separated list. If it is one of our libraries, it
    /// replaces any other copy of that library, such as one from an earlier release.
    pub fn append(&mut self, name: &'static str, entry: &str) {
        let list = self.get(name);
        let has_same_name = |other| Path::new(other).file_name() == Path::new(entry).file_name();
        let is_replaced = |other| other == entry || is_ours(entry) && has_same_name(other);
        // An empty entry stands for the current folder, which the program may rely on.
        let mut entries = Vec::from_iter(list.split(':').filter(|_| !list.is_empty()));
        entries.retain(|&other| !is_replaced(other));
        entries.push(entry);
        self.set(name, entries.join(":"));
    }

    /// Has every process load our library as it starts.
    pub fn preload(&mut self) {
        self.append("LD_PRELOAD", &self.library.clone());
        // AddressSanitizer stops a program with any library ahead of it, in case that replaces
        // `malloc`. Ours does not.
        self.append("ASAN_OPTIONS", "verify_asan_link_order=0");
    }
}

fn is_ours(path: &str) -> bool {
    library::is_named(Path::new(path), "libgpufetto")
}

/// A library's real file has its whole version in its name.
pub fn with_version(path: &Path) -> String {
    path.canonicalize().as_deref().unwrap_or(path).display().to_string()
}
