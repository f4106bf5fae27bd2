//! What each vendor has to provide.

use std::collections::BTreeMap;
use std::fmt::Display;

use crate::trace::activity::{GpuCounter, Nanos};
use crate::trace::proto::collector::CounterRound;
use crate::trace::proto::collector::counter_round::Sample;

/// Why a counter has no value, in the same words for every vendor.
pub const UNSUPPORTED: &str = "not supported";
pub const FORBIDDEN: &str = "not permitted";

/// Reads one GPU.
pub trait Meter {
    fn read(&mut self, sheet: &mut Sheet);
}

/// One round's readings of one GPU.
pub struct Sheet {
    pub now: Nanos,
    samples: Vec<Sample>,
    /// By the reason.
    failures: BTreeMap<String, Vec<GpuCounter>>,
}

impl Sheet {
    pub fn new(now: Nanos) -> Self {
        Self { now, samples: Vec::new(), failures: BTreeMap::new() }
    }

    pub fn put(&mut self, counter: GpuCounter, value: Result<f64, impl Display>) {
        self.put_mean(self.now, counter, value);
    }

    /// For a value that covers the time from `since` until now.
    pub fn put_mean(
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

    /// `masks` has the bits of `reasons` that stand for each of [`Gauge::THROTTLES`].
    pub fn put_throttles(&mut self, reasons: Result<u64, impl Display>, masks: [u64; 3]) {
        for (counter, mask) in GpuCounter::THROTTLES.into_iter().zip(masks) {
            self.put(
                counter,
                reasons.as_ref().map(|bits| if bits & mask == 0 { 0.0 } else { 100.0 }),
            );
        }
    }

    pub fn into_round(self) -> CounterRound {
        let parts = Vec::from_iter(self.failures.iter().map(|(why, gauges)| {
            format!("{} ({why})", Vec::from_iter(gauges.iter().map(|it| it.title())).join(", "))
        }));
        let missing = if parts.is_empty() { None } else { Some(parts.join("; ")) };
        CounterRound { samples: self.samples, missing, ..CounterRound::default() }
    }
}
