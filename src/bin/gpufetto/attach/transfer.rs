//! Passes the library to the loader thread that the stub has started.
//!
//! The library travels in a memfd that the thread creates, so the two processes need no folder that
//! both can see. We write the library and the request, and the thread appends the answer:
//!
//! ```text
//! | the library | request: path, entry point, settings | answer: the loader's error, or "" |
//! ```

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Context, Result, bail, ensure};
use gpufetto::command_line::os;

use crate::process::OsProcess;
use crate::shared_library::EMBEDDED_LIBRARY;

/// The memfd's name is these eight bytes, followed by the eight bytes of the token.
pub const FILE_PREFIX: &str = "gpufetto";
/// The request fills one page, so the loader thread sees either all of it or none.
pub const REQUEST_BYTES: usize = 4096;
/// The offset in the request of the name of the function to call. The path comes before it.
pub const ENTRY_AT: usize = 64;
/// The offset in the request of the settings, which are that function's argument.
pub const SETTINGS_AT: usize = 128;
const ENTRY: &str = "gpufetto_internal_attach";

const START_WAIT: Duration = Duration::from_secs(5);
/// Loading can take long, because the program may be loading a large library of its own.
const LOAD_WAIT: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(2);

/// One attempt to pass the library to a process.
pub struct LibraryTransfer<'a> {
    process: &'a OsProcess,
    settings: String,
    /// Random letters in the memfd's name, which tell it from that of an earlier attempt.
    token: [u8; 8],
}

impl<'a> LibraryTransfer<'a> {
    pub fn new(process: &'a OsProcess, settings: String) -> Result<Self> {
        ensure!(settings.len() < REQUEST_BYTES - SETTINGS_AT, "the settings are too long");
        let is_filled = |file: PathBuf| fs::metadata(file).is_ok_and(|memfd| memfd.len() > 0);
        ensure!(!memfds_of(process, "").any(is_filled), "an earlier --attach is still loading");
        let token = os::random().to_le_bytes().map(|byte| b'a' + byte % 26);
        Ok(Self { process, settings, token })
    }

    pub fn token(&self) -> u64 {
        u64::from_le_bytes(self.token)
    }

    /// Returns where in the file the request starts: at the first page after the library.
    pub fn request_offset(&self) -> u64 {
        EMBEDDED_LIBRARY.len().next_multiple_of(REQUEST_BYTES) as u64
    }

    /// Waits for the loader thread's memfd, fills it, and returns once the library has started.
    pub fn complete(&self) -> Result<()> {
        let token = String::from_utf8_lossy(&self.token);
        let path = self.poll(START_WAIT, || memfds_of(self.process, &token).next())?;
        let path = path.context("it could not start a thread, or open one more file")?;
        let file = self.fill(path).context("cannot hand it the library")?;
        let answer = self.poll(LOAD_WAIT, || {
            let mut answer = [0; 1024];
            let offset = self.request_offset() + REQUEST_BYTES as u64;
            let length = file.read_at(&mut answer, offset).ok()?.checked_sub(1)?;
            Some(String::from_utf8_lossy(&answer[..length]).into_owned())
        })?;
        match answer.as_deref() {
            Some("") => Ok(()),
            Some(error) => bail!("it cannot load the library: {error}"),
            None => bail!("its dynamic loader is busy; it becomes dormant once that is free"),
        }
    }

    /// Writes the library and the request into the memfd at `path`.
    fn fill(&self, path: PathBuf) -> io::Result<File> {
        let file = File::options().read(true).write(true).open(&path)?;
        // The dynamic loader identifies libraries by their paths. If we used the usual spelling, a
        // program that later loaded a library from the same descriptor would get ours instead.
        let own_path =
            PathBuf::from("/proc/thread-self/./fd").join(path.file_name().unwrap_or_default());
        let mut request = own_path.into_os_string().into_encoded_bytes();
        for (text, end) in [("", ENTRY_AT), (ENTRY, SETTINGS_AT), (&self.settings, REQUEST_BYTES)] {
            request.extend(text.as_bytes());
            request.resize(end, 0);
        }
        file.write_all_at(EMBEDDED_LIBRARY, 0)?;
        file.write_all_at(&request, self.request_offset())?;
        Ok(file)
    }

    /// Calls `find` until it returns something, or `timeout` has passed. Fails if the process ends.
    fn poll<T>(&self, timeout: Duration, find: impl Fn() -> Option<T>) -> Result<Option<T>> {
        let deadline = Instant::now() + timeout;
        loop {
            let found = find();
            if found.is_some() || Instant::now() >= deadline {
                return Ok(found);
            }
            ensure!(self.process.is_running(), "it has ended");
            thread::sleep(POLL);
        }
    }
}

/// Returns the paths in `/proc` of the stub's memfds whose tokens start with `token`.
fn memfds_of(process: &OsProcess, token: &str) -> impl Iterator<Item = PathBuf> + use<> {
    let name = format!("/memfd:{FILE_PREFIX}{token}");
    let descriptors = fs::read_dir(process.path("fd")).into_iter().flatten().flatten();
    descriptors.map(|entry| entry.path()).filter(move |descriptor| {
        fs::read_link(descriptor).is_ok_and(|file| file.to_string_lossy().starts_with(&name))
    })
}
