//! One test's own folder, in which it runs the executable.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

use super::Records;

pub const DATA: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data");

/// Reads a file in `tests/data`.
pub fn data(name: &str) -> Vec<u8> {
    fs::read(Path::new(DATA).join(name)).unwrap()
}

/// A temporary folder, in which the link `data` leads to `tests/data`.
///
/// Methods that take arguments as one string split it at spaces.
pub struct Lab(TempDir);

pub struct Output {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(String::from_utf8);
        let status = output.status.code().expect("no signal ends it");
        Self { status, stdout: stdout.unwrap(), stderr: stderr.unwrap() }
    }

    #[track_caller]
    pub fn with_status(self, status: i32) -> Self {
        assert_eq!(self.status, status, "{}", self.stderr);
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }
}

impl Lab {
    pub fn new() -> Self {
        let lab = Self(TempDir::new().unwrap());
        lab.symlink("data", DATA);
        lab
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub fn read_text(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn exists(&self, name: &str) -> bool {
        self.path(name).exists()
    }

    /// Returns the sorted names in a folder.
    pub fn list(&self, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(folder)).unwrap();
        let mut names =
            Vec::from_iter(entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()));
        names.sort();
        names
    }

    pub fn symlink(&self, name: &str, target: &str) {
        std::os::unix::fs::symlink(target, self.path(name)).unwrap();
    }

    pub fn fifo(&self, name: &str) {
        rustix::fs::mkfifoat(rustix::fs::CWD, self.path(name), 0o644.into()).unwrap();
    }

    /// Makes a database from the SQL in `tests/data/DUMP`, and then runs `changes` on it.
    pub fn database(&self, name: &str, dump: &str, changes: &str) {
        self.write(name, "");
        let dump = String::from_utf8(data(dump)).unwrap();
        let connection = rusqlite::Connection::open(self.path(name)).unwrap();
        connection.execute_batch(&format!("PRAGMA synchronous = 0; {dump}; {changes}")).unwrap();
    }

    /// The command has no PATH, since reading files must need no other program.
    pub fn command<'a>(&self, arguments: impl IntoIterator<Item = &'a str>) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_gpufetto"));
        command.args(arguments).current_dir(&self.0).stdin(Stdio::null());
        command.env_clear().env("PATH", "").env("TMPDIR", self.0.path());
        command
    }

    pub fn run(&self, arguments: &str) -> Output {
        Output::of(&mut self.command(arguments.split_whitespace()))
    }

    #[track_caller]
    pub fn succeed(&self, arguments: &str) -> Output {
        self.run(arguments).with_status(0)
    }

    /// Returns the error of a command that must fail.
    #[track_caller]
    pub fn fail(&self, arguments: &str) -> String {
        self.run(arguments).with_status(1).stderr
    }

    #[track_caller]
    pub fn report(&self, arguments: &str) -> Value {
        self.succeed(&format!("report --json {arguments}")).json()
    }

    /// Writes `out.pftrace`. Returns the records in it, and what the command said.
    #[track_caller]
    pub fn convert(&self, arguments: &str) -> (Records, String) {
        let said = self.succeed(&format!("convert -o out.pftrace {arguments}")).stderr;
        (Records::read(&self.read("out.pftrace")), said)
    }

    /// Converts a file with this content.
    #[track_caller]
    pub fn convert_bytes(&self, content: impl AsRef<[u8]>) -> (Records, String) {
        self.write("input.json", content);
        self.convert("input.json")
    }
}
