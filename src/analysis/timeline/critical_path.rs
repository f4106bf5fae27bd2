//! The critical path of a typical step: the chain of things of which each held up the next.
//!
//! The path is walked backwards from the end of the step. From some work, it goes to whichever came
//! last: its launch, the work before it on its stream, or the work that it waited for. From the
//! host, it goes to the last work that blocked the host, or that the host was watching.

use serde::Serialize;

use super::view::View;
use super::worker::{Worker, WorkerId};
use crate::analysis::tables::rows::{Tables, WorkRow};
use crate::analysis::time_span::TimeSpan;
use crate::trace::activity::{Interval, Nanos};

/// Work that nothing holds back starts within this time of its launch.
const MAX_LAUNCH_LATENCY: Nanos = 50_000;
/// A host that launches nothing for this long, and then launches just as some work ends or while
/// that runs, is taken to have been watching that work.
const MIN_WATCH: Nanos = 200_000;

/// The five parts add up to the step. The names of the fields are keys of `--json`.
#[derive(Debug, Serialize)]
pub struct CriticalPath {
    #[serde(flatten)]
    pub worker: WorkerId,
    pub step: usize,
    #[serde(flatten)]
    pub span: TimeSpan,
    pub compute_ns: Nanos,
    pub communication_ns: Nanos,
    pub copies_ns: Nanos,
    pub host_ns: Nanos,
    /// In this time the next work on the path had been launched, and had not begun.
    pub waiting_ns: Nanos,
}

struct BackwardWalk<'a> {
    tables: &'a Tables,
    worker: &'a Worker<'a>,
    /// The work of the step, in order of end.
    works: Vec<&'a WorkRow>,
    /// Each work that held the host with no synchronization, after the time at which it let go.
    blockers: Vec<(Nanos, &'a WorkRow)>,
    /// The walk has not reached this first part of the step yet.
    unexplained: Interval,
    path: CriticalPath,
}

impl CriticalPath {
    /// Finds the path through the last step that has the median length.
    pub fn of<'v>(view: &'v View<'v>, worker: &Worker<'v>) -> Self {
        let (tables, steps) = (view.tables, &worker.steps);
        let step = steps.typical();
        let time = steps.all[step].time;
        let is_in_step = |work: &&WorkRow| work.time.end > time.start && work.time.start < time.end;
        let mut works = Vec::from_iter(view.all_works(worker.list).filter(is_in_step));
        works.sort_by_key(|work| work.time.end);
        let mut blockers = Vec::from_iter(works.iter().filter_map(|&copy| {
            Some((blocked_launch(tables, copy)?.end.min(copy.time.end), copy))
        }));
        blockers.extend(watched_works(tables, &works));
        blockers.sort_by_key(|&(released, _)| released);
        let path = Self {
            worker: worker.id,
            step,
            span: TimeSpan::new(time),
            compute_ns: 0,
            communication_ns: 0,
            copies_ns: 0,
            host_ns: 0,
            waiting_ns: 0,
        };
        let mut walk = BackwardWalk { tables, worker, works, blockers, unexplained: time, path };

        // While this is `None`, the path is on the host.
        let mut current = walk.last_ended_by(time.end).filter(|work| work.time.end == time.end);
        while walk.unexplained.duration() > 0 {
            current = match current {
                Some(work) => walk.go_through_work(work),
                None => walk.go_through_host(),
            };
        }
        walk.path
    }
}

impl<'a> BackwardWalk<'a> {
    /// Returns the work that held `work` up, or `None` if its launch did.
    fn go_through_work(&mut self, work: &'a WorkRow) -> Option<&'a WorkRow> {
        let tables = self.tables;
        let wait = tables.wait_of(work);
        let known = [work.previous, wait.kernel, wait.copy].map(|index| tables.work_at(index));
        let guessed =
            if wait.has_unknown_source { self.last_ended_by(work.time.start) } else { None };
        let launched = match (blocked_launch(tables, work), tables.launch_of(work)) {
            (Some(launch), _) => launch.start,
            (None, Some(launch)) => launch.time.end.min(work.time.start),
            (None, None) => 0,
        };
        let candidates = known.into_iter().flatten().chain(guessed);
        let previous = candidates
            .filter(|earlier| earlier.time.start < work.time.start)
            .max_by_key(|earlier| earlier.time.end)
            .filter(|earlier| earlier.time.end >= launched);

        let length = self.go_back_to(work.time.start);
        let work_type = tables.type_of(work);
        if work_type.is_communication {
            self.path.communication_ns += length;
        } else if work_type.is_copy_or_fill() {
            self.path.copies_ns += length;
        } else {
            self.path.compute_ns += length;
        }
        // The usual short time between a launch and its work counts for the host.
        let ready = previous.map_or(launched, |previous| previous.time.end);
        if previous.is_some() || work.time.start.saturating_sub(ready) > MAX_LAUNCH_LATENCY {
            self.path.waiting_ns += self.go_back_to(ready);
        }
        previous
    }

    /// Goes back to the end of the last work that blocked the host, and returns that work.
    fn go_through_host(&mut self) -> Option<&'a WorkRow> {
        let (syncs, now) = (&self.worker.syncs, self.unexplained.end);
        let begun = syncs[..syncs.partition_point(|sync| sync.time.start < now)].iter().rev();
        let in_step = begun
            .filter(|sync| sync.holds_launches && sync.waited_for(self.worker.id.gpu))
            .take_while(|sync| sync.time.end > self.unexplained.start);
        // The last step is cut short if the host lingered in it, and a wait may then outlast it.
        let step = self.worker.steps.all[self.path.step];
        let returned_by = if now == step.time.end { now.max(step.on_host.end) } else { now };
        let awaited = in_step.filter(|sync| sync.time.end <= returned_by).find_map(|sync| {
            self.last_ended_by(sync.time.end)
                .filter(|work| work.time.end > sync.time.start && work.time.start < now)
        });
        let released = self.blockers.partition_point(|&(released, _)| released <= now);
        let other =
            self.blockers[..released].iter().copied().rfind(|(_, work)| work.time.start < now);
        let blockers = awaited.map(|work| (work.time.end, work)).into_iter().chain(other);
        let blocker = blockers.max_by_key(|&(released, _)| released);
        self.path.host_ns += self.go_back_to(blocker.map_or(0, |(released, _)| released));
        blocker.map(|(_, work)| work)
    }

    fn last_ended_by(&self, time: Nanos) -> Option<&'a WorkRow> {
        self.works[..self.works.partition_point(|work| work.time.end <= time)].last().copied()
    }

    /// Moves the walk back to `time`, and returns how far that was.
    fn go_back_to(&mut self, time: Nanos) -> Nanos {
        let Interval { start, end } = self.unexplained;
        self.unexplained.end = time.clamp(start, end);
        end - self.unexplained.end
    }
}

/// Returns each work that kept the GPU busy while the host was silent, up to the host's next launch,
/// after the time of that launch. A host that polls the GPU or its memory makes no blocking call.
fn watched_works<'a>(tables: &Tables, works: &[&'a WorkRow]) -> Vec<(Nanos, &'a WorkRow)> {
    let launches = works.iter().filter_map(|work| Some(tables.launch_of(work)?.time));
    let mut launches = Vec::from_iter(launches);
    launches.sort();
    let mut watched = Vec::new();
    for pair in
        launches.windows(2).filter(|pair| pair[1].start.saturating_sub(pair[0].end) >= MIN_WATCH)
    {
        let launched = pair[1].start;
        let unfinished = works
            .partition_point(|work| work.time.end < launched.saturating_sub(MAX_LAUNCH_LATENCY));
        if let Some(&work) = works.get(unfinished).filter(|work| work.time.start < launched) {
            watched.push((launched.min(work.time.end), work));
        }
    }
    watched
}

/// If `work` is a copy that began while its call was still waiting for it, returns that call's
/// time.
fn blocked_launch(tables: &Tables, work: &WorkRow) -> Option<Interval> {
    let launch = tables.launch_of(work)?.time;
    let is_blocking = tables.type_of(work).is_transfer() && work.time.start < launch.end;
    if is_blocking { Some(launch) } else { None }
}
