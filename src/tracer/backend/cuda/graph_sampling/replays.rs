//! Pairs the records of the markers around each unsampled replay, which come in either order.

use rustc_hash::FxHashMap;

use super::markers::Marker;
use crate::trace::activity::{Interval, Nanos, Timing, Work};
use crate::trace::correlate::Recent;

/// Replays are recorded node by node while this many are waiting for their markers.
const MAX_PENDING: usize = 16 << 10;

/// The unsampled replays of a session, by the correlation ids of their launches.
#[derive(Default)]
pub struct UnsampledReplays {
    pending: FxHashMap<u32, PendingReplay>,
    /// The records of a graph's copies and fills can still come after those of both markers.
    completed: Recent<u32, (), 4096>,
}

/// A replay for which some marker's record has yet to come.
#[derive(Default)]
struct PendingReplay {
    graph: u32,
    /// When the launch returned.
    launched_at: Nanos,
    /// Whether the replay has no end marker, because its launch failed or was recorded after all.
    is_cancelled: bool,
    start: Option<MarkerTime>,
    end: Option<MarkerTime>,
}

/// When a marker ran. It is `None` if it had not finished as the recording ended.
type MarkerTime = Option<Interval>;

/// A replay whose markers have both come.
#[derive(Debug, PartialEq, Eq)]
pub struct TimedReplay {
    pub graph: u32,
    pub time: Interval,
    pub timing: Timing,
}

impl UnsampledReplays {
    /// Expects the markers of `launch`, and returns false if there is no room for that.
    pub fn begin(&mut self, launch: u32, graph: u32) -> bool {
        let has_room = self.pending.len() < MAX_PENDING;
        if has_room {
            self.pending.insert(launch, PendingReplay { graph, ..PendingReplay::default() });
        }
        has_room
    }

    pub fn note_launched(&mut self, launch: u32, now: Nanos) {
        if let Some(replay) = self.pending.get_mut(&launch) {
            replay.launched_at = now;
        }
    }

    /// Notes that `launch` gets no markers.
    pub fn forget(&mut self, launch: u32) {
        self.pending.remove(&launch);
    }

    /// Notes that `launch` gets only its start marker, whose record is then dropped.
    pub fn cancel(&mut self, launch: u32) {
        match self.pending.get_mut(&launch) {
            Some(replay) if replay.start.is_none() => replay.is_cancelled = true,
            _ => self.forget(launch),
        }
    }

    /// Returns whether the nodes of `launch` are left out, since one slice stands for them.
    pub fn hides_nodes_of(&self, launch: u32) -> bool {
        self.pending.get(&launch).is_some_and(|replay| !replay.is_cancelled)
            || self.completed.get(&launch).is_some()
    }

    /// Returns which marker a fill with this value is, and of which launch.
    pub fn marker_with(&self, value: u32) -> Option<(Marker, u32)> {
        let candidates =
            [Marker::Start, Marker::End].map(|marker| (marker, marker.scramble(value)));
        candidates.into_iter().find(|(_, launch)| self.pending.contains_key(launch))
    }

    /// Takes the record of a marker, and returns the replay if that completes it.
    pub fn add(&mut self, marker: Marker, launch: u32, fill: &Work) -> Option<TimedReplay> {
        let replay = self.pending.get_mut(&launch)?;
        if replay.is_cancelled {
            self.forget(launch);
            return None;
        }
        let time = if fill.timing == Timing::Measured { Some(fill.time) } else { None };
        match marker {
            Marker::Start => replay.start = Some(time),
            Marker::End => replay.end = Some(time),
        }
        let timed = replay.timed()?;
        self.forget(launch);
        self.completed.insert(launch, ());
        Some(timed)
    }
}

impl PendingReplay {
    fn timed(&self) -> Option<TimedReplay> {
        // On an idle GPU the start marker runs at once, but the driver submits the graph only as the
        // launch returns. On an H200, the first node began within 8 µs of that.
        let start = self.start?.map_or(0, |marker| marker.end.max(self.launched_at));
        let (time, timing) = match self.end? {
            Some(marker) => {
                (Interval::new(start.min(marker.start), marker.start), Timing::Measured)
            }
            None => (Interval::new(start, 0), Timing::Unfinished),
        };
        Some(TimedReplay { graph: self.graph, time, timing })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::activity::WorkKind;
    use crate::tracer::backend::cuda::decode::{device, stream_id};

    fn fill(start: Nanos) -> Work {
        let time = Interval::new(start, start + 1);
        Work::new(WorkKind::Fill, "fill".into(), time, device(0), stream_id(7))
    }

    #[test]
    fn markers_pair_in_either_order_and_hide_late_nodes() {
        let (start, end) = ((Marker::Start, fill(100)), (Marker::End, fill(900)));
        for [first, second] in [[&start, &end], [&end, &start]] {
            let mut replays = UnsampledReplays::default();
            replays.begin(5, 2);
            replays.note_launched(5, 200);
            assert_eq!(replays.add(first.0, 5, &first.1), None);
            let (time, timing) = (Interval::new(200, 900), Timing::Measured);
            assert_eq!(
                replays.add(second.0, 5, &second.1),
                Some(TimedReplay { graph: 2, time, timing })
            );
            assert!(replays.hides_nodes_of(5) && !replays.hides_nodes_of(6));
            assert!(replays.pending.is_empty());
        }
    }

    #[test]
    fn a_cancelled_replay_keeps_its_nodes_and_drops_its_marker() {
        let mut replays = UnsampledReplays::default();
        replays.begin(5, 2);
        replays.cancel(5);
        assert!(replays.marker_with(Marker::Start.scramble(5)) == Some((Marker::Start, 5)));
        assert!(!replays.hides_nodes_of(5));
        assert_eq!(replays.add(Marker::Start, 5, &fill(100)), None);
        assert!(replays.pending.is_empty());
    }
}
