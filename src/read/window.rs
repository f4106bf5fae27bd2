//! Leaves out what lies wholly outside a stretch of time.

use rustc_hash::FxHashMap;

use crate::trace::activity::{Args, Counts, Fact, Interval, Name, Nanos, Process};
use crate::trace::correlate::{Anchor, Item, RangeTrack, RecordingId, Recordings};

pub struct Window<'a> {
    out: &'a mut dyn Recordings,
    time: Interval,
    rows: FxHashMap<(RecordingId, RangeTrack), Row>,
    /// The recordings that may have ranges on the host that are still held.
    early: Vec<RecordingId>,
}

/// A row's open ranges, from the outermost: those drawn, those held, and those that began late.
#[derive(Default)]
struct Row {
    /// They began before the window, and only what follows tells whether they reach into it.
    held: Vec<(Nanos, Name, Args)>,
    late: usize,
}

impl<'a> Window<'a> {
    pub fn new(time: Interval, out: &'a mut dyn Recordings) -> Self {
        Self { out, time, rows: FxHashMap::default(), early: Vec::new() }
    }

    fn begin_range(
        &mut self,
        recording: RecordingId,
        track: &RangeTrack,
        range: (Nanos, &str, &Args),
    ) {
        let (time, name, args) = range;
        let row = self.rows.entry((recording, track.clone())).or_default();
        if time > self.time.end || row.late > 0 {
            row.late += 1;
            return;
        }
        row.held.push((time, name.into(), args.clone()));
        if time >= self.time.start {
            row.release(recording, track, self.out);
        }
    }

    fn end_range(
        &mut self,
        recording: RecordingId,
        track: &RangeTrack,
        time: Nanos,
        end: Item<'_>,
    ) {
        let row = self.rows.entry((recording, track.clone())).or_default();
        if row.late > 0 {
            row.late -= 1;
        } else if time >= self.time.start || row.held.pop().is_none() {
            row.release(recording, track, self.out);
            self.out.emit(recording, end);
        }
    }

    /// Ranges that are open when the host's events reach the window lie around what follows.
    fn release_host_ranges(&mut self, recording: RecordingId) {
        let Some(index) = self.early.iter().position(|&early| early == recording) else { return };
        self.early.swap_remove(index);
        for ((owner, track), row) in &mut self.rows {
            if *owner == recording && track.over.is_none() {
                row.release(recording, track, self.out);
            }
        }
    }

    fn nearest(&self, time: Nanos) -> Nanos {
        time.clamp(self.time.start, self.time.end)
    }
}

impl Row {
    fn release(&mut self, recording: RecordingId, track: &RangeTrack, out: &mut dyn Recordings) {
        for (time, name, args) in self.held.drain(..) {
            out.emit(recording, Item::RangeBegin { track, time, name: &name, args: &args });
        }
    }
}

impl Recordings for Window<'_> {
    fn open(&mut self, process: Process) -> RecordingId {
        let recording = self.out.open(process);
        self.early.push(recording);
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
                self.begin_range(recording, track, (time, name, args));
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
        self.rows.retain(|(owner, _), _| *owner != recording);
        self.early.retain(|&early| early != recording);
        self.out.close(recording, ending.map(|(time, counts)| (self.nearest(time), counts)));
    }
}
