//! Keeps the last stretch of all recordings in memory, as whole segments.
//!
//! The ring's clock runs only while GPUs get work. So when a job has hung for some minutes, the
//! ring still has the steps that came before.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::{Arc, Mutex};

use super::symbolize::Symbolizer;
use crate::os::{clock, lock};
use crate::trace::activity::{CodeAddress, MILLISECOND, Nanos, SECOND};
use crate::trace::proto::collector::Bundle;
use crate::trace::proto::collector::bundle::Boundary;
use crate::trace::sink::collector::{BundleSource, BundleStore};

/// The ring's length is divided into this many segments, so it may hold a tenth more than that.
const SEGMENTS: Nanos = 10;
/// Each segment repeats the names and stacks that it uses, so none is shorter than this.
const SHORTEST_SEGMENT: Nanos = 500 * MILLISECOND;

/// Counters and samples keep coming while a job is idle, so no pause is kept for longer than this.
const LONGEST_PAUSE: Nanos = 3600 * SECOND;

/// The store of `record --last`.
pub struct Ring {
    length: Nanos,
    max_bytes: u64,
    wants_compression: bool,
    state: Mutex<RingState>,
    symbolizer: Mutex<Symbolizer>,
}

#[derive(Default)]
struct RingState {
    /// The keys count up as the segments begin.
    segments: BTreeMap<u64, Segment>,
    next_key: u64,
    connections: BTreeMap<usize, Inflow>,
    bytes: u64,
    /// How long the GPUs have had work. Each pause counts as at most one segment.
    clock: Nanos,
    /// When work last arrived, on the trace's clock.
    last_work: Option<Nanos>,
    /// The ring's clock at the end of the latest segment that had to go for lack of room.
    shortened_at: Option<Nanos>,
    records_received: u64,
    records_held: u64,
}

/// Where the next bundles of one connection go.
enum Inflow {
    Preface(Vec<Arc<Chunk>>),
    /// The bundles are dropped if the segment with this key has gone.
    Segment(u64),
}

/// A run of one recording's packets that can be read without those before it.
#[derive(Clone)]
pub struct Segment {
    connection: usize,
    preface: Vec<Arc<Chunk>>,
    chunks: Vec<Arc<Chunk>>,
    /// When the first bundle arrived, on the trace's clock.
    began: Nanos,
    /// When the latest bundle arrived, on the ring's clock.
    last_used: Nanos,
}

/// One bundle, as the ring keeps it.
pub struct Chunk {
    pub packets: Box<[u8]>,
    pub records: u64,
    pub addresses: Vec<CodeAddress>,
}

/// What a ring held at one moment. It shares its chunks with the ring.
pub struct RingContents {
    /// The segments of each recording, from the oldest.
    pub recordings: Vec<Vec<Segment>>,
    /// This is how much time the ring holds, if its size has made that less than its length.
    pub shortened_to: Option<Nanos>,
    pub symbolizer: Symbolizer,
}

/// How far the recordings have come.
#[derive(Clone, Copy, Default)]
pub struct RingProgress {
    /// How long the GPUs have had work.
    pub clock: Nanos,
    /// When work last arrived, on the trace's clock.
    pub last_work: Option<Nanos>,
    /// How many records have arrived in all, and how many of them are held.
    pub records_received: u64,
    pub records_held: u64,
}

impl Ring {
    pub fn new(length: Nanos, max_bytes: u64, wants_compression: bool) -> Self {
        let (state, symbolizer) = Default::default();
        Self { length, max_bytes, wants_compression, state, symbolizer }
    }

    pub fn length(&self) -> Nanos {
        self.length
    }

    pub fn segment_length(&self) -> Nanos {
        (self.length / SEGMENTS).max(SHORTEST_SEGMENT)
    }

    /// Drops the segments that are older than the ring's length. Only its size is kept to without
    /// this call, so that the caller can hold on to what it has yet to save.
    pub fn drop_old_segments(&self, now: Nanos) {
        let state = &mut *lock(&self.state);
        let oldest = state.clock.saturating_sub(self.length);
        let earliest = now.saturating_sub(self.length.saturating_add(LONGEST_PAUSE));
        let is_old = |segment: &Segment| segment.last_used < oldest || segment.began < earliest;
        let dropped = state.segments.iter().filter(|(_, segment)| is_old(segment));
        for key in Vec::from_iter(dropped.map(|(&key, _)| key)) {
            state.drop_segment(key);
        }
    }

    pub fn progress(&self) -> RingProgress {
        let state = lock(&self.state);
        RingProgress {
            clock: state.clock,
            last_work: state.last_work,
            records_received: state.records_received,
            records_held: state.records_held,
        }
    }

    pub fn contents(&self) -> RingContents {
        let state = lock(&self.state);
        let mut recordings = BTreeMap::<usize, Vec<Segment>>::new();
        for segment in state.segments.values() {
            recordings.entry(segment.connection).or_default().push(segment.clone());
        }
        let held = state.shortened_at.map(|at| state.clock - at);
        drop(state);
        RingContents {
            recordings: recordings.into_values().collect(),
            shortened_to: held.filter(|&held| held < self.length),
            symbolizer: lock(&self.symbolizer).for_another_trace(),
        }
    }

    fn add(&self, connection: usize, bundle: &Bundle, addresses: Vec<CodeAddress>, now: Nanos) {
        let packets = bundle.packets.as_slice().into();
        let chunk = Arc::new(Chunk { packets, records: bundle.records, addresses });
        let state = &mut *lock(&self.state);
        if bundle.follows_work {
            let pause = state.last_work.map_or(0, |last| now.saturating_sub(last));
            state.clock += pause.min(self.segment_length());
            state.last_work = state.last_work.max(Some(now));
        }
        state.records_received += bundle.records;
        state.add(connection, bundle.boundary(), chunk, now);
        while state.bytes > self.max_bytes
            && let Some((&key, oldest)) = state.segments.first_key_value()
        {
            state.shortened_at = state.shortened_at.max(Some(oldest.last_used));
            state.drop_segment(key);
        }
    }
}

impl BundleStore for Ring {
    fn wants_compression(&self) -> bool {
        self.wants_compression
    }

    fn store(&self, source: BundleSource, bundle: &Bundle, packets: &[u8]) -> bool {
        let addresses = lock(&self.symbolizer).addresses_in(source.pid, packets);
        self.add(source.connection, bundle, addresses, clock::now());
        true
    }

    fn close(&self, connection: usize) {
        lock(&self.state).connections.remove(&connection);
    }
}

impl RingState {
    fn add(&mut self, connection: usize, boundary: Boundary, chunk: Arc<Chunk>, now: Nanos) {
        // A recording's first bundle begins a segment without saying so.
        let inflow = match (boundary, self.connections.remove(&connection)) {
            (Boundary::None, Some(inflow)) => inflow,
            (Boundary::Preface, _) => Inflow::Preface(Vec::new()),
            (Boundary::Segment, Some(Inflow::Preface(preface))) => {
                self.begin_segment(connection, preface, now)
            }
            _ => self.begin_segment(connection, Vec::new(), now),
        };
        match self.connections.entry(connection).or_insert(inflow) {
            Inflow::Preface(preface) => preface.push(chunk),
            Inflow::Segment(key) => {
                if let Entry::Occupied(mut segment) = self.segments.entry(*key) {
                    self.bytes += chunk.bytes();
                    self.records_held += chunk.records;
                    segment.get_mut().chunks.push(chunk);
                    segment.get_mut().last_used = self.clock;
                }
            }
        }
    }

    fn begin_segment(&mut self, connection: usize, preface: Vec<Arc<Chunk>>, now: Nanos) -> Inflow {
        let segment =
            Segment { connection, preface, chunks: Vec::new(), began: now, last_used: self.clock };
        self.bytes += segment.bytes();
        self.next_key += 1;
        self.segments.insert(self.next_key, segment);
        Inflow::Segment(self.next_key)
    }

    fn drop_segment(&mut self, key: u64) {
        if let Some(segment) = self.segments.remove(&key) {
            self.bytes -= segment.bytes();
            self.records_held -= segment.records();
        }
    }
}

impl Segment {
    pub fn records(&self) -> u64 {
        self.chunks.iter().map(|chunk| chunk.records).sum()
    }

    fn bytes(&self) -> u64 {
        self.preface.iter().chain(&self.chunks).map(|chunk| chunk.bytes()).sum()
    }
}

impl Chunk {
    /// Returns the memory that the chunk takes.
    fn bytes(&self) -> u64 {
        (size_of::<Self>() + self.packets.len() + size_of_val(&self.addresses[..])) as u64
    }
}

impl RingContents {
    /// Returns when the oldest segment began, on the trace's clock.
    pub fn start(&self) -> Option<Nanos> {
        self.recordings.iter().flatten().map(|segment| segment.began).min()
    }
}

/// Returns the chunks that make consecutive `segments` of one recording a trace of their own.
pub fn chunks_of(segments: &[Segment]) -> impl Iterator<Item = &Chunk> {
    let preface = segments.first().into_iter().flat_map(|first| &first.preface);
    preface.chain(segments.iter().flat_map(|segment| &segment.chunks)).map(Arc::as_ref)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Adds a bundle whose packets are `text`. `[` begins a preface, `|` a segment, and `*` is work.
    fn add(ring: &Ring, connection: usize, second: u64, text: &str) {
        let boundary = match text.as_bytes()[0] {
            b'[' => Boundary::Preface,
            b'|' => Boundary::Segment,
            _ => Boundary::None,
        };
        let (packets, follows_work) = (text.into(), text.contains('*'));
        let bundle =
            Bundle { packets, boundary: boundary.into(), follows_work, ..Bundle::default() };
        ring.add(connection, &bundle, Vec::new(), second * SECOND);
        ring.drop_old_segments(second * SECOND);
    }

    fn held(ring: &Ring) -> Vec<String> {
        let text = |chunk: &Chunk| String::from_utf8_lossy(&chunk.packets).into_owned();
        let recordings = ring.contents().recordings;
        recordings.iter().map(|segments| chunks_of(segments).map(text).collect()).collect()
    }

    #[test]
    fn only_the_first_segment_that_is_left_has_its_preface() {
        let ring = Ring::new(10 * SECOND, 1 << 20, false);
        add(&ring, 1, 0, "old*");
        add(&ring, 2, 0, "ended*");
        for second in 1..=20 {
            add(&ring, 1, second, "[stale");
            add(&ring, 1, second, &format!("[{second}"));
            add(&ring, 1, second, &format!("|{second}*"));
        }
        let kept = String::from_iter((10..=20).map(|second| format!("|{second}*")));
        assert_eq!(held(&ring), [format!("[10{kept}")]);
        assert_eq!(ring.contents().shortened_to, None);
    }

    #[test]
    fn the_work_before_a_pause_is_kept_for_an_hour() {
        let ring = Ring::new(10 * SECOND, 1 << 20, false);
        add(&ring, 1, 0, "before*");
        (1..4).for_each(|turn| add(&ring, 1, turn * 600, "|idle"));
        add(&ring, 1, 2400, "|after*");
        assert_eq!(held(&ring), ["before*|idle|idle|idle|after*"]);
        add(&ring, 1, 2400 + 3600, "|idle");
        assert_eq!(held(&ring), ["|after*|idle"]);
    }

    #[test]
    fn a_full_ring_drops_whole_segments_and_says_how_much_is_left() {
        let ring = Ring::new(100 * SECOND, 3 * (size_of::<Chunk>() as u64 + 3), false);
        (0..6).for_each(|second| add(&ring, 1, second, &format!("|{second}*")));
        assert_eq!(held(&ring), ["|3*|4*|5*"]);
        assert_eq!(ring.contents().shortened_to, Some(3 * SECOND));
        // The rest of a segment that has lost its start is of no use.
        (0..5).for_each(|_| add(&ring, 1, 6, "..*"));
        assert!(held(&ring).is_empty());
        add(&ring, 1, 7, "|7*");
        assert_eq!(held(&ring), ["|7*"]);
    }
}
