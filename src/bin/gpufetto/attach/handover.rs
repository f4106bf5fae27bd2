//! Gives the library to the stub's thread, in a file in that process's memory, which needs no
//! folder that both of us can see.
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
use gpufetto::internal::os;

use crate::process::Process;
use crate::shared_library::EMBEDDED;

/// Eight bytes, which the token's eight follow in the file's name.
pub const FILE_PREFIX: &str = "gpufetto";
/// One page, so that it is written all at once.
pub const REQUEST_BYTES: usize = 4096;
pub const ENTRY_AT: usize = 64;
pub const SETTINGS_AT: usize = 128;
const ENTRY: &str = "gpufetto_internal_attach";

const START_WAIT: Duration = Duration::from_secs(5);
/// The program may be loading a large library itself.
const LOAD_WAIT: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(2);

pub struct Handover<'a> {
    process: &'a Process,
    settings: String,
    token: [u8; 8],
}

impl<'a> Handover<'a> {
    pub fn new(process: &'a Process, settings: String) -> Result<Self> {
        ensure!(settings.len() < REQUEST_BYTES - SETTINGS_AT, "the settings are too long");
        let is_filled = |file: PathBuf| fs::metadata(file).is_ok_and(|it| it.len() > 0);
        ensure!(!files_of(process, "").any(is_filled), "an earlier --attach is still loading");
        let token = os::random().to_le_bytes().map(|byte| b'a' + byte % 26);
        Ok(Self { process, settings, token })
    }

    pub fn token(&self) -> u64 {
        u64::from_le_bytes(self.token)
    }

    pub fn request_offset(&self) -> u64 {
        EMBEDDED.len().next_multiple_of(REQUEST_BYTES) as u64
    }

    /// Returns once the library has started.
    pub fn complete(&self) -> Result<()> {
        let token = String::from_utf8_lossy(&self.token);
        let path = self.poll(START_WAIT, || files_of(self.process, &token).next())?;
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

    fn fill(&self, path: PathBuf) -> io::Result<File> {
        let file = File::options().read(true).write(true).open(&path)?;
        // The loader knows libraries by their paths. With the usual spelling, the program would
        // get ours in place of one that it loads from the same descriptor later.
        let own_path =
            PathBuf::from("/proc/thread-self/./fd").join(path.file_name().unwrap_or_default());
        let mut request = own_path.into_os_string().into_encoded_bytes();
        for (text, end) in [("", ENTRY_AT), (ENTRY, SETTINGS_AT), (&self.settings, REQUEST_BYTES)] {
            request.extend(text.as_bytes());
            request.resize(end, 0);
        }
        file.write_all_at(EMBEDDED, 0)?;
        file.write_all_at(&request, self.request_offset())?;
        Ok(file)
    }

    fn poll<T>(&self, patience: Duration, look: impl Fn() -> Option<T>) -> Result<Option<T>> {
        let deadline = Instant::now() + patience;
        loop {
            let found = look();
            if found.is_some() || Instant::now() >= deadline {
                return Ok(found);
            }
            ensure!(self.process.is_running(), "it has ended");
            thread::sleep(POLL);
        }
    }
}

/// The descriptors of the stub's files whose tokens start with `token`.
fn files_of(process: &Process, token: &str) -> impl Iterator<Item = PathBuf> + use<> {
    let name = format!("/memfd:{FILE_PREFIX}{token}");
    let descriptors = fs::read_dir(process.path("fd")).into_iter().flatten().flatten();
    descriptors.map(|entry| entry.path()).filter(move |descriptor| {
        fs::read_link(descriptor).is_ok_and(|file| file.to_string_lossy().starts_with(&name))
    })
}
