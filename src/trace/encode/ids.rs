//! Makes the ids of events and flows. Perfetto has one namespace for a whole trace, and every
//! process counts its correlation ids from 1, so each recording has a random base.

use crate::trace::activity::CorrelationId;
use crate::trace::correlate::WorkId;

/// Turns a recording's own ids into ids that are unique in the whole trace.
#[derive(Clone, Copy)]
pub struct TraceIds {
    base: u64,
    arrows: u64,
}

impl TraceIds {
    /// This bit keeps the ids of imported flows clear of the ids of work.
    const FLOWS: u64 = 1 << 62;

    pub fn new(base: u64) -> Self {
        Self { base, arrows: 0 }
    }

    #[inline]
    pub fn of_work(self, id: WorkId) -> u64 {
        self.offset(u64::from(id.index) << CorrelationId::BITS | id.correlation.bits())
    }

    pub fn of_flow(self, flow: u64) -> u64 {
        self.offset(Self::FLOWS | flow)
    }

    pub fn next_arrow(&mut self) -> u64 {
        self.arrows += 1;
        self.offset(self.arrows)
    }

    /// Adds `by` to the base. The top bit stays clear, because it would cost a tenth byte. The
    /// seven bits that change most move to the last byte, so that deflate takes the rest in one
    /// match.
    #[inline]
    fn offset(self, by: u64) -> u64 {
        let id = self.base.wrapping_add(by) & u64::MAX >> 1;
        id >> 7 | (id & 0x7f) << 56
    }
}

/// Returns the part of an id that all of one launch's work has in common. No other launch of the
/// same recording has it.
#[inline]
pub fn correlation_in(id: u64) -> CorrelationId {
    CorrelationId::from_bits(id << 7 | id >> 56 & 0x7f)
}
