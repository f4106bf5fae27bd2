//! Sets the arithmetic of operators' calls against the time that they took and the GPU's peaks.

use rustc_hash::FxHashMap;

use super::arithmetic::{Arithmetic, Formula};
use crate::analysis::tables::rows::{OperatorWorkRow, Tables, WorkRow};
use crate::trace::activity::{Nanos, SECOND};

/// A convolution's output is looked for in this many later calls. In training, batch norm counts
/// its batches before it reads that output. Those calls must begin within this many works.
const MAX_LATER_CALLS: usize = 4;
const MAX_LATER_WORKS: usize = 64;

/// The work of some calls of operators, added up.
#[derive(Clone, Copy, Default)]
pub struct OperatorSum {
    pub time: Nanos,
    pub calls: u64,
    /// This is the part of `time` whose arithmetic is known.
    pub counted_time: Nanos,
    flops: f64,
    bytes: f64,
    /// These are how long the arithmetic would take at the peak FLOP/s and at the peak bandwidth.
    /// Each is NaN if some peak is not known.
    nanos_at_peak: [f64; 2],
    pub is_upper_bound: bool,
}

impl OperatorSum {
    pub fn add(&mut self, other: Self) {
        self.time = self.time.saturating_add(other.time);
        self.calls += other.calls;
        self.counted_time = self.counted_time.saturating_add(other.counted_time);
        self.flops += other.flops;
        self.bytes += other.bytes;
        self.nanos_at_peak =
            [0, 1].map(|peak| self.nanos_at_peak[peak] + other.nanos_at_peak[peak]);
        self.is_upper_bound |= other.is_upper_bound;
    }

    /// Returns the FLOP/s and the bytes a second, if the arithmetic was done in `time`.
    pub fn rates(&self, time: Nanos) -> [Option<f64>; 2] {
        [self.flops, self.bytes].map(|amount| ratio(amount * SECOND as f64, time))
    }

    /// Returns the shares of the peak FLOP/s and of the peak bandwidth in the same way.
    pub fn shares_of_peak(&self, time: Nanos) -> [Option<f64>; 2] {
        self.nanos_at_peak.map(|nanos| ratio(nanos, time))
    }
}

fn ratio(amount: f64, time: Nanos) -> Option<f64> {
    Some(amount / time as f64).filter(|&ratio| ratio.is_finite() && ratio > 0.0)
}

/// Returns each work that lies directly in an operator with known inputs, with its part of that
/// operator's sum. The first work of a call has all its arithmetic.
pub fn operator_works(
    tables: &Tables,
) -> impl Iterator<Item = (&OperatorWorkRow, &WorkRow, OperatorSum)> {
    let rows = &tables.operator_works;
    let formulas = Vec::from_iter(
        tables.ranges.nodes().map(|node| Formula::of_operator(tables.ranges.name(node))),
    );
    let mut known = FxHashMap::<_, Option<Arithmetic>>::default();
    rows.iter().enumerate().map(move |(index, row)| {
        let work = &tables.works[row.work as usize];
        let time = work.time.duration();
        let mut sum = OperatorSum { time, calls: row.is_first.into(), ..OperatorSum::default() };
        let Some(formula) = formulas[work.range.index()] else { return (row, work, sum) };
        let inputs_at = |index: u32| &tables.operator_inputs[index as usize];
        let mut apply = |later: Option<u32>| {
            let apply = || formula.apply(inputs_at(row.inputs), later.map(inputs_at));
            *known.entry((work.range, row.inputs, later)).or_insert_with(apply)
        };
        let arithmetic = if formula == Formula::Convolution {
            let later = rows[index + 1..].iter().take(MAX_LATER_WORKS).filter(|row| row.is_first);
            later.take(MAX_LATER_CALLS).find_map(|later| apply(Some(later.inputs)))
        } else {
            apply(None)
        };
        let Some(arithmetic) = arithmetic else { return (row, work, sum) };
        (sum.counted_time, sum.is_upper_bound) = (time, arithmetic.is_upper_bound);
        if row.is_first {
            let model = tables.gpus.get(&tables.stream_of(work).gpu).map(|gpu| &gpu.model);
            let nanos_at =
                |amount: f64, peak: Option<f64>| amount / peak.unwrap_or(f64::NAN) * SECOND as f64;
            let Arithmetic { flops, bytes, element_bytes, .. } = arithmetic;
            (sum.flops, sum.bytes) = (flops, bytes);
            sum.nanos_at_peak = [
                nanos_at(flops, model.and_then(|model| model.peak_flops_per_s(element_bytes))),
                nanos_at(bytes, model.and_then(|model| model.peak_bytes_per_s)),
            ];
        }
        (row, work, sum)
    })
}
