//! Samples one GPU, on a thread of its own, for as long as its samples are wanted.

use std::thread;
use std::time::{Duration, Instant};

use super::cupti::{CuptiError, Sampler, Trigger, code};
use super::metrics::{self, ChosenMetrics};
use super::setup::{Profiler, explain};
use super::writer::MetricWriter;
use crate::os::log::log;
use crate::os::{self, clock};
use crate::trace::activity::{Device, GpuCounter};
use crate::trace::sink::Sink;
use crate::tracer::counters::PollerLocation;
use crate::tracer::counters::nvml::NvmlReader;

/// The GPU writes its samples to a buffer of this size in our memory.
const BUFFER_BYTES: usize = 128 << 20;
/// CUPTI empties that buffer at each read, and drops with no flag what does not fit in its image.
/// So the image has room for several periods, but no more, since each read first has to clear it.
const READ_PERIOD: Duration = Duration::from_millis(250);
const PERIODS_IN_IMAGE: u32 = 5;
/// A sample takes about 20 KB of the image. At short intervals this bound shortens the period.
const MAX_SAMPLES_IN_PERIOD: u32 = 1000;
/// The last read comes this long after the end, so that it has the samples of the last work.
const LAST_READ_DELAY: Duration = Duration::from_millis(30);
/// A last read that fills the image is repeated at most this often.
const MAX_EXTRA_READS: u32 = 3;
/// Sampling has been seen to stop with no error. After this long with no sample it is started anew.
const LONGEST_SILENCE: Duration = Duration::from_secs(2);
/// Sampling is given up after this many starts in a row that gave no sample.
const MAX_FRUITLESS_STARTS: u32 = 3;
/// Turing and A100 can count the interval only in cycles of their system clock, which runs at about
/// this rate under load.
const SYSTEM_CYCLES_IN_A_MICROSECOND: u64 = 1200;

/// The state of one GPU's sampling that outlasts a restart.
pub struct GpuSampling<'a, S> {
    profiler: &'a Profiler,
    gpu: &'a Device,
    interval: Duration,
    writer: &'a mut MetricWriter<S>,
    is_wanted: &'a dyn Fn() -> bool,
    /// This counts the processes on the GPU. It is `None` where NVML is missing.
    nvml: Option<NvmlReader>,
}

/// Why one run of CUPTI's sampler ended.
enum RunEnding {
    Unwanted,
    Silent,
    Failed(CuptiError),
}

impl<'a, S: Sink> GpuSampling<'a, S> {
    pub fn new(
        profiler: &'a Profiler,
        gpu: &'a Device,
        interval: Duration,
        writer: &'a mut MetricWriter<S>,
        is_wanted: &'a dyn Fn() -> bool,
    ) -> Self {
        let open = |address| NvmlReader::open(address, gpu.uuid, PollerLocation::Recorder).ok();
        Self { profiler, gpu, interval, writer, is_wanted, nvml: gpu.pci.and_then(open) }
    }

    /// Samples until that is no longer wanted. Returns the counters that the GPU lacks, or else why
    /// sampling could not start or go on.
    pub fn run(mut self) -> Result<Vec<GpuCounter>, String> {
        let (cupti, device) = (&self.profiler.cupti, self.gpu.id.ordinal as usize);
        let chip = cupti.chip(device).map_err(|error| explain(&error))?;
        let metrics = metrics::choose(cupti, &chip).map_err(|error| explain(&error))?;
        let trigger = match chip.name.to_bytes() {
            [b'T', b'U', ..] | b"GA100" => Trigger::SystemCycles(
                self.interval.as_micros() as u64 * SYSTEM_CYCLES_IN_A_MICROSECOND,
            ),
            _ => Trigger::Nanos(self.interval.as_nanos() as u64),
        };
        let capacity =
            (self.read_period() * PERIODS_IN_IMAGE).div_duration_f64(self.interval) as u32;
        let mut fruitless_starts = 0;
        loop {
            log!(
                DEBUG,
                "starting to sample a GPU",
                chip = chip.name,
                trigger,
                counters = metrics.counters
            );
            // CUPTI crashes if a sampler is started twice, so each run has one of its own.
            let sampler = Sampler::start(&metrics.set, device, trigger, BUFFER_BYTES, capacity);
            let taken_before = self.writer.taken;
            let problem = match self.read(sampler.map_err(|error| explain(&error))?, &metrics) {
                RunEnding::Unwanted => break,
                RunEnding::Silent => "CUPTI gave no sample".to_owned(),
                RunEnding::Failed(error) if error.code == code::OUT_OF_MEMORY => {
                    "the GPU's buffer of samples overflowed".to_owned()
                }
                RunEnding::Failed(error) => error.to_string(),
            };
            log!(DEBUG, "sampling of a GPU has stopped: {problem}");
            fruitless_starts =
                if self.writer.taken > taken_before { 0 } else { fruitless_starts + 1 };
            if fruitless_starts == MAX_FRUITLESS_STARTS || !(self.is_wanted)() {
                self.writer.note_missing_until(clock::now());
                return Err(problem);
            }
        }
        let mut lacking = GpuCounter::KERNEL_METRICS.to_vec();
        lacking.retain(|counter| !metrics.counters.contains(counter));
        Ok(lacking)
    }

    fn read_period(&self) -> Duration {
        READ_PERIOD.min(self.interval * MAX_SAMPLES_IN_PERIOD)
    }

    fn read(&mut self, mut sampler: Sampler<'_>, metrics: &ChosenMetrics<'_>) -> RunEnding {
        let (mut last_read, mut last_sample) = (Instant::now(), Instant::now());
        // The first sample of a run has no true start.
        let mut is_first = true;
        let mut extra_reads = 0;
        loop {
            let time_left = self.read_period().saturating_sub(last_read.elapsed());
            let is_last_read = os::poll_until(time_left, || !(self.is_wanted)());
            if is_last_read {
                thread::sleep(LAST_READ_DELAY);
            }
            last_read = Instant::now();
            let taken_before = self.writer.taken;
            let read = sampler.read(|time, values| {
                if !std::mem::take(&mut is_first) {
                    self.writer.add(time, &metrics.counters, values, clock::now());
                }
            });
            let was_image_full = match read {
                Ok(was_image_full) => was_image_full,
                Err(error) => return RunEnding::Failed(error),
            };
            match (is_last_read, was_image_full) {
                (false, _) => {}
                (true, false) => return RunEnding::Unwanted,
                // Only the start of a later sample tells exactly how many were dropped.
                (true, true) if extra_reads < MAX_EXTRA_READS => extra_reads += 1,
                (true, true) => {
                    self.writer.note_missing_until(clock::now());
                    return RunEnding::Unwanted;
                }
            }
            if self.writer.taken > taken_before {
                last_sample = Instant::now();
            } else if last_sample.elapsed() > LONGEST_SILENCE {
                return RunEnding::Silent;
            }
            if let Some(count) = self.nvml.as_ref().and_then(NvmlReader::process_count) {
                self.writer.add_process_count(count, clock::now());
            }
            if !self.writer.checkpoint(clock::now()) {
                return RunEnding::Unwanted;
            }
        }
    }
}
