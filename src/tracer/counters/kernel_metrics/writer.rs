//! Writes the samples of one GPU to the trace, and counts those that never came.
//!
//! A sample is written as one value of each counter at the sample's start, so its end is the next
//! sample's start. Readers know that samples are missing where that comes unusually late.

use crate::trace::activity::{
    Count, CounterSample, Device, DeviceId, Fact, GpuCounter, Interval, Nanos, Notice, Process,
    SECOND,
};
use crate::trace::correlate::Item;
use crate::trace::encode::{Layout, Style};
use crate::trace::pipeline::Pipeline;
use crate::trace::sink::Sink;

/// Values are rounded to this fraction of a percent. A power of two leaves most bytes of a double
/// at zero, which compresses well.
const STEPS_IN_A_PERCENT: f64 = 8.0;
/// An idle GPU still uses its memory a little.
const MAX_IDLE_DRAM_PERCENT: f64 = 0.5;
/// A sample that ends this far in the future has a time from some other clock.
const MAX_LEAD: Nanos = SECOND;

/// The recording of one GPU's kernel metrics. It belongs to `record`'s own process.
pub struct MetricWriter<S> {
    pipeline: Pipeline<S>,
    device: DeviceId,
    /// This is the start of sampling, and from then on the end of the latest sample.
    covered_until: Nanos,
    /// The length of the latest sample, which is 0 until the first one comes.
    interval: Nanos,
    idle: Idle,
    pub taken: u64,
    pub lost: u64,
    /// The most processes that had a context on the GPU at once.
    pub most_processes: usize,
}

/// Only the first and the last sample of an idle stretch are written.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Idle {
    No,
    FirstIsWritten,
    LastStartedAt(Nanos),
}

impl<S: Sink> MetricWriter<S> {
    /// Sampling begins after `start`.
    pub fn new(sink: S, layout: Layout, device: Device, start: Nanos) -> Self {
        let name = "gpufetto record".to_owned();
        let process = Process { pid: std::process::id(), name, ..Process::default() };
        let mut pipeline = Pipeline::new(sink, Style { layout, ..Style::default() }, process);
        let id = device.id;
        pipeline.learn(&Fact::Device(device.into()));
        Self {
            pipeline,
            device: id,
            covered_until: start,
            interval: 0,
            idle: Idle::No,
            taken: 0,
            lost: 0,
            most_processes: 0,
        }
    }

    /// Takes a sample that has a value for each of `counters`. A sample whose time cannot be right
    /// is ignored, and so counts among those that are missing before the next.
    pub fn add(&mut self, time: Interval, counters: &[GpuCounter], values: &[f64], now: Nanos) {
        // Converting the times to our clock may put a start a little before the last end.
        let earliest = self.covered_until - self.interval / 2;
        if time.start < earliest || time.end <= time.start || time.end > now + MAX_LEAD {
            return;
        }
        self.note_missing_until(time.start);
        (self.covered_until, self.interval) = (time.end, time.duration());
        self.taken += 1;
        let rounded = |&value: &f64| (value * STEPS_IN_A_PERCENT).round() / STEPS_IN_A_PERCENT;
        let values = counters.iter().copied().zip(values.iter().map(rounded));
        let is_idle = values.clone().all(|(counter, value)| {
            value == 0.0 || counter == GpuCounter::DramThroughput && value < MAX_IDLE_DRAM_PERCENT
        });
        if is_idle && self.idle != Idle::No {
            self.idle = Idle::LastStartedAt(time.start);
            return;
        }
        if let Idle::LastStartedAt(start) = self.idle {
            self.write(start, counters.iter().map(|&counter| (counter, 0.0)));
        }
        self.idle = if is_idle { Idle::FirstIsWritten } else { Idle::No };
        self.write(time.start, values);
    }

    /// Counts the samples that should have come between the latest one and `time`. CUPTI does not
    /// flag all that it loses.
    pub fn note_missing_until(&mut self, time: Nanos) {
        let gap = time.saturating_sub(self.covered_until) + self.interval / 2;
        self.lost += gap.checked_div(self.interval).unwrap_or(0);
    }

    pub fn add_process_count(&mut self, count: usize, now: Nanos) {
        self.most_processes = self.most_processes.max(count);
        self.annotate(now, GpuCounter::Processes, count as f64);
    }

    fn write(&mut self, time: Nanos, mut values: impl Iterator<Item = (GpuCounter, f64)>) {
        let is_written =
            |(counter, value): (_, f64)| value.is_finite() && self.annotate(time, counter, value);
        if !values.all(is_written) {
            self.taken -= 1;
            self.lost += 1;
        }
    }

    fn annotate(&mut self, time: Nanos, counter: GpuCounter, value: f64) -> bool {
        let sample = CounterSample { time, device: self.device, counter, value };
        self.pipeline.annotate(Item::CounterSample(sample))
    }

    /// Secures what was written, and returns whether the trace takes more.
    pub fn checkpoint(&mut self, now: Nanos) -> bool {
        self.pipeline.checkpoint(now);
        !self.pipeline.sink().is_closed()
    }

    /// Ends the recording, with `warnings` as notes.
    pub fn close(mut self, warnings: &[String], now: Nanos) {
        for warning in warnings {
            self.pipeline.learn(&Fact::Notice(Notice::Warning(warning.clone())));
        }
        self.pipeline.upstream_counts()[Count::DroppedKernelMetrics] = self.lost;
        self.pipeline.close(now);
    }
}
