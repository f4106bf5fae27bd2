//! Writes the profiles of the peak, of failures and of the end as Perfetto's own heap profiles, of
//! which its UI draws flame graphs.
//!
//! The UI shows how a dump differs from the one before it in the same heap. So each of ours gets a
//! heap of its own, and a click on it shows all that was live.

use std::collections::BTreeMap;

use super::sequence::Stamp;
use super::tracks::Track;
use super::{Encoder, Layout};
use crate::os::clock;
use crate::trace::activity::memory::{MemoryProfile, Moment};
use crate::trace::activity::{DeviceId, Nanos};
use crate::trace::proto::BuiltinClock;
use crate::trace::proto::field::{
    self, clock_snapshot, heap_sample, process_heap_samples, profile_packet, trace_packet,
};
use crate::trace::sink::{Medium, Sink};

/// This many failures on a GPU are written as they come. Of the others, only the last is written.
const MAX_PROMPT_FAILURES: u32 = 4;

/// The profiles that are written at the end, unless later ones take their place.
#[derive(Default)]
pub struct HeapProfiles {
    gpus: BTreeMap<DeviceId, GpuProfiles>,
    /// The time of the latest profile of any GPU.
    latest: Nanos,
    /// How many packets were written since the last fresh start.
    pub packets: u64,
    omits_peaks: bool,
}

impl HeapProfiles {
    /// Leaves out the profiles of the peaks, which may lie long before all that a ring still holds.
    pub fn forget_peaks(&mut self) {
        self.omits_peaks = true;
    }
}

#[derive(Default)]
struct GpuProfiles {
    peak: Option<MemoryProfile>,
    last_failure: Option<MemoryProfile>,
    end: Option<MemoryProfile>,
    failures: u32,
}

impl<S: Sink> Encoder<S> {
    /// Writes `profile` as a heap profile, keeps it for the end, or does neither.
    pub(super) fn consider_heap_profile(&mut self, profile: &MemoryProfile) {
        if profile.lacks_holders {
            return;
        }
        self.heap_profiles.latest = self.heap_profiles.latest.max(profile.time);
        let gpu = self.heap_profiles.gpus.entry(profile.device).or_default();
        if gpu.peak.as_ref().is_none_or(|peak| profile.height() > peak.height()) {
            gpu.peak = Some(profile.clone());
        }
        match profile.moment {
            Moment::High => {}
            Moment::End => gpu.end = Some(profile.clone()),
            Moment::Failure(..) => {
                gpu.failures = gpu.failures.saturating_add(1);
                match gpu.failures {
                    number @ ..=MAX_PROMPT_FAILURES => {
                        self.write_heap_profile(profile, &failure_title(number));
                    }
                    _ => gpu.last_failure = Some(profile.clone()),
                }
            }
        }
    }

    /// Writes the profiles that were kept for the end.
    pub fn write_last_heap_profiles(&mut self) {
        for gpu in std::mem::take(&mut self.heap_profiles.gpus).into_values() {
            let failure = &*failure_title(gpu.failures);
            let peak = gpu.peak.filter(|_| !self.heap_profiles.omits_peaks);
            for (profile, title) in
                [(peak, "at the peak"), (gpu.last_failure, failure), (gpu.end, "at the end")]
            {
                if let Some(profile) = profile {
                    self.write_heap_profile(&profile, title);
                }
            }
        }
    }

    fn write_heap_profile(&mut self, profile: &MemoryProfile, title: &str) {
        // The packet's own time must be recent, or the reader of a long trace discards it.
        let stamp = self.heap_profiles.latest.max(self.sequence.host_time());
        // Perfetto does not translate a dump's pid between namespaces, and a process in another
        // namespace has the `track-event` layout. Nor do old versions take our frames.
        if self.layout != Layout::Gpu || profile.holders.is_empty() || !self.make_ready(stamp) {
            return;
        }
        self.first_lane(&Track::Process, stamp);
        self.callstacks.declare_fields(&mut self.sequence);
        let time = self.on_coarse_clock(profile.time);
        let (pid, gpu) = (self.facts.process.pid, self.facts.gpu_index(profile.device));
        self.sequence.packet(Stamp::Absolute(stamp), |packet, interner| {
            packet.nested(trace_packet::PROFILE_PACKET, |fields| {
                fields.varint(profile_packet::INDEX, self.heap_profiles.packets);
                fields.nested(profile_packet::PROCESS_DUMPS, |dump| {
                    dump.varint(process_heap_samples::PID, pid.into());
                    dump.varint(process_heap_samples::TIMESTAMP, time);
                    dump.text(process_heap_samples::HEAP_NAME, format_args!("GPU {gpu} {title}"));
                    for holder in &profile.holders {
                        let stack = self.callstacks.iid(&holder.stack_with_origin(), interner);
                        dump.nested(process_heap_samples::SAMPLES, |sample| {
                            sample.varint(heap_sample::CALLSTACK_ID, stack);
                            sample.varint(heap_sample::SELF_ALLOCATED, holder.bytes);
                            // The UI leaves out a stack that has no blocks.
                            sample.varint(heap_sample::ALLOC_COUNT, holder.blocks.max(1));
                        });
                    }
                });
            });
        });
        self.heap_profiles.packets += 1;
        self.sequence.commit(&mut self.sink, 0);
    }

    /// Returns `time` on `CLOCK_MONOTONIC_COARSE`, which a dump has to use. `traced` says how that
    /// clock relates to ours. In a file nobody does, so this declares the two to be the same.
    fn on_coarse_clock(&mut self, time: Nanos) -> Nanos {
        if self.sink.medium() == Medium::Ring {
            return time.saturating_sub(clock::time_suspended());
        }
        self.sequence.packet(Stamp::None, |packet, _| {
            packet.nested(trace_packet::CLOCK_SNAPSHOT, |snapshot| {
                for id in [BuiltinClock::Boottime, BuiltinClock::MonotonicCoarse] {
                    snapshot.nested(clock_snapshot::CLOCKS, |fields| {
                        fields.varint(field::clock::CLOCK_ID, id as u64);
                        // All processes give the same time, since their snapshots must not go back.
                        fields.varint(field::clock::TIMESTAMP, 0);
                    });
                }
            });
        });
        time
    }
}

fn failure_title(number: u32) -> String {
    if number == 1 {
        "out of memory".to_owned()
    } else {
        format!("out of memory, failure {number}")
    }
}
