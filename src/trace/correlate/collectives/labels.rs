//! Decides which collective each launch of one call into NCCL or RCCL is, or is a part of.

use rustc_hash::FxHashMap;

use super::launch::{ArrivedWork, Launch, carriers};
use super::merge::{merge, summarize};
use super::owners::{RankShare, by_communicator, by_rank, live};
use crate::trace::activity::collective::COLLECTIVE_RATE;
use crate::trace::activity::{
    Arg, Collective, CollectiveBatch, CollectiveRequest, CorrelationId, Work,
};

/// What the work of one launch is given as its args.
#[derive(Clone)]
pub struct Label {
    /// If this has a `part`, that is the number of the launch's first work.
    pub collective: Collective,
    /// For a collective of several parts, this is the bandwidth of all of them together.
    gb_per_s: Option<f32>,
}

impl Label {
    pub fn describe(&self, works: &mut [Work]) {
        for (index, work) in (0..).zip(works) {
            let part = self.collective.part.map(|first| first + index);
            Collective { part, ..self.collective.clone() }.describe(work);
            if let Some(rate) = self.gb_per_s {
                work.args.push(Arg::new(COLLECTIVE_RATE, f64::from(rate)));
            }
        }
    }
}

/// The label of each launch that carries a request out.
#[derive(Default)]
pub struct Labels(FxHashMap<CorrelationId, Label>);

impl Labels {
    /// `has_all_launches` is false if there were too many to keep.
    pub fn new(batch: &CollectiveBatch, launches: &[Launch], has_all_launches: bool) -> Self {
        let may_use_copy_engines =
            live(&batch.requests).any(CollectiveRequest::may_use_copy_engines);
        let launches = carriers(launches, may_use_copy_engines);
        let communicators =
            batch.requests.chunk_by(|one, next| one.communicator == next.communicator);
        let communicators = Vec::from_iter(communicators.filter(|it| live(it).next().is_some()));
        let mut labels = Self::default();
        let divided = match communicators.len() {
            0 => return labels,
            _ if !has_all_launches => None,
            1 => Some(vec![launches.clone()]),
            _ if batch.is_in_launch_order => by_communicator(&communicators, &launches),
            _ => None,
        };
        let Some(divided) = divided else {
            labels.add_without_size(&batch.requests, &launches);
            return labels;
        };
        for (requests, launches) in communicators.into_iter().zip(divided) {
            match by_rank(requests, &launches) {
                Some(shares) => shares.into_iter().for_each(|share| labels.add_rank(share)),
                None => labels.add_without_size(requests, &launches),
            }
        }
        labels
    }

    pub fn get(&self, launch: CorrelationId) -> Option<&Label> {
        self.0.get(&launch)
    }

    /// A rank's copies and its kernels are two collectives if only one request can have been copied.
    /// Otherwise all of them together carry out all its requests.
    fn add_rank(&mut self, RankShare { requests, launches }: RankShare<'_>) {
        let (copies, kernels): (Vec<_>, Vec<_>) = launches.iter().partition(|it| it.is_copy());
        let (copied, others): (Vec<_>, Vec<_>) =
            requests.iter().partition(|request| request.may_use_copy_engines());
        if copied.len() == 1 && !others.is_empty() && !copies.is_empty() && !kernels.is_empty() {
            self.add_parts(&copied, &copies);
            self.add_parts(&others, &kernels);
        } else {
            self.add_parts(&Vec::from_iter(&requests), &launches);
        }
    }

    /// Labels launches that together carry out `requests`. Nothing says how the library divided the
    /// data among them, so the size is that of them all.
    fn add_parts(&mut self, requests: &[&CollectiveRequest], launches: &[&Launch]) {
        let mut label = Label { collective: merge(requests), gb_per_s: None };
        let work_count = |launch: &Launch| launch.work().map_or(1, |work| work.count);
        if launches.len() > 1 || launches.iter().any(|launch| launch.is_copy()) {
            label.collective.parts = Some(launches.iter().map(|launch| work_count(launch)).sum());
            label.collective.part = Some(1);
            label.gb_per_s = label.collective.bytes.and_then(|bytes| bandwidth(bytes, launches));
        }
        for launch in launches {
            self.0.insert(launch.correlation, label.clone());
            label.collective.part = label.collective.part.map(|part| part + work_count(launch));
        }
    }

    fn add_without_size(&mut self, requests: &[CollectiveRequest], launches: &[&Launch]) {
        let label =
            Label { collective: summarize(&Vec::from_iter(live(requests))), gb_per_s: None };
        self.0.extend(launches.iter().map(|launch| (launch.correlation, label.clone())));
    }
}

/// Returns the GB/s from the start of the first work to the end of the last, if all was measured.
fn bandwidth(bytes: u64, launches: &[&Launch]) -> Option<f32> {
    let works = launches.iter().map(|launch| launch.work()).collect::<Option<Vec<_>>>()?;
    let duration = works.into_iter().reduce(ArrivedWork::join)?.time?.duration();
    if duration > 0 { Some((bytes as f64 / duration as f64) as f32) } else { None }
}
