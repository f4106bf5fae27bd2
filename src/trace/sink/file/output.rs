//! Where a trace goes. It starts under a private name, so that an older file is safe until there
//! is something to replace it with, and it is kept whether or not it can have its real name.

use std::fs::{self, File};
use std::io::{self, IsTerminal};
use std::os::fd::BorrowedFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use rustix::stdio::{stderr, stdout};

use super::claim::{self, Claim};
use crate::os;
use crate::os::log::log;

pub struct Output {
    file: Claim,
    mode: u32,
    /// As the user spelled it, and with links followed.
    given: PathBuf,
    wanted: PathBuf,
    /// Where `file` was last seen.
    path: PathBuf,
    state: State,
    /// The only file that we may replace: one that no recording had when ours began.
    older: Option<Claim>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// A pipe, a device or standard output, which is written directly.
    Stream,
    Staged,
    /// Under the wanted name, or beside another recording that has it.
    Published,
    /// Under another name, because of an error.
    Misplaced,
}

impl Output {
    pub fn create(given: &Path, mode: u32) -> io::Result<Self> {
        if leads_to(stderr(), given) {
            return Err(io::Error::other("it is standard error, so messages would be mixed in"));
        }
        let is_stdout = is_stdout(given);
        let wanted = fs::canonicalize(given).or_else(|_| std::path::absolute(given))?;
        // This also refuses a folder, and a file that its owner made read-only.
        let existing = match File::options().write(true).open(&wanted) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            opened => Some(opened?),
        };
        let metadata = existing.as_ref().map(File::metadata).transpose()?;
        let length = metadata.filter(fs::Metadata::is_file).map(|metadata| metadata.len());
        let ((file, path), state, older) = match (existing, length) {
            (_, Some(1..)) if is_stdout => {
                return Err(io::Error::other("it is standard output, which has other data in it"));
            }
            (Some(stream), _) if is_stdout || length.is_none() => {
                ((Claim::new(stream)?, wanted.clone()), State::Stream, None)
            }
            (Some(older), _) => (stage_anywhere(&wanted)?, State::Staged, Claim::new(older).ok()),
            (None, _) => (stage_beside(&wanted)?, State::Staged, None),
        };
        if state == State::Staged || length.is_some() {
            file.set_mode(mode);
        }
        log!(DEBUG, "opened a file for the trace", path, wanted);
        Ok(Self { file, mode, given: given.to_owned(), wanted, path, state, older })
    }

    pub fn fd(&self) -> io::Result<BorrowedFd<'_>> {
        self.file.fd()
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// What to call the trace in a message.
    pub fn name(&self) -> &Path {
        if self.is_staged() || self.path == self.wanted { &self.given } else { &self.path }
    }

    /// The file that publishing would replace.
    pub fn older(&self) -> Option<&Path> {
        self.older.as_ref().filter(|older| older.is_at(&self.wanted)).map(|_| &*self.wanted)
    }

    pub fn is_staged(&self) -> bool {
        self.state == State::Staged
    }

    /// Takes its private name away, so that nothing is left of it however the process ends.
    /// Publishing then makes a copy.
    pub fn hide(&self) {
        if self.is_staged() {
            let _ = fs::remove_file(&self.path);
        }
    }

    pub fn is_misplaced(&self) -> bool {
        self.state == State::Misplaced
    }

    /// Gives the trace the wanted name or, saying so, another. Called again at the end, it
    /// makes sure that the trace still has one. An error means that it has none.
    pub fn publish(&mut self) -> io::Result<()> {
        self.locate()?;
        if let Err(error) = self.rename().or_else(|error| self.overwrite_older(error)) {
            self.step_aside(State::Misplaced, &error.to_string());
        }
        Ok(())
    }

    /// The part of publishing that copies nothing, and so is safe while another process writes.
    pub fn rename(&mut self) -> io::Result<()> {
        if !self.is_staged() {
            return Ok(());
        }
        if self.older().is_none() {
            if self.wanted.is_symlink() && !self.wanted.exists() {
                fs::remove_file(&self.wanted)?;
            }
            match Claim::create(&self.wanted) {
                Ok(reserved) => self.older = Some(reserved),
                Err(_) if self.wanted.is_dir() => return Err(Errno::ISDIR.into()),
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                    self.step_aside(State::Published, claim::TAKEN);
                    return Ok(());
                }
                Err(error) => return Err(error),
            }
        }
        fs::rename(&self.path, &self.wanted)?;
        log!(DEBUG, "the trace has its name", path = self.wanted);
        (self.path, self.state, self.older) = (self.wanted.clone(), State::Published, None);
        Ok(())
    }

    /// Follows the file if it was moved, and stages it anew if it was deleted, as it is by a
    /// program that starts by clearing its output folder.
    pub fn locate(&mut self) -> io::Result<&Path> {
        if self.state == State::Stream || self.file.is_at(&self.path) {
            return Ok(&self.path);
        }
        if let Some(moved) = self.file.find() {
            self.path = moved;
        } else {
            let (copy, path) = stage_anywhere(&self.wanted)?;
            copy.copy_from(&self.file).inspect_err(|_| drop(fs::remove_file(&path)))?;
            copy.set_mode(self.mode);
            (self.file, self.path, self.state) = (copy, path, State::Staged);
        }
        Ok(&self.path)
    }

    /// A file that is mounted, or in a folder that is not ours, can be written but not replaced.
    fn overwrite_older(&mut self, rename_error: io::Error) -> io::Result<()> {
        let older = self.older.take().filter(|older| older.is_at(&self.wanted));
        let older = older.ok_or(rename_error)?;
        older.set_mode(self.mode);
        older.copy_from(&self.file)?;
        // Only a spare copy stays if this fails.
        let _ = fs::remove_file(&self.path);
        (self.file, self.path, self.state) = (older, self.wanted.clone(), State::Published);
        Ok(())
    }

    /// Takes the first free name of `trace.2.pftrace` and so on, or else keeps the private one.
    fn step_aside(&mut self, state: State, why: &str) {
        for number in 2_u64.. {
            let mut name = self.wanted.file_stem().unwrap_or_default().to_owned();
            name.push(format!(".{number}"));
            name.extend(self.wanted.extension().into_iter().flat_map(|end| [".".as_ref(), end]));
            let nearby = self.path.with_file_name(name);
            match Claim::create(&nearby) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => continue,
                Err(_) => {}
                Ok(_reserved) => match fs::rename(&self.path, &nearby) {
                    Ok(()) => self.path = nearby,
                    Err(_) => drop(fs::remove_file(nearby)),
                },
            }
            break;
        }
        (self.state, self.older) = (state, None);
        let [given, path] = [&self.given, &self.path].map(|path| path.display());
        os::warn(&format!("cannot write {given}: {why}; this trace is kept as {path}"));
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        self.hide();
    }
}

pub fn is_stdout(path: &Path) -> bool {
    leads_to(stdout(), path)
}

/// Whether what is written to `path` would be mixed with what is written to `stream`.
fn leads_to(stream: BorrowedFd<'_>, path: &Path) -> bool {
    let dev_tty = rustix::fs::makedev(5, 0);
    match fs::metadata(path) {
        Ok(device) if device.file_type().is_char_device() => {
            stream.is_terminal() && (device.rdev() == dev_tty || claim::is_at(stream, path))
        }
        _ => claim::is_at(stream, path),
    }
}

fn stage_beside(path: &Path) -> io::Result<(Claim, PathBuf)> {
    let staged = path.with_file_name(format!(".gpufetto-{:016x}", os::random()));
    Ok((Claim::create(&staged)?, staged))
}

fn stage_anywhere(path: &Path) -> io::Result<(Claim, PathBuf)> {
    let temporary = std::path::absolute(std::env::temp_dir().join("trace"));
    stage_beside(path).or_else(|error| stage_beside(&temporary?).map_err(|_| error))
}
