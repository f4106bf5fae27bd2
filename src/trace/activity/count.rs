//! Everything that a recording counts, and above all what it loses.

use std::ops::{AddAssign, Index, IndexMut};

macro_rules! counts {
    ($($(#[doc = $doc:literal])* $variant:ident = $name:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Count {
            $($(#[doc = $doc])* $variant,)*
        }

        impl Count {
            pub const ALL: &[Count] = &[$(Count::$variant,)*];

            /// The name in traces and summaries. Stored traces rely on it.
            pub fn name(self) -> &'static str {
                match self {
                    $(Count::$variant => $name,)*
                }
            }
        }
    };
}

// A running job of an earlier release sends these by position, so new ones go at the end.
counts! {
    Kernels = "kernels",
    Copies = "copies",
    Fills = "fills",
    HostCalls = "host_calls",
    /// Records of every kind that the sink took.
    Written = "written",
    /// Work that was still running or queued when the recording stopped.
    Unfinished = "unfinished",
    /// Work stamped before its launch, because of skew between the clocks.
    Inversions = "inversions",
    UnresolvedWaits = "unresolved_waits",
    LaunchesWithoutWork = "launches_without_work",
    /// Ends of ranges that began before the recording, or never.
    UnmatchedRangeEnds = "unmatched_range_ends",
    /// Times that the vendor could not say how much it had dropped.
    VendorLossUnknown = "vendor_loss_unknown",
    LostByVendor = "lost_vendor",
    /// Work that had no record yet when the recording stopped.
    LostInFlight = "lost_in_flight",
    LostInThreadBuffers = "lost_thread_buffers",
    LostInQueue = "lost_queue",
    LostMalformed = "lost_malformed",
    LostUntimed = "lost_untimed",
    /// Ranges beyond the limits on depth and number.
    LostRanges = "lost_ranges",
    LostInSink = "lost_sink",
    LostInFile = "lost_file",
    /// Times that GPU work may have gone unrecorded, and uncounted. A notice says why.
    Gaps = "gaps",
    /// Times that recording was refused, because it would have harmed the job or another tool.
    Refusals = "refusals",
}

impl Count {
    pub fn is_loss(self) -> bool {
        self.name().starts_with("lost_")
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Counts(pub [u64; Count::ALL.len()]);

impl Counts {
    pub fn iter(&self) -> impl Iterator<Item = (Count, u64)> {
        Count::ALL.iter().copied().zip(self.0)
    }

    /// The stages that lost something.
    pub fn losses(&self) -> impl Iterator<Item = (Count, u64)> {
        self.iter().filter(|&(count, value)| count.is_loss() && value > 0)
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
