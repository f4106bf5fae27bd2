//! Everything that a recording counts, and above all what it loses.

use std::ops::{AddAssign, Index, IndexMut};

/// What a count says about whether a trace is complete. Every count has to declare one.
#[derive(Clone, Copy, PartialEq, Eq)]
enum CountKind {
    /// The count does not measure a loss.
    Statistic,
    /// The count is a number of records that are missing from the trace.
    Loss,
    /// The count is a number of times that an unknown number of records may have gone missing.
    PossibleLoss,
}

macro_rules! counts {
    ($($(#[doc = $doc:literal])* $variant:ident = $name:literal, $kind:ident;)*) => {
        /// One of the things that a recording counts.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Count {
            $($(#[doc = $doc])* $variant,)*
        }

        impl Count {
            pub const ALL: &[Count] = &[$(Count::$variant,)*];

            /// Returns the count's name in traces and summaries. Stored traces rely on it.
            pub fn name(self) -> &'static str {
                match self {
                    $(Count::$variant => $name,)*
                }
            }

            fn kind(self) -> CountKind {
                match self {
                    $(Count::$variant => CountKind::$kind,)*
                }
            }
        }
    };
}

// A job's summary lists its counts by position, so new ones go at the end.
counts! {
    Kernels = "kernels", Statistic;
    Copies = "copies", Statistic;
    Fills = "fills", Statistic;
    HostCalls = "host_calls", Statistic;
    /// Counts the records of every kind that the sink took.
    Written = "written", Statistic;
    /// Counts the work that was still running or queued when the recording stopped.
    Unfinished = "unfinished", Statistic;
    /// Counts the work that is stamped before its launch, because of skew between the clocks.
    Inversions = "inversions", Statistic;
    UnresolvedWaits = "unresolved_waits", Statistic;
    LaunchesWithoutWork = "launches_without_work", Statistic;
    /// Counts the ends of ranges that began before the recording, or never began.
    UnmatchedRangeEnds = "unmatched_range_ends", Statistic;
    /// Counts the times that the vendor's library could not say how much it had dropped.
    VendorLossUnknown = "vendor_loss_unknown", PossibleLoss;
    LostByVendor = "lost_vendor", Loss;
    /// Counts the work that had no record yet when the recording stopped.
    LostInFlight = "lost_in_flight", Loss;
    LostInThreadBuffers = "lost_thread_buffers", Loss;
    LostInQueue = "lost_queue", Loss;
    LostMalformed = "lost_malformed", Loss;
    LostUntimed = "lost_untimed", Loss;
    /// Counts the ranges that were beyond the limits on depth and number.
    LostRanges = "lost_ranges", Loss;
    LostInSink = "lost_sink", Loss;
    LostInFile = "lost_file", Loss;
    /// Counts the times that GPU work may have gone unrecorded and uncounted. A notice says why.
    Gaps = "gaps", PossibleLoss;
    /// Counts the times that gpufetto did not record, so as not to harm the job or another tool.
    Refusals = "refusals", Statistic;
    /// Counts the samples of host threads that were due, and could not be taken or kept.
    DroppedSamples = "dropped_samples", Statistic;
    /// Counts the samples of `--kernel-metrics` that were due, and are not in the trace.
    DroppedKernelMetrics = "dropped_kernel_metrics", Statistic;
}

impl Count {
    /// Returns whether this counts records that are missing from the trace.
    pub fn is_loss(self) -> bool {
        self.kind() == CountKind::Loss
    }

    /// Returns whether this counts times that an unknown number of records may have gone missing.
    pub fn is_possible_loss(self) -> bool {
        self.kind() == CountKind::PossibleLoss
    }
}

/// A value for every [`Count`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Counts(pub [u64; Count::ALL.len()]);

impl Counts {
    pub fn iter(&self) -> impl Iterator<Item = (Count, u64)> {
        Count::ALL.iter().copied().zip(self.0)
    }

    /// Returns the counts of losses that are not zero.
    pub fn losses(&self) -> impl Iterator<Item = (Count, u64)> {
        self.iter().filter(|&(count, value)| count.is_loss() && value > 0)
    }

    /// Returns how many kernels, copies and fills there are.
    pub fn works(&self) -> u64 {
        self[Count::Kernels].saturating_add(self[Count::Copies]).saturating_add(self[Count::Fills])
    }

    pub fn lost(&self) -> u64 {
        self.losses().fold(0, |sum, (_, value)| sum.saturating_add(value))
    }
}

impl Index<Count> for Counts {
    type Output = u64;

    fn index(&self, count: Count) -> &u64 {
        &self.0[count as usize]
    }
}

impl IndexMut<Count> for Counts {
    fn index_mut(&mut self, count: Count) -> &mut u64 {
        &mut self.0[count as usize]
    }
}

impl AddAssign<&Counts> for Counts {
    fn add_assign(&mut self, other: &Counts) {
        for (count, value) in other.iter() {
            self[count] = self[count].saturating_add(value);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Queries in the manual find the losses in a trace by this prefix.
    #[test]
    fn the_names_of_losses_and_of_no_other_counts_start_with_lost() {
        for count in Count::ALL {
            assert_eq!(count.is_loss(), count.name().starts_with("lost_"), "{count:?}");
        }
    }
}
