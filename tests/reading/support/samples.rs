//! Gives a made-up process samples of its threads. Kineto's files have none, so such a process is
//! written as one of our own traces.

use std::iter::Peekable;

use gpufetto::command_line::model::{Counts, Interval, Nanos, Process};
use gpufetto::test_support::records::{
    Callsite, Fact, HostSample, SampleStatus, Stack, ThreadId, ThreadState, category,
};
use gpufetto::test_support::stages::{
    Anchor, Item, Pipeline, RecordingId, Recordings, Style, parse_python_call,
};

use super::records::read_into;

/// What one thread is found doing.
#[derive(Clone)]
pub struct Sample {
    /// This is `None` for the job's own thread.
    thread: Option<ThreadId>,
    stack: Option<Stack>,
    pub status: SampleStatus,
}

impl Sample {
    /// `stack` is spelled as in `train.py(3): main > train.py(14): tokenize`, and may be empty.
    pub fn running(stack: &str) -> Self {
        let frames = stack.split_terminator(" > ").map(|frame| parse_python_call(frame).unwrap());
        Self {
            thread: None,
            stack: frames.fold(None, |caller, frame| Some(Callsite::new(caller, frame))),
            status: SampleStatus { state: Some(ThreadState::Running), ..SampleStatus::default() },
        }
    }

    pub fn on_thread(self, tid: u32) -> Self {
        Self { thread: Some(ThreadId(tid)), ..self }
    }

    pub fn in_state(mut self, state: ThreadState) -> Self {
        self.status.state = Some(state);
        self
    }

    pub fn asleep_in(mut self, system_call: &str) -> Self {
        self.status.system_call = Some(system_call.into());
        self.in_state(ThreadState::Sleeping)
    }

    pub fn collecting(mut self) -> Self {
        self.status.is_collecting = true;
        self
    }

    pub fn waiting_for_gil(mut self, holder: u32) -> Self {
        (self.status.waits_for_gil, self.status.gil_holder) = (true, Some(ThreadId(holder)));
        self.asleep_in("futex")
    }

    pub(super) fn taken(self, time: Interval, own_thread: ThreadId) -> HostSample {
        let Self { thread, stack, status } = self;
        HostSample { thread: thread.unwrap_or(own_thread), time, stack, status }
    }
}

/// Returns the trace that gpufetto would have recorded of the one process in a Kineto file.
pub(super) fn trace_with_samples(kineto: &str, samples: &[HostSample]) -> Vec<u8> {
    let mut writer = SampleWriter::new(samples);
    read_into(kineto.as_bytes(), &mut writer);
    writer.into_trace()
}

/// Encodes one recording, and puts the samples among its items in order of time.
pub(super) struct SampleWriter<'a> {
    pipeline: Option<Pipeline<Vec<u8>>>,
    samples: Peekable<std::slice::Iter<'a, HostSample>>,
}

impl<'a> SampleWriter<'a> {
    pub(super) fn new(samples: &'a [HostSample]) -> Self {
        Self { pipeline: None, samples: samples.iter().peekable() }
    }

    pub(super) fn into_trace(mut self) -> Vec<u8> {
        std::mem::take(self.pipeline().sink())
    }

    fn pipeline(&mut self) -> &mut Pipeline<Vec<u8>> {
        self.pipeline.as_mut().expect("the file has a process")
    }

    fn write_samples_until(&mut self, time: Nanos) {
        while let Some(sample) = self.samples.next_if(|sample| sample.time.start <= time) {
            self.pipeline().emit(Item::HostSample(sample));
        }
    }
}

impl Recordings for SampleWriter<'_> {
    fn open(&mut self, process: Process) -> RecordingId {
        let earlier = self.pipeline.replace(Pipeline::new(Vec::new(), Style::default(), process));
        assert!(earlier.is_none(), "the file has only one process");
        RecordingId(0)
    }

    fn learn(&mut self, _: RecordingId, fact: &Fact) {
        self.pipeline().learn(fact);
    }

    fn emit(&mut self, _: RecordingId, item: Item<'_>) -> Option<Anchor> {
        match item {
            // Our traces have Python's frames only as the stacks of calls.
            Item::Slice(slice) if slice.category.as_deref() == Some(category::PYTHON_CALL) => {
                return None;
            }
            Item::Call(call, _) => self.write_samples_until(call.time.start),
            _ => {}
        }
        self.pipeline().emit(item)
    }

    fn close(&mut self, _: RecordingId, ending: Option<(Nanos, &Counts)>) {
        self.write_samples_until(Nanos::MAX);
        // One of our own traces has its end among its items.
        if let Some((time, _)) = ending {
            self.pipeline().close(time);
        }
    }
}
