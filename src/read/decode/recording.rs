//! One process's packets, back into the items that they were written from.

use rustc_hash::FxHashMap;

use super::anchors::Anchors;
use super::file::File;
use super::launches::Launches;
use super::limits::{MemoryBudget, cost, decode_descriptor};
use super::open_slice::Begun;
use super::packet::Packet;
use super::sequence::Sequence;
use super::shape::Draft;
use super::subject::Subject;
use super::tracks::Tracks;
use super::wire::Decoded;
use crate::trace::activity::{Arg, Counts, Fact, Role};
use crate::trace::correlate::{Anchor, Item, RecordingId, WorkId, WorkLinks};
use crate::trace::encode::correlation_in;
use crate::trace::proto::TrackDescriptor;

/// The encoder writes at most 512 arrows to one work. Any beyond this many are left out.
const MAX_AWAITED: usize = 4096;

#[derive(Default)]
pub struct Recording {
    /// None until there is something to draw.
    pub id: Option<RecordingId>,
    pub subject: Subject,
    pub tracks: Tracks,
    pub sequence: Sequence,
    /// Packets were lost, so those up to the next fresh start cannot be read.
    pub is_broken: bool,
    /// What was worked out from `sequence`, and is cleared with it.
    pub caches: Caches,
    pub anchors: Anchors,
    pub begun: Option<Begun>,
    pub launches: Launches,
    pub awaited: Vec<Anchor>,
    pub args: Vec<Arg>,
    pub has_work_on_tracks: bool,
    /// Its losses so far. None once it has ended.
    pub unended: Option<Counts>,
}

#[derive(Default)]
pub struct Caches {
    /// By the iid of the call's name.
    pub roles: FxHashMap<u64, Role>,
    /// By kernel iid, in the `gpu` layout.
    pub shapes: FxHashMap<u64, Draft>,
    /// By the encoded fields, in the `track-event` layout.
    pub inline_shapes: FxHashMap<Box<[u8]>, Draft>,
}

impl Recording {
    pub fn under_way() -> Self {
        Self { unended: Some(Counts::default()), ..Self::default() }
    }

    pub fn start_afresh(&mut self, sequence: Sequence, budget: &mut MemoryBudget) {
        budget.refund(self.sequence.charged());
        self.sequence = sequence;
        self.caches = Caches::default();
        self.is_broken = false;
        self.begun = None;
    }

    pub fn describe_track(
        &mut self,
        bytes: &[u8],
        packet: &Packet<'_>,
        file: &mut File<'_>,
    ) -> Decoded {
        let track: TrackDescriptor = decode_descriptor(bytes)?;
        let kind = self.tracks.kind_of(&track);
        self.tracks.describe(&track, &kind, &mut self.subject, file.numbers, &mut file.budget)?;
        if let Some(process) = track.process
            && self.subject.process.is_none()
        {
            let own = process.pid().cast_unsigned();
            let pid = packet.trusted_pid.unwrap_or(own);
            file.contents.pids.extend([own, pid]);
            self.subject.describe_process(process, kind, pid, file.host(), file.numbers);
        }
        self.subject.charge(&mut file.budget)
    }

    /// Notes that the next work or call waited for the work that is known by `key`.
    #[inline]
    pub fn wait_for(&mut self, key: u64) {
        if self.awaited.len() < MAX_AWAITED
            && let Some(anchor) = self.anchors.get(key)
        {
            self.awaited.push(anchor);
        }
    }

    /// Draws work that the file knows as `id`, and that waited for `self.awaited`.
    /// Later arrows will know it by `key`.
    #[inline]
    pub fn draw_work(&mut self, draft: &Draft, id: u64, key: u64, file: &mut File<'_>) -> Decoded {
        file.budget.charge(cost::WORK)?;
        let index = self.launches.index_of(id);
        let recording = self.hand_over_facts(file);
        let links = WorkLinks {
            id: WorkId { correlation: correlation_in(id), index: index.unwrap_or(0) },
            with_launch: index.is_some(),
            awaited: &self.awaited,
            range: draft.range.as_ref(),
            captured_at: draft.captured_at.as_ref(),
            replay_stream: draft.replay_stream,
        };
        if let Some(anchor) = file.out.emit(recording, Item::Work(&draft.work, links)) {
            self.anchors.push(key, anchor);
        }
        self.awaited.clear();
        Ok(())
    }

    pub fn note_work_on_tracks(&mut self) {
        if !std::mem::replace(&mut self.has_work_on_tracks, true) {
            self.subject.learn(Fact::WorkWasOnTracks);
        }
    }

    /// Returns the recording to draw on. A process with only notes to show is not described.
    #[inline]
    pub fn hand_over_facts(&mut self, file: &mut File<'_>) -> RecordingId {
        let recording = match (self.id, &self.subject.process) {
            (Some(recording), _) => recording,
            (None, Some(process)) => *self.id.insert(file.out.open(process.clone())),
            (None, None) => return file.shared_recording(),
        };
        if self.subject.has_new_facts() {
            for fact in self.subject.take_new_facts(file.numbers) {
                file.out.learn(recording, &fact);
            }
        }
        recording
    }
}
