//! The failed allocation that matters most, and what had the memory then.

use super::holders::HeldByLine;
use crate::analysis::tables::call_tree::SourceLine;
use crate::analysis::tables::memory::ProfileRow;
use crate::analysis::tables::rows::{ProcessRow, Tables};
use crate::analysis::timeline::phases::Phase;
use crate::analysis::timeline::worker::Worker;
use crate::trace::activity::memory::{CacheTotals, Failure};
use crate::trace::activity::{GpuCounter, Nanos};

/// The last failure of one process on one GPU.
#[derive(Debug)]
pub struct LastFailure {
    pub time: Nanos,
    pub failure: Failure,
    pub source: Option<SourceLine>,
    pub step: Option<usize>,
    /// This many failures matter, including this one.
    pub count: usize,
    /// Whether the process launched a kernel afterwards.
    pub went_on: bool,
    pub cache: Option<CacheTotals>,
    pub lines: Vec<HeldByLine>,
    /// The time at which `lines` held the memory. It is that of the failure, unless the process
    /// died before it could list them. It is `None` if the process had never listed any.
    pub lines_time: Option<Nanos>,
    /// How many processes used the GPU, if its counters say.
    pub processes: Option<u32>,
    pub is_uncertain: bool,
}

impl LastFailure {
    /// Returns whether `lines` are those of the failure's own moment.
    pub fn has_own_lines(&self) -> bool {
        self.lines_time == Some(self.time)
    }

    /// Leaves out a failure that a retry made good, and one that start-up got over: libraries try
    /// large workspaces there, and programs large batches.
    pub fn among(
        profiles: &[&ProfileRow],
        (tables, process, gpu): (&Tables, &ProcessRow, u32),
        worker: Option<&Worker<'_>>,
    ) -> Option<Self> {
        if profiles.iter().all(|profile| profile.failure.is_none()) {
            return None;
        }
        let last_launch = worker.and_then(|worker| {
            let works = worker.list.works.iter().map(|&index| &tables.works[index as usize]);
            works.filter(|work| tables.is_kernel(work)).map(|work| tables.launch_time(work)).max()
        });
        let went_on = |time| last_launch.is_some_and(|launch| launch > time);
        let matters = |time: Nanos| {
            let begun = process.retries.partition_point(|retry| retry.time.start <= time);
            let is_retried = process.retries[..begun].last().is_some_and(|it| time <= it.time.end);
            let phase = worker.and_then(|worker| worker.steps.phase_of_call(time));
            let has_steps = worker.is_some_and(|worker| worker.steps.were_found());
            !(is_retried || (has_steps && phase == Some(Phase::StartUp) && went_on(time)))
        };
        let mut failures = profiles.iter().filter(|it| it.failure.is_some() && matters(it.time));
        let (count, profile) = (failures.clone().count(), failures.next_back()?);
        let (failure, stack) = profile.failure?;
        let counters = tables.gpus.get(&gpu).map(|gpu| &gpu.counters);
        let processes =
            counters.and_then(|it| it.get(&GpuCounter::Processes)?.value_at(profile.time));
        let listed = if profile.lacks_holders {
            profiles.iter().rfind(|it| !it.lacks_holders && it.time <= profile.time)
        } else {
            Some(profile)
        };
        Some(Self {
            time: profile.time,
            failure,
            source: tables.stacks.telling_line(stack).map(|it| tables.stacks.source(it).clone()),
            step: worker.and_then(|worker| worker.steps.found_step_of_call(profile.time)),
            count,
            went_on: went_on(profile.time),
            cache: profile.cache,
            lines: HeldByLine::all_of(listed.map_or(&[], |it| &it.holders), &tables.stacks),
            lines_time: listed.map(|it| it.time),
            processes: processes.map(|count| count as u32),
            is_uncertain: listed.is_some_and(|it| it.is_uncertain),
        })
    }
}
