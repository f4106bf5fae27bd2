//! Lets a program report the work of an accelerator that gpufetto has no backend for.

use std::ops::Range;

use super::abi::{
    AbiSlice, AcceleratorWorkKind, ApiRequest, EventField, EventFieldValue, ProgramEvent, table,
};
use super::{emit, text};

/// Returns the time in the trace's clock, which counts nanoseconds of `CLOCK_BOOTTIME`.
pub fn now() -> u64 {
    crate::os::clock::now()
}

/// A device whose work you report yourself. It gets the tracks, arrows and ranges that a GPU gets.
///
/// ```
/// use gpufetto::{Accelerator, Work};
///
/// let npu = Accelerator::new("NPU 9000", "Example");
/// let (launch, ()) = npu.launch("npuEnqueue", || { /* hand the work to the device */ });
/// // Later, on any thread, with the device's times converted to `gpufetto::now()`:
/// let start = gpufetto::now();
/// npu.submit(Work::kernel("matmul", start..start + 5_000).stream(1).launched_by(launch));
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Accelerator {
    device: u32,
}

/// Ties work to the host call that launched it.
#[derive(Clone, Copy, Debug)]
pub struct Launch(u64);

impl Accelerator {
    /// Adds a device to this and all later recordings. Call it once for each device.
    pub fn new(name: &str, vendor: &str) -> Self {
        let device =
            table().request(&ApiRequest::AddDevice { name: text(name), vendor: text(vendor) });
        Self { device: device.unwrap_or_default() as u32 }
    }

    /// Runs `call`, and records it as the host call `name` on this thread.
    pub fn launch<T>(&self, name: &str, call: impl FnOnce() -> T) -> (Launch, T) {
        if !super::is_recording() {
            return (Launch(0), call());
        }
        let id = table().request(&ApiRequest::NextLaunch).unwrap_or_default();
        let start = now();
        let result = call();
        emit(&ProgramEvent::Launch { name: text(name), start, id });
        (Launch(id), result)
    }

    /// Records finished work. Submit it within five seconds of its launch, or it is not drawn under
    /// the ranges that the launch was made in.
    pub fn submit(&self, work: Work<'_>) {
        let fields = work.args.iter().map(|&(name, value)| EventField {
            name: text(name),
            value: EventFieldValue::Int(value),
        });
        emit(&ProgramEvent::Work {
            kind: work.kind,
            name: text(work.name),
            device: self.device,
            stream: work.stream,
            time: [work.time.start, work.time.end],
            launch: work.launch.0,
            bytes: work.bytes,
            fields: AbiSlice::new(&Vec::from_iter(fields)),
        });
    }
}

/// One piece of an [`Accelerator`]'s work. Times are in the clock of [`now`].
#[derive(Clone, Debug)]
#[must_use = "work is recorded when it is submitted"]
pub struct Work<'a> {
    kind: AcceleratorWorkKind,
    name: &'a str,
    time: Range<u64>,
    stream: u32,
    launch: Launch,
    bytes: u64,
    args: Vec<(&'a str, i64)>,
}

impl<'a> Work<'a> {
    /// Describes a kernel, on stream 0.
    pub fn kernel(name: &'a str, time: Range<u64>) -> Self {
        Self {
            kind: AcceleratorWorkKind::Kernel,
            name,
            time,
            stream: 0,
            launch: Launch(0),
            bytes: 0,
            args: Vec::new(),
        }
    }

    /// Describes a copy of `bytes`, on stream 0.
    pub fn copy(name: &'a str, time: Range<u64>, bytes: u64) -> Self {
        Self { kind: AcceleratorWorkKind::Copy, bytes, ..Self::kernel(name, time) }
    }

    /// Describes a fill of `bytes`, on stream 0.
    pub fn fill(name: &'a str, time: Range<u64>, bytes: u64) -> Self {
        Self { kind: AcceleratorWorkKind::Fill, bytes, ..Self::kernel(name, time) }
    }

    /// Puts the work on another stream. Each stream gets a track.
    pub fn stream(self, stream: u32) -> Self {
        Self { stream, ..self }
    }

    /// Draws an arrow from `launch` to the work.
    pub fn launched_by(self, launch: Launch) -> Self {
        Self { launch, ..self }
    }

    /// Adds a number to show with the work.
    pub fn arg(mut self, name: &'a str, value: i64) -> Self {
        self.args.push((name, value));
        self
    }
}
