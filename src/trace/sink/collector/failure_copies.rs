//! Keeps the copies of failed allocations in `record`, in case their originals never arrive.

use std::collections::BTreeMap;

use crate::trace::activity::Nanos;
use crate::trace::proto::collector::{Bundle, FailureId};

/// The latest failure of each recording, by the recording's id. A copy and its original come on
/// different connections, so either may be first.
#[derive(Default)]
pub struct FailureCopies(BTreeMap<u64, LatestFailure>);

struct LatestFailure {
    time: Nanos,
    /// This is `None` once the failure is settled.
    copy: Option<FailureCopy>,
}

#[derive(Clone)]
pub struct FailureCopy {
    pub pid: u32,
    pub bundle: Bundle,
}

impl FailureCopies {
    pub fn add_copy(&mut self, copy: FailureCopy) {
        if let Some(FailureId { recording, time }) = copy.bundle.failure
            && self.0.get(&recording).is_none_or(|latest| latest.time < time)
        {
            self.0.insert(recording, LatestFailure { time, copy: Some(copy) });
        }
    }

    /// Notes that the process's worker has written `failure`, or has left it out.
    pub fn settle(&mut self, failure: Option<FailureId>) {
        if let Some(FailureId { recording, time }) = failure
            && self.0.get(&recording).is_none_or(|latest| latest.time <= time)
        {
            self.0.insert(recording, LatestFailure { time, copy: None });
        }
    }

    /// Returns each copy whose failure was never settled, with the id of its recording.
    pub fn unsettled(&self) -> impl Iterator<Item = (u64, &FailureCopy)> {
        self.0.iter().filter_map(|(&recording, latest)| Some((recording, latest.copy.as_ref()?)))
    }

    pub fn latest_time(&self) -> Option<Nanos> {
        self.0.values().map(|latest| latest.time).max()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_copy_that_is_later_than_every_original_is_kept() {
        let kept = |arrivals: &[(&str, Nanos)]| {
            let mut copies = FailureCopies::default();
            for &(kind, time) in arrivals {
                let failure = FailureId { recording: 7, time };
                let bundle = Bundle { failure: Some(failure), ..Bundle::default() };
                match kind {
                    "copy" => copies.add_copy(FailureCopy { pid: 1, bundle }),
                    _ => copies.settle(Some(failure)),
                }
            }
            copies.unsettled().next().map(|(_, copy)| copy.bundle.failure.unwrap().time)
        };
        assert_eq!(kept(&[("copy", 1), ("original", 1)]), None);
        assert_eq!(kept(&[("original", 1), ("copy", 1)]), None);
        assert_eq!(kept(&[("copy", 1), ("copy", 2), ("original", 1)]), Some(2));
        assert_eq!(kept(&[("copy", 3), ("copy", 2)]), Some(3));
    }
}
