//! What a file says about itself, beside its records.

use std::collections::BTreeSet;

use rustc_hash::FxHashSet;

use crate::trace::activity::{Arg, Count, Counts, Nanos, Process, Value, notes};

/// Where and when a trace was taken, and by what.
#[derive(Clone, Default)]
pub struct Header {
    pub host: Option<String>,
    /// One moment in the trace's clock, and in nanoseconds since 1970.
    pub clocks: Option<(Nanos, Nanos)>,
    /// Whether `traced` or another program wrote some of it.
    pub has_other_data: bool,
    /// Whether it has packets from other machines than its own.
    pub has_machines: bool,
}

impl Header {
    /// `convert` puts its traces on the wall clock.
    pub fn is_converted(&self) -> bool {
        self.clocks == Some((0, 0))
    }
}

#[derive(Default)]
pub struct Contents {
    pub header: Header,
    pub packets: u64,
    pub is_cut_short: bool,
    /// Whether it has the kernel's context switches.
    pub has_scheduling: bool,
    /// How often a CPU switched away from a thread that it had not been seen to switch to.
    pub scheduling_gaps: u64,
    /// How often `traced` dropped packets that later ones depend on.
    pub sequence_gaps: u64,
    /// The processes that we traced, by their pids inside and outside any container.
    pub pids: BTreeSet<u32>,
    /// The rows of the `gpu` layout, each as its sequence and its iid.
    pub gpu_rows: FxHashSet<(u32, u64)>,
    /// The final counts of each recording that ended.
    pub ended: Vec<Counts>,
    /// The processes whose recordings did not, with what they had lost by then.
    pub unended: Vec<(Process, Counts)>,
    /// The losses that `record` noted for the whole file. They include those of its recordings.
    lost_in_all: Counts,
}

impl Contents {
    /// Even a trace of ours that has no recordings says what the wall clock was.
    pub fn is_another_programs(&self) -> bool {
        !self.has_recordings() && (self.header.has_other_data || self.header.clocks.is_none())
    }

    pub fn has_recordings(&self) -> bool {
        !(self.pids.is_empty() && self.ended.is_empty() && self.unended.is_empty())
    }

    /// What was lost on the way to the file. The other counts are zero.
    pub fn losses(&self) -> Counts {
        let mut totals = Counts::default();
        for counts in self.ended.iter().chain(self.unended.iter().map(|(_, counts)| counts)) {
            totals += counts;
        }
        let mut losses = Counts::default();
        for &count in Count::ALL {
            if count.is_loss() || count.is_possible_loss() {
                losses[count] = totals[count].max(self.lost_in_all[count]);
            }
        }
        losses
    }

    /// `unended` is the state of the recording that the note is in.
    pub(super) fn read_note(&mut self, name: &str, args: &[Arg], unended: &mut Option<Counts>) {
        let mut counts = Counts::default();
        for arg in args {
            let count = Count::ALL.iter().find(|count| *count.name() == *arg.name);
            if let (Some(&count), Value::Uint(value)) = (count, &arg.value) {
                counts[count] = *value;
            }
        }
        match name {
            notes::ENDED => {
                self.ended.push(counts);
                *unended = None;
            }
            notes::LOST => *unended = Some(counts),
            notes::LOST_IN_ALL => self.lost_in_all += &counts,
            _ => {}
        }
    }
}
