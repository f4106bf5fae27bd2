//! Tells by their content which inputs repeat earlier ones, and which continue them.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use flate2::CrcReader;
use rustc_hash::FxHashMap;

use super::import::TraceSummary;

/// The traces that have been read so far.
#[derive(Default)]
pub struct SeenTraces {
    /// The key is the pid, which a copy shares with its original.
    imported: FxHashMap<String, Vec<(PathBuf, TraceSummary)>>,
    /// The key is the hash of a Perfetto trace's head.
    perfetto: FxHashMap<u64, Vec<Checksum>>,
}

/// The CRC and the length of all of a Perfetto trace.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Checksum(u32, u32);

impl Checksum {
    /// Covers what has been read from `input` so far.
    pub fn so_far<R: Read>(input: &CrcReader<R>) -> Self {
        Self(input.crc().sum(), input.crc().amount())
    }

    pub fn of_all(input: impl Read) -> Self {
        let mut input = CrcReader::new(input);
        // A file that cannot be read to its end differs from a whole one by its length.
        let _ = io::copy(&mut input, &mut io::sink());
        Self::so_far(&input)
    }
}

impl SeenTraces {
    /// Returns the input that has all of `trace` already.
    pub fn original_of(&self, trace: &TraceSummary) -> Option<&Path> {
        let mut candidates = self.imported.get(&trace.pid)?.iter();
        Some(&candidates.find(|(_, earlier)| is_copy(trace, earlier))?.0)
    }

    pub fn add_imported(&mut self, path: &Path, trace: TraceSummary) {
        self.imported.entry(trace.pid.clone()).or_default().push((path.to_owned(), trace));
    }

    /// Returns the checksums of the Perfetto traces that have a head with this hash.
    pub fn perfetto_with_head(&self, head_hash: u64) -> &[Checksum] {
        self.perfetto.get(&head_hash).map_or(&[], Vec::as_slice)
    }

    pub fn add_perfetto(&mut self, head_hash: u64, checksum: Checksum) {
        self.perfetto.entry(head_hash).or_default().push(checksum);
    }

    pub fn extend(&mut self, other: Self) {
        for (pid, traces) in other.imported {
            self.imported.entry(pid).or_default().extend(traces);
        }
        self.perfetto.extend(other.perfetto);
    }
}

/// Returns whether `original` has all of `trace`. A merged file, or another format, may not say the
/// host or the rank, so those count only if both have them.
fn is_copy(trace: &TraceSummary, original: &TraceSummary) -> bool {
    fn may_be_equal<T: PartialEq>(one: &Option<T>, other: &Option<T>) -> bool {
        one.is_none() || other.is_none() || one == other
    }
    let [span, originals_span] =
        [trace, original].map(|trace| trace.work_span.unwrap_or(trace.span));
    let is_equal = trace.works == original.works
        && span == originals_span
        && may_be_equal(&trace.digest, &original.digest);
    let is_first_part =
        trace.is_cut_short && trace.works <= original.works && span.start == originals_span.start;
    (is_equal || is_first_part)
        && may_be_equal(&trace.rank, &original.rank)
        && may_be_equal(&trace.host, &original.host)
}

/// Returns whether two traces are different windows of one process. Containers give many processes
/// the same pid, but one process is never profiled twice at the same time.
pub fn are_windows_of_one_process(one: &TraceSummary, other: &TraceSummary) -> bool {
    let share_a_clock =
        one.has_wall_clock == other.has_wall_clock && (one.has_wall_clock || one.host.is_some());
    (one.rank, &one.pid, &one.host) == (other.rank, &other.pid, &other.host)
        && !one.pid.is_empty()
        && share_a_clock
        && (one.span.end <= other.span.start || other.span.end <= one.span.start)
}
