//! Leaves out what lies wholly outside the time between `--from` and `--to`.

use rustc_hash::FxHashMap;

use crate::trace::activity::{Args, Counts, Fact, Interval, Name, Nanos, Process, Symbols};
use crate::trace::correlate::{Anchor, Item, RangeTrack, RecordingId, Recordings};

/// Hands on only the records that reach into one interval.
pub struct TimeCut<'a> {
    out: &'a mut dyn Recordings,
    time: Interval,
    tracks: FxHashMap<(RecordingId, RangeTrack), RangesOnTrack>,
    /// These recordings have had no call within the interval yet, so they may still hold ranges.
    before_interval: Vec<RecordingId>,
}

/// The open ranges of one track. From the outermost, they are those that were handed on, those that
/// are held, and those that began after the interval.
#[derive(Default)]
struct RangesOnTrack {
    /// These began before the interval, and only what follows tells whether they reach into it.
    held: Vec<(Nanos, Name, Args)>,
    begun_after: usize,
}

impl<'a> TimeCut<'a> {
    pub fn new(time: Interval, out: &'a mut dyn Recordings) -> Self {
        Self { out, time, tracks: FxHashMap::default(), before_interval: Vec::new() }
    }

    fn begin_range(
        &mut self,
        recording: RecordingId,
        track: &RangeTrack,
        time: Nanos,
        name: &str,
        args: &Args,
    ) {
        let ranges = self.tracks.entry((recording, track.clone())).or_default();
        if time > self.time.end || ranges.begun_after > 0 {
            ranges.begun_after += 1;
            return;
        }
        ranges.held.push((time, name.into(), args.clone()));
        if time >= self.time.start {
            ranges.release(recording, track, self.out);
        }
    }

    fn end_range(
        &mut self,
        recording: RecordingId,
        track: &RangeTrack,
        time: Nanos,
        end: Item<'_>,
    ) {
        let ranges = self.tracks.entry((recording, track.clone())).or_default();
        if ranges.begun_after > 0 {
            ranges.begun_after -= 1;
        } else if time >= self.time.start || ranges.held.pop().is_none() {
            ranges.release(recording, track, self.out);
            self.out.emit(recording, end);
        }
    }

    /// Hands on the host's ranges that are open when its calls reach the interval, since they lie
    /// around those calls.
    fn release_host_ranges(&mut self, recording: RecordingId) {
        let Some(index) =
            self.before_interval.iter().position(|&before_interval| before_interval == recording)
        else {
            return;
        };
        self.before_interval.swap_remove(index);
        for ((owner, track), ranges) in &mut self.tracks {
            if *owner == recording && track.over.is_none() {
                ranges.release(recording, track, self.out);
            }
        }
    }

    fn nearest(&self, time: Nanos) -> Nanos {
        time.clamp(self.time.start, self.time.end)
    }
}

impl RangesOnTrack {
    fn release(&mut self, recording: RecordingId, track: &RangeTrack, out: &mut dyn Recordings) {
        for (time, name, args) in self.held.drain(..) {
            out.emit(recording, Item::RangeBegin { track, time, name: &name, args: &args });
        }
    }
}

impl Recordings for TimeCut<'_> {
    fn begin_input(&mut self, index: usize) {
        self.out.begin_input(index);
    }

    fn open(&mut self, process: Process) -> RecordingId {
        let recording = self.out.open(process);
        self.before_interval.push(recording);
        recording
    }

    fn learn(&mut self, recording: RecordingId, fact: &Fact) {
        self.out.learn(recording, fact);
    }

    fn emit(&mut self, recording: RecordingId, item: Item<'_>) -> Option<Anchor> {
        let time = item.time();
        if matches!(item, Item::Call(..)) && time.start >= self.time.start {
            self.release_host_ranges(recording);
        }
        match item {
            Item::RangeBegin { track, time, name, args } => {
                self.begin_range(recording, track, time, name, args);
            }
            Item::RangeEnd { track, time, .. } => self.end_range(recording, track, time, item),
            // Notes tell of losses, which a shorter trace must not hide.
            Item::Mark { place, time, name, category, args } if item.is_note() => {
                let time = self.nearest(time);
                return self.out.emit(recording, Item::Mark { place, time, name, category, args });
            }
            _ if time.end < self.time.start || time.start > self.time.end => return None,
            _ => return self.out.emit(recording, item),
        }
        Some(Anchor::default())
    }

    fn close(&mut self, recording: RecordingId, ending: Option<(Nanos, &Counts)>) {
        self.tracks.retain(|(owner, _), _| *owner != recording);
        self.before_interval.retain(|&before_interval| before_interval != recording);
        self.out.close(recording, ending.map(|(time, counts)| (self.nearest(time), counts)));
    }

    fn name_addresses(&mut self, symbols: &Symbols) {
        self.out.name_addresses(symbols);
    }
}
