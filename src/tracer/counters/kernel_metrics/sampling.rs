//! Samples one GPU, on a thread of its own, for as long as its samples are wanted.

use std::thread;
use std::time::{Duration, Instant};

use super::cupti::{CuptiError, Sampler, Trigger, code};
use super::metrics::{self, ChosenMetrics};
use super::setup::{Profiler, explain};
use super::writer::MetricWriter;
use crate::os::clock;
use crate::os::log::log;
use crate::trace::activity::{Device, GpuCounter};
use crate::trace::sink::Sink;
use crate::tracer::counters::PollerLocation;
use crate::tracer::counters::nvml::NvmlReader;

/// The GPU writes its samples to a buffer of this size in our memory.
const BUFFER_BYTES: usize = 128 << 20;
/// Clearing CUPTI's image for a batch costs as much however few samples come, so batches are small
/// and are read when they are nearly full.
const BATCH_SAMPLES: u32 = 256;
const SAMPLES_BETWEEN_READS: u32 = 224;
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// This bounds a round of reading, so that a thread that cannot keep up still sees its end.
const MAX_BATCHES_IN_A_ROUND: usize = 64;
const CHECKPOINT_PERIOD: Duration = Duration::from_millis(250);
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
        log!(DEBUG, "choosing the metrics of a GPU", chip = chip.name);
        let metrics = metrics::choose(cupti, &chip).map_err(|error| explain(&error))?;
        let trigger = match chip.name.to_bytes() {
            [b'T', b'U', ..] | b"GA100" => Trigger::SystemCycles(
                self.interval.as_micros() as u64 * SYSTEM_CYCLES_IN_A_MICROSECOND,
            ),
            _ => Trigger::Nanos(self.interval.as_nanos() as u64),
        };
        let mut fruitless_starts = 0;
        loop {
            log!(DEBUG, "starting to sample a GPU", trigger, counters = metrics.counters);
            // CUPTI crashes if a sampler is started twice, so each run has one of its own.
            let sampler =
                Sampler::start(&metrics.set, device, trigger, BUFFER_BYTES, BATCH_SAMPLES);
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

    fn read(&mut self, mut sampler: Sampler<'_>, metrics: &ChosenMetrics<'_>) -> RunEnding {
        let pause = LONGEST_PAUSE.min(self.interval * SAMPLES_BETWEEN_READS);
        let (mut next_round, mut next_checkpoint) = (Instant::now(), Instant::now());
        let mut last_sample = Instant::now();
        // The first sample of a run has no true start.
        let mut is_first = true;
        log!(DEBUG, "sampling a GPU");
        loop {
            // One more round follows the end, for the samples of the job's last work.
            let is_last_round = !(self.is_wanted)();
            next_round = Instant::now().max(next_round + pause);
            thread::sleep(next_round.saturating_duration_since(Instant::now()));
            let (taken_before, began) = (self.writer.taken, clock::now());
            let mut has_more = false;
            for _ in 0..MAX_BATCHES_IN_A_ROUND {
                let read = sampler.read_batch(|time, values| {
                    if !std::mem::take(&mut is_first) {
                        self.writer.add(time, &metrics.counters, values, clock::now());
                    }
                });
                match read {
                    Ok(more) => has_more = more,
                    Err(error) => return RunEnding::Failed(error),
                }
                if !has_more {
                    break;
                }
            }
            if is_last_round {
                if has_more {
                    self.writer.note_missing_until(began);
                }
                return RunEnding::Unwanted;
            }
            if self.writer.taken > taken_before {
                last_sample = Instant::now();
            } else if last_sample.elapsed() > LONGEST_SILENCE {
                return RunEnding::Silent;
            }
            if Instant::now() >= next_checkpoint {
                next_checkpoint = Instant::now() + CHECKPOINT_PERIOD;
                if let Some(count) = self.nvml.as_ref().and_then(NvmlReader::process_count) {
                    self.writer.add_process_count(count, clock::now());
                }
                if !self.writer.checkpoint(clock::now()) {
                    return RunEnding::Unwanted;
                }
            }
        }
    }
}
