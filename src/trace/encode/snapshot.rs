//! Writes a snapshot in a message of our own, which the report reads, and as instants with stacks,
//! which Perfetto's UI shows.

use prost::Message;

use super::Encoder;
use super::sequence::Stamp;
use super::titles;
use super::track_event::Label;
use super::tracks::Track;
use crate::trace::activity::snapshot::{
    CallSequence, CommunicatorSnapshot, Motion, SequenceKind, Snapshot, ThreadSnapshot,
};
use crate::trace::activity::{Arg, Args, Name, Place, SampleStatus, Stack, category, state_name};
use crate::trace::proto::field::trace_packet;
use crate::trace::proto::{GpufettoSnapshot, gpufetto_snapshot as proto};

impl<S> Encoder<S> {
    pub(super) fn snapshot(&mut self, snapshot: &Snapshot) {
        // Readers assign all that a sequence holds to its process, so that has to be described
        // first.
        self.first_lane(&Track::Process, snapshot.time.end);
        self.show_snapshot(snapshot);
        self.sequence.packet(Stamp::Absolute(snapshot.time.end), |packet, interner| {
            let message = message_of(snapshot, |stack| self.callstacks.iid(stack, interner));
            packet.bytes(trace_packet::GPUFETTO_SNAPSHOT, &message.encode_to_vec());
        });
    }

    fn show_snapshot(&mut self, snapshot: &Snapshot) {
        let mut show = |name: &str, args: Vec<Arg>, stack: Option<&Stack>| {
            let args = &Args::from(args);
            let label = Label::new(name, Some(category::SNAPSHOT), args);
            let label = Label { stack: stack.map(|stack| (stack, 0)), ..label };
            self.mark(&Place::Process(titles::SNAPSHOT.into()), snapshot.time.end, label);
        };
        if let Some(why) = &snapshot.silence {
            show("No answer", vec![Arg::new("reason", why.clone())], None);
        }
        for thread in snapshot.threads.iter().filter(|it| it.is_main || it.stack.is_some()) {
            let name = thread.stack.as_ref().map_or(&thread.name, |stack| &stack.frame.function);
            show(name, args_of(thread), thread.stack.as_ref());
        }
        for launch in &snapshot.launches {
            let args = vec![Arg::new("tid", launch.thread.0), Arg::new("age_ns", launch.age)];
            show(&format!("Unfinished {}", launch.call), args, launch.stack.as_ref());
        }
    }
}

fn args_of(thread: &ThreadSnapshot) -> Vec<Arg> {
    let status = SampleStatus {
        state: thread.state,
        system_call: thread.system_call.clone(),
        gil_holder: if thread.holds_gil { Some(thread.id) } else { None },
        waits_for_gil: thread.waits_for_gil,
        ..SampleStatus::default()
    };
    [vec![Arg::new("tid", thread.id.0)], status.to_args()].concat()
}

/// `iid` interns a stack.
fn message_of(snapshot: &Snapshot, mut iid: impl FnMut(&Stack) -> u64) -> GpufettoSnapshot {
    let text = |name: &Option<Name>| name.as_deref().map(str::to_owned);
    let threads = Vec::from_iter(snapshot.threads.iter().map(|thread| proto::WatchedThread {
        tid: Some(thread.id.0),
        name: Some(thread.name.to_string()),
        is_main: Some(thread.is_main),
        callstack_iid: thread.stack.as_ref().map(&mut iid),
        state: thread.state.map(|state| state_name(state).to_owned()),
        system_call: text(&thread.system_call),
        file: text(&thread.file),
        holds_gil: Some(thread.holds_gil),
        waits_for_gil: Some(thread.waits_for_gil),
        is_in_gpu_driver: Some(thread.is_in_gpu_driver),
        motion: Some(motion_of(thread.motion).into()),
    }));
    let launches = snapshot.launches.iter().map(|launch| proto::UnfinishedLaunch {
        tid: Some(launch.thread.0),
        call: Some(launch.call.to_string()),
        callstack_iid: launch.stack.as_ref().map(&mut iid),
        age: Some(launch.age),
    });
    GpufettoSnapshot {
        duration: Some(snapshot.time.duration()),
        pid: Some(snapshot.pid),
        is_launcher: Some(snapshot.is_launcher),
        silence: text(&snapshot.silence),
        lack_of_stacks: text(&snapshot.lack_of_stacks),
        threads,
        communicators: snapshot.communicators.iter().map(communicator_of).collect(),
        launches: launches.collect(),
    }
}

fn motion_of(motion: Motion) -> proto::Motion {
    match motion {
        Motion::Still => proto::Motion::Still,
        Motion::Busy => proto::Motion::Busy,
        Motion::Returning => proto::Motion::Returning,
        Motion::Moving => proto::Motion::Moving,
    }
}

fn communicator_of(communicator: &CommunicatorSnapshot) -> proto::Communicator {
    let &CommunicatorSnapshot { id, size, rank, ref sequences } = communicator;
    let sequences = sequences.iter().map(sequence_of).collect();
    proto::Communicator { id: Some(id), size, rank, sequences }
}

fn sequence_of(sequence: &CallSequence) -> proto::CallSequence {
    let (direction, peer) = match sequence.kind {
        SequenceKind::Collectives => (None, None),
        SequenceKind::Messages { direction, peer } => (Some(direction.name().to_owned()), peer),
    };
    let latest = sequence.latest.iter().map(|call| proto::EnteredCall {
        operation: Some(call.operation.name().to_owned()),
        bytes: Some(call.bytes),
        root: call.root,
        age: Some(call.age),
    });
    proto::CallSequence {
        direction,
        peer,
        entered: Some(sequence.entered),
        latest: latest.collect(),
    }
}
