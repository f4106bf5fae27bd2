//! The launches that one call into NCCL or RCCL made, and which of them carry its requests out.

use crate::trace::activity::{CorrelationId, Interval, Role, StreamId, Timing, Work};

/// A launch of a kernel or of copies, or a stream memory operation.
pub struct Launch {
    pub correlation: CorrelationId,
    pub role: Role,
    pub time: Interval,
    pub outcome: Outcome,
}

/// What has become of a launch so far.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Awaited,
    Captured,
    /// The source says that no work will come.
    NoWork,
    Arrived(ArrivedWork),
}

/// All the work of one launch. A batch of copies has several.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ArrivedWork {
    pub device: u32,
    pub stream: StreamId,
    pub count: u32,
    /// This is `None` unless all of it was measured.
    pub time: Option<Interval>,
}

impl ArrivedWork {
    pub fn of<'a>(works: impl Iterator<Item = &'a Work>) -> Option<Self> {
        let each = works.map(|work| Self {
            device: work.device.ordinal,
            stream: work.stream,
            count: 1,
            time: if work.timing == Timing::Measured { Some(work.time) } else { None },
        });
        each.reduce(Self::join)
    }

    pub fn join(self, later: Self) -> Self {
        let time = self.time.zip(later.time).map(|(own, other)| own.union(other));
        Self { count: self.count + later.count, time, ..self }
    }
}

impl Launch {
    pub fn work(&self) -> Option<ArrivedWork> {
        match self.outcome {
            Outcome::Arrived(work) => Some(work),
            _ => None,
        }
    }

    pub fn stream(&self) -> Option<StreamId> {
        Some(self.work()?.stream)
    }

    pub fn is_copy(&self) -> bool {
        self.role == Role::Transfer
    }
}

/// Returns the kernels among `launches`, with the copies of collectives on the copy engines.
///
/// Such a collective waits for its peers with a memory operation before and after its data, and
/// tells them of its arrival with small copies on the same stream. Copies on other streams only set
/// the library up.
pub fn carriers(launches: &[Launch], may_use_copy_engines: bool) -> Vec<&Launch> {
    let is_wait = |launch: &Launch| launch.role == Role::StreamMemoryOperation;
    let waits = launches.iter().position(is_wait).zip(launches.iter().rposition(is_wait));
    let Some((first_wait, last_wait)) = waits.filter(|_| may_use_copy_engines) else {
        return launches.iter().filter(|launch| launch.role == Role::LaunchKernel).collect();
    };
    let mut streams =
        Vec::from_iter(launches[first_wait..last_wait].iter().filter_map(Launch::stream));
    streams.sort_unstable();
    let carries = |&(index, launch): &(usize, &Launch)| match launch.outcome {
        _ if !launch.is_copy() => launch.role == Role::LaunchKernel,
        Outcome::Arrived(work) => streams.binary_search(&work.stream).is_ok(),
        Outcome::Awaited => index > first_wait,
        Outcome::Captured => true,
        Outcome::NoWork => false,
    };
    launches.iter().enumerate().filter(carries).map(|(_, launch)| launch).collect()
}
