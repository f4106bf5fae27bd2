//! What the host was doing while it kept the GPU waiting in the compared steps of one trace.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::compared_steps::ComparedSteps;
use super::noise::{Samples, Total};
use crate::analysis::interval_map::IntervalMap;
use crate::analysis::tables::call_tree::{LineId, SourceLine};
use crate::analysis::tables::host_samples::SampleRow;
use crate::analysis::tables::rows::Tables;
use crate::analysis::timeline::idle::{self, GapExplainer, IdleCause};
use crate::analysis::timeline::sampled_host::SampledHost;
use crate::analysis::timeline::view::View;
use crate::analysis::timeline::waste::MIN_STALL;
use crate::analysis::timeline::worker::Worker;
use crate::trace::activity::{Name, Obstacle};

/// All the time in which the host was late, divided three ways.
#[derive(Default)]
pub struct HostProfile {
    pub by_line: BTreeMap<SourceLine, HostWait>,
    /// An obstacle strikes at whichever line is running, so its time is not divided by line.
    pub by_obstacle: BTreeMap<Obstacle, HostWait>,
    /// This time has no sample that says either, or lies in gaps that are too short to be stalls.
    pub unplaced: Total,
}

/// The time for which the GPU waited for one line or one obstacle.
#[derive(Default)]
pub struct HostWait {
    pub samples: Samples,
    /// These parts of it are also the idle time after a synchronizing function.
    pub after_syncs: BTreeMap<Name, Total>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum HostPlace {
    Line(LineId),
    Obstacle(Obstacle),
}

impl HostPlace {
    fn of(sample: &SampleRow, tables: &Tables) -> Option<Self> {
        let line = tables.stacks.telling_line(sample.stack);
        sample.obstacle.map(Self::Obstacle).or(line.map(Self::Line))
    }
}

impl HostProfile {
    /// `after_syncs` has the idle time of each synchronization, with the type of its call.
    pub fn add<'v>(
        &mut self,
        view: &'v View<'v>,
        worker: &Worker<'v>,
        steps: &ComparedSteps<'_>,
        after_syncs: &IntervalMap<u32>,
    ) {
        let tables = view.tables;
        let (mut by_place, mut by_sync) = (steps.sums(), FxHashMap::<_, Total>::default());
        let mut add = |time, place: Option<HostPlace>| {
            worker.steps.split(time, |step, part| match place {
                _ if !steps.contains(step) => {}
                None => self.unplaced += Total::once(part.duration()),
                Some(place) => {
                    by_place.add(place, step, part.duration());
                    after_syncs.split(part, |part, sync| {
                        if let Some(sync) = sync {
                            *by_sync.entry((place, sync)).or_default() +=
                                Total::once(part.duration());
                        }
                    });
                }
            });
        };
        let host = SampledHost::new(tables, &tables.processes[worker.process]);
        let explainer = GapExplainer::new(view, worker.list);
        let spans = worker.steps.recorded_spans(worker.list).into_iter();
        for gap in spans.flat_map(|span| idle::gaps_in_span(view, worker.list, span)) {
            let launcher = gap.next.and_then(|next| Some(tables.launch_of(next)?.thread));
            explainer.explain(gap, |time, cause| match cause {
                // Short gaps lie among short calls, which perhaps only one trace has kept.
                IdleCause::HostLate(_) if gap.time.duration() < MIN_STALL => add(time, None),
                IdleCause::HostLate(_) => host.split(time, launcher, |part, sample| {
                    add(part, sample.and_then(|sample| HostPlace::of(sample, tables)));
                }),
                _ => {}
            });
        }

        for (place, samples) in by_place.into_samples() {
            self.wait_at(place, tables).samples.merge(samples);
        }
        for ((place, call_type), total) in by_sync {
            let function = tables.call_types[call_type as usize].name.clone();
            *self.wait_at(place, tables).after_syncs.entry(function).or_default() += total;
        }
    }

    fn wait_at(&mut self, place: HostPlace, tables: &Tables) -> &mut HostWait {
        match place {
            HostPlace::Line(line) => {
                self.by_line.entry(tables.stacks.source(line).clone()).or_default()
            }
            HostPlace::Obstacle(obstacle) => self.by_obstacle.entry(obstacle).or_default(),
        }
    }
}
