//! The interface through which the poller reads the counters of any vendor's GPU.

use std::collections::BTreeMap;
use std::fmt::Display;

use crate::trace::activity::{GpuCounter, Nanos};
use crate::trace::proto::collector::CounterRound;
use crate::trace::proto::collector::counter_round::Sample;

// These say why a counter has no value, in the same words for every vendor.
pub const NOT_SUPPORTED: &str = "not supported";
pub const NOT_PERMITTED: &str = "not permitted";

/// Reads the counters of one GPU. Each vendor has an implementation.
pub trait CounterReader {
    /// Adds each counter's current value to `round`, or the reason why it has none.
    fn read(&mut self, round: &mut RoundBuilder);
}

/// Collects a [`CounterRound`], which holds the samples that are taken of one GPU at one time.
pub struct RoundBuilder {
    pub now: Nanos,
    samples: Vec<Sample>,
    /// The counters that could not be read, grouped by the reason.
    failures: BTreeMap<String, Vec<GpuCounter>>,
}

impl RoundBuilder {
    pub fn new(now: Nanos) -> Self {
        Self { now, samples: Vec::new(), failures: BTreeMap::new() }
    }

    /// Adds a value that was measured just now.
    pub fn add(&mut self, counter: GpuCounter, value: Result<f64, impl Display>) {
        self.add_mean(self.now, counter, value);
    }

    /// Adds a value that is the mean over the time from `since` until now.
    pub fn add_mean(
        &mut self,
        since: Nanos,
        counter: GpuCounter,
        value: Result<f64, impl Display>,
    ) {
        match value {
            Ok(value) if !value.is_finite() => {}
            Ok(value) => {
                self.samples.push(Sample { title: counter.title().to_owned(), time: since, value })
            }
            Err(why) => self.failures.entry(why.to_string()).or_default().push(counter),
        }
    }

    /// Adds each counter of [`GpuCounter::THROTTLES`]. It is 100% if `reasons` has any of the bits
    /// in the corresponding item of `masks`, and 0 otherwise.
    pub fn add_throttles(&mut self, reasons: Result<u64, impl Display>, masks: [u64; 3]) {
        for (counter, mask) in GpuCounter::THROTTLES.into_iter().zip(masks) {
            let percent = reasons.as_ref().map(|bits| if bits & mask == 0 { 0.0 } else { 100.0 });
            self.add(counter, percent);
        }
    }

    pub fn finish(self) -> CounterRound {
        let parts = Vec::from_iter(self.failures.iter().map(|(why, counters)| {
            let titles = Vec::from_iter(counters.iter().map(|counter| counter.title()));
            format!("{} ({why})", titles.join(", "))
        }));
        let missing = if parts.is_empty() { None } else { Some(parts.join("; ")) };
        CounterRound { samples: self.samples, missing, ..CounterRound::default() }
    }
}
