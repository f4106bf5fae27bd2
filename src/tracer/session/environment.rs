//! The variables through which the command line talks to the injected library.

use std::env;
use std::hash::BuildHasher;
use std::path::PathBuf;

use rustc_hash::FxBuildHasher;

use super::settings::{Author, Settings};
use crate::os::per_process::PerProcess;
use crate::trace::activity::{Interval, Nanos};

/// Settings for every session of the process.
pub const SETTINGS: &str = "GPUFETTO_SETTINGS";
/// The injected library, to which any other copy of gpufetto in the process defers.
pub const LIBRARY: &str = "GPUFETTO_LIBRARY";
/// Private to `gpufetto record`: `START,END,SOCKET`, with the times in the trace's clock.
pub const COLLECTOR: &str = "GPUFETTO_COLLECTOR";
/// Private to `gpufetto record --system`: a word that tells its command's processes from others.
pub const COMMAND: &str = "GPUFETTO_COMMAND";

/// What `record --attach` brought in place of [`SETTINGS`], which it could not set.
static ATTACHED_WITH: PerProcess<String> = PerProcess::empty();

/// The recording that `gpufetto record` wants of this process.
#[derive(Clone, Debug)]
pub struct Assignment {
    pub window: Interval,
    pub socket: PathBuf,
}

impl Assignment {
    /// An id that is the same for `record` and for all the processes of its command.
    pub fn trace(&self) -> u64 {
        FxBuildHasher.hash_one(&self.socket)
    }

    pub fn to_variable(&self) -> String {
        format!("{},{},{}", self.window.start, self.window.end, self.socket.display())
    }

    pub fn from_environment() -> Option<Self> {
        let variable = env::var(COLLECTOR).ok()?;
        let mut parts = variable.splitn(3, ',');
        let mut time = || parts.next()?.parse::<Nanos>().ok();
        Some(Self { window: Interval::new(time()?, time()?), socket: parts.next()?.into() })
    }
}

/// The environment's settings, and what was wrong with them.
pub fn settings() -> (Settings, Vec<String>) {
    let text = env::var_os(SETTINGS).unwrap_or_default();
    let mut settings = Settings::default();
    let mut errors = settings.apply(&text.to_string_lossy(), Author::Owner);
    errors.extend(ATTACHED_WITH.get().into_iter().flat_map(|it| settings.apply(it, Author::Owner)));
    (settings, errors.iter().map(|error| format!("{SETTINGS} has a {error}")).collect())
}

pub fn attach_with(settings: String) {
    ATTACHED_WITH.get_or_init(|| settings);
}

pub fn was_attached() -> bool {
    ATTACHED_WITH.get().is_some()
}

pub fn command() -> Option<String> {
    env::var(COMMAND).ok()
}

/// Whether the process runs under `gpufetto record`, `run` or `env`.
pub fn is_injected() -> bool {
    env::var_os(LIBRARY).is_some()
}

/// Whether it does, and this code is that library rather than one that the program links.
pub fn is_the_injected_copy() -> bool {
    let ours = crate::os::library::file_of(is_injected as *const _)
        .and_then(|path| path.canonicalize().ok());
    ours.is_some() && ours == env::var_os(LIBRARY).and_then(|path| std::fs::canonicalize(path).ok())
}
