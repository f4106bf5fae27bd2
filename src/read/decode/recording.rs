//! The state in which one process's packets are turned back into the items that they were written
//! from.

use rustc_hash::FxHashMap;

use super::anchors::Anchors;
use super::facts::DecodedFacts;
use super::file::FileDecoder;
use super::launches::LaunchArrows;
use super::limits::{MemoryBudget, cost, decode_descriptor};
use super::open_slice::OpenSlice;
use super::packet::Packet;
use super::sequence::SequenceState;
use super::shape::DecodedWork;
use super::tracks::KnownTracks;
use super::wire::Decoded;
use crate::trace::activity::{Arg, Counts, Fact, Role};
use crate::trace::correlate::{Anchor, Item, RecordingId, WorkId, WorkLinks};
use crate::trace::encode::correlation_in;
use crate::trace::proto::TrackDescriptor;

/// The encoder writes at most 512 arrows to one work. Any beyond this many are left out.
const MAX_AWAITED: usize = 4096;

/// All that is known about one of our packet sequences. The modules `track_event`, `render_stage`
/// and `gpu_counter` add the methods that read its events.
#[derive(Default)]
pub struct RecordingDecoder {
    /// The consumer's id for the recording, which is `None` until there is an item to emit.
    pub id: Option<RecordingId>,
    pub facts: DecodedFacts,
    pub tracks: KnownTracks,
    pub sequence: SequenceState,
    /// Whether packets were lost, in which case those up to the next fresh start cannot be read.
    pub is_broken: bool,
    /// What was worked out from `sequence`, and is cleared with it.
    pub caches: SequenceCaches,
    pub anchors: Anchors,
    pub begun: Option<OpenSlice>,
    pub launches: LaunchArrows,
    /// The work that the next work or call waited for.
    pub awaited: Vec<Anchor>,
    /// The args of the event that is being read.
    pub args: Vec<Arg>,
    pub has_work_on_tracks: bool,
    /// The recording's losses so far, or `None` once it has ended.
    pub unended: Option<Counts>,
}

/// What has been worked out from interned data, so that it is not worked out for each event.
#[derive(Default)]
pub struct SequenceCaches {
    /// The role of each call, by the iid of its name.
    pub roles: FxHashMap<u64, Role>,
    /// The shapes of work in the `gpu` layout, by the iid of the kernel.
    pub shapes: FxHashMap<u64, DecodedWork>,
    /// The shapes of work in the `track-event` layout, by their encoded fields.
    pub inline_shapes: FxHashMap<Box<[u8]>, DecodedWork>,
}

impl RecordingDecoder {
    pub fn under_way() -> Self {
        Self { unended: Some(Counts::default()), ..Self::default() }
    }

    pub fn start_afresh(&mut self, sequence: SequenceState, budget: &mut MemoryBudget) {
        budget.refund(self.sequence.charged());
        self.sequence = sequence;
        self.caches = SequenceCaches::default();
        self.is_broken = false;
        self.begun = None;
    }

    pub fn describe_track(
        &mut self,
        bytes: &[u8],
        packet: &Packet<'_>,
        file: &mut FileDecoder<'_>,
    ) -> Decoded {
        let track: TrackDescriptor = decode_descriptor(bytes)?;
        let kind = self.tracks.kind_of(&track);
        self.tracks.describe(&track, &kind, &mut self.facts, file.numbers, &mut file.budget)?;
        if let Some(process) = track.process
            && self.facts.process.is_none()
        {
            let own = process.pid().cast_unsigned();
            let pid = packet.trusted_pid.unwrap_or(own);
            file.contents.pids.extend([own, pid]);
            self.facts.describe_process(process, kind, pid, file.host(), file.numbers);
        }
        self.facts.charge(&mut file.budget)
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

    /// Emits work that the file knows as `id`, and that waited for `self.awaited`. Later arrows
    /// will know it by `key`.
    #[inline]
    pub fn emit_work(
        &mut self,
        decoded: &DecodedWork,
        id: u64,
        key: u64,
        file: &mut FileDecoder<'_>,
    ) -> Decoded {
        file.budget.charge(cost::WORK)?;
        let index = self.launches.index_of(id);
        let recording = self.hand_over_facts(file);
        let links = WorkLinks {
            id: WorkId { correlation: correlation_in(id), index: index.unwrap_or(0) },
            with_launch: index.is_some(),
            awaited: &self.awaited,
            range: decoded.range.as_ref(),
            captured_at: decoded.captured_at.as_ref(),
            source_line: decoded.source_line.as_ref(),
            replay_stream: decoded.replay_stream,
        };
        if let Some(anchor) = file.out.emit(recording, Item::Work(&decoded.work, links)) {
            self.anchors.push(key, anchor);
        }
        self.awaited.clear();
        Ok(())
    }

    pub fn note_work_on_tracks(&mut self) {
        if !std::mem::replace(&mut self.has_work_on_tracks, true) {
            self.facts.learn(Fact::WorkWasOnTracks);
        }
    }

    /// Tells the consumer any new facts, and returns the recording to emit to. A process that has
    /// only notes to show is not described in the trace, so its notes go to the file's shared
    /// recording.
    #[inline]
    pub fn hand_over_facts(&mut self, file: &mut FileDecoder<'_>) -> RecordingId {
        let recording = match (self.id, &self.facts.process) {
            (Some(recording), _) => recording,
            (None, Some(process)) => *self.id.insert(file.out.open(process.clone())),
            (None, None) => return file.shared_recording(),
        };
        if self.facts.has_new_facts() {
            for fact in self.facts.take_new_facts(file.numbers) {
                file.out.learn(recording, &fact);
            }
        }
        recording
    }
}
