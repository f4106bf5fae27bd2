//! What the tests share: a folder to run in, builders for traces, and a few assertions.

mod cluster;
mod graphs;
mod job;
pub mod kineto;
mod lab;
mod records;
mod samples;

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::Value;

pub use cluster::{Cluster, Collective};
pub use graphs::sample_graphs;
pub use job::{Job, PAGEABLE_UPLOAD, UPLOAD, compute};
pub use lab::{Lab, Output, data};
pub use records::Records;
pub use samples::Sample;

/// Reports give times in nanoseconds.
pub const US: i64 = 1_000;
pub const MS: i64 = 1_000_000;

/// A small trace of our own, in `tests/data`.
pub const DEMO_TRACE: &str = "format-1/demo-track-event.pftrace";

/// Returns the path of a large input that is kept beside the repository, or says that it is absent.
pub fn shared(name: &str) -> Option<String> {
    let path = format!("{}/../shared/{name}", env!("CARGO_MANIFEST_DIR"));
    if !std::path::Path::new(&path).exists() {
        // The test harness would hide what `eprintln!` prints.
        let mut stderr = std::io::stderr();
        writeln!(stderr, "a test is skipped, since {path} is absent").unwrap();
        return None;
    }
    Some(path)
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// Short ways into the JSON of a report. Each panics if the value has another shape.
pub trait Json {
    fn rows(&self) -> &[Value];
    fn int(&self) -> i64;
    fn text(&self) -> &str;

    /// Returns the row of a table that must have exactly one.
    #[track_caller]
    fn only(&self) -> &Value {
        let [row] = self.rows() else { panic!("expected one row, found {:#?}", self.rows()) };
        row
    }

    /// Returns the one row whose `key` has `value`.
    #[track_caller]
    fn row(&self, key: &str, value: impl Into<Value>) -> &Value {
        let value = value.into();
        let found = Vec::from_iter(self.rows().iter().filter(|row| row[key] == value));
        assert_eq!(found.len(), 1, "rows whose {key} is {value} in {:#?}", self.rows());
        found[0]
    }

    #[track_caller]
    fn column(&self, key: &str) -> Vec<Value> {
        self.rows().iter().map(|row| row[key].clone()).collect()
    }

    /// Returns the table as arrays of the columns in `keys`, which are separated by spaces.
    #[track_caller]
    fn columns(&self, keys: &str) -> Value {
        self.rows().iter().map(|row| fields(row, keys)).collect()
    }

    #[track_caller]
    fn sum(&self, key: &str) -> i64 {
        self.rows().iter().map(|row| row[key].int()).sum()
    }
}

impl Json for Value {
    #[track_caller]
    fn rows(&self) -> &[Value] {
        self.as_array().expect("an array")
    }

    #[track_caller]
    fn int(&self) -> i64 {
        self.as_i64().expect("an integer")
    }

    #[track_caller]
    fn text(&self) -> &str {
        self.as_str().expect("a string")
    }
}

/// Returns the values of `keys`, which are separated by spaces, as an array.
#[track_caller]
pub fn fields(row: &Value, keys: &str) -> Value {
    let field = |key| row.get(key).unwrap_or_else(|| panic!("{row} has no {key}")).clone();
    keys.split(' ').map(field).collect()
}

#[track_caller]
pub fn assert_near(actual: &Value, expected: i64, percent: f64) {
    let error = 100.0 * (actual.int() - expected).abs() as f64 / expected as f64;
    assert!(error <= percent, "{actual} is not within {percent}% of {expected}");
}

/// Checks a finding's kind, its cost to within 2%, and some words of its evidence.
#[track_caller]
pub fn assert_finding(finding: &Value, kind: &str, cost: i64, evidence: &str) {
    assert_eq!(finding["kind"], kind, "{finding}");
    assert_near(&finding["cost_ns"], cost, 2.0);
    assert_has(finding["evidence"].text(), evidence);
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is missing from:\n{text}");
}

#[track_caller]
pub fn assert_lacks(text: &str, part: &str) {
    assert!(!text.contains(part), "{part:?} is in:\n{text}");
}
