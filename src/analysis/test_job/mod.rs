//! Makes up small jobs for the tests of findings. All lengths are in microseconds.

mod allocator;

use super::findings::common::finding::Finding;
use super::findings::common::rule::Rule;
use super::report::builder::ReportBuilder;
use super::report::partial::{PartialReport, ReportOptions};
use super::tables::builder::TableBuilder;
use crate::text;
use crate::trace::activity::memory::{MemoryChange, MemoryEvent, REQUESTED_BYTES, RETRY};
use crate::trace::activity::snapshot::Snapshot;
use crate::trace::activity::{
    Api, Arg, Args, Call, Callsites, Collective, CorrelationId, CounterSample, Device, DeviceId,
    Direction, Fact, Frame, GpuCounter, HostSample, Interval, Nanos, Operation, Place, Process,
    Role, SampleStatus, SharedArgs, Slice, Stack, StreamId, ThreadId, ThreadState, Work, WorkKind,
    category, operator,
};
use crate::trace::correlate::{CallLinks, Item, Recordings, WorkId, WorkLinks};
use allocator::TestAllocator;

const MICROSECOND: Nanos = 1000;
const STEPS: u32 = 10;
const LAUNCH_MICROS: u64 = 5;
const THREAD: ThreadId = ThreadId(1);
const OTHER_THREAD: ThreadId = ThreadId(2);

/// The file, line and function of each frame, from the outermost.
type Frames<'a> = &'a [(&'a str, u32, &'a str)];

/// One rank, with one thread and one stream.
pub struct TestJob {
    /// The number of the step that is being made.
    pub step: u32,
    /// This comes after all the job's events.
    pub snapshot: Option<Snapshot>,
    rank: u32,
    gpu: DeviceId,
    architecture: String,
    /// Later calls have this stack.
    stack: Option<Stack>,
    events: Vec<Event>,
    host_time: Nanos,
    gpu_free_at: Nanos,
    collectives: u64,
    allocator: TestAllocator,
}

/// A block of PyTorch's allocator.
pub struct Block {
    address: u64,
    bytes: i64,
}

enum Event {
    Range(Slice),
    Call(Box<Call>, Option<Work>),
    Work(Work),
    Sample(CounterSample),
    HostSample(HostSample),
}

impl TestJob {
    /// The job has the GPU whose number is its rank.
    pub fn new(rank: u32) -> Self {
        let gpu = DeviceId { api: Api::Cuda, ordinal: rank };
        Self {
            step: 0,
            snapshot: None,
            rank,
            gpu,
            architecture: "sm_90".to_owned(),
            stack: None,
            events: Vec::new(),
            host_time: 0,
            gpu_free_at: 0,
            collectives: 0,
            allocator: TestAllocator::default(),
        }
    }

    pub fn with_steps(rank: u32, step: impl Fn(&mut Self)) -> Self {
        Self::new(rank).steps(step)
    }

    pub fn on_gpu(mut self, ordinal: u32) -> Self {
        self.gpu.ordinal = ordinal;
        self
    }

    pub fn with_architecture(self, architecture: &str) -> Self {
        Self { architecture: architecture.to_owned(), ..self }
    }

    /// Makes the later calls from this line of the program.
    pub fn at_line(&mut self, line: u32, function: &str) {
        self.at_stack(&[("model.py", line, function)]);
    }

    pub fn at_stack(&mut self, frames: Frames<'_>) {
        self.stack = stack_of(frames);
    }

    /// Runs `step` ten times, each time inside a range that marks a step.
    pub fn steps(mut self, step: impl Fn(&mut Self)) -> Self {
        for number in 0..STEPS {
            self.step = number;
            self.range("step", &step);
        }
        self
    }

    pub fn range(&mut self, name: &str, body: impl FnOnce(&mut Self)) {
        self.slice(name, "user_annotation", Args::default(), body);
    }

    /// Runs `body` inside an operator whose inputs are bf16 tensors with these shapes.
    pub fn operator(&mut self, name: &str, shapes: &str, body: impl FnOnce(&mut Self)) {
        let types = Arg::new(operator::TYPES, "[bfloat16, bfloat16]");
        self.slice(name, "cpu_op", vec![Arg::new(operator::SHAPES, shapes), types].into(), body);
    }

    fn slice(&mut self, name: &str, category: &str, args: Args, body: impl FnOnce(&mut Self)) {
        let (index, start) = (self.events.len(), self.host_time);
        body(self);
        let time = Interval::new(start, self.host_time);
        let mut slice = Slice::new(Place::Thread(THREAD), time, name.into(), args);
        slice.category = Some(category.into());
        self.events.insert(index, Event::Range(slice));
    }

    /// Lets time pass on the host.
    pub fn host(&mut self, micros: u64) {
        self.host_time += micros * MICROSECOND;
    }

    /// Lets time pass on the host, with a sample of it.
    pub fn sampled(&mut self, frames: Frames<'_>, status: SampleStatus, micros: u64) {
        self.sample_thread(THREAD, frames, status, micros);
        self.host(micros);
    }

    pub fn running() -> SampleStatus {
        SampleStatus { state: Some(ThreadState::Running), ..SampleStatus::default() }
    }

    /// Lets time pass in which another thread holds the GIL.
    pub fn wait_for_gil(&mut self, waiter: Frames<'_>, holder: Frames<'_>, micros: u64) {
        let holding = SampleStatus { gil_holder: Some(OTHER_THREAD), ..Self::running() };
        let state = Some(ThreadState::Sleeping);
        let waiting = SampleStatus { state, waits_for_gil: true, ..holding.clone() };
        self.sample_thread(OTHER_THREAD, holder, holding, micros);
        self.sampled(waiter, waiting, micros);
    }

    fn sample_thread(
        &mut self,
        thread: ThreadId,
        frames: Frames<'_>,
        status: SampleStatus,
        micros: u64,
    ) {
        let stack = stack_of(frames);
        let time = Interval::new(self.host_time, self.host_time + micros * MICROSECOND);
        self.events.push(Event::HostSample(HostSample { thread, time, stack, status }));
    }

    /// Keeps the next work from starting for this long after the GPU is free.
    pub fn hold_gpu(&mut self, micros: u64) {
        self.gpu_free_at += micros * MICROSECOND;
    }

    pub fn call(&mut self, name: &str, micros: u64) {
        let call = self.make_call(name, micros);
        self.events.push(Event::Call(call, None));
    }

    pub fn synchronize(&mut self) {
        self.call(
            "cudaStreamSynchronize",
            self.gpu_free_at.saturating_sub(self.host_time) / MICROSECOND,
        );
    }

    pub fn launch(&mut self, name: &str, micros: u64) {
        self.run(("cudaLaunchKernel", LAUNCH_MICROS), WorkKind::Kernel, name, micros, |_| {});
    }

    pub fn launch_blocks(&mut self, name: &str, blocks: u32, micros: u64) {
        self.run(("cudaLaunchKernel", LAUNCH_MICROS), WorkKind::Kernel, name, micros, |kernel| {
            kernel.args = SharedArgs::from([Arg::new("grid_size", blocks)]).into()
        });
    }

    /// Launches a kernel with a call that takes `call_micros`.
    pub fn launch_slowly(&mut self, name: &str, call_micros: u64, micros: u64) {
        self.run(("cudaLaunchKernel", call_micros), WorkKind::Kernel, name, micros, |_| {});
    }

    /// Launches a graph of one kernel, with a call that takes `call_micros`.
    pub fn launch_graph(&mut self, name: &str, call_micros: u64, micros: u64) {
        self.run(("cudaGraphLaunch", call_micros), WorkKind::Kernel, name, micros, |_| {});
    }

    /// Launches a kernel, and leaves its call out of the trace.
    pub fn launch_unseen(&mut self, name: &str, micros: u64) {
        self.launch(name, micros);
        if let Some(Event::Call(_, Some(work))) = self.events.pop() {
            self.events.push(Event::Work(work));
        }
    }

    pub fn upload(&mut self, name: &str, micros: u64, bytes: u64) {
        let kind = WorkKind::Copy(Direction::HostToDevice);
        self.run(("cudaMemcpyAsync", LAUNCH_MICROS), kind, name, micros, |copy| {
            copy.bytes = Some(bytes)
        });
    }

    /// Runs the next all-reduce of a communicator that has two ranks.
    pub fn all_reduce(&mut self, micros: u64) {
        let collective = Collective {
            operation: Operation::AllReduce,
            bytes: Some(1 << 20),
            communicator: Some("world".into()),
            group_size: Some(2),
            sequence: Some(self.collectives),
            ..Collective::default()
        };
        self.collectives += 1;
        let name = "ncclDevKernel_AllReduce";
        self.run(("cudaLaunchKernel", LAUNCH_MICROS), WorkKind::Kernel, name, micros, |kernel| {
            collective.describe(kernel)
        });
    }

    pub fn sample(&mut self, counter: GpuCounter, value: f64) {
        self.events.push(Event::Sample(CounterSample {
            time: self.host_time,
            device: self.gpu,
            counter,
            value,
        }));
    }

    pub fn allocate(&mut self, mebibytes: u64) -> Block {
        let address = self.allocator.events.len() as u64 + 1;
        let bytes = (mebibytes << 20).cast_signed();
        let change = self.allocator.change(self.gpu, address, bytes);
        self.change_memory(change);
        Block { address, bytes }
    }

    pub fn free(&mut self, block: Block) {
        let change = self.allocator.change(self.gpu, block.address, -block.bytes);
        self.change_memory(change);
    }

    /// Allocates a block after emptying the cache, which takes `micros`.
    pub fn allocate_after_retry(&mut self, mebibytes: u64, micros: u64) -> Block {
        let args = vec![Arg::new(REQUESTED_BYTES, mebibytes << 20)].into();
        self.slice(RETRY, category::ALLOCATOR_RETRY, args, |job| job.call("cudaFree", micros));
        self.allocate(mebibytes)
    }

    pub fn fail_to_allocate(&mut self, mebibytes: u64) {
        self.change_memory(self.allocator.failure(self.gpu, mebibytes << 20));
    }

    /// Fails, and leaves only the failing thread's own copy of that.
    pub fn fail_and_abort(&mut self, mebibytes: u64) {
        self.fail_to_allocate(mebibytes);
        self.allocator.fatal_failure = self.allocator.events.pop();
    }

    fn change_memory(&mut self, change: MemoryChange) {
        self.host(1);
        let (time, stack) = (self.host_time, self.stack.clone());
        self.allocator.events.push(MemoryEvent { time, thread: Some(THREAD), stack, change });
    }

    fn make_call(&mut self, name: &str, micros: u64) -> Box<Call> {
        let start = self.host_time;
        self.host(micros);
        let call =
            Call::new(name.into(), Role::of(name), THREAD, Interval::new(start, self.host_time));
        Box::new(Call { stack: self.stack.clone(), ..call })
    }

    fn run(
        &mut self,
        (function, call_micros): (&str, u64),
        kind: WorkKind,
        name: &str,
        micros: u64,
        describe: impl FnOnce(&mut Work),
    ) {
        let call = self.make_call(function, call_micros);
        let start = self.gpu_free_at.max(self.host_time);
        self.gpu_free_at = start + micros * MICROSECOND;
        let time = Interval::new(start, self.gpu_free_at);
        let mut work = Work::new(kind, name.into(), time, self.gpu, StreamId::new(Api::Cuda, 7));
        describe(&mut work);
        self.events.push(Event::Call(call, Some(work)));
    }

    fn feed(&self, builder: &mut TableBuilder<'_>) {
        let process = Process { pid: 100 + self.rank, rank: Some(self.rank), ..Process::default() };
        let recording = builder.open(process);
        let device = Device {
            architecture: Some(self.architecture.clone()),
            properties: vec![
                ("multiprocessors".to_owned(), "132".to_owned()),
                ("memory_bytes".to_owned(), allocator::CAPACITY.to_string()),
            ],
            ..Device::new(self.gpu, String::new(), "NVIDIA")
        };
        builder.learn(recording, &Fact::Device(device.into()));
        for (number, event) in (1..).zip(&self.events) {
            let mut emit = |item| _ = builder.emit(recording, item);
            let id = WorkId { correlation: CorrelationId::new(Api::Cuda, number), index: 0 };
            match event {
                Event::Work(work) => emit(Item::Work(work, WorkLinks::new(id))),
                Event::Range(slice) => emit(Item::Slice(slice)),
                Event::Sample(sample) => emit(Item::CounterSample(*sample)),
                Event::HostSample(sample) => emit(Item::HostSample(sample)),
                Event::Call(call, None) => emit(Item::Call(call, CallLinks::default())),
                Event::Call(call, Some(work)) => {
                    emit(Item::Call(
                        call,
                        CallLinks { launched: Some(id), ..CallLinks::default() },
                    ));
                    let links = WorkLinks { with_launch: true, ..WorkLinks::new(id) };
                    emit(Item::Work(work, links));
                }
            }
        }
        self.allocator.feed(builder, recording);
        if let Some(snapshot) = &self.snapshot {
            builder.emit(recording, Item::Snapshot(snapshot));
        }
    }
}

fn stack_of(frames: Frames<'_>) -> Option<Stack> {
    frames.iter().fold(None, |caller, &(file, line, function)| {
        let frame = Frame { file: file.into(), function: function.into(), line };
        Some(Callsites::default().inside(caller.as_ref(), &frame))
    })
}

/// Reports on `jobs` together, and returns the findings in order. The tracer's own cost is last.
pub fn findings<const N: usize>(jobs: [TestJob; N]) -> Vec<Finding> {
    let options = ReportOptions::default();
    let mut tables = TableBuilder::new(&options.scope);
    jobs.iter().for_each(|job| job.feed(&mut tables));
    let (tables, mut builder) = (tables.finish(), ReportBuilder::new(&options));
    builder.add(&tables, PartialReport::of(&tables, &options, None).unwrap());
    let report = builder.finish(Vec::new()).unwrap();
    report.findings.into_iter().chain(report.tracer).collect()
}

pub fn kinds<const N: usize>(jobs: [TestJob; N]) -> Vec<&'static str> {
    findings(jobs).iter().map(|finding| finding.kind).collect()
}

/// Reports on `jobs` together, and returns all the words of the finding that `rule` makes.
pub fn describe_finding<const N: usize>(rule: &Rule, jobs: [TestJob; N]) -> String {
    let findings = findings(jobs);
    let finding = findings.iter().find(|finding| finding.kind == rule.kind);
    let finding = finding.unwrap_or_else(|| panic!("there is no {} in {findings:#?}", rule.kind));
    let worst = text::nanos(finding.span.duration_ns);
    format!(
        "{}\n{}\nThe worst instance lasts {worst}.\n{}",
        finding.summary, finding.evidence, finding.advice
    )
}
