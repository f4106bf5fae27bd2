//! Keeps what was true at each launch until its work comes, which may be many calls later.

use rustc_hash::FxHashMap;

use super::index::OptionalIndex;
use super::open_ranges::OperatorCall;
use crate::trace::activity::{CorrelationId, Nanos, Role};
use crate::trace::correlate::{FIRST_OF_SEVERAL, WorkId, WorkLinks};

/// What was true when a launch was made. The default stands for a launch that is not in the trace.
#[derive(Clone, Copy, Default)]
pub struct LaunchContext {
    /// The launch's index among the calls of its process.
    pub call: OptionalIndex,
    /// The call inside which the launch was made.
    pub outer_call: OptionalIndex,
    /// The operator that made the launch, with the index of that operator's inputs.
    pub operator: Option<(OperatorCall, u32)>,
    /// When a stream had last been told to wait for an event that the trace has no record of.
    pub last_unknown_wait: Option<Nanos>,
}

/// The launches of one recording whose work may still come.
#[derive(Default)]
pub struct PendingLaunches {
    /// This launch was the last to be added or to get work. The next work is usually its own.
    current: Option<(CorrelationId, PendingLaunch)>,
    others: FxHashMap<CorrelationId, PendingLaunch>,
}

#[derive(Clone, Copy)]
struct PendingLaunch {
    context: LaunchContext,
    is_graph: bool,
    /// This is true if the launch was written before its work arrived, with an arrow for that work.
    expects_work: bool,
    has_work: bool,
}

impl PendingLaunches {
    /// Adds a launch. `last_work` is the last work to which it has an arrow.
    #[inline]
    pub fn add(&mut self, context: LaunchContext, last_work: WorkId, role: Role) {
        let launch = PendingLaunch {
            context,
            is_graph: role == Role::LaunchGraph,
            expects_work: last_work.index == FIRST_OF_SEVERAL,
            has_work: false,
        };
        self.make_current(last_work.correlation, launch);
    }

    /// Returns the launch of some work, and notes that it has had work.
    #[inline]
    pub fn launch_of(&mut self, links: &WorkLinks<'_>) -> LaunchContext {
        let correlation = links.id.correlation;
        let is_current = self.current.as_ref().is_some_and(|(id, _)| *id == correlation);
        if links.with_launch
            && !is_current
            && let Some(launch) = self.others.remove(&correlation)
        {
            self.make_current(correlation, launch);
        }
        let launch = match &mut self.current {
            Some((id, launch)) if *id == correlation => Some(launch),
            _ => self.others.get_mut(&correlation),
        };
        let Some(launch) = launch else { return LaunchContext::default() };
        launch.has_work = true;
        launch.context
    }

    /// Returns the calls that launched a graph, expected its work, and never got any.
    pub fn graphs_in_flight(&self) -> impl Iterator<Item = usize> {
        let launches = self.others.values().chain(self.current.iter().map(|(_, launch)| launch));
        launches
            .filter(|launch| launch.is_graph && launch.expects_work && !launch.has_work)
            .filter_map(|launch| launch.context.call.get())
    }

    /// The launch that was current is forgotten if it has had its work. A graph may get more.
    #[inline]
    fn make_current(&mut self, correlation: CorrelationId, launch: PendingLaunch) {
        if let Some((earlier_id, earlier)) = self.current.replace((correlation, launch))
            && (earlier.is_graph || !earlier.has_work)
        {
            self.others.insert(earlier_id, earlier);
        }
    }
}
