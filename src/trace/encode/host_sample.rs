//! Writes a sample of a host thread: as a slice, which shows under the GPU's gap in any version of
//! the UI, and as a `StackSample`, of which v58 and later draw a flame graph for a selection.

use super::sequence::Stamp;
use super::track_event::Label;
use super::{Encoder, Layout};
use crate::trace::activity::{HostSample, Place, category};
use crate::trace::proto::field::{stack_sample, task_context, trace_packet};

impl<S> Encoder<S> {
    pub(super) fn host_sample(&mut self, sample: &HostSample) {
        let HostSample { thread, time, ref stack, ref status } = *sample;
        let args = status.to_args().into();
        // The slice has no weight, since the weights of track events are GPU time.
        let label = Label {
            stack: stack.as_ref().map(|stack| (stack, 0)),
            ..Label::new(sample.title(), Some(category::HOST_SAMPLE), &args)
        };
        self.labelled_slice(&Place::Samples(thread), time, label, &[]);

        // Perfetto does not translate a `StackSample`'s pid between namespaces, and a process in
        // another namespace has the `track-event` layout for the same reason.
        let (Some(stack), Layout::Gpu) = (stack, self.layout) else { return };
        let pid = self.facts.process.pid;
        self.sequence.packet(Stamp::Host(time.start), |packet, interner| {
            packet.nested(trace_packet::STACK_SAMPLE, |fields| {
                fields.nested(stack_sample::TASK_CONTEXT, |task| {
                    task.varint(task_context::PID, pid.into());
                    task.varint(task_context::TID, thread.0.into());
                });
                fields.varint(stack_sample::CALLSTACK_IID, self.callstacks.iid(stack, interner));
                fields.varint(stack_sample::PRIMARY_WEIGHT, time.duration());
            });
        });
    }
}
