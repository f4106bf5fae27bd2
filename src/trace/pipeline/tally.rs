//! Adds up the figures of a recording's summary, in bounded memory.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use crate::trace::activity::{
    Api, Count, Counts, Coverage, DeviceId, Interval, Name, Nanos, Work, WorkKind,
};
use crate::trace::proto::collector::{Summary, summary};

const MAX_KERNEL_NAMES: usize = 2048;
const TOP_KERNELS: usize = 12;
const NAME_CHARS: usize = 400;
const MAX_INTERVALS: usize = 8192;

/// The counts of a recording's work, its top kernels, and how long each GPU was busy.
#[derive(Default)]
pub struct WorkTotals {
    pub counts: Counts,
    graph_nodes: u64,
    /// How often each kernel ran lately and for how long, by the address of its name, which is
    /// cheaper to hash than the name. One name may have several addresses.
    recent_kernels: FxHashMap<usize, (Name, u64, Nanos)>,
    kernels: FxHashMap<Name, (u64, Nanos)>,
    busy: BTreeMap<DeviceId, BusyTime>,
}

/// The union of a GPU's kernels, of which only the recent part can still change.
#[derive(Default)]
struct BusyTime {
    recent: Vec<Interval>,
    settled: Coverage,
    span: Option<Interval>,
}

impl WorkTotals {
    #[inline]
    pub fn add(&mut self, work: &Work) {
        match work.kind {
            WorkKind::Kernel => self.add_kernel(work),
            WorkKind::Copy(_) => self.counts[Count::Copies] += 1,
            WorkKind::Fill => self.counts[Count::Fills] += 1,
            WorkKind::Barrier => {}
        }
    }

    #[inline]
    fn add_kernel(&mut self, work: &Work) {
        self.counts[Count::Kernels] += 1;
        self.busy.entry(work.device).or_default().add(work.time);
        if self.recent_kernels.len() == MAX_KERNEL_NAMES {
            self.add_up_by_name();
        }
        let is_node =
            work.device.api == Api::Cuda && work.graph.is_some_and(|graph| graph.node != 0);
        self.graph_nodes += u64::from(is_node);
        let entry = self.recent_kernels.entry(work.name.as_ptr().addr());
        let (_, count, nanos) = entry.or_insert_with(|| (work.name.clone(), 0, 0));
        *count += 1;
        *nanos = nanos.saturating_add(work.time.duration());
    }

    fn add_up_by_name(&mut self) {
        for (_, (name, count, nanos)) in self.recent_kernels.drain() {
            let total = self.kernels.entry(name).or_default();
            *total = (total.0 + count, total.1.saturating_add(nanos));
        }
        if self.kernels.len() > MAX_KERNEL_NAMES {
            let mut kernels: Vec<_> = self.kernels.drain().collect();
            kernels.sort_unstable_by_key(|&(_, (_, nanos))| Reverse(nanos));
            self.kernels.extend(kernels.into_iter().take(MAX_KERNEL_NAMES / 2));
        }
    }

    pub fn summary(&mut self, recording: u64, counts: &Counts) -> Summary {
        self.add_up_by_name();
        let mut kernels: Vec<_> = self.kernels.iter().collect();
        kernels.sort_unstable_by_key(|&(_, &(_, nanos))| Reverse(nanos));
        let top_kernels = kernels.into_iter().take(TOP_KERNELS).map(|(name, &(count, nanos))| {
            summary::Kernel { name: name.chars().take(NAME_CHARS).collect(), count, nanos }
        });
        let mut summary = Summary {
            recording,
            counts: counts.0.into(),
            top_kernels: top_kernels.collect(),
            graph_nodes: self.graph_nodes,
            ..Summary::default()
        };
        for busy in self.busy.values_mut() {
            summary.busy_nanos = summary.busy_nanos.saturating_add(busy.total());
            summary.span_nanos =
                summary.span_nanos.saturating_add(busy.span.unwrap_or_default().duration());
        }
        summary
    }
}

impl BusyTime {
    #[inline]
    fn add(&mut self, time: Interval) {
        time.widen(&mut self.span);
        self.recent.push(time);
        if self.recent.len() == MAX_INTERVALS {
            self.recent.sort_unstable();
            for older in self.recent.drain(..MAX_INTERVALS / 2) {
                self.settled.add(older);
            }
        }
    }

    fn total(&mut self) -> Nanos {
        self.recent.sort_unstable();
        let mut all = self.settled;
        for &time in &self.recent {
            all.add(time);
        }
        all.length
    }
}
