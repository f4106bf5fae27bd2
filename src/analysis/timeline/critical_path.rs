//! The chain of things that each held up the next, through a typical step.
//!
//! It is walked back from the step's end. Work goes back to whichever came last of its launch,
//! the work before it on its stream, and the work that it waited for. The host goes back to the
//! last work that blocked it.

use serde::Serialize;

use crate::analysis::findings::wasted_time::Moment;
use crate::analysis::tables::rows::{Tables, WorkRow};
use crate::analysis::timeline::view::View;
use crate::analysis::timeline::worker::{Worker, WorkerId};
use crate::trace::activity::{Interval, Nanos};

/// The four parts add up to the step.
#[derive(Debug, Serialize)]
pub struct CriticalPath {
    #[serde(flatten)]
    pub worker: WorkerId,
    pub step: usize,
    #[serde(flatten)]
    pub place: Moment,
    pub compute_ns: Nanos,
    pub communication_ns: Nanos,
    pub copies_ns: Nanos,
    pub host_ns: Nanos,
}

struct Walk<'a> {
    tables: &'a Tables,
    worker: &'a Worker<'a>,
    /// The step's work, in order of end.
    by_end: Vec<&'a WorkRow>,
    /// Those that held their call, in order of when they let it go.
    blocking_copies: Vec<(Nanos, &'a WorkRow)>,
    /// The part of the step that is not explained yet.
    rest: Interval,
    path: CriticalPath,
}

pub fn find<'v>(view: &'v View<'v>, worker: &Worker<'v>) -> CriticalPath {
    let steps = &worker.steps;
    let step = steps.steady().rfind(|&step| steps.duration(step) == steps.median).unwrap_or(0);
    let time = steps.all[step].time;
    let is_in_step = |work: &&WorkRow| work.time.end > time.start && work.time.start < time.end;
    let mut by_end = Vec::from_iter(view.all_in(worker.lane).filter(is_in_step));
    by_end.sort_by_key(|work| work.time.end);
    let path = CriticalPath {
        worker: worker.id,
        step,
        place: Moment::new(time),
        compute_ns: 0,
        communication_ns: 0,
        copies_ns: 0,
        host_ns: 0,
    };
    let mut walk =
        Walk { tables: view.tables, worker, by_end, blocking_copies: Vec::new(), rest: time, path };
    let copies = walk.by_end.iter().filter(|work| walk.holds_its_launch(work));
    let until =
        |copy: &WorkRow| view.tables.launch_of(copy).map_or(0, |it| it.time.end.min(copy.time.end));
    walk.blocking_copies = copies.map(|&copy| (until(copy), copy)).collect();
    walk.blocking_copies.sort_by_key(|&(until, _)| until);

    let mut next = walk.last_ended_by(time.end).filter(|work| work.time.end == time.end);
    while walk.rest.duration() > 0 {
        next = match next {
            Some(work) => walk.through_work(work),
            None => walk.through_host(),
        };
    }
    walk.path
}

impl<'a> Walk<'a> {
    /// Returns the work that held `work` up, or None if its launch did.
    fn through_work(&mut self, work: &'a WorkRow) -> Option<&'a WorkRow> {
        let tables = self.tables;
        let wait = tables.wait_of(work);
        let known = [work.previous, wait.kernel, wait.copy].map(|link| tables.work_at(link));
        let guessed = self.last_ended_by(work.time.start).filter(|_| wait.has_unknown_source);
        let earlier =
            known.into_iter().flatten().chain(guessed).filter(|it| it.time.start < work.time.start);
        let launched = match tables.launch_of(work) {
            Some(launch) if self.holds_its_launch(work) => launch.time.start,
            Some(launch) => launch.time.end.min(work.time.start),
            None => 0,
        };
        let before = earlier.max_by_key(|it| it.time.end).filter(|it| it.time.end >= launched);

        // The moment between two pieces of work is the later one's. The way from a launch is the host's.
        let start = before.map_or(work.time.start, |before| before.time.end.min(work.time.start));
        let length = self.go_back_to(start);
        let work_type = tables.type_of(work);
        *match (work_type.is_communication, work_type.is_copy_or_fill()) {
            (true, _) => &mut self.path.communication_ns,
            (_, true) => &mut self.path.copies_ns,
            _ => &mut self.path.compute_ns,
        } += length;
        before
    }

    /// Returns the last work that blocked the host, having gone back to its end.
    fn through_host(&mut self) -> Option<&'a WorkRow> {
        let (syncs, now) = (&self.worker.syncs, self.rest.end);
        let begun = syncs[..syncs.partition_point(|sync| sync.time.start < now)].iter().rev();
        let in_step = begun
            .filter(|sync| sync.holds_launches)
            .take_while(|sync| sync.time.end > self.rest.start);
        let awaited = in_step.filter(|sync| sync.time.end <= now).find_map(|sync| {
            self.last_ended_by(sync.time.end)
                .filter(|work| work.time.end > sync.time.start && work.time.start < now)
        });
        let copies =
            &self.blocking_copies[..self.blocking_copies.partition_point(|it| it.0 <= now)];
        let copy = copies.iter().rev().copied().find(|(_, copy)| copy.time.start < now);
        let blockers = awaited.map(|work| (work.time.end, work)).into_iter().chain(copy);
        let blocker = blockers.max_by_key(|&(until, _)| until);
        self.path.host_ns += self.go_back_to(blocker.map_or(0, |(until, _)| until));
        blocker.map(|(_, work)| work)
    }

    /// Whether `work` is a copy that began while its call was still waiting for it.
    fn holds_its_launch(&self, work: &WorkRow) -> bool {
        let launch = self.tables.launch_of(work);
        self.tables.type_of(work).is_transfer()
            && launch.is_some_and(|it| work.time.start < it.time.end)
    }

    fn last_ended_by(&self, time: Nanos) -> Option<&'a WorkRow> {
        self.by_end[..self.by_end.partition_point(|work| work.time.end <= time)].last().copied()
    }

    /// Returns how far back that was.
    fn go_back_to(&mut self, time: Nanos) -> Nanos {
        let end = std::mem::replace(&mut self.rest.end, 0);
        self.rest.end = time.clamp(self.rest.start, end);
        end - self.rest.end
    }
}
