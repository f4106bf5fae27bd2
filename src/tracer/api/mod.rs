//! The Rust API: recordings, ranges, marks, counters and triggers.

pub mod abi;
pub mod accelerator;
mod handlers;
#[cfg(feature = "tracing")]
pub mod layer;

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use abi::{AbiSlice, ApiRequest, ProgramEvent, table};

/// Why a recording could not be started or finished. Its text names the cause.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

/// Starts recording this process's GPU work and ranges to the file at `path`.
///
/// CUDA may already be running. `settings` are `KEY=VALUE` pairs separated by
/// spaces, as in `"layout=track-event"`; `""` gives the defaults.
///
/// In `path`, `%r` is the rank, `%p` the pid, `%h` the host and `%%` a percent sign. If the trace
/// cannot have that name, for example because another recording has it, it is saved under another
/// name, which is printed on standard error.
///
/// # Errors
/// Fails if a setting is bad or the file cannot be created. An older file at `path` is then
/// untouched.
pub fn record(path: impl AsRef<Path>, settings: &str) -> Result<Recording, Error> {
    let path = AbiSlice::new(path.as_ref().as_os_str().as_bytes());
    let handle =
        table().request(&ApiRequest::Record { path, settings: text(settings) }).map_err(Error)?;
    Ok(Recording { handle, pid: std::process::id() })
}

/// Makes this process a dormant data source of `traced`, which sessions then start and stop.
///
/// It is fine if `traced` is not running yet. `settings` are the defaults for
/// those sessions. Calls after the first change nothing.
///
/// # Errors
/// Fails if a setting is bad.
pub fn register(settings: &str) -> Result<(), Error> {
    table().request(&ApiRequest::Register { settings: text(settings) }).map(drop).map_err(Error)
}

/// A recording to a file, which ends when this is finished or dropped.
#[derive(Debug)]
#[must_use = "the recording ends when this is dropped"]
pub struct Recording {
    handle: u64,
    pid: u32,
}

impl Recording {
    /// Ends the recording, and waits until the file is complete.
    ///
    /// # Errors
    /// Fails if the file could not be written in full. The part that was written still opens.
    pub fn finish(self) -> Result<(), Error> {
        ManuallyDrop::new(self).end()
    }

    fn end(&self) -> Result<(), Error> {
        // A forked child has a copy of this value, but the recording belongs to its parent.
        if self.pid != std::process::id() {
            return Ok(());
        }
        table().request(&ApiRequest::Finish { handle: self.handle }).map(drop).map_err(Error)
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        if let Err(error) = self.end() {
            crate::os::warn(&error.0);
        }
    }
}

/// Returns whether any session is recording. Use it to skip making names that nobody would see.
#[inline]
pub fn is_recording() -> bool {
    (table().is_recording)()
}

/// Begins a range on this thread. It is also drawn on the GPU, over the work launched inside it.
#[inline]
pub fn range(name: &str) -> Range {
    emit(&ProgramEvent::Push { name: text(name), fields: AbiSlice::EMPTY });
    Range(PhantomData)
}

/// A range, which ends when this is dropped. Ranges nest, so drop the inner one first.
#[derive(Debug)]
#[must_use = "the range ends when this is dropped"]
pub struct Range(PhantomData<*const ()>);

impl Drop for Range {
    #[inline]
    fn drop(&mut self) {
        emit(&ProgramEvent::Pop);
    }
}

/// Adds an instant called `name` to this thread's track.
#[inline]
pub fn mark(name: &str) {
    emit(&ProgramEvent::Mark { name: text(name), fields: AbiSlice::EMPTY });
}

/// Sets the process's counter track called `name`.
#[inline]
pub fn counter(name: &str, value: f64) {
    emit(&ProgramEvent::Counter { name: text(name), value });
}

/// Has `record --last` save, and fires a trigger in the `traced` sessions that wait for `name`.
///
/// The second needs [`register`], or `gpufetto run`.
pub fn trigger(name: &str) {
    emit(&ProgramEvent::Trigger { name: text(name) });
}

/// Passes `event` to the copy of gpufetto that traces this process.
#[inline]
pub fn emit(event: &ProgramEvent<'_>) {
    (table().event)(event);
}

#[inline]
fn text(text: &str) -> AbiSlice<'_> {
    AbiSlice::new(text.as_bytes())
}
