//! The variables through which the command line talks to the injected library.

use std::env;
use std::hash::BuildHasher;
use std::path::PathBuf;

use rustc_hash::FxBuildHasher;

use super::settings::{Author, Settings};
use crate::os::per_process::PerProcess;
use crate::trace::activity::{Interval, Nanos};

/// This holds the settings for every session of the process.
pub const SETTINGS: &str = "GPUFETTO_SETTINGS";
/// This holds the path of the injected library. Any other copy of gpufetto in the process forwards
/// its calls to that library.
pub const LIBRARY: &str = "GPUFETTO_LIBRARY";
/// `gpufetto record` sets this private variable to a [`ParentRequest`], as
/// `START,END,SEGMENT,SOCKET`. The times are in the trace's clock, and `SEGMENT` may be empty.
pub const COLLECTOR: &str = "GPUFETTO_COLLECTOR";
/// `gpufetto record --system` sets this private variable to a word that tells the processes of its
/// own command from all others.
pub const COMMAND: &str = "GPUFETTO_COMMAND";

/// The settings that `record --attach` passed in. It cannot set [`SETTINGS`] in a running process.
static ATTACHED_WITH: PerProcess<String> = PerProcess::empty();

/// The session that `gpufetto record` asks of each process of the command that it starts.
#[derive(Clone, Debug)]
pub struct ParentRequest {
    /// The time to record, which `--delay` and `--duration` narrow.
    pub window: Interval,
    /// The length of the segments, if the recording is for a ring.
    pub segment_length: Option<Nanos>,
    /// The socket on which `record` collects the traces.
    pub socket: PathBuf,
}

impl ParentRequest {
    /// Returns the trace's id, which is the same for `record` and for all the processes of its
    /// command.
    pub fn trace(&self) -> u64 {
        FxBuildHasher.hash_one(&self.socket)
    }

    pub fn to_variable(&self) -> String {
        let segment = self.segment_length.map(|length| length.to_string()).unwrap_or_default();
        format!("{},{},{segment},{}", self.window.start, self.window.end, self.socket.display())
    }

    pub fn from_environment() -> Option<Self> {
        let variable = env::var(COLLECTOR).ok()?;
        let mut parts = variable.splitn(4, ',');
        let mut time = || parts.next()?.parse::<Nanos>().ok();
        let (window, segment_length) = (Interval::new(time()?, time()?), time());
        Some(Self { window, segment_length, socket: parts.next()?.into() })
    }
}

/// Returns the environment's settings, and a message for each one that is bad.
pub fn settings() -> (Settings, Vec<String>) {
    let text = env::var_os(SETTINGS).unwrap_or_default();
    let mut settings = Settings::default();
    let mut errors = settings.apply(&text.to_string_lossy(), Author::Owner);
    if let Some(text) = ATTACHED_WITH.get() {
        errors.extend(settings.apply(text, Author::Owner));
    }
    (settings, errors.iter().map(|error| format!("{SETTINGS} has a {error}")).collect())
}

/// Notes that `record --attach` loaded us, with these settings.
pub fn attach_with(settings: String) {
    ATTACHED_WITH.get_or_init(|| settings);
}

pub fn was_attached() -> bool {
    ATTACHED_WITH.get().is_some()
}

pub fn command() -> Option<String> {
    env::var(COMMAND).ok()
}

/// Returns whether the process runs under `gpufetto record`, `run` or `env`.
pub fn is_injected() -> bool {
    env::var_os(LIBRARY).is_some()
}

/// Returns whether this code is the injected library, rather than a copy that the program links.
pub fn is_the_injected_copy() -> bool {
    let ours = crate::os::library::file_of(is_injected as *const _)
        .and_then(|path| path.canonicalize().ok());
    ours.is_some() && ours == env::var_os(LIBRARY).and_then(|path| std::fs::canonicalize(path).ok())
}
