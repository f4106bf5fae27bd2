//! Builds the trace of a made-up process, whose every time is known.

use std::collections::BTreeMap;

use gpufetto::command_line::model::Interval;
use gpufetto::test_support::records::{HostSample, ThreadId};
use serde_json::{Value, json};

use super::graphs::{GRAPH, SAMPLED, sample_marked_replays};
use super::kineto::{self, with};
use super::lab::Lab;
use super::samples::{Sample, trace_with_samples};

pub const UPLOAD: &str = "Memcpy HtoD (Pinned -> Device)";
pub const PAGEABLE_UPLOAD: &str = "Memcpy HtoD (Pageable -> Device)";
/// The stream that PyTorch uses by default.
const MAIN_STREAM: u32 = 7;
const START: i64 = 1000;
const CALL_TIME: i64 = 4;
const LAUNCH_LATENCY: i64 = 6;

/// One process, whose streams run their work in order. All times are in microseconds.
pub struct Job {
    pub rank: u32,
    /// How far this host's clock is ahead.
    pub clock_error: i64,
    pid: u32,
    now: i64,
    stream: u32,
    /// When each stream finishes what it has been given.
    free_at: BTreeMap<u32, i64>,
    events: Vec<Value>,
    samples: Vec<HostSample>,
    calls: u64,
    /// The bytes that PyTorch's allocator has handed out.
    allocated: i64,
    /// While a graph is replayed, work has these args and no call of its own.
    node_args: Option<Value>,
}

/// Launches 10 ms of kernels, which takes the host almost no time.
pub fn compute(job: &mut Job) {
    job.launch("embed", 1000);
    for _ in 0..4 {
        job.launch("gemm", 2000);
    }
    job.launch("update", 1000);
}

impl Job {
    pub fn new(rank: u32) -> Self {
        Self {
            rank,
            clock_error: 0,
            pid: 100 + rank,
            now: START,
            stream: MAIN_STREAM,
            free_at: BTreeMap::new(),
            events: Vec::new(),
            samples: Vec::new(),
            calls: 0,
            allocated: 0,
            node_args: None,
        }
    }

    /// Returns rank 0 after `count` steps. `body` gets each step's number.
    pub fn with_steps(count: u32, body: impl FnMut(&mut Self, u32)) -> Self {
        Self::new(0).steps(count, body)
    }

    pub fn steps(mut self, count: u32, mut body: impl FnMut(&mut Self, u32)) -> Self {
        for step in 0..count {
            self.range(&format!("ProfilerStep#{step}"), |job| body(job, step));
        }
        self
    }

    /// Returns how long the host has run.
    pub fn elapsed(&self) -> i64 {
        self.now - START
    }

    /// Spends time in host code.
    pub fn host(&mut self, duration: i64) {
        self.now += duration;
    }

    /// Spends time in host code, all of which has these samples, each of another thread.
    pub fn sampled(&mut self, duration: i64, samples: impl IntoIterator<Item = Sample>) {
        let [start, end] = [self.now, self.now + duration].map(|time| self.wall_clock(time));
        let (time, thread) = (Interval::new(start, end), ThreadId(self.pid));
        self.samples.extend(samples.into_iter().map(|sample| sample.taken(time, thread)));
        self.host(duration);
    }

    /// Makes a CUDA call that launches nothing.
    pub fn call(&mut self, name: &str, duration: i64) {
        if self.node_args.is_some() {
            return;
        }
        self.calls += 1;
        let start = self.now;
        self.host(duration);
        self.host_event("cuda_runtime", name, start, json!({"correlation": self.calls}));
    }

    pub fn launch(&mut self, name: &str, duration: i64) {
        self.launch_with(name, duration, json!({}));
    }

    pub(super) fn launch_with(&mut self, name: &str, duration: i64, args: Value) {
        let start = self.next_start();
        self.call("cudaLaunchKernel", CALL_TIME);
        self.gpu_event("kernel", name, start, duration, args);
    }

    /// Replays a graph that has the work of `nodes`.
    pub fn replay(&mut self, graph: u32, is_sampled: bool, nodes: impl FnOnce(&mut Self)) {
        self.begin_replay(graph, is_sampled);
        nodes(self);
        self.end_replay();
    }

    /// The launch takes 100 µs, or 400 µs if the replay is sampled.
    pub fn begin_replay(&mut self, graph: u32, is_sampled: bool) {
        self.call("cudaGraphLaunch", if is_sampled { 400 } else { 100 });
        self.node_args = Some(json!({GRAPH: graph, SAMPLED: u8::from(is_sampled)}));
    }

    pub fn end_replay(&mut self) {
        self.node_args = None;
    }

    /// Makes the stream's next work start this much later, as an unrecorded process would.
    pub fn hold_gpu(&mut self, duration: i64) {
        self.free_at.insert(self.stream, self.next_start() + duration);
    }

    /// A copy from pageable memory blocks the host until it is done.
    pub fn copy(&mut self, name: &str, duration: i64, bytes: u64) {
        let start = self.next_start();
        let blocked_for = start + duration + 1 - self.now;
        self.call("cudaMemcpyAsync", if name == PAGEABLE_UPLOAD { blocked_for } else { CALL_TIME });
        self.gpu_event("gpu_memcpy", name, start, duration, json!({"bytes": bytes}));
    }

    pub fn synchronize(&mut self) {
        let done = self.free_at.values().copied().fold(self.now, i64::max);
        self.call("cudaDeviceSynchronize", done + CALL_TIME - self.now);
    }

    /// Has PyTorch allocate a block, and returns its address.
    pub fn allocate(&mut self, bytes: i64) -> i64 {
        let address = self.now;
        self.change_memory(address, bytes);
        address
    }

    pub fn free(&mut self, address: i64, bytes: i64) {
        self.change_memory(address, -bytes);
    }

    pub fn fail_to_allocate(&mut self, bytes: i64) {
        self.memory_event("[OutOfMemory]", json!({"Bytes": bytes}));
    }

    fn change_memory(&mut self, address: i64, bytes: i64) {
        self.allocated += bytes;
        self.memory_event("[memory]", json!({"Addr": address, "Bytes": bytes}));
    }

    /// The cache has nothing in it that is unused.
    fn memory_event(&mut self, name: &str, args: Value) {
        let totals = json!({
            "Device Type": 1, "Device Id": self.rank,
            "Total Allocated": self.allocated, "Total Reserved": self.allocated,
        });
        self.events.push(json!({
            "ph": "i", "cat": "cpu_instant_event", "s": "t", "name": name,
            "pid": self.pid, "tid": self.pid, "ts": self.now, "args": with(args, totals),
        }));
        self.host(1);
    }

    pub fn on_stream(&mut self, stream: u32, body: impl FnOnce(&mut Self)) {
        let previous = std::mem::replace(&mut self.stream, stream);
        body(self);
        self.stream = previous;
    }

    pub fn range(&mut self, name: &str, body: impl FnOnce(&mut Self)) {
        self.scope("user_annotation", name, json!({}), body);
    }

    /// `frame` is spelled as Kineto does, such as `train.py(10): step`.
    pub fn python(&mut self, frame: &str, body: impl FnOnce(&mut Self)) {
        self.scope("python_function", frame, json!({}), body);
    }

    pub fn operator(&mut self, name: &str, args: Value, body: impl FnOnce(&mut Self)) {
        self.scope("cpu_op", name, args, body);
    }

    pub fn to_json(&self) -> String {
        let base_time = self.wall_clock(0);
        let header =
            json!({"distributedInfo": {"rank": self.rank}, "baseTimeNanoseconds": base_time});
        kineto::file(self.events.iter().cloned(), header)
    }

    /// Returns one of our own traces, which has the samples.
    pub fn to_trace(&self) -> Vec<u8> {
        trace_with_samples(&self.to_json(), &self.samples)
    }

    /// Returns one of our own traces, in which each replay that is not sampled is one kernel.
    pub fn to_sampled_trace(&self) -> Vec<u8> {
        sample_marked_replays(&self.to_json())
    }

    pub fn has_samples(&self) -> bool {
        !self.samples.is_empty()
    }

    /// Returns what `report --json` says about the job with these flags.
    #[track_caller]
    pub fn report(&self, flags: &str) -> Value {
        let lab = Lab::new();
        lab.report(&format!("{} {flags}", self.save(&lab, "job", self.has_samples())))
    }

    /// Writes one of our own traces or else a Kineto file, and returns its name.
    pub(super) fn save(&self, lab: &Lab, stem: &str, is_own: bool) -> String {
        let name = format!("{stem}.{}", if is_own { "pftrace" } else { "json" });
        lab.write(&name, if is_own { self.to_trace() } else { self.to_json().into() });
        name
    }

    /// Returns the nanoseconds that this host's clock shows at `time`.
    fn wall_clock(&self, time: i64) -> u64 {
        (10_i64.pow(18) + (self.clock_error + time) * 1000) as u64
    }

    /// Returns when work that is launched now would start.
    pub(super) fn next_start(&self) -> i64 {
        (self.now + LAUNCH_LATENCY).max(self.free_at.get(&self.stream).copied().unwrap_or(0))
    }

    fn scope(&mut self, category: &str, name: &str, args: Value, body: impl FnOnce(&mut Self)) {
        let start = self.enter();
        body(self);
        self.leave(category, name, start, args);
    }

    /// Entering a scope and leaving it each take a microsecond. Returns the scope's start.
    pub(super) fn enter(&mut self) -> i64 {
        self.host(1);
        self.now - 1
    }

    pub(super) fn leave(&mut self, category: &str, name: &str, start: i64, args: Value) {
        self.host(1);
        self.host_event(category, name, start, args);
    }

    /// Adds an event that ends now.
    fn host_event(&mut self, category: &str, name: &str, start: i64, args: Value) {
        self.events.push(json!({
            "ph": "X", "cat": category, "name": name, "pid": self.pid, "tid": self.pid,
            "ts": start, "dur": self.now - start, "args": args,
        }));
    }

    /// Adds the work of the latest call.
    fn gpu_event(&mut self, category: &str, name: &str, start: i64, duration: i64, args: Value) {
        self.free_at.insert(self.stream, start + duration);
        let place = json!({"device": self.rank, "stream": self.stream, "correlation": self.calls});
        let args = with(args, self.node_args.clone().unwrap_or(json!({})));
        self.events.push(json!({
            "ph": "X", "cat": category, "name": name, "pid": self.rank, "tid": self.stream,
            "ts": start, "dur": duration, "args": with(args, place),
        }));
    }
}
