//! What a file says about itself, beside its records.

use std::collections::BTreeSet;

use super::unknown::UnknownPackets;
use crate::trace::activity::{Arg, Count, Counts, Nanos, Process, Symbols, Value, notes};
use crate::trace::encode::{Layout, encode_symbols};
use crate::trace::proto::GpufettoExcerpt;
use crate::trace::proto::gpufetto_excerpt::Reason;

/// Where and when a trace was taken, and by what.
#[derive(Clone, Default)]
pub struct Header {
    /// The name of the machine that the trace was taken on.
    pub host: Option<String>,
    /// One moment, given both on the trace's clock and in nanoseconds since 1970.
    pub clocks: Option<(Nanos, Nanos)>,
    /// Whether `traced` or another program wrote some of the trace.
    pub has_other_data: bool,
    /// Whether the trace has packets from other machines than its own.
    pub has_machines: bool,
    /// Whether the trace has the tracks that `convert --annotate` adds.
    pub has_overlay: bool,
    /// This is set if the trace is one of several that one `record` has written.
    pub excerpt: Option<GpufettoExcerpt>,
}

impl Header {
    /// Returns whether `convert` wrote the trace. It puts its traces on the wall clock, so both
    /// clocks agree.
    pub fn is_converted(&self) -> bool {
        self.clocks == Some((0, 0))
    }

    /// Returns why `record --last` or `--every` wrote the trace, if one of them did.
    pub fn reasons(&self) -> impl Iterator<Item = Reason> {
        self.excerpt.iter().flat_map(GpufettoExcerpt::reasons)
    }

    /// Returns whether the trace was saved from a ring while its recordings went on.
    pub fn was_saved_midway(&self) -> bool {
        let is_at_end = |reason| matches!(reason, Reason::End | Reason::Schedule);
        self.excerpt.is_some() && !self.reasons().any(is_at_end)
    }
}

/// What reading a whole file found out, beside the records that went to the consumer.
#[derive(Default)]
pub struct Contents {
    pub header: Header,
    pub packets: u64,
    pub unknown: UnknownPackets,
    pub is_cut_short: bool,
    /// How often a CPU switched away from a thread that it had not been seen to switch to.
    pub scheduling_gaps: u64,
    /// How often `traced` dropped packets that later ones depend on.
    pub sequence_gaps: u64,
    /// The processes that we traced, by their pids inside and outside any container.
    pub pids: BTreeSet<u32>,
    /// Whether some of the work is in the `gpu` layout.
    pub has_render_stages: bool,
    /// The final counts of each recording that ended.
    pub ended: Vec<Counts>,
    /// The processes whose recordings did not end, each with what it had lost by the end of the
    /// file.
    pub unended: Vec<(Process, Counts)>,
    /// The addresses in the file's native stacks, with the names that the file gives them.
    pub symbols: Symbols,
    /// The names that the file lacks, and that a reader has found in the modules on this machine.
    pub local_symbols: Symbols,
    /// The losses that `record` noted for the whole file. They include those of its recordings.
    lost_in_all: Counts,
}

impl Contents {
    /// Returns whether the file is a Perfetto trace that gpufetto had no part in. Even a trace of
    /// ours that has no recordings says what the wall clock was.
    pub fn is_another_programs(&self) -> bool {
        !self.has_recordings() && (self.header.has_other_data || self.header.clocks.is_none())
    }

    /// Returns whether the file shows no recording, but may have some in packets that we cannot read.
    pub fn may_hide_recordings(&self) -> bool {
        let is_all_unknown = self.packets > 0 && self.unknown.count == self.packets;
        !self.has_recordings() && (self.unknown.possibly_ours > 0 || is_all_unknown)
    }

    pub fn has_recordings(&self) -> bool {
        !(self.pids.is_empty() && self.ended.is_empty() && self.unended.is_empty())
    }

    /// Calls `write` with the packets that add the names in `found` to this file. There are none if
    /// it has several machines, since Perfetto wants each name on a machine that has its address.
    pub fn encode_symbols(&self, found: &Symbols, write: impl FnMut(&[u8])) {
        let layout = if self.has_render_stages { Layout::Gpu } else { Layout::TrackEvent };
        if !self.header.has_machines {
            encode_symbols(found, layout, write);
        }
    }

    /// Returns what was lost on the way to the file. The other counts are zero.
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

    /// Takes the counts from one of our notes. `unended` holds the losses so far of the recording
    /// that the note is in, and becomes `None` if the note ends that recording.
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
