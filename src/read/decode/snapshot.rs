//! Reads snapshots. The instants that show them in Perfetto's UI only repeat them, and are skipped.

use super::file::FileDecoder;
use super::limits::{cost, decode_descriptor, name_cut_to};
use super::recording::RecordingDecoder;
use super::wire::Decoded;
use crate::trace::activity::snapshot::{
    CallSequence, CommunicatorSnapshot, EnteredCall, Motion, SequenceKind, Snapshot,
    ThreadSnapshot, UnfinishedLaunch,
};
use crate::trace::activity::{Interval, Name, Nanos, Operation, ThreadId, state_named};
use crate::trace::correlate::Item;
use crate::trace::encode::limits::MAX_NAME_BYTES;
use crate::trace::proto::{GpufettoSnapshot, gpufetto_snapshot as proto};

impl RecordingDecoder {
    pub fn snapshot(&mut self, bytes: &[u8], end: Nanos, file: &mut FileDecoder<'_>) -> Decoded {
        let written: GpufettoSnapshot = decode_descriptor(bytes)?;
        let sequences = written.communicators.iter().flat_map(|it| &it.sequences);
        let entries = written.threads.len() + written.launches.len() + written.communicators.len();
        let calls: usize = sequences.map(|sequence| 1 + sequence.latest.len()).sum();
        file.budget.charge(bytes.len() + (1 + entries) * cost::TABLE_ENTRY + calls * cost::ARG)?;
        let launches = written.launches.iter().map(|launch| self.unfinished_launch(launch));
        let snapshot = Snapshot {
            time: Interval::new(end.saturating_sub(written.duration()), end),
            pid: written.pid(),
            is_launcher: written.is_launcher(),
            silence: written.silence.as_deref().map(name),
            lack_of_stacks: written.lack_of_stacks.as_deref().map(name),
            threads: written.threads.iter().map(|it| self.thread(it)).collect::<Decoded<_>>()?,
            communicators: written.communicators.iter().map(communicator).collect(),
            launches: launches.collect::<Decoded<_>>()?,
        };
        // A snapshot is whole once it is written, so its sequence needs no note that ends it.
        self.unended = None;
        let recording = self.hand_over_facts(file);
        file.out.emit(recording, Item::Snapshot(&snapshot));
        Ok(())
    }

    fn thread(&self, written: &proto::WatchedThread) -> Decoded<ThreadSnapshot> {
        Ok(ThreadSnapshot {
            id: ThreadId(written.tid()),
            name: name(written.name()),
            is_main: written.is_main(),
            stack: self.stack_with_iid(written.callstack_iid)?,
            state: state_named(written.state()),
            system_call: written.system_call.as_deref().map(name),
            file: written.file.as_deref().map(name),
            holds_gil: written.holds_gil(),
            waits_for_gil: written.waits_for_gil(),
            is_in_gpu_driver: written.is_in_gpu_driver(),
            motion: match written.motion() {
                proto::Motion::Still => Motion::Still,
                proto::Motion::Busy => Motion::Busy,
                proto::Motion::Returning => Motion::Returning,
                proto::Motion::Moving => Motion::Moving,
            },
        })
    }

    fn unfinished_launch(&self, written: &proto::UnfinishedLaunch) -> Decoded<UnfinishedLaunch> {
        Ok(UnfinishedLaunch {
            thread: ThreadId(written.tid()),
            call: name(written.call()),
            stack: self.stack_with_iid(written.callstack_iid)?,
            age: written.age(),
        })
    }
}

fn name(text: &str) -> Name {
    name_cut_to(text.as_bytes(), MAX_NAME_BYTES)
}

fn communicator(written: &proto::Communicator) -> CommunicatorSnapshot {
    let sequences = written.sequences.iter().map(sequence).collect();
    CommunicatorSnapshot { id: written.id(), size: written.size, rank: written.rank, sequences }
}

fn sequence(written: &proto::CallSequence) -> CallSequence {
    let kind = match written.direction.as_deref().map(Operation::in_name) {
        Some(direction) => SequenceKind::Messages { direction, peer: written.peer },
        None => SequenceKind::Collectives,
    };
    let latest = written.latest.iter().map(|call| EnteredCall {
        operation: Operation::in_name(call.operation()),
        bytes: call.bytes(),
        root: call.root,
        age: call.age(),
    });
    CallSequence { kind, entered: written.entered(), latest: latest.collect() }
}
