//! Opens the file that a trace goes to, and gives it its name.
//!
//! A trace is first *staged*: it is written under a private name, so that an older file is safe
//! until there is something to replace it with. *Publishing* then renames it. If the trace cannot
//! have the name that the user asked for, it gets a numbered one, so it is never lost.
//! `docs/recording.md` lists the cases.

use std::fs::{self, File};
use std::io::{self, IsTerminal};
use std::os::fd::BorrowedFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use rustix::stdio::{stderr, stdout};

use super::locked_file::{self, LockedFile};
use crate::os;
use crate::os::log::log;

/// The open file or stream that a trace is written to, and the name that it is to get.
pub struct OutputFile {
    file: LockedFile,
    /// This is true while `file` is the one without a name that [`Self::hide`] made.
    is_hidden: bool,
    /// The permissions that the trace is to have.
    mode: u32,
    /// The path as the user spelled it, for messages.
    given_path: PathBuf,
    /// The same path, made absolute and with symbolic links followed.
    wanted_path: PathBuf,
    /// Where `file` was last seen.
    current_path: PathBuf,
    state: OutputState,
}

enum OutputState {
    /// The output is a pipe, a device or standard output, which is written directly.
    Stream,
    /// The file has a private name, or none.
    Staged {
        /// The only file that publishing may replace: the one that was at the wanted path, and
        /// that no other recording held, when this recording began.
        older: Option<LockedFile>,
    },
    /// The file has the wanted name, or a numbered one because another recording holds that name.
    Published,
    /// An error kept the file from getting the wanted name.
    Misplaced,
}

impl OutputFile {
    /// Opens an output for a trace that is to end up at `given_path` with the permissions `mode`.
    /// A regular file that is there already is not changed yet.
    pub fn create(given_path: &Path, mode: u32) -> io::Result<Self> {
        if leads_to(stderr(), given_path) {
            return Err(io::Error::other("it is standard error, so messages would be mixed in"));
        }
        let wanted_path =
            fs::canonicalize(given_path).or_else(|_| std::path::absolute(given_path))?;
        // Opening for writing also refuses a folder, and a file that its owner made read-only.
        let (file, current_path, state) = match File::options().write(true).open(&wanted_path) {
            Ok(existing) if is_stdout(given_path) || !existing.metadata()?.is_file() => {
                (open_stream(existing, mode)?, wanted_path.clone(), OutputState::Stream)
            }
            Ok(older) => {
                let (file, path) = stage_anywhere(&wanted_path, mode)?;
                (file, path, OutputState::Staged { older: LockedFile::new(older).ok() })
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let (file, path) = stage_beside(&wanted_path, mode)?;
                (file, path, OutputState::Staged { older: None })
            }
            Err(error) => return Err(error),
        };
        log!(DEBUG, "opened a file for the trace", path = current_path, wanted = wanted_path);
        Ok(Self {
            file,
            is_hidden: false,
            mode,
            given_path: given_path.to_owned(),
            wanted_path,
            current_path,
            state,
        })
    }

    pub fn fd(&self) -> io::Result<BorrowedFd<'_>> {
        self.file.fd()
    }

    /// Returns where the file was last seen.
    pub fn path(&self) -> &Path {
        &self.current_path
    }

    /// Returns what to call the trace in a message.
    pub fn name(&self) -> &Path {
        if self.is_staged() || self.current_path == self.wanted_path {
            &self.given_path
        } else {
            &self.current_path
        }
    }

    /// Returns the path of the older file that publishing would replace, if there is one.
    pub fn older(&self) -> Option<&Path> {
        match &self.state {
            OutputState::Staged { older: Some(older) } if older.is_at(&self.wanted_path) => {
                Some(&self.wanted_path)
            }
            _ => None,
        }
    }

    pub fn is_staged(&self) -> bool {
        matches!(self.state, OutputState::Staged { .. })
    }

    /// Returns whether an error kept the trace from getting the wanted name.
    pub fn is_misplaced(&self) -> bool {
        matches!(self.state, OutputState::Misplaced)
    }

    /// Swaps the staged file for one without a name, so that a process that is killed before it
    /// publishes leaves nothing behind. Call it before the first write. It does nothing on a file
    /// system that has no such files.
    pub fn hide(&mut self) {
        if self.is_staged()
            && let Some(folder) = self.current_path.parent()
            && let Ok(unnamed) = LockedFile::create_unnamed(folder)
            && fs::remove_file(&self.current_path).is_ok()
        {
            unnamed.set_mode(self.mode);
            self.file = unnamed;
            self.is_hidden = true;
        }
    }

    /// Gives the trace the wanted name, or else another one and a warning that says which.
    ///
    /// Call it again at the end of a recording, to put back a trace that was deleted meanwhile.
    /// An error means that the trace has no name at all.
    pub fn publish(&mut self) -> io::Result<()> {
        self.locate()?;
        if let Err(error) = self.rename().or_else(|error| self.overwrite_older(error)) {
            self.take_numbered_name(OutputState::Misplaced, &error.to_string());
        }
        Ok(())
    }

    /// Publishes the trace without replacing an older file. If there is one, the trace gets a
    /// numbered name and a warning that says `why`.
    pub fn publish_beside_older(&mut self, why: &str) -> io::Result<()> {
        // A link replaces nothing, and no kill can come between its making and its naming.
        if self.is_hidden && self.file.link(&self.wanted_path).is_ok() {
            (self.is_hidden, self.state) = (false, OutputState::Published);
            self.current_path = self.wanted_path.clone();
        }
        self.locate()?;
        if self.older().is_some() {
            self.take_numbered_name(OutputState::Published, why);
        }
        self.publish()
    }

    /// Publishes the trace if a rename can do that. This copies nothing, so it is safe while
    /// another process writes to the file.
    pub fn rename(&mut self) -> io::Result<()> {
        if !self.is_staged() {
            return Ok(());
        }
        let wanted = &self.wanted_path;
        if self.older().is_none() {
            if wanted.is_symlink() && !wanted.exists() {
                fs::remove_file(wanted)?;
            }
            // A rename replaces whatever is there, so an empty file reserves the name first.
            match LockedFile::create(wanted) {
                Ok(reserved) => self.state = OutputState::Staged { older: Some(reserved) },
                Err(_) if wanted.is_dir() => return Err(Errno::ISDIR.into()),
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                    self.take_numbered_name(OutputState::Published, locked_file::HELD_BY_ANOTHER);
                    return Ok(());
                }
                Err(error) => return Err(error),
            }
        }
        fs::rename(&self.current_path, wanted)?;
        log!(DEBUG, "the trace has its name", path = wanted);
        self.current_path = wanted.clone();
        self.state = OutputState::Published;
        Ok(())
    }

    /// Makes sure that the file has a path, and returns it.
    ///
    /// A hidden file gets its private name back, and a file that was moved is followed. A file that
    /// was deleted, as by a program that clears its output folder, is copied to a new staged file.
    pub fn locate(&mut self) -> io::Result<&Path> {
        if std::mem::take(&mut self.is_hidden) {
            // If this fails, as when the folder is gone, the file counts as deleted below.
            let _ = self.file.link(&self.current_path);
        }
        if matches!(self.state, OutputState::Stream) || self.file.is_at(&self.current_path) {
            return Ok(&self.current_path);
        }
        if let Some(moved_to) = self.file.find() {
            self.current_path = moved_to;
            return Ok(&self.current_path);
        }
        let (copy, path) = stage_anywhere(&self.wanted_path, self.mode)?;
        if let Err(error) = copy.copy_from(&self.file) {
            let _ = fs::remove_file(&path);
            return Err(error);
        }
        self.file = copy;
        self.current_path = path;
        if !self.is_staged() {
            self.state = OutputState::Staged { older: None };
        }
        Ok(&self.current_path)
    }

    /// Copies the trace into the older file, and writes to that file from then on. This is for a
    /// file that can be written but not replaced, because it is a mount point or its folder is
    /// read-only. Returns `rename_error` if there is no older file.
    fn overwrite_older(&mut self, rename_error: io::Error) -> io::Result<()> {
        let OutputState::Staged { older } = &mut self.state else { return Err(rename_error) };
        let Some(older) = older.take_if(|older| older.is_at(&self.wanted_path)) else {
            return Err(rename_error);
        };
        older.set_mode(self.mode);
        older.copy_from(&self.file)?;
        // If this fails, the only harm is a spare copy.
        let _ = fs::remove_file(&self.current_path);
        self.file = older;
        self.current_path = self.wanted_path.clone();
        self.state = OutputState::Published;
        Ok(())
    }

    /// Renames the file to the first free name of `NAME.2.pftrace`, `NAME.3.pftrace` and so on, and
    /// tells the user why. If that fails too, the file keeps its private name.
    fn take_numbered_name(&mut self, new_state: OutputState, why: &str) {
        for number in 2_u64.. {
            let mut name = self.wanted_path.file_stem().unwrap_or_default().to_owned();
            name.push(format!(".{number}"));
            if let Some(extension) = self.wanted_path.extension() {
                name.push(".");
                name.push(extension);
            }
            let numbered = self.current_path.with_file_name(name);
            match LockedFile::create(&numbered) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => continue,
                Err(_) => {}
                Ok(_reserved) => match fs::rename(&self.current_path, &numbered) {
                    Ok(()) => self.current_path = numbered,
                    Err(_) => drop(fs::remove_file(numbered)),
                },
            }
            break;
        }
        self.state = new_state;
        let (given, kept) = (self.given_path.display(), self.current_path.display());
        os::warn(&format!("cannot write {given}: {why}; this trace is kept as {kept}"));
    }
}

impl Drop for OutputFile {
    /// Deletes a trace that was never published.
    fn drop(&mut self) {
        if self.is_staged() {
            let _ = fs::remove_file(&self.current_path);
        }
    }
}

/// Returns whether writing to `path` would write to this process's standard output.
pub fn is_stdout(path: &Path) -> bool {
    leads_to(stdout(), path)
}

/// Returns whether what is written to `path` would be mixed with what is written to `stream`.
fn leads_to(stream: BorrowedFd<'_>, path: &Path) -> bool {
    let dev_tty = rustix::fs::makedev(5, 0);
    match fs::metadata(path) {
        // Of the devices, only a terminal mixes what it gets. `/dev/null` does not.
        Ok(device) if device.file_type().is_char_device() => {
            stream.is_terminal() && (device.rdev() == dev_tty || locked_file::is_at(stream, path))
        }
        _ => locked_file::is_at(stream, path),
    }
}

/// Prepares an output that is written directly. It is a regular file only if standard output has
/// been redirected to one.
fn open_stream(stream: File, mode: u32) -> io::Result<LockedFile> {
    let metadata = stream.metadata()?;
    if metadata.is_file() && metadata.len() > 0 {
        return Err(io::Error::other("it is standard output, which has other data in it"));
    }
    let stream = LockedFile::new(stream)?;
    if metadata.is_file() {
        stream.set_mode(mode);
    }
    Ok(stream)
}

/// Creates a file with a private name in the folder of `path`.
fn stage_beside(path: &Path, mode: u32) -> io::Result<(LockedFile, PathBuf)> {
    let private_path = path.with_file_name(format!(".gpufetto-{:016x}", os::random()));
    let file = LockedFile::create(&private_path)?;
    file.set_mode(mode);
    Ok((file, private_path))
}

/// Creates a file with a private name in the folder of `path`, or else in the temporary folder.
fn stage_anywhere(path: &Path, mode: u32) -> io::Result<(LockedFile, PathBuf)> {
    let temporary = std::path::absolute(std::env::temp_dir().join("trace"));
    stage_beside(path, mode).or_else(|error| stage_beside(&temporary?, mode).map_err(|_| error))
}
