//! The interface through which the command line deals with each vendor. A vendor sets the variables
//! that make its runtime load our library, and runs its own checks for `gpufetto doctor`.

use std::env;
use std::path::{Path, PathBuf};

use super::{cuda, rocm, xpu};
use crate::os::library;

pub const VENDORS: [&Vendor; 3] = [&cuda::VENDOR, &rocm::VENDOR, &xpu::VENDOR];

/// A maker of GPUs, as the command line sees it. Each of its two functions is given the value of
/// the setting `library_setting`, if the user has set it.
pub struct Vendor {
    /// The vendor's name, spelled as in `os::pci`.
    pub name: &'static str,
    /// The key of the setting that names the vendor's tracing library.
    pub library_setting: &'static str,
    /// Sets the variables for a program. They must be harmless on any machine, so a variable that
    /// needs a missing library is not set. If the vendor's runtime is installed but cannot be
    /// traced, the error says what to install.
    pub inject: fn(&mut Injection, Option<&Path>) -> Result<(), String>,
    /// Runs the checks of `gpufetto doctor`. If they all pass, programs can be recorded.
    pub run_checks: fn(Option<&Path>) -> Vec<DoctorCheck>,
}

/// One check of `gpufetto doctor`: the name of a requirement, and then either a description of what
/// was found or advice on how to get it.
pub type DoctorCheck = (&'static str, Result<String, String>);

/// A function that makes a private folder, which holds only a symbolic link from each name to its
/// file.
pub type FolderOfLinks = fn(&[(&str, PathBuf)]) -> Result<PathBuf, String>;

/// The environment of a program that is about to be started.
pub struct Injection {
    /// The path of `libgpufetto.so`.
    pub library: String,
    /// The path of the library that intercepts Level Zero's start. Only builds for x86-64 with
    /// glibc have one.
    pub interposer: Option<String>,
    /// The program's executable. It is `None` if the variables are for a whole shell.
    pub program: Option<PathBuf>,
    pub link: FolderOfLinks,
    pub variables: Vec<(&'static str, String)>,
    /// Messages for the user about other tools whose variables conflict with ours.
    pub warnings: Vec<String>,
}

impl Injection {
    pub fn set(&mut self, name: &'static str, value: String) {
        self.variables.retain(|&(other, _)| other != name);
        self.variables.push((name, value));
    }

    /// Returns the value that the program would get so far, which is empty if the variable is
    /// unset.
    pub fn get(&self, name: &str) -> String {
        match self.variables.iter().find(|&&(other, _)| other == name) {
            Some((_, value)) => value.clone(),
            None => env::var(name).unwrap_or_default(),
        }
    }

    /// Puts our library in a variable that has room for one tool, and warns if it named another.
    pub fn set_as_only_tool(&mut self, name: &'static str) {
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
        // Empty entries are kept. They stand for the current folder, which the program may rely on.
        let mut entries = if list.is_empty() { Vec::new() } else { list.split(':').collect() };
        entries.retain(|&other| !is_replaced(other));
        entries.push(entry);
        self.set(name, entries.join(":"));
    }

    /// Makes every process load `libgpufetto.so` as it starts.
    pub fn preload(&mut self) {
        self.append("LD_PRELOAD", &self.library.clone());
        // AddressSanitizer aborts a program if any library is loaded before its own, in case that
        // library replaces `malloc`. Ours do not, so the check is switched off.
        self.append("ASAN_OPTIONS", "verify_asan_link_order=0");
    }
}

fn is_ours(path: &str) -> bool {
    library::is_named(Path::new(path), "libgpufetto")
}

/// Returns a library's path with its links resolved, since the real file's name has the full
/// version.
pub fn with_version(path: &Path) -> String {
    path.canonicalize().as_deref().unwrap_or(path).display().to_string()
}
